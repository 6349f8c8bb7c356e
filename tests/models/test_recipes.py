"""Details that follow the official code, and what a run from before they did is told."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from helpers import MODELS, ROOT, job_for, metrics, model_of, take_steps, tensors
from official import OFFICIAL

import gan_dist
from gan_dist.inference.compiled import CompiledModel
from gan_dist.inference.samples import generated_and_real
from gan_dist.inference.trained import open_trained
from gan_dist.protocol import registry
from gan_dist.protocol.variables import live_name, read

pytestmark = pytest.mark.usefixtures("no_report")
RELEASE = ROOT / "tests/fixtures/release-4"


def test_a_score_draws_noise_for_each_picture_from_its_seed():
    model = model_of(OFFICIAL / "stylegan2-32.pkl")
    z, labels = model.seeded_latents([0]), np.zeros(40, np.int32)
    model.seeded_latents = lambda seeds: tf.repeat(z, len(seeds), axis=0)
    compiled = CompiledModel(model)
    noisy, constant = compiled.generate_with_noise(range(40), labels), compiled.generate(z, labels[:1])
    assert len(np.unique(np.concatenate([noisy, constant]).round(3), axis=0)) == 41
    np.testing.assert_allclose(compiled.generate_with_noise(range(35, 38), labels[:3]), noisy[35:38], atol=1e-5)


@pytest.mark.parametrize(("name", "noise"), [("stylegan2", {"noise": "drawn"}), ("dcgan", {})])
def test_a_score_with_drawn_noise_is_a_protocol_of_its_own(name, noise):
    run = open_trained(RELEASE / name / "run")
    assert generated_and_real(run.compiled, run.training_data(), 4, seed=0)[0].origin == {"seed": 0} | noise


@pytest.mark.parametrize("name", ["stylegan2", "r3gan"])
def test_fine_tuning_keeps_the_average_with_its_whole_half_life(name):
    source = OFFICIAL / "stylegan2-32.pkl" if name == "stylegan2" else RELEASE / "r3gan/run"
    job = job_for(init_from=source, model=name, batch_size=4, ema_half_life=400, max_images=8, eager=True, **LAZY[name])
    before = read(job.state.averages)
    take_steps(job, 1)
    live, decay = read(job.state.weights), 0.5 ** (4 / 400)
    for key, found in read(job.state.averages).items():
        np.testing.assert_allclose(found, decay * before[key] + (1 - decay) * live[live_name(key)], 1e-5, 1e-7)


LAZY = {"stylegan2": dict(path_weight=0, augment="none", precision="float32"), "r3gan": dict(precision="float32")}


def test_r3gans_phases_draw_their_real_images_separately(tmp_path):
    seen = []

    class Watched(registry.find("r3gan")):
        def _forward(self, batch):
            seen.append(batch.images.numpy())
            return super()._forward(batch)

    job = job_for(Watched, **MODELS["r3gan"] | dict(model="class:Watched", eager=True))
    seen.clear()
    take_steps(job, 2)
    assert len(seen) == 4 and len(np.unique(np.concatenate(seen), axis=0)) == 32
    # As the official kimg, the count of images and the epochs go by the discriminator's.
    run = gan_dist.fit(**MODELS["r3gan"], epochs=0.4, eager=True, out=tmp_path)
    assert (metrics(run)[-1]["step"], metrics(run)[-1]["images"]) == (2, 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more", "change"),
    [
        ("r3gan", {}, "a real batch of its own"),
        ("stylegan2-tuned", {}, "no warm-up"),
        ("stylegan2", dict(eval_every=100), "scores draw noise"),
        ("dcgan", {}, None),
    ],
)
def test_a_stored_run_is_told_once_what_has_been_mended(tmp_path, capfd, name, more, change):
    run = shutil.copytree(RELEASE / name / "run", tmp_path / "run")
    gan_dist.fit(out=run, stop_at=5, eager=True, **more)
    first = capfd.readouterr().out
    assert change in first if change else "earlier release" not in first
    gan_dist.fit(out=run, dry_run=True)
    assert "earlier release" not in capfd.readouterr().out and tensors(run, 5)
