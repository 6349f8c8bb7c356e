"""Checkpoints and samples are written beside training, and all ranks share a score."""

import errno
import json
import threading
import time

import numpy as np
import pytest
import safetensors.numpy
from helpers import MODELS, PROGRAMS, TINY, differing, fit_on_ranks, metrics, tensors, wait_until, write_images

import gan_dist
from gan_dist.errors import Failure
from gan_dist.output import pictures
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.folder import RunFolder, open_checkpoint
from gan_dist.run_storage.logs import Log

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
QUICK = TINY | dict(steps=12, log_every=1, sample_every=0, checkpoint_every=0, keep_checkpoints=99)


def before(monkeypatch, owner, name, action):
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (action(*args), plain(*args))[1])


def has_logged(run, step):
    wait_until(lambda: len(metrics(run)) >= step, 60)


def test_training_goes_on_during_a_write_which_holds_the_state_of_its_own_step(tmp_path, monkeypatch):
    paused = gan_dist.fit(**QUICK, stop_at=5, out=tmp_path / "paused")
    run, writing = tmp_path / "run", []

    def slow(file, metadata, values):
        writing.append(step := int(metadata["step"]))
        has_logged(run, {5: 9, 10: 11, 12: 12}[step])
        assert writing == [step] and len(metrics(run)) <= step + 5  # the next checkpoint waits for this one
        writing.pop()

    before(monkeypatch, checkpoint, "_write", slow)
    gan_dist.fit(**QUICK | dict(checkpoint_every=5), out=run)
    assert list(RunFolder(run).checkpoints()) == [5, 10, 12] and not differing(tensors(run, 5), tensors(paused))


@pytest.mark.parametrize("part", [(gan_dist.Model, "preview"), (pictures, "save_progress")])
def test_samples_follow_their_checkpoint_and_hold_up_neither_steps_nor_later_checkpoints(tmp_path, monkeypatch, part):
    folder, saved = RunFolder(tmp_path), []

    def slow(*args):
        saved.append(list(folder.checkpoints()))
        wait_until(folder.checkpoint_path(12).exists, 60)

    before(monkeypatch, *part, slow)
    gan_dist.fit(**QUICK | dict(checkpoint_every=6, sample_every=6), out=tmp_path)
    assert 6 in saved[0] and list(folder.samples()) == [6, 12] and folder.animation.exists()


def test_callbacks_hear_of_every_grid_in_the_main_thread(tmp_path):
    class Listener(gan_dist.Callback):
        def on_sample(self, step, path):
            heard.append((step, path.exists(), threading.current_thread() is threading.main_thread()))

    heard = []
    gan_dist.fit(**QUICK | dict(sample_every=1), callbacks=[Listener()], out=tmp_path)
    assert heard == [(step, True, True) for step in range(1, 13)]


def test_a_write_that_fails_stops_the_run_at_once_and_prunes_nothing(tmp_path, monkeypatch):
    def full(file, metadata, values):
        if metadata["step"] != "2":
            has_logged(tmp_path, 20)
            raise OSError(errno.ENOSPC, "No space left on device")

    settings = QUICK | dict(steps=10**6, keep_checkpoints=1, out=tmp_path)
    before(monkeypatch, checkpoint, "_write", full)
    gan_dist.fit(**settings, stop_at=2)
    monkeypatch.setattr("gan_dist.job.timetable.Timetable.next_meeting", lambda self, step: 4 if step < 4 else self.end)
    with pytest.raises(Failure, match="No space left"):
        gan_dist.fit(**settings | dict(checkpoint_every=4))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002.safetensors"]
    assert RunFolder(tmp_path).sound_step() == 2


@pytest.mark.callback_fails
def test_a_gif_that_fails_is_a_warning(tmp_path, monkeypatch, capfd):
    before(monkeypatch, pictures, "save_progress", lambda *args: 1 / 0)
    assert gan_dist.load(gan_dist.fit(**QUICK | dict(checkpoint_every=4), out=tmp_path)).step == 12
    assert capfd.readouterr().err.count("progress.gif failed") == 1


def test_the_library_reads_what_we_write_and_others_may_too(tmp_path):
    values = {
        "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "flag": np.array([True]),
        "count": np.array(3),
        "empty": np.zeros((0, 2), np.float16),
        "seed": np.arange(3, dtype=np.uint32),
    }
    checkpoint.save(path := tmp_path / "a.safetensors", checkpoint.Record(1, {"data": "café"}), values)
    for found in (safetensors.numpy.load_file(path), checkpoint.load(path).tensors):
        assert {k: (v.dtype, v.tolist()) for k, v in found.items()} == {
            k: (v.dtype, v.tolist()) for k, v in values.items()
        }
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode


@pytest.mark.cpu
def test_scores_and_held_out_losses_are_the_same_on_any_number_of_ranks(tmp_path):
    write_images(tmp_path / "held", [f"{side}/{n}.png" for side in ("testA", "testB") for n in range(5)])
    common = dict(steps=4, log_every=2, eval_every=2, eval_count=70, sample_every=0, bitwise=True)
    runs = {
        "dcgan": TINY | dict(test_data=tmp_path / "held/testA"),
        "stylegan2": MODELS["stylegan2"] | dict(eager=True, steps=2),
        "cyclegan": MODELS["cyclegan"] | dict(test_data=tmp_path / "held", eager=True),
    }
    failing = dict(model=PROGRAMS / "faulty_gan.py", fault="draw", out=tmp_path / "failing")
    text = fit_on_ranks(
        3,
        [*(common | own | dict(out=tmp_path / name) for name, own in runs.items()), common | failing],
        tmp_path,
        callback_fails=True,
    )
    for name, own in runs.items():
        alone, shared = gan_dist.fit(**common | own, out=tmp_path / f"{name}-alone"), tmp_path / name
        one, three = (
            [{k: v for k, v in line.items() if k.startswith(("eval", "test"))} for line in metrics(run)]
            for run in (alone, shared)
        )
        assert one == three and len(one[0]) >= 4 + 2 * ("test_data" in own)
        assert not differing(tensors(alone), tensors(shared))
        assert open_checkpoint(shared).record.score == {
            k: v for k, v in json.loads((shared / "scores.jsonl").read_text().splitlines()[-1]).items() if k != "step"
        }
    # Only rank 1 cannot draw, so it had a part of the score. The run goes on.
    assert "scoring failed: On rank 1: RuntimeError" in text and gan_dist.load(tmp_path / "failing").step == 4


def test_a_checkpoint_does_not_overtake_its_line_of_the_log(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr("gan_dist.job.callbacks.checkpoints._LOG_SECONDS", 60)
    before(monkeypatch, Log, "write", lambda *args: time.sleep(0.1))
    before(monkeypatch, checkpoint, "_write", lambda *args: logged.append([line["step"] for line in metrics(tmp_path)]))
    gan_dist.fit(**TINY, steps=2, log_every=1, checkpoint_every=1, eager=True, out=tmp_path)
    assert 1 in logged[0] and 2 in logged[1]
