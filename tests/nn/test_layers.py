import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import in_pass

from gan_dist import nn
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.nn import ops
from gan_dist.nn.cpu import fourier
from gan_dist.nn.cpu.convolution import Convolution, FrozenConv
from gan_dist.nn.naming import named_variables
from gan_dist.step.slots import build_slots
from gan_dist.step.updates import update_for


def normal(seed, *shape):
    return tf.constant(np.random.default_rng(seed).normal(size=shape), tf.float32)


def close(one, other, tolerance=1e-4):
    assert np.linalg.norm(np.subtract(one, other)) <= tolerance * np.linalg.norm(other)


def derivatives(convolve, x, kernel):
    with tf.GradientTape() as outer:
        outer.watch([x, kernel])
        with tf.GradientTape() as inner:
            inner.watch([x, kernel])
            y = convolve(x, kernel)
            loss = y**2
        first = inner.gradient(loss, [x, kernel])
        penalty = tf.reduce_sum(first[0] ** 2) + tf.reduce_sum(first[1] ** 2)
    return [y, *first, *outer.gradient(penalty, [x, kernel])]


@pytest.mark.parametrize("cpu_forms", [False, True])
def test_batch_norm_stays_inside_a_group_and_changes_nothing(cpu_forms):
    x, layer = normal(0, 6, 3, 3, 5) * 2 + 1, nn.BatchNorm()
    with in_pass(6, group_size=2, cpu_forms=cpu_forms) as state:
        y = layer(x)
    groups = x.numpy().reshape(3, -1, 5)
    mean, variance = groups.mean(1, keepdims=True), groups.var(1, keepdims=True)
    close(y, ((groups - mean) / np.sqrt(variance + 1e-5)).reshape(x.shape))
    assert not layer.moving_mean.numpy().any()
    layer.commit(state.mean_statistics()[0][1])
    close(layer.moving_mean, 0.1 * mean.mean((0, 1)))
    close(layer.moving_variance, 0.9 + 0.1 * variance.mean((0, 1)))


def test_the_fused_norm_has_the_plain_ones_gradients():
    x, layer, results = normal(0, 4, 5, 5, 3), nn.InstanceNorm(), []
    for cpu_forms in (False, True):
        with in_pass(4, cpu_forms=cpu_forms), tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x) * normal(1, 4, 5, 5, 3)
        results.append(tape.gradient(y, [x, *layer.weights]))
    for fused, plain in zip(*results, strict=True):
        close(fused, plain)


@pytest.mark.parametrize(
    ("side", "size", "inputs", "outputs", "stride", "padding"),
    [
        *((8, size, 3, 6, 2, "SAME") for size in (2, 3, 4, 5)),
        (7, 4, 1, 6, 2, "SAME"),
        (14, 7, 6, 3, 1, "VALID"),
        (14, 7, 3, 6, 1, "VALID"),
        (9, 3, 6, 1, 1, "SAME"),
        (8, 4, 6, 2, 1, "SAME"),
        (8, 4, 6, 128, 2, "SAME"),
        (7, 5, 6, 128, 2, "SAME"),
        (10, 3, 6, 128, 2, "VALID"),
    ],
)
def test_fast_convolutions_match_plain_ones_to_the_second_derivative(
    side, size, inputs, outputs, stride, padding, monkeypatch
):
    monkeypatch.setattr("gan_dist.nn.cpu.convolution.LEAST_WORK", 0)
    x, kernel = normal(0, 2, side, side, inputs), normal(1, size, size, inputs, outputs)
    form = Convolution(tuple(x.shape), tuple(kernel.shape), stride, padding, x.dtype)
    assert form.has_fast_form
    plain = derivatives(lambda x, kernel: tf.nn.conv2d(x, kernel, stride, padding), x, kernel)
    for ours, theirs in zip(tf.function(derivatives, autograph=False)(form.forward, x, kernel), plain, strict=True):
        close(ours, theirs)


@pytest.mark.parametrize(
    ("shape", "size", "padding"),
    [((3, 5, 7), 3, "SAME"), ((1, 14, 11), 3, "VALID"), ((2, 17, 9), 4, "SAME"), ((5, 4, 6), 4, "VALID")],
)
def test_winograds_convolution_matches_the_plain_one_to_the_second_derivative(shape, size, padding, monkeypatch):
    monkeypatch.setattr("gan_dist.nn.cpu.winograd._BLOCK_TILES", 4)
    monkeypatch.setattr("gan_dist.nn.cpu.winograd.Winograd.pays", True)
    x, kernel = normal(0, *shape, 6), normal(1, size, size, 6, 5)
    form = Convolution(tuple(x.shape), tuple(kernel.shape), 1, padding, x.dtype)
    plain = derivatives(lambda x, kernel: tf.nn.conv2d(x, kernel, 1, padding), x, kernel)
    traced = tf.function(derivatives, autograph=False).get_concrete_function(form.forward, x, kernel)
    assert not any("Conv" in operation.type for operation in traced.graph.get_operations())
    for ours, theirs in zip(traced(x=x, kernel=kernel), plain, strict=True):
        assert tf.norm(ours - theirs) < 2e-5 * tf.norm(theirs)


@pytest.mark.parametrize(
    ("channels", "dtype", "is_fast"), [(256, "float32", 1), (32, "float32", 0), (256, "bfloat16", 0)]
)
def test_winograds_convolution_is_for_wide_layers_in_float32(channels, dtype, is_fast):
    form = Convolution((2, 64, 64, channels), (3, 3, channels, channels), 1, "SAME", tf.as_dtype(dtype))
    assert form.has_fast_form == is_fast


@pytest.mark.parametrize(("count", "side", "is_fast"), [(64, 28, True), (2, 8, False), (None, 28, False)])
def test_a_thin_convolution_takes_its_fast_form_only_with_enough_work(count, side, is_fast, monkeypatch):
    monkeypatch.setattr("gan_dist.nn.cpu.convolution.has_only_avx2", lambda: False)
    assert Convolution((count, side, side, 1), (4, 4, 1, 32), 2, "SAME", tf.float32).has_fast_form == is_fast


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 1, "SAME"), (4, 2, "SAME"), (3, 2, "SAME"), (3, 2, "VALID")]
)
def test_the_form_for_one_image_on_avx2_matches_the_plain_convolution(size, stride, padding, monkeypatch):
    monkeypatch.setattr("gan_dist.nn.cpu.convolution.has_only_avx2", lambda: True)
    x, kernel = normal(0, 1, 8, 9, 6), normal(1, size, size, 6, 5)
    plain = derivatives(lambda x, kernel: tf.nn.conv2d(x, kernel, stride, padding), x, kernel)
    with in_pass(1, cpu_forms=True):
        traced = tf.function(derivatives, autograph=False).get_concrete_function(
            lambda x, kernel: ops.conv(x, kernel, stride, padding), x, kernel
        )
    assert "Conv2D" not in {operation.type for operation in traced.graph.get_operations()}
    for ours, theirs in zip(traced(x=x, kernel=kernel), plain, strict=True):
        close(ours, theirs)


@pytest.mark.parametrize("size", [1, 3])
def test_a_frozen_convolution_has_the_plain_derivatives_and_only_forward_kernels(size, monkeypatch):
    monkeypatch.setattr("gan_dist.nn.cpu.convolution._MOST_CONSTANT", 100)
    x, kernel = normal(0, 2, 7, 6, 5), normal(1, size, size, 5, 9)
    plain = derivatives(lambda x, gain: tf.nn.conv2d(x * gain, kernel, 1, "SAME"), x, normal(2, 5))
    traced = tf.function(derivatives, autograph=False).get_concrete_function(
        lambda x, gain: FrozenConv(kernel.numpy())(x * gain), x, normal(2, 5)
    )
    assert not any("Backprop" in operation.type for operation in traced.graph.get_operations())
    assert bool(traced.captured_inputs) == (size == 3), "a large kernel is no constant of the graph"
    for ours, theirs in zip(traced(x=x, kernel=normal(2, 5)), plain, strict=True):
        close(ours, theirs)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_a_strided_1x1_convolution_on_avx2_takes_its_kernel_gradient_without_a_stride(padding, monkeypatch):
    monkeypatch.setattr("gan_dist.nn.cpu.convolution.has_only_avx2", lambda: True)
    x, kernel = normal(0, 2, 24, 17, 5), normal(1, 1, 1, 5, 6)
    plain = derivatives(lambda x, kernel: tf.einsum("nhwi,io->nhwo", x[:, ::2, ::2], kernel[0, 0]), x, kernel)
    with in_pass(2, cpu_forms=True):
        traced = tf.function(derivatives, autograph=False).get_concrete_function(
            lambda x, kernel: ops.conv(x, kernel, 2, padding), x, kernel
        )
    gradients = [operation for operation in traced.graph.get_operations() if operation.type == "Conv2DBackpropFilter"]
    assert {max(operation.get_attr("strides")) for operation in gradients} == {1}
    for ours, theirs in zip(traced(x=x, kernel=kernel), plain, strict=True):
        close(ours, theirs)


@pytest.mark.parametrize("operation", [ops.conv, ops.conv_transpose])
@pytest.mark.parametrize(("side", "size", "stride"), [(7, 5, 1), (8, 6, 1), (7, 5, 2), (6, 6, 2), (7, 7, 2)])
def test_the_product_of_spectra_matches_the_plain_convolution_and_holds_in_bfloat16(operation, side, size, stride):
    x = normal(0, 32, *[side * stride if operation is ops.conv else side] * 2, 64)
    kernel = normal(1, size, size, *((64, 65) if operation is ops.conv else (65, 64))) / 40
    assert fourier.pays((32, side * stride, side * stride, 64), tuple(kernel.shape), stride, "SAME")

    def convolve(x, kernel):
        return operation(x, kernel, stride, "SAME")

    plain = derivatives(convolve, x, kernel)
    with in_pass(32, cpu_forms=True):
        for ours, theirs in zip(derivatives(convolve, x, kernel), plain, strict=True):
            close(ours, theirs)
        close(tf.cast(convolve(tf.cast(x, tf.bfloat16), tf.cast(kernel, tf.bfloat16)), tf.float32), plain[0], 0.01)


@pytest.mark.parametrize("options", [{}, dict(global_clipnorm=2.0), dict(clipnorm=2.0), dict(clipvalue=0.5)])
def test_fused_adam_is_keras_adam(options):
    def train(fused):
        adam = keras.optimizers.Adam(0.01, 0.5, **options)
        weights = {f"network/g/{name}": keras.Variable(normal(0, 7), name="same") for name in "ab"}
        weights["network/g/b"].constraint = keras.constraints.NonNeg()
        own = build_slots(adam, weights)
        update = update_for(adam, weights, own, Cluster()) if fused else adam.apply
        assert (update != adam.apply) == fused
        for step in range(5):
            update([normal(step + 1, 7), normal(step + 9, 7) * step], list(weights.values()))
        return [*(weight - normal(0, 7) for weight in weights.values()), *own.values()]

    for ours, theirs in zip(train(fused=True), train(fused=False), strict=True):
        close(np.asarray(ours), np.asarray(theirs))


@pytest.mark.parametrize("kind", ["SGD", "RMSprop", "Adam", "AdamW", "Nadam", "Adafactor", "Lion", "Ftrl"])
def test_slots_have_the_names_of_format_1(kind):
    """Those came from the calls that the optimizer made."""
    optimizer, expected = getattr(keras.optimizers, kind)(use_ema=True), {}
    names = {"network/g/a/kernel": "kernel", "network/d/a/kernel": "kernel", "network/d/b": "kernel_scale"}
    weights = {key: keras.Variable(normal(0, 3, 4), name=name) for key, name in names.items()}
    plain = optimizer.add_variable_from_reference

    def recording(reference_variable, name=None, **more):
        slot = plain(reference_variable, name=name, **more)
        owner = next(key for key, weight in weights.items() if weight is reference_variable)
        expected[id(slot)] = f"{owner.removeprefix('network/')}/{name}"
        return slot

    optimizer.add_variable_from_reference = recording
    found = build_slots(optimizer, weights)
    assert len(found) == len(optimizer.variables) and expected
    for index, (name, slot) in enumerate(found.items()):
        assert name == expected.get(id(slot), slot.name if index < 2 else str(index))


@pytest.mark.parametrize("kind", [nn.Conv, nn.ConvTranspose])
def test_spectral_norm_matches_an_svd_and_is_pure(kind):
    layer = kind(6, 3, spectral_norm=True)
    layer.build((None, 4, 4, 5))
    layer.kernel.assign(normal(0, *layer.kernel.shape))
    layer.refresh(500)
    kernel, before = layer.kernel.numpy(), [weight.numpy() for weight in layer.weights]
    matrix = np.moveaxis(kernel, -1 if kind is nn.Conv else -2, 0).reshape(6, -1)
    close(layer.effective_weights()[0], kernel / np.linalg.svd(matrix, compute_uv=False)[0])
    with in_pass(2):
        layer(normal(1, 2, 4, 4, 5))
    assert all(np.array_equal(weight, old) for weight, old in zip(layer.weights, before, strict=True))


def test_the_pool_fills_and_then_swaps_half_within_its_group():
    pool, swapped = nn.ImagePool(5, 2, (1, 1, 1)), []
    for step in range(150):
        fresh = tf.reshape(tf.constant([step, 1000 + step], tf.float32), [2, 1, 1, 1])
        with in_pass(2, key=step) as state:
            first, second = pool.swap(fresh).numpy().ravel()
        for holder, rows in state.rows.values():
            holder.commit(np.int64(0), rows)
        assert first <= step and 1000 <= second <= 1000 + step
        assert (step >= 2 or first == step) and (step >= 3 or second == 1000 + step)
        swapped += [first != step, second != 1000 + step]
    assert pool.counts.rows.numpy().tolist() == [2, 3] and np.mean(swapped) == pytest.approx(0.5, abs=0.1)


def test_names_do_not_depend_on_what_was_built_before():
    def names():
        layers = [keras.Input([2]), keras.layers.Dense(2), nn.BatchNorm(), keras.layers.Dense(2, use_bias=False)]
        return list(named_variables(keras.Sequential(layers), "g"))

    assert names() == names()
    assert {"g/dense/kernel", "g/dense_1/kernel", "g/batch_norm/moving_mean"} < set(names())


def test_upconv_is_a_doubling_and_then_a_convolution():
    x, layer = normal(0, 2, 3, 5, 4), nn.UpConv(6)
    y = layer(x)
    close(y, tf.nn.conv2d(x.numpy().repeat(2, 1).repeat(2, 2), tf.transpose(layer.kernel, [0, 1, 3, 2]), 1, "SAME"))
    given = keras.Input(x.shape[1:])
    close(keras.Model(given, layer.portable(given))(x), y)
