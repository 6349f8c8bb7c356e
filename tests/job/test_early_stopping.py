"""The judge, the metric that picks `best`, the interval and --patience."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import MODELS, TINY, differing, fit_on_ranks, flags, job_for, metrics, noise, skip_if_offline, tensors

import gan_dist
from gan_dist.job.callbacks import scores
from gan_dist.metrics.extractors import features_for
from gan_dist.metrics.scorer import Score, Scorer
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.folder import RunFolder, open_checkpoint
from gan_dist.settings.files import read_config

pytestmark = pytest.mark.usefixtures("no_report")
QUICK = TINY | dict(eval_count=8, sample_every=0, keep_checkpoints=1)
CURVE = {2: 9, 4: 5, 6: 6, 8: 4, 10: 4, 12: 7, 14: 5, 16: 3, 18: 8}
"""By step. A tie is no new best."""


@pytest.fixture
def scripted(monkeypatch):
    """fd follows the curve, and so does recall, for which higher is better."""
    take, steps = scores.Scores._take, []
    monkeypatch.setattr(scores.Scores, "_take", lambda self, moment: (steps.append(moment.step), take(self, moment)))
    side = {"count": 8, "image_size": 16, "fingerprint": "0"}
    protocol = {"features": "builtin", "weights": "1", "resize": "none", "real": side, "generated": side}
    monkeypatch.setattr(
        Scorer, "score", lambda *_: Score("builtin", dict.fromkeys(("fd", "recall"), CURVE.get(steps[-1], 9)), protocol)
    )
    return steps


def ends(run):
    return max(RunFolder(run).checkpoints()), RunFolder(run).best()


def test_patience_counts_across_resumes_and_the_same_command_stays_stopped(tmp_path, scripted, command):
    words = ["train", *flags(**QUICK, steps=18, eval_every=2, patience=3, out=tmp_path)]
    assert command(*words, "--stop-at", 11)[0] == 0
    status, text = command(*words)
    assert status == 0 and "No new best in 3 scores" in text and "best by fd is step 8" in text
    assert ends(tmp_path) == (14, 8) and RunFolder(tmp_path).sample_path(14).exists()
    assert "Raise --patience" in command(*words)[1] and scripted == list(range(2, 16, 2))
    assert command(*words, "--patience", 4)[0] == 0 and ends(tmp_path) == (18, 16)


def test_a_score_that_a_kill_has_prevented_is_taken_on_resuming(tmp_path, scripted):
    run = gan_dist.fit(**QUICK, steps=18, eval_every=2, patience=2, stop_at=8, out=tmp_path)
    saved = open_checkpoint(run)
    checkpoint.save(saved.path, dataclasses.replace(saved.record, score=None, scores_since_best=1), saved.tensors)
    assert ends(gan_dist.fit(out=run)) == (12, 8) and scripted == [2, 4, 6, 8, 8, 10, 12]
    assert [line["step"] for line in metrics(run) if "eval/builtin/fd" in line] == scripted


def test_another_metric_picks_another_best_and_the_earlier_one_is_kept(tmp_path, scripted):
    run = gan_dist.fit(**QUICK, steps=18, eval_every=2, best_by="recall", stop_at=6, out=tmp_path)
    assert ends(run) == (6, 2)
    assert ends(gan_dist.fit(out=run, best_by="fd", stop_at=12)) == (12, 8) and 2 in RunFolder(run).checkpoints()
    gan_dist.fit(out=run, eval_every=0)
    assert scripted[-1] == 12 and read_config(run / "config.toml")["eval_every"] == 0


def test_the_interval_gives_scores_a_tenth_of_the_time_and_is_stored(tmp_path, scripted, monkeypatch):
    now, score, on_step = [0.0], Scorer.score, scores.Scores.on_step

    def taking(seconds, function):
        return lambda *arguments: (now.append(now.pop() + seconds), function(*arguments))[1]

    monkeypatch.setattr(scores, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(Scorer, "score", taking(10, score))
    monkeypatch.setattr(scores.Scores, "on_step", taking(2, on_step))
    run = gan_dist.fit(**QUICK, steps=100, patience=5, stop_at=40, out=tmp_path)
    assert read_config(run / "config.toml")["eval_every"] == open_checkpoint(run).record.settings["eval_every"] == 45
    gan_dist.fit(out=run, patience=5, eval_every="auto")
    assert scripted == [32, 45, 90, 100]


def test_a_growing_model_is_timed_and_uses_up_patience_only_in_its_last_stage():
    job = job_for(**MODELS["style-alae"], steps=200, patience=1)
    standing = job.standing
    assert (standing.grown, standing.next_score(0), standing.interval(96), standing.interval(128)) == (100, 128, 0, 32)
    standing.eval_every = 50
    for step in (50, 100, 150):
        assert not standing.is_out_of_patience
        standing.count(step, is_best=False)
    assert standing.is_out_of_patience


def test_scores_stay_off_unless_asked_for_and_mistakes_are_named(tmp_path, command, refused):
    words = ["train", *flags(**QUICK, out=tmp_path), "--dry-run"]
    assert "\nscores" not in command(*words)[1]
    text = command(*words, "--best-by", "kid")[1]
    assert "a tenth of the time; best by kid" in text and "builtin features, which take about" in text
    for images, count in ((40, 500), (700, 700), (3000, 2000)):
        assert job_for(**TINY | dict(max_images=images)).settings.eval_count == count
    assert "needs scores" in refused(*words, "--patience", 2, "--eval-every", 0)
    assert "learns from pairs" in refused(*words, "--best-by", "psnr")
    assert "multiple of 14" in refused(*words, "--patience", 2, "--features", "dinov2-100")


def test_pairs_are_ranked_by_fidelity_and_a_stored_run_keeps_its_metric(tmp_path):
    run = gan_dist.fit(**MODELS["pix2pix"], steps=3, eval_every=1, eval_count=4, features="builtin", out=tmp_path / "a")
    lines = [json.loads(line) for line in (run / "scores.jsonl").read_text().splitlines()]
    assert RunFolder(run).best() == min(lines, key=lambda line: line["l1"])["step"]
    saved = open_checkpoint(run)
    assert saved.record.settings["best_by"] == "l1"
    older = {name: value for name, value in saved.record.settings.items() if name not in ("best_by", "patience")}
    checkpoint.save(saved.path, dataclasses.replace(saved.record, settings=older), saved.tensors)
    assert gan_dist.load(run).settings.best_by == "fd"


def test_photos_get_a_pretrained_judge_and_never_another_in_silence(tmp_path, refused, monkeypatch):
    chosen = [
        features_for("auto", shape) for shape in ((28, 28, 1), (32, 32, 1), (16, 16, 3), (32, 32, 3), (64, 96, 1))
    ]
    assert [name.partition("-")[0] for name in chosen] == ["builtin"] * 3 + ["dinov2"] * 2

    def offline(*arguments, **options):
        raise OSError("no route to the host")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    np.save(data := tmp_path / "photos.npy", noise(0, 8, 32, 32, 3))
    words = flags(**QUICK | dict(image_size=32), data=data, patience=2, out=tmp_path / "run")
    assert "--features builtin" in refused("train", *words) and not (tmp_path / "run").exists()
    assert "--features builtin" in refused("evaluate", data, "--data", data)


@pytest.mark.slow
def test_the_chosen_judge_is_stored_and_evaluate_takes_the_same(tmp_path, command):
    np.save(data := tmp_path / "photos.npy", noise(0, 8, 32, 32, 3))
    status, text = command(
        "train", *flags(**QUICK | dict(image_size=32), data=data, steps=1, eval_every=1, out=tmp_path / "run")
    )
    skip_if_offline(text)
    run, stored = gan_dist.load(tmp_path / "run"), open_checkpoint(tmp_path / "run").record.score
    assert status == 0 and run.settings.features == features_for("auto", (32, 32, 3)) and run.settings.features in text
    found = run.evaluate(count=8)
    assert found["protocol"] == stored["protocol"] and found["fd"] == pytest.approx(stored["fd"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.cpu
def test_two_ranks_stop_where_one_does(tmp_path):
    given = QUICK | dict(steps=200, eval_every=2, patience=2, best_by="recall", bitwise=True)
    others = [
        dict(sync="async-sgd", bitwise=False, out=tmp_path / "async"),
        dict(eval_every="auto", steps=40, out=tmp_path / "auto"),
    ]
    fit_on_ranks(
        2,
        [given | own for own in (dict(stop_at=3, out=tmp_path / "two"), dict(out=tmp_path / "two"), *others)],
        tmp_path,
    )
    one = gan_dist.fit(**given, out=tmp_path / "one")
    last, best = ends(one)
    assert last == best + 4 < 200 and ends(tmp_path / "two") == (last, best)
    assert not differing(tensors(one), tensors(tmp_path / "two"))
    assert np.subtract(*ends(tmp_path / "async")) == 4 and read_config(tmp_path / "auto/config.toml")["eval_every"] > 0
