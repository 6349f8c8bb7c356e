"""StyleGAN2's layers against their plain definitions, its presets, and adaptive augmentation."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODELS, TINY, in_pass, iterations, job_for, metrics, settings_of, take_steps, tensors
from official import filtered
from PIL import Image

import gan_dist
from gan_dist import nn
from gan_dist.nn import ada, wavelet
from gan_dist.protocol import registry
from gan_dist.protocol.building import build_model, completed

SMALL = MODELS["stylegan2"] | dict(eager=True)


def draw(seed, *shape):
    return tf.constant(np.random.default_rng(seed).normal(size=shape), tf.float32)


def plain_modulated(layer, x, scales):
    """A kernel for each sample."""
    results = []
    for sample, own in zip(tf.unstack(x), tf.unstack(scales), strict=True):
        kernel = layer.kernel.value / math.sqrt(math.prod(layer.kernel.shape[:3])) * own[:, None]
        if layer.demodulate:
            kernel *= tf.math.rsqrt(tf.reduce_sum(kernel**2, axis=(0, 1, 2)) + 1e-8)
        if layer.up:
            shape = [1, 2 * x.shape[1] + 1, 2 * x.shape[2] + 1, layer.filters]
            spread = tf.nn.conv2d_transpose(sample[None], tf.transpose(kernel, [0, 1, 3, 2]), shape, 2, "VALID")
            results.append(4 * filtered(spread, 1, 1))
        else:
            results.append(tf.nn.conv2d(sample[None], kernel, 1, "SAME"))
    return layer.gain * (tf.concat(results, axis=0) + layer.bias.value)


def plain_blur_conv(layer, x, scales):
    x = filtered(x, 2, 2) if layer.size == 3 else filtered(x, 1, 1)[:, ::2, ::2]
    kernel = layer.kernel.value / math.sqrt(math.prod(layer.kernel.shape[:3]))
    return layer.gain * (tf.nn.conv2d(x, kernel, 2 if layer.size == 3 else 1, "VALID") + layer.bias.value)


def plain_upsample(layer, x, scales):
    spread = tf.nn.depth_to_space(tf.concat([x, 0 * x, 0 * x, 0 * x], axis=-1), 2)
    return 4 * filtered(spread, 2, 1)


@pytest.mark.parametrize("cpu_forms", [False, True])
@pytest.mark.parametrize("channels", [3, 6])
@pytest.mark.parametrize(
    ("make", "plain"),
    [
        (lambda: nn.ModulatedConv(5, 3, gain=1.4), plain_modulated),
        (lambda: nn.ModulatedConv(5, 3, up=True), plain_modulated),
        (lambda: nn.ModulatedConv(3, 1, demodulate=False, gain=2.0), plain_modulated),
        (lambda: nn.BlurConv(5, 3, equalized=1.0, gain=1.4), plain_blur_conv),
        (lambda: nn.BlurConv(128, 1, equalized=1.0, gain=0.7), plain_blur_conv),
        (nn.BlurUpsample, plain_upsample),
    ],
)
def test_a_layer_is_its_definition_up_to_second_derivatives(make, plain, channels, cpu_forms):
    layer, x, scales = make(), draw(0, 2, 4, 6, channels), 1 + draw(1, 2, channels) / 2

    def ours(layer, x, scales):
        return layer([x, scales] if isinstance(layer, nn.ModulatedConv) else x)

    ours(layer, x, scales)
    for weight in layer.weights:
        weight.assign(draw(2, *weight.shape))

    def derivatives(function):
        sources = [x, scales, *(weight.value for weight in layer.weights)]
        with in_pass(2, cpu_forms=cpu_forms), tf.GradientTape() as outer:
            outer.watch(sources)
            with tf.GradientTape() as inner:
                inner.watch(sources)
                y = function(layer, x, scales)
                loss = tf.reduce_sum(tf.sin(y))
            first = inner.gradient(loss, sources, unconnected_gradients="zero")
            penalty = tf.reduce_sum(first[0] ** 2) + tf.reduce_sum(first[1] ** 2)
        return [y, *first, *outer.gradient(penalty, sources, unconnected_gradients="zero")]

    for found, expected in zip(derivatives(ours), derivatives(plain), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize(
    ("preset", "counts"), [("paper256", [24_767_458, 24_001_089]), ("cifar", [19_947_539, 20_720_641])]
)
def test_parameter_counts(preset, counts):
    model = registry.find("stylegan2")
    with tf.Graph().as_default():
        networks = build_model(model, completed(model, settings_of("stylegan2", preset=preset), 0, False), 0).networks
    assert [sum(math.prod(v.shape) for v in network.trainable_weights) for network in networks.values()] == counts


def test_without_a_preset_the_networks_fit_the_machine():
    model, given = registry.find("stylegan2"), settings_of("stylegan2", image_size=64)
    cpu, gpu = (completed(model, given, 0, accelerated) for accelerated in (False, True))
    assert (cpu.most_width, gpu.most_width, gpu.base, gpu.device) == (64, 512, 16384, "auto")


@pytest.mark.parametrize(("preset", "gain"), [("default", 0.3), ("cifar", 1.0)])
def test_the_class_is_weaker_than_z_except_in_the_papers_presets(preset, gain):
    model, given = registry.find("stylegan2"), dict(image_size=8, channels=1, most_width=4, latent_size=8)
    mapping = build_model(model, completed(model, settings_of("stylegan2", preset=preset, **given), 10, False), 10).to_w
    joined = keras.Model(mapping.inputs, mapping.get_layer("layer0").input)([draw(0, 3, 8), tf.range(3)]).numpy()
    np.testing.assert_allclose(np.sqrt((joined.reshape(3, 2, 8) ** 2).mean(axis=2)), [[1, gain]] * 3, rtol=1e-4)


def test_the_penalties_are_lazy_and_what_is_averaged_is_shared():
    job = job_for(**SMALL)
    reports, state = take_steps(job, 5), job.state.model.state
    assert iterations(job) == {"generator": 5 + 3, "discriminator": 5 + 2}
    assert float(job.state.learning_rates["generator"]) == pytest.approx(job.settings.lr_g * 2 / 3)
    assert "path" in reports[0].outcomes[2].losses and float(state["path_length"].read()) > 0
    assert float(state["mean_style"].read()[-1]) == pytest.approx(1 - 0.995**5, rel=1e-4)


def test_a_sample_mixes_two_styles_at_a_uniform_cut():
    model = job_for(**SMALL).state.model
    with in_pass(400):
        styles, w = (x.numpy() for x in model.mixed_styles(model.latents(), tf.zeros(400, tf.int32)))
    own = (styles == w[:, None]).all(axis=2)
    assert (np.diff(own.astype(int)) <= 0).all()
    np.testing.assert_allclose(np.bincount(own.sum(axis=1), minlength=5) / 400, [0, 0.3, 0.3, 0.3, 0.1], atol=0.06)


@pytest.mark.slow
def test_generate_truncates_glides_and_mixes_and_a_run_is_fine_tuned(tmp_path, command):
    run = gan_dist.fit(**SMALL, steps=3, log_every=1, out=tmp_path / "run")
    assert "ada/p" in metrics(run)[-1] and "Adaptive augmentation" in (run / "report.html").read_text()
    assert np.ptp(gan_dist.load(run).generate(3, label=0, truncation=0), axis=0).max() == 0
    words = ["--count", 4, "--frames", 2, "--interpolate", "--mix", "--class", 0, "--out", tmp_path / "drawn"]
    assert command("generate", run, *words)[0] == 0
    sheet, first = (np.array(Image.open(tmp_path / "drawn" / name)) for name in ("mixing.png", "seed-000000.png"))
    assert sheet.shape == (152, 152) and np.abs(sheet[2:50:6, 52:100:6].astype(int) - first).max() <= 1
    assert Image.open(tmp_path / "drawn/interpolation.gif").n_frames == 8
    tuned = gan_dist.fit(**SMALL, init_from=run, freeze_d=3, steps=1, out=tmp_path / "tuned")
    kernels = [f"network/discriminator/{name}/kernel" for name in ("colours8", "conv8", "down8", "skip8")]
    assert [np.array_equal(tensors(run)[name], tensors(tuned)[name]) for name in kernels] == [True, True, True, False]


def test_at_probability_0_nothing_changes():
    images = draw(0, 3, 12, 20, 4)
    with in_pass(3):
        np.testing.assert_allclose(ada.AdaptiveAugment(0.6, 0.1)(images), images, atol=1e-4)


def test_the_warp_samples_where_it_is_told_and_mirrors_at_the_edges():
    ys, xs = np.mgrid[:24, :32].astype(np.float32)
    images = tf.constant(np.stack([np.cos(xs / 31 * np.pi), np.cos(ys / 23 * np.pi)], -1)[None])  # smooth when mirrored
    matrix, shift = np.float32([[1.2, -0.5], [0.4, 0.9]]), np.float32([7, -30])
    x, y = np.einsum("ij,jhw->ihw", matrix, [xs - 15.5, ys - 11.5]) + (shift + np.array([15.5, 11.5]))[:, None, None]
    expected = np.stack([np.cos(x / 31 * np.pi), np.cos(y / 23 * np.pi)], -1)
    np.testing.assert_allclose(
        ada.warp(images, tf.constant(matrix[None]), tf.constant(shift[None]))[0], expected, atol=0.02
    )


def warp_and_derivatives(images, **options):
    matrix, shift = tf.constant([[[0.6, -0.5], [0.4, 0.9]]]), tf.constant([[7.0, -30.0]])
    with in_pass(1, **options), tf.GradientTape() as outer:
        outer.watch(images)
        with tf.GradientTape() as inner:
            inner.watch(images)
            loss = tf.reduce_sum(tf.sin(warped := ada.warp(images, matrix, shift)))
        penalty = tf.reduce_sum((first := inner.gradient(loss, images)) ** 2)
    return [warped, first, outer.gradient(penalty, images)]


@pytest.mark.parametrize("form", ["blocks", "integers"])
def test_the_other_forms_of_the_warp_match_to_the_second_derivative(monkeypatch, form):
    images = draw(0, 1, 27, 70, 2)
    expected = warp_and_derivatives(images)
    if form == "blocks":
        monkeypatch.setattr(wavelet, "_LONGEST_DENSE", 0)
    for found, plain in zip(warp_and_derivatives(images, integer_scatter=form == "integers"), expected, strict=True):
        np.testing.assert_allclose(found, plain, atol=1e-5 * np.abs(plain).max())


def test_the_integer_scatter_hides_no_nan():
    assert np.isnan(warp_and_derivatives(tf.fill([1, 8, 8, 1], np.nan), integer_scatter=True)[1]).all()


def test_the_arithmetic_of_resampling_grows_with_the_pixels():
    def products(side):
        function = tf.function(lambda planes: wavelet.halved(wavelet.doubled(planes)), autograph=False)
        graph = function.get_concrete_function(tf.TensorSpec([3, 1, side, side])).graph
        einsums = [op for op in graph.get_operations() if op.type == "Einsum"]
        return sum(
            op.outputs[0].shape.num_elements() * min(op.inputs, key=lambda x: x.shape.rank).shape[1] for op in einsums
        )

    assert products(1024) < 16 * products(256) and 2 * products(1024) < 3e9


def test_each_transform_comes_with_its_probability():
    colours = tf.tile(tf.constant([[[[0.5, 0.1, -0.3]]]]), [4000, 1, 1, 1])
    with in_pass(4000):
        matrices, shifts = (x.numpy() for x in ada.placement(tf.constant(0.3), 64, 64))
        same = np.abs(ada.recolour(colours, tf.constant(0.3)) - colours).max(axis=(1, 2, 3)) < 1e-6
    assert (np.linalg.det(matrices) < 0).mean() == pytest.approx(0.15, abs=0.02)
    assert (np.abs(np.abs(np.linalg.det(matrices)) - 1) > 1e-5).mean() == pytest.approx(0.3, abs=0.03)
    assert (~shifts.any(axis=1)).mean() == pytest.approx(0.7**2, abs=0.03)
    assert same.mean() == pytest.approx(0.7**4 * 0.85, abs=0.03)


@pytest.mark.parametrize(("target", "expected"), [(0.0, 0.3), (0.99, 0.0)])
def test_the_probability_follows_the_sign_of_the_real_logits(target, expected):
    job = job_for(**TINY, augment="ada", ada_target=target, ada_images=80, r1=1, lr_d=0, eager=True)
    job.state.model.networks["discriminator"].get_layer("logit").bias.assign([9.0])
    assert take_steps(job, 4)[-1].outcomes[0].losses["ada/p"] == pytest.approx(expected, abs=1e-6)
