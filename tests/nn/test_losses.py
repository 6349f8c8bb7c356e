import numpy as np
import pytest
import tensorflow as tf
from helpers import TINY, in_pass, job_for, slots, take_steps, vector

from gan_dist import Batch, nn
from gan_dist.nn.losses import LOSSES

RANDOM = np.random.default_rng(0)
R, F = RANDOM.normal(size=(2, 9)).astype(np.float32) * 2
REAL, FAKE = RANDOM.uniform(-1, 1, (2, 4, 2, 2, 1)).astype(np.float32)


def softplus(x):
    return np.log1p(np.exp(x))


FORMULAS = {
    "gan": (softplus(-R) + softplus(F), softplus(-F)),
    "lsgan": ((R - 1) ** 2 + F**2, (F - 1) ** 2),
    "hinge": (np.maximum(0, 1 - R) + np.maximum(0, 1 + F), -F),
    "wgan-gp": (F - R, -F),
    "wgan-lp": (F - R, -F),
    "dragan": (softplus(-R) + softplus(F), softplus(-F)),
    "rpgan": (softplus(F - R), softplus(R - F)),
}


def slopes(critic, images, step=1e-2):
    """The norm of each image's gradient, by central differences."""
    units = np.eye(images[0].size, dtype=np.float32).reshape(-1, *images.shape[1:]) * step
    return np.linalg.norm([(critic(images + unit) - critic(images - unit)) / (2 * step) for unit in units], axis=0)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_its_formula(name):
    np.testing.assert_allclose([LOSSES[name].d(R, F), LOSSES[name].g(R, F)], FORMULAS[name], atol=1e-5)


@pytest.mark.parametrize("name", ["wgan-gp", "wgan-lp", "dragan"])
def test_a_penalty_matches_finite_differences(name):
    def critic(images):
        return tf.reduce_sum(tf.sin(1.3 * images) ** 2 * 0.55, (1, 2, 3))

    with in_pass(4, group_size=2):
        penalty = LOSSES[name].penalty(critic, tf.constant(REAL), tf.constant(FAKE))
    with in_pass(4, group_size=2):
        first, second = nn.uniform([1, 1, 1]).numpy(), nn.uniform([2, 2, 1]).numpy()
    deviation = REAL.reshape(2, -1).std(1).repeat(2)[:, None, None, None]
    near = np.clip(REAL + (2 * first - 1) * 0.5 * deviation * second, -1, 1)
    excess = slopes(critic, near if name == "dragan" else REAL + first * (FAKE - REAL)) - 1
    assert excess.min() < 0 < excess.max()
    np.testing.assert_allclose(penalty, (np.maximum(excess, 0) if name == "wgan-lp" else excess) ** 2, atol=1e-3)


def test_r1_and_r2_match_finite_differences_and_lazy_ones_weigh_more():
    model = job_for(**TINY, r1=3, r2=5, lazy_every=4, spectral_norm=True, depth=1).state.model
    assert not any(isinstance(layer, nn.BatchNorm) for layer in model.networks["discriminator"].layers)
    batch = Batch((tf.constant(RANDOM.uniform(-1, 1, (2, 16, 16, 1)), tf.float32),), tf.zeros(2, tf.int32), 0.0)
    main, lazy = model.phases(0)
    with in_pass(2, 2):
        losses = lazy.losses(batch)
    with in_pass(2, 2):
        fakes = model._fakes(batch).numpy()
    critic = tf.function(lambda images: model.critic(images, batch.labels), autograph=False)
    r1, r2 = (gamma / 2 * slopes(critic, x, 1e-3) ** 2 for gamma, x in ((3, batch.images.numpy()), (5, fakes)))
    np.testing.assert_allclose([losses["r1"], losses["r2"], losses["lazy"]], [r1, r2, 4 * (r1 + r2)], rtol=0.03)
    with in_pass(2, 2):
        assert lazy.every == 4 and set(main.losses(batch)) == {"d", "g"}


@pytest.mark.slow
def test_penalties_stay_right_in_mixed_precision():
    results = {}
    for precision in ("float32", "bfloat16", "float16"):
        job = job_for(**TINY | dict(precision=precision, loss="wgan-gp", r1=1e3, lr_g=0, lr_d=0, beta1=0))
        if job.state.loss_scale:
            job.state.loss_scale.value.assign(1024.0)
        (outcome,) = take_steps(job, 1)[0].outcomes
        gradient = vector(slots(job, optimizer="discriminator"))
        results[precision] = (outcome.losses["penalty"], outcome.losses["r1"], gradient)
    for precision in ("bfloat16", "float16"):
        for narrow, wide in zip(results[precision], results["float32"], strict=True):
            assert np.linalg.norm(narrow - wide) < 0.05 * np.linalg.norm(wide)
