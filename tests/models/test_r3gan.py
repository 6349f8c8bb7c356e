"""R3GAN against its paper, and its layers against their definitions."""

import math

import numpy as np
import pytest
import tensorflow as tf
from helpers import MODELS, ROOT, in_pass, job_for, settings_of, take_steps
from official import filtered

from gan_dist import nn
from gan_dist.models.r3gan import R3GAN
from gan_dist.protocol.building import build_model, completed


def published(preset, classes=0):
    return completed(R3GAN, settings_of("r3gan", preset=preset), classes, accelerated=False)


@pytest.mark.parametrize(
    ("preset", "classes", "counts"),
    [
        ("cifar", 10, [20_781_952, 21_280_512]),
        ("ffhq64", 0, [22_429_824, 22_381_440]),
        ("ffhq256", 0, [23_057_952, 23_009_568]),
    ],
)
def test_parameter_counts(preset, classes, counts):
    with tf.Graph().as_default():
        networks = build_model(R3GAN, published(preset, classes), classes).networks
    assert [sum(math.prod(v.shape) for v in network.weights) for network in networks.values()] == counts


def test_the_published_schedules():
    values = [R3GAN(published("cifar", 10), 10).scheduled_values(0, images) for images in (0, 10**7, 2 * 10**7, 10**9)]
    ends = {"r1": (0.05, 0.005), "r2": (0.05, 0.005), "ema_half_life": (0, 5e6), "ada_p": (0, 0.55)}
    for name in ("generator", "discriminator"):
        ends |= {f"{name}/learning_rate": (2e-4, 5e-5), f"{name}/beta_2": (0.9, 0.99)}
    assert values[0].keys() == ends.keys()
    for name, (first, last) in ends.items():
        assert [own[name] for own in values] == pytest.approx([first, (first + last) / 2, last, last])


def test_a_published_preset_runs_without_its_augmentation():
    job = job_for(**MODELS["r3gan"], preset="cifar", augment="none", eager=True)
    assert take_steps(job, 1)[0].finite and "ada_p" not in job.trainer.scheduled


def test_the_blocks_start_as_the_identity_at_fixups_scale():
    model = job_for(model="r3gan", image_size=16, most_width=64, base=1024, blocks=2, max_images=40).state.model
    kernels = {
        layer.name: layer.kernel.numpy() for layer in model.networks["generator"].layers if hasattr(layer, "kernel")
    }
    gain = math.sqrt(2 / 1.04) * 6**-0.25
    assert not kernels["level1_block1_narrow"].any() and kernels["level1_block1_mix"].shape == (3, 3, 16, 128)
    assert kernels["level1_block1_widen"].std() == pytest.approx(gain / 8, rel=0.05)
    assert kernels["level1_block1_mix"].std() == pytest.approx(gain / 12, rel=0.05)


def test_the_discriminator_has_both_penalties_at_every_step():
    job = job_for(**MODELS["r3gan"], eager=True)
    for report in take_steps(job, 2):
        d, g = (outcome.losses for outcome in report.outcomes)
        assert d["r1"] > 0 and d["r2"] > 0 and g.keys() == {"g"}


def by_group(layer, x):
    parts = zip(tf.split(x, layer.groups, -1), tf.split(layer.kernel.value, layer.groups, -1), strict=True)
    return tf.concat([tf.nn.conv2d(part, kernel, 1, "SAME") for part, kernel in parts], -1) + layer.bias.value


def spread(layer, x):
    return 4 * filtered(tf.nn.depth_to_space(tf.concat([x, 0 * x, 0 * x, 0 * x], axis=-1), 2), 2, 1)


@pytest.mark.parametrize(("count", "form"), [(1, "cpu"), (3, "cpu"), (3, "xla")])
@pytest.mark.parametrize(
    ("make", "plain"),
    [
        (lambda: nn.Conv(48, 3, groups=3), by_group),
        (lambda: nn.Conv(12, 5, groups=6), by_group),
        (nn.BlurUpsample, spread),
        (nn.BlurDownsample, lambda layer, x: filtered(x, 1, 1)[:, ::2, ::2]),
    ],
)
def test_a_layer_is_its_definition_up_to_second_derivatives(make, plain, count, form):
    layer, x = make(), tf.random.stateless_normal([count, 4, 6, 48], [0, 0])
    np.testing.assert_allclose(layer(x), plain(layer, x), atol=1e-5)

    def derivatives(function):
        sources = [x, *(weight.value for weight in layer.weights)]
        with in_pass(count, cpu_forms=form == "cpu"), tf.GradientTape() as outer:
            outer.watch(sources)
            with tf.GradientTape() as inner:
                inner.watch(sources)
                loss = tf.reduce_sum(tf.sin(y := function(layer, x)))
            first = inner.gradient(loss, sources)
            penalty = tf.add_n([tf.reduce_sum(gradient**2) for gradient in first])
        return [y, *first, *outer.gradient(penalty, sources)]

    ours = tf.function(lambda: derivatives(lambda layer, x: layer(x)), autograph=False, jit_compile=form == "xla")
    for found, expected in zip(ours(), derivatives(plain), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize("options", [dict(groups=5), dict(groups=2, stride=2)])
def test_groups_that_cannot_work_are_refused(options):
    with pytest.raises(ValueError, match="groups"):
        nn.Conv(8, 3, **options)(tf.zeros([1, 4, 4, 8]))


@pytest.mark.slow
def test_its_grouped_convolutions_export_to_onnx(tmp_path, command):
    run = ROOT / "tests/fixtures/release-3/r3gan/run"
    status, text = command("export", run, "--format", "onnx", "--out", tmp_path / "g.onnx")
    assert status == 0 and "it matches step 4" in text
