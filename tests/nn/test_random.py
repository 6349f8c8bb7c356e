import numpy as np
import pytest
import tensorflow as tf
from helpers import TINY, in_pass, job_for, take_steps
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import gan_dist
from gan_dist import hashing, nn
from gan_dist.nn import augment, random
from gan_dist.protocol import registry

IMAGES = tf.constant(np.random.default_rng(0).uniform(-1, 1, (8, 16, 16, 3)), tf.float32)


def draws(images):
    changed = nn.diff_augment(nn.random_flip(images), ["color", "translation", "cutout"])
    return nn.normal([5]), nn.uniform([3]), nn.Dropout(0.3)(images), nn.random_crop(images, 12), changed


def test_the_hash_is_splitmix64():
    assert hashing.words(1234567, 2).tolist() == [6457827717110365317, 3203168211198807973]
    counters = np.uint64(1234567) + np.arange(1, 3, dtype=np.uint64) * np.uint64(hashing.GOLDEN)
    np.testing.assert_array_equal(random._mix(tf.constant(counters)), hashing.words(1234567, 2))


@given(st.integers(0, 7), st.integers(1, 8), st.integers(0, 2**64 - 1))
def test_a_draw_belongs_to_its_position(first, size, key):
    size = min(size, 8 - first)
    with in_pass(8, key=key):
        whole = draws(IMAGES)
    with in_pass(size, first=first, key=key):
        for part, everything in zip(draws(IMAGES[first : first + size]), whole, strict=True):
            np.testing.assert_allclose(part, everything[first : first + size], atol=1e-5)


def test_xla_draws_the_same():
    def run():
        with in_pass(8):
            return draws(IMAGES)

    for compiled, plain in zip(tf.function(run, jit_compile=True, autograph=False)(), run(), strict=True):
        np.testing.assert_allclose(compiled, plain, atol=1e-4)


def test_the_distributions_are_right():
    with in_pass(200):
        normal, cut, unit = nn.normal([200]).numpy(), nn.normal([200], 2).numpy(), nn.uniform([200]).numpy()
        dropped = nn.Dropout(0.3)(tf.ones([400, 200])).numpy()
    for values, law in ((normal, stats.norm), (cut, stats.truncnorm(-2, 2)), (unit, stats.uniform)):
        assert stats.kstest(values.ravel(), law.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(normal[:-1].ravel(), normal[1:].ravel())[0, 1]) < 0.02
    assert (dropped == 0).mean() == pytest.approx(0.3, abs=0.01) and dropped.mean() == pytest.approx(1, abs=0.01)
    assert len(np.unique(dropped, axis=0)) == 400


def test_in_training_no_latent_repeats_and_augmentation_differs_between_epochs():
    latents, crops = [], []

    class Spy(registry.find("dcgan")):
        def latents(self):
            latents.append(super().latents())
            return latents[-1]

        def phases(self, stage):
            def losses(batch):
                crops.extend(nn.random_crop(batch.images, 8).numpy())
                return self._g_losses(batch)

            return [*super().phases(stage), gan_dist.Phase(losses, {"g": "generator"})]

    job = job_for(Spy, **TINY | dict(max_images=1, n_critic=2, eager=True, micro_batch=4))
    latents.clear(), crops.clear()
    take_steps(job, 3)
    assert len(np.unique(np.concatenate(latents), axis=0)) == 3 * 4 * 8
    assert len(np.unique(crops, axis=0)) > 15  # of one image, in 24 epochs


def test_augmentations_do_what_they_say_and_pass_gradients():
    ones = tf.ones([64, 16, 16, 1])
    with in_pass(64), tf.GradientTape() as tape:
        tape.watch(ones)
        shifted, cut = augment.translation(ones), augment.cutout(ones)
    assert set(np.sum(shifted, (1, 2, 3))) == {a * b for a in (14, 15, 16) for b in (14, 15, 16)}
    holes = 256 - np.sum(cut, (1, 2, 3))
    assert holes.max() == 64 and holes.min() >= 16
    np.testing.assert_array_equal(tape.gradient(cut, ones), cut)
