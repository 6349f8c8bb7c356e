"""A user's model: what it may do, the layers for what it may not, and its files."""

import dataclasses
import functools
import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODELS,
    ROOT,
    differing,
    finish,
    flags,
    in_pass,
    job_for,
    metrics,
    model_of,
    take_steps,
    tensors,
    write_images,
)
from keras import layers, ops

import gan_dist
from gan_dist import nn
from gan_dist.protocol.invariance import find_faults
from gan_dist.step.state import Kind

SMALL = dict(image_size=8, batch_size=8, group_size=2, latent_size=4, max_images=40, precision="float32")


def with_layers(*makers):
    class Own(gan_dist.AdversarialModel):
        def generator(self):
            return keras.Sequential([keras.Input([4]), nn.Dense(64), layers.Reshape([8, 8, 1])])

        def discriminator(self):
            x = images = keras.Input([8, 8, 1])
            x = nn.Conv(3, 3)(x)
            for number, make in enumerate(makers):
                x = make(name=f"suspect{number}")(x)
            return keras.Model(images, nn.Dense(1)(layers.Flatten()(x)))

    return Own


class Counting(keras.Layer):
    def __init__(self, variable, **kwargs):
        super().__init__(**kwargs)
        self.count = variable(0.0, trainable=False)

    def call(self, x):
        self.count.assign_add(ops.mean(x))
        return x


class Deviation(keras.Layer):
    def call(self, x):
        return ops.concatenate([x, ops.ones_like(x[..., :1]) * ops.mean(ops.std(x, axis=0))], axis=-1)


class QuietNoise(keras.Layer):
    def build(self, shape):
        self.strength = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        return x + self.strength * tf.random.normal(tf.shape(x))


FAULTY = {
    "BatchNormalization.*changes a variable.*nn.BatchNorm": layers.BatchNormalization,
    "Dropout.*draws randomness.*nn.Dropout": functools.partial(layers.Dropout, 0.3),
    "GaussianDropout.*draws randomness.*nn.Dropout": functools.partial(layers.GaussianDropout, 0.3),
    "AlphaDropout.*draws randomness.*nn.Dropout": functools.partial(layers.AlphaDropout, 0.3),
    "RandomFlip.*nn.random_flip": layers.RandomFlip,
    "SpectralNormalization.*spectral_norm=True": lambda name: layers.SpectralNormalization(layers.Dense(3), name=name),
    "Counting.*changes a variable.*nn.SharedState": functools.partial(Counting, keras.Variable),
    "Counting.*nn.SharedState": functools.partial(Counting, tf.Variable),
    "Deviation.*mixes samples.*nn.MinibatchDeviation": Deviation,
    "QuietNoise.*draws randomness.*nn.normal": QuietNoise,
}


@pytest.mark.parametrize("message", FAULTY)
def test_a_layer_that_depends_on_the_workers_is_named_and_bitwise_refuses_it(message):
    with pytest.raises(gan_dist.UsageError, match=f"^[^\n]*discriminator/suspect0 .{message}[^\n]*$"):
        job_for(with_layers(FAULTY[message]), **SMALL, bitwise=True)


def test_without_bitwise_each_gets_one_warning_and_the_model_runs(capfd):
    job = job_for(with_layers(*FAULTY.values(), nn.BatchNorm), **SMALL)
    assert take_steps(job, 1)[0].outcomes[0].finite
    warnings = capfd.readouterr().err.splitlines()
    assert sorted(line.split()[1] for line in warnings) == [f"discriminator/suspect{n}" for n in range(len(FAULTY))]


def test_harmless_layers_pass(capfd):
    harmless = [
        functools.partial(layers.BatchNormalization, trainable=False),
        functools.partial(layers.Dropout, 0.0),
        layers.LayerNormalization,
        nn.MinibatchDeviation,
        nn.BatchNorm,
        nn.Noise,
        functools.partial(nn.Dropout, 0.3),
    ]
    job_for(with_layers(*harmless), **SMALL, bitwise=True)
    assert not capfd.readouterr().err


def test_a_loss_that_mixes_samples_is_found():
    class Relativistic(with_layers()):
        def phases(self, stage):
            def losses(batch):
                logits = self.networks["discriminator"](batch.images)[:, 0]
                return {"d": ops.softplus(ops.mean(logits) - logits)}

            return [gan_dist.Phase(losses, {"d": "discriminator"})]

    with pytest.raises(gan_dist.UsageError, match="own code mixes samples"):
        job_for(Relativistic, **SMALL, bitwise=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [*MODELS.values(), MODELS["dcgan"] | dict(loss="dragan", design="mnist", augment="color,cutout", r1=1)]
)
def test_the_built_in_models_pass(settings):
    assert not find_faults(job_for(**settings).state.model)


def test_minibatch_deviation_is_that_of_the_group():
    x = np.random.default_rng(0).normal(size=(6, 2, 2, 3)).astype(np.float32)
    with in_pass(6, group_size=3):
        y = tf.function(nn.MinibatchDeviation(), autograph=False)(x).numpy()
    np.testing.assert_array_equal(y[..., :3], x)
    np.testing.assert_allclose(y[:, 1, 0, 3], x.reshape(2, 3, -1).std(axis=1).mean(axis=1).repeat(3), rtol=1e-5)


class Tracking(with_layers()):
    """It follows the mean of its real images, and judges them through a frozen filter."""

    strength = 1.0

    @functools.cached_property
    def frozen_networks(self):
        start = keras.initializers.Constant(self.strength)
        return {"filter": keras.Sequential([keras.Input([8, 8, 1]), layers.Dense(1, kernel_initializer=start)])}

    def build(self):
        super().build()
        self.state = {"brightness": nn.SharedState(initial=1, decay=0.75)}

    def phases(self, stage):
        def losses(batch):
            self.state["brightness"].update(ops.mean(batch.images, axis=(1, 2, 3)))
            return self._both_losses(
                dataclasses.replace(batch, domains=(self.frozen_networks["filter"](batch.images),))
            )

        return [gan_dist.Phase(losses, {"d": "discriminator", "g": "generator"})]


def test_shared_state_follows_the_mean_of_the_global_batch():
    job, expected = job_for(Tracking, **SMALL, micro_batch=6), 1.0
    for step in range(3):
        take_steps(job, 1)
        expected = 0.75 * expected + 0.25 * (job.feed.read(step)[0].images[0] / 127.5 - 1).mean()
    assert float(job.state.variables(Kind.SHARED)["state/brightness/value"]) == pytest.approx(expected, abs=1e-6)


def test_shared_state_is_saved_and_frozen_weights_are_only_recognised(tmp_path, monkeypatch):
    whole = gan_dist.fit(Tracking, **SMALL, steps=4, out=tmp_path / "whole")
    gan_dist.fit(Tracking, **SMALL, steps=4, stop_at=2, out=tmp_path / "paused")
    assert not differing(tensors(gan_dist.fit(Tracking, precision="float32", out=tmp_path / "paused")), tensors(whole))
    assert tensors(whole)["state/brightness/value"].shape == () and not any("filter" in name for name in tensors(whole))
    monkeypatch.setattr(Tracking, "strength", 2.0)
    with pytest.raises(gan_dist.UsageError, match="other frozen weights"):
        gan_dist.fit(Tracking, steps=5, out=whole)


def test_a_setting_is_one_declaration(tmp_path):
    class Tuned(with_layers()):
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class Settings(gan_dist.AdversarialSettings):
            log_every: int = 7
            loudness: float = gan_dist.setting(0.5, most=1, adjustable=True)
            shape: int = 1

    run = gan_dist.fit(Tuned, **SMALL, steps=0, out=tmp_path)
    assert (
        gan_dist.load(gan_dist.fit(Tuned, loudness=1, log_every=1, steps=1, out=run), model=Tuned).settings.loudness
        == 1
    )
    for change, message in ((dict(loudness=2), "at most 1"), (dict(shape=2), "--shape is 1, not 2")):
        with pytest.raises(gan_dist.UsageError, match=message):
            gan_dist.fit(Tuned, **change, out=run)


def test_a_users_file_is_kept_with_the_run_and_may_not_change(tmp_path, refused):
    file = tmp_path / "my_gan.py"
    shutil.copy(ROOT / "examples/my_gan.py", file)
    run = gan_dist.fit(file, hidden=8, steps=1, max_images=9, out=tmp_path / "run")
    file.write_text(file.read_text().replace("5e-4", "1e-4"))
    assert "has changed" in refused("train", "--model", file, "--steps", 2, "--out", run)
    file.unlink()
    assert gan_dist.load(gan_dist.fit(steps=2, out=run)).generate(2).shape == (2, 28, 28, 1)


@pytest.mark.slow
def test_a_run_opens_from_anywhere_with_the_modules_that_its_model_imports(tmp_path):
    project, elsewhere, run = tmp_path / "project", tmp_path / "elsewhere", tmp_path / "run"
    source = (ROOT / "examples/my_gan.py").read_text().replace("keras.Input([32])", "keras.Input([A + B])")
    files = {
        project / "nets/mine.py": source.replace(
            "import keras\n", "import keras\nfrom nets.blocks import A\nfrom near import B\n"
        ),
        project / "nets/blocks.py": "from .sizes import A",
        project / "nets/sizes.py": "A = 3",
        project / "nets/near.py": "B = 2",
        elsewhere / "near.py": "raise ImportError('a stranger')",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    settings = flags(model="nets/mine.py", hidden=8, steps=1, max_images=9, out=run)
    finish([sys.executable, "-m", "gan_dist.train", *settings], tmp_path, cwd=project)
    shutil.rmtree(project)
    finish([sys.executable, "-m", "gan_dist.train", "--steps", 2, "--out", run], tmp_path, cwd=elsewhere)
    assert "of step 2" in finish([sys.executable, "-m", "gan_dist.generate", run], tmp_path, cwd=elsewhere)
    assert model_of(run).latent_size == 5 and "near" not in sys.modules


def test_the_super_resolution_example_gets_its_samples_and_scores(tmp_path, capfd):
    data = write_images(tmp_path / "photos", [f"{row}.png" for row in range(8)], (32, 32))
    small = dict(image_size=16, batch_size=4, steps=1, eager=True, eval_every=1, eval_count=8)
    run = gan_dist.fit(ROOT / "examples/super_resolution.py", data_a=data, data_b=data, **small, out=tmp_path / "run")
    assert "failed" not in capfd.readouterr().err and (run / "samples/step-00000001.png").exists()
    assert "eval/pairs/psnr" in metrics(run)[-1]
