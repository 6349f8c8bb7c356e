"""Each thing that a step does besides the update, against a formula."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import MODELS, PROGRAMS, TINY, in_pass, job_for, slots, take_steps, vector

import gan_dist
from gan_dist.data.sources.arrays.named import SAMPLE
from gan_dist.protocol import registry
from gan_dist.protocol.model import Batch


def test_a_step_moves_the_singular_vector_by_one_round_of_power_iteration():
    job = job_for(**TINY, spectral_norm=True, lr_d=0.05)
    layer = job.state.model.networks["discriminator"].get_layer("down1")
    before = layer.vector.numpy()
    take_steps(job, 1)
    matrix = layer.kernel.numpy().reshape(-1, layer.units)
    expected = before @ matrix.T @ matrix
    expected /= np.linalg.norm(expected)
    np.testing.assert_allclose(layer.vector, expected, atol=1e-5)
    assert np.abs(expected - before).max() > 1e-2


def test_a_step_commits_the_mean_of_the_groups_statistics():
    class Spy(registry.find("dcgan")):
        def latents(self):
            self.z = [*self.z, super().latents()]
            return self.z[-1]

        z = ()

    job = job_for(Spy, **TINY, eager=True, micro_batch=6, lr_g=0)
    take_steps(job, 1)
    generator = job.state.model.networks["generator"]
    norm = generator.get_layer("project_norm")
    groups = (
        generator.get_layer("project")(np.concatenate(job.state.model.z)).numpy().reshape(4, -1, norm.gamma.shape[0])
    )
    np.testing.assert_allclose(norm.moving_mean, 0.1 * groups.mean(axis=(0, 1)), atol=1e-7)
    np.testing.assert_allclose(norm.moving_variance, 0.9 + 0.1 * groups.var(axis=1).mean(axis=0), atol=1e-6)


@pytest.mark.parametrize(("flip", "least", "most"), [(False, 0, 0), (True, 20, 44)])
def test_a_phase_sees_the_real_images_from_minus_1_to_1_and_flip_mirrors_half(flip, least, most):
    class Spy(registry.find("dcgan")):
        def _both_losses(self, batch):
            self.seen = batch.images.numpy()
            return super()._both_losses(batch)

    job = job_for(Spy, **TINY | dict(batch_size=64, flip=flip, eager=True))
    take_steps(job, 1)
    seen, real = job.state.model.seen, job.feed.read(0)[0].images[0] / 127.5 - 1
    same, mirrored = (np.abs(seen - x).max(axis=(1, 2, 3)) < 1e-6 for x in (real, real[:, :, ::-1]))
    assert (same ^ mirrored).all() and least <= mirrored.sum() <= most


def test_the_gradient_and_the_logged_loss_are_those_of_the_mean_over_the_batch():
    class Plain(registry.find("dcgan")):
        def latents(self):
            return tf.sin(tf.reshape(tf.range(64.0), [8, 8]))

    job = job_for(Plain, **TINY | dict(batch_size=8, group_size=8, beta1=0))
    model, reals = job.state.model, job.feed.read(0)[0]
    with in_pass(8, 8), tf.GradientTape(persistent=True) as tape:
        losses = model.phases(0)[0].losses(Batch((tf.constant(reals.images[0] / 127.5 - 1, tf.float32),), None, 0))
        means = {name: tf.reduce_mean(loss) for name, loss in losses.items()}
    expected = {
        name.removeprefix("network/"): tape.gradient(means[network[0]], variable).numpy()
        for network, trained in job.state.trained.items()
        for name, variable in trained.items()
    }
    (outcome,) = take_steps(job, 1)[0].outcomes
    assert outcome.losses == pytest.approx({name: float(mean) for name, mean in means.items()}, rel=1e-5)
    assert np.linalg.norm(vector(slots(job)) - vector(expected)) < 1e-3 * np.linalg.norm(vector(expected))


@pytest.mark.slow
def test_the_dcgan_learns_the_clothes(tmp_path):
    run = gan_dist.fit(width=16, batch_size=32, steps=1000, precision="float32", sample_every=0, out=tmp_path)
    real = np.load(SAMPLE)["images"].reshape(-1, 784)[:2000] / np.float32(255)
    fake = gan_dist.load(run).generate(200).reshape(-1, 784) / np.float32(255)
    distances = np.sqrt((fake**2).sum(axis=1)[:, None] + (real**2).sum(axis=1) - 2 * fake @ real.T)
    to_mean = np.linalg.norm(real - real.mean(axis=0), axis=1).mean()
    assert distances.min(axis=1).mean() < 0.75 * to_mean  # each is near some real image
    assert distances.min(axis=0).mean() < 0.75 * to_mean  # and each real image is near one of them
    assert len(set(np.load(SAMPLE)["labels"][distances.argmin(axis=1)])) >= 7


def first_losses(**settings):
    return take_steps(job_for(**TINY | settings, eager=True), 1)[0].outcomes[0].losses


def test_the_seed_decides_the_draws_of_a_step():
    class Drawing(registry.find("dcgan")):
        def _both_losses(self, batch):
            return super()._both_losses(batch) | {"z": self.latents()[:, 0]}

    draws = [
        take_steps(job_for(Drawing, **TINY, seed=seed, eager=True), 1)[0].outcomes[0].losses["z"] for seed in (0, 0, 1)
    ]
    assert draws[0] == draws[1] != draws[2]


def test_the_penalty_has_its_weight_and_is_part_of_the_loss():
    one, five = (first_losses(loss="wgan-gp", penalty_weight=weight) for weight in (1, 5))
    assert five["penalty"] == pytest.approx(5 * one["penalty"])
    assert five["d"] - one["d"] == pytest.approx(4 * one["penalty"], rel=1e-4)


def test_the_discriminator_sees_real_and_generated_images_augmented():
    class Spy(registry.find("dcgan")):
        seen = ()

        def discriminator_inputs(self, images):
            self.seen = [*self.seen, images.numpy()]
            return images

    job = job_for(Spy, **TINY, augment="cutout", eager=True)
    take_steps(job, 1)
    holes = (np.concatenate(job.state.model.seen) == 0).sum(axis=(1, 2, 3))
    assert len(holes) == 16 and holes.min() >= 16


def test_generated_images_have_the_labels_of_the_real_ones():
    model = job_for(**MODELS["biggan"]).state.model
    labels = tf.constant([3, 7])
    with in_pass(2, 2):
        fakes = model._fakes(Batch((), labels, 0))
    with in_pass(2, 2):
        np.testing.assert_array_equal(fakes, model.networks["generator"]([model.latents(), labels]))


def test_a_lazy_phase_runs_at_the_steps_that_its_interval_divides():
    reports = take_steps(job_for(**TINY, r1=1, lazy_every=3, eager=True), 4)
    assert [len(report.outcomes) for report in reports] == [2, 1, 1, 2]


def test_only_bad_steps_in_a_row_end_a_run():
    job = job_for(
        model=PROGRAMS / "faulty_gan.py", fault="nan", culprit=0, fault_from=0, fault_steps=4, precision="float32"
    )
    for _ in range(2):
        job.state.model.calls = 0
        assert [report.outcomes[0].finite for report in take_steps(job, 5)] == [False] * 4 + [True]
