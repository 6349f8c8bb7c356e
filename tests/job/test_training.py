"""One process: the run folder, resuming, and what is logged."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    PROGRAMS,
    TINY,
    differing,
    flags,
    job_for,
    metrics,
    model_of,
    slots,
    take_steps,
    tensors,
    vector,
    write_images,
)
from PIL import Image

import gan_dist
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.errors import Failure
from gan_dist.job.callbacks.meter import Meter
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.folder import RunFolder
from gan_dist.settings.files import read_config
from gan_dist.step.loss_scale import LossScale
from gan_dist.step.schedule import Schedule
from gan_dist.step.summing import FixedPointSum

RUN = TINY | dict(steps=20, log_every=2, sample_every=8, checkpoint_every=4, design="mnist")
FAULTY = dict(model=PROGRAMS / "faulty_gan.py", culprit=0, precision="float32")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return gan_dist.fit(**RUN, out=tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def copy(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken, tmp_path / "run"))


def test_the_run_folder_is_the_contracts(unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, lines = RunFolder(unbroken), metrics(unbroken)
    assert (list(folder.checkpoints()), list(folder.samples())) == ([12, 16, 20], [8, 16, 20])
    assert Image.open(unbroken / "progress.gif").n_frames == 3 and (unbroken / "report.html").exists()
    assert {name.split("/")[0] for name in tensors(unbroken)} == {"network", "ema", "optimizer", "state"}
    assert [(line["step"], line["images"]) for line in lines] == [(step, 8 * step) for step in range(2, 21, 2)]
    assert set(lines[0]) == {"step", "images", "seconds", "images_per_second", "loss/d", "loss/g"}
    board = EventAccumulator(str(unbroken / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss/d")] == pytest.approx([line["loss/d"] for line in lines])
    assert len(board.Images("samples")) == 3


def test_a_paused_run_equals_an_unbroken_one(unbroken, tmp_path):
    gan_dist.fit(**RUN, stop_at=10, out=tmp_path)
    assert metrics(tmp_path)[-1]["step"] == 10
    gan_dist.fit(**RUN, out=tmp_path)
    assert not differing(tensors(tmp_path), tensors(unbroken))
    assert [line["step"] for line in metrics(tmp_path)] == list(range(2, 21, 2))
    assert np.all(np.diff([line["seconds"] for line in metrics(tmp_path)]) > 0)


def test_the_stored_settings_repeat_the_run_and_evaluating_changes_nothing(unbroken, tmp_path):
    held_out = write_images(tmp_path / "held out", ["a.png", "b.png"])
    options = dict(
        eval_every=4, eval_count=32, test_data=held_out, keep_checkpoints=1, checkpoint_every=0, profile=True
    )
    run = gan_dist.fit(config=unbroken / "config.toml", out=tmp_path / "run", **options)
    assert not differing(tensors(run), tensors(unbroken))
    scores = {line["step"]: line["eval/builtin/fd"] for line in metrics(run) if "eval/builtin/fd" in line}
    best = min(scores, key=scores.get)
    assert list(scores) == [4, 8, 12, 16, 20] and set(RunFolder(run).checkpoints()) == {best, 20}
    assert gan_dist.load(run, checkpoint="best").step == best
    assert {"test_loss/d", "test_loss/g", "profile/input", "profile/exchange"} < set(metrics(run)[0])


def test_the_best_checkpoint_is_not_pruned(tmp_path):
    folder = RunFolder(tmp_path)
    for step, distance in enumerate([5, 1, 4, 3]):
        folder.save(checkpoint.Record(step, {}, score={"fd": distance, "protocol": {}}), {"x": np.zeros(1)})
        folder.prune(keep=1, before=step)
    assert (list(folder.checkpoints()), folder.best()) == ([1, 3], 1)


@pytest.mark.parametrize("damage", ["truncated", "flipped tensor", "flipped metadata"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(unbroken, copy, command, damage):
    newest = RunFolder(copy).checkpoint_path(20)
    data = newest.read_bytes()
    flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    newest.write_bytes({"truncated": data[:-9], "flipped tensor": flipped}.get(damage, data.replace(b'"20"', b'"21"')))
    newest.with_name(f".{'0' * 32}.partial").write_bytes(data[:99])
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2')
    status, text = command("train", "--out", copy, "--precision", "float32")
    assert status == 0 and "is damaged" in text and "resuming at 16" in text
    assert not differing(tensors(copy), tensors(unbroken)) and not list(copy.rglob("*.partial"))
    assert [line["step"] for line in metrics(copy)] == list(range(2, 21, 2))


@pytest.mark.parametrize(
    "change",
    [dict(seed=1), dict(batch_size=16), dict(group_size=4), dict(width=8), dict(model="biggan"), dict(steps=5)],
)
def test_a_contradiction_of_the_run_is_refused(copy, refused, change):
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    assert "new --out" in refused("train", *flags(**change, out=copy))
    assert before == {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}


def test_other_data_other_jobs_and_other_peoples_files_are_refused(copy, tmp_path, refused):
    assert "other data" in refused("train", "--data", write_images(tmp_path / "data", ["a.png"]), "--out", copy)
    holder = RunFolder(copy)
    holder.lock()
    assert "Another job" in refused("train", "--steps", 30, "--out", copy)
    holder.unlock()
    shutil.rmtree(copy / "checkpoints")
    assert "no checkpoint to resume" in refused("train", "--out", copy)
    (tmp_path / "model.py").write_text("mine = 1")
    assert "copy of the model" in refused("train", *flags(**FAULTY, out=tmp_path))
    (tmp_path / "config.toml").write_text("mine = 1")
    assert "would overwrite" in refused("train", "--out", tmp_path)


def test_a_newer_decoder_does_not_strand_a_run(copy, tmp_path, monkeypatch):
    monkeypatch.setenv("GAN_DIST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "gan_dist.data.images.crop.fit",
        lambda one, rule, shape, *more: (one.holding(one.image.resize(shape, 0)), shape[0]),
    )
    before = checkpoint.peek(RunFolder(copy).checkpoint_path(20))
    after = checkpoint.peek(RunFolder(gan_dist.fit(steps=21, out=copy)).checkpoint_path(21))
    assert after.data_fingerprint != before.data_fingerprint


def test_a_finished_run_rests_until_it_is_lengthened(copy, command):
    assert "already at step 20" in command("train", "--out", copy)[1]
    assert command("train", "--out", copy, "--epochs", 5, "--micro-batch", 2, "--precision", "bfloat16")[0] == 0
    assert (gan_dist.load(copy).step, read_config(copy / "config.toml")["steps"]) == (25, 25)


def test_a_run_starts_from_anothers_weights(unbroken, tmp_path):
    run = gan_dist.fit(**RUN | dict(steps=0, seed=5, init_from=unbroken, out=tmp_path / "tuned"))
    assert not differing(tensors(run, prefix="network"), tensors(unbroken, prefix="network"))
    assert tensors(run)["optimizer/generator/iteration"] == 0 and [line["step"] for line in metrics(run)] == [0]


def test_the_clock_saves_and_pauses(tmp_path):
    timed = dict(minutes=0.05, checkpoint_every=0, checkpoint_minutes=0.005)
    run = gan_dist.fit(**FAULTY, **timed, steps=10**6, eager=True, out=tmp_path)
    assert len(RunFolder(run).checkpoints()) > 1 and metrics(run)[-1]["step"] == gan_dist.load(run).step < 10**6
    assert read_config(run / "config.toml")["steps"] == 10**6


def test_raising_the_length_stretches_what_is_left():
    stretched = Schedule(100).continued(60, 160)
    assert [stretched.position(step) for step in (60, 110, 160)] == pytest.approx([0.6, 0.8, 1])
    again = Schedule(100).continued(100, 400)
    assert (again.position(100), again.progress(100)) == (0.25, 1)


@pytest.mark.parametrize("setting", [dict(ema_half_life=4), dict(ema_decay=0.25)])
def test_the_average_has_its_closed_form(setting):
    job, history = job_for(**FAULTY, **setting), []
    name = "/generator/dense/kernel"
    for step in range(13):
        take_steps(job, min(step, 1))
        history.append(job.state.weights["network" + name].numpy().astype(float))
    decays = np.array([0, *(min(0.25, 0.5 ** (20 / step)) for step in range(1, 13))])
    weights = [(1 - decays[step]) * decays[step + 1 :].prod() for step in range(13)]
    np.testing.assert_allclose(job.state.averages["ema" + name], np.tensordot(weights, history, 1), atol=2e-7)


def test_the_average_has_batch_norm_statistics_of_its_own(unbroken):
    run = gan_dist.load(unbroken)
    generator = run.networks["generator"]
    before_norm = generator.get_layer("project")(model_of(unbroken).seeded_latents(range(4000))).numpy()
    stored = generator.get_layer("project_norm").moving_variance.numpy()
    assert np.mean(stored) == pytest.approx(before_norm.var(axis=0).mean() / 2, rel=0.3)  # groups of 2 see half


def test_float16_skips_overflows_and_saves_its_scale(tmp_path):
    options = dict(model=PROGRAMS / "faulty_gan.py", precision="float16", loss="lsgan", batch_size=2, group_size=2)
    whole = tensors(gan_dist.fit(**options, steps=12, out=tmp_path / "whole"))
    assert whole["state/loss_scale"] == 2.0 ** (15 - 12 + whole["optimizer/generator/iteration"]) < 2**15
    gan_dist.fit(**options, steps=12, stop_at=6, out=tmp_path / "paused")
    assert not differing(tensors(gan_dist.fit(**options, out=tmp_path / "paused")), whole)
    scale = LossScale()
    scale.streak.assign(LossScale.GROWTH_INTERVAL - 1)
    scale.update(True)
    assert (scale.value.numpy(), scale.streak.numpy()) == (2**16, 0)


@pytest.mark.slow
@pytest.mark.parametrize("model", [dict(design="mnist"), dict(loss="wgan-gp", augment="color,translation,cutout")])
def test_xla_and_eager_give_the_compiled_gradient(monkeypatch, model):
    def gradient(**options):
        job = job_for(**TINY, **model, **options)
        take_steps(job, 1)
        return vector(slots(job))

    plain, eager = gradient(), gradient(eager=True)
    monkeypatch.setattr(Cluster, "accelerated", True)
    for other in (eager, gradient()):
        assert np.linalg.norm(other - plain) < 1e-3 * np.linalg.norm(plain)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e9, -1e9])
def test_fixed_point_never_hides_a_bad_value(xla, bad):
    fixed = FixedPointSum(parts=4)
    encode = tf.function(lambda values: fixed.sealed(fixed.encode([values]))[0], jit_compile=xla)
    good = encode(tf.constant([1e-9, 3.0, 1.0]))
    (total,), finite = fixed.decode([good + good])
    assert finite and total[:3].numpy() == pytest.approx([2e-9, 6, 2], rel=1e-2)
    (total,), finite = fixed.decode([good + encode(tf.constant([0.0, bad, 1.0]))])
    assert not finite and total[2] == 2


def test_the_noise_scale_is_that_of_a_known_gradient():
    class Known(gan_dist.Model):
        """Each sample's gradient is 1 + 3 z in every coordinate, so the noise scale is 9."""

        averaged = ()

        def build(self):
            self.networks = {"w": keras.Sequential([keras.Input([50]), keras.layers.Dense(1, use_bias=False)])}
            self.optimizers = {"w": gan_dist.Optimizer(keras.optimizers.SGD(0.0), ["w"])}

        def phases(self, stage):
            return [
                gan_dist.Phase(lambda batch: {"w": self.networks["w"](1 + 3 * gan_dist.nn.normal([50]))}, {"w": "w"})
            ]

    job = job_for(Known, batch_size=20, group_size=4, noise_scale=True, max_images=9, precision="float32")
    meter = Meter(job)
    meter.on_start()
    meter.on_step(150, take_steps(job, 150))
    assert meter.line(150)["noise_scale/w"] == pytest.approx(9, rel=0.1)


def test_checkpoints_keep_strided_arrays_and_refuse_nan_and_the_future(tmp_path, monkeypatch):
    path, strided = tmp_path / "a.safetensors", np.arange(6.0).reshape(2, 3).T
    checkpoint.save(path, checkpoint.Record(1, {}), {"x": strided})
    with pytest.raises(Failure, match="not finite"):
        checkpoint.save(path, checkpoint.Record(2, {}), {"x": strided * np.nan})
    np.testing.assert_array_equal(checkpoint.load(path).tensors["x"], strided)
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 0)
    with pytest.raises(gan_dist.UsageError, match="newer gan_dist"):
        checkpoint.load(path)
