"""Convolution, gather and normalisation: the plain TensorFlow ops, which XLA gets, or faster versions on a CPU."""

import functools
from collections.abc import Callable

import tensorflow as tf

from gan_dist.nn import context
from gan_dist.nn.cpu import fourier, fusing, norm
from gan_dist.nn.cpu import prelu as cpu_prelu
from gan_dist.nn.cpu.convolution import Convolution, conv2d
from gan_dist.runtime.devices import on_gpu
from gan_dist.runtime.hardware import cpu_precisions, uses_onednn


def _on_cpu() -> bool:
    state = context.current()
    return state is not None and state.cpu_forms


def _by_spectra(product: Callable[..., tf.Tensor], x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """Convolve by `fourier`, in float32 if the CPU only emulates bfloat16, where matmul rounds its partial sums too."""
    if x.dtype.name in cpu_precisions():
        return product(x, kernel, stride)
    return tf.cast(product(tf.cast(x, tf.float32), tf.cast(kernel, tf.float32), stride), x.dtype)


def conv(x: tf.Tensor, kernel: tf.Tensor, stride: int, padding: str) -> tf.Tensor:
    """`kernel` is [height, width, in, out]."""
    if _on_cpu() and fourier.pays(tuple(x.shape), tuple(kernel.shape), stride, padding):
        return _by_spectra(fourier.conv, x, kernel, stride)
    if _on_cpu() and (fast := Convolution(tuple(x.shape), tuple(kernel.shape), stride, padding, x.dtype)).has_fast_form:
        return fast.forward(x, kernel)
    is_cpu_inference = context.current() is None and not on_gpu()
    return (conv2d if is_cpu_inference else tf.nn.conv2d)(x, kernel, stride, padding)


def grouped_conv(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """A grouped convolution with stride 1 and same padding. `kernel` is [height, width, in / groups, out].

    On a CPU, only oneDNN has the gradients of a grouped convolution. Without it, each group is convolved separately.
    """
    is_cpu = _on_cpu() or (context.current() is None and not on_gpu())
    if not is_cpu or (uses_onednn() and x.dtype.name in ("float32", *cpu_precisions())):
        return tf.nn.conv2d(x, kernel, 1, "SAME")
    groups = x.shape[-1] // kernel.shape[2]
    parts = zip(tf.split(x, groups, axis=-1), tf.split(kernel, groups, axis=-1), strict=True)
    return tf.concat([conv(part, own, 1, "SAME") for part, own in parts], axis=-1)


def conv_transpose(x: tf.Tensor, kernel: tf.Tensor, stride: int, padding: str) -> tf.Tensor:
    """`kernel` is [height, width, out, in]."""
    size, _, filters, _ = kernel.shape
    extra = max(size - stride, 0) if padding == "VALID" else 0
    known = x.shape[:3].as_list()
    count, height, width = (tf.shape(x)[axis] if length is None else length for axis, length in enumerate(known))
    shape = (count, height * stride + extra, width * stride + extra, filters)
    if _on_cpu() and fourier.pays(shape, tuple(kernel.shape), stride, padding):
        return _by_spectra(fourier.conv_transpose, x, kernel, stride)
    if _on_cpu() and (fast := Convolution(shape, tuple(kernel.shape), stride, padding, x.dtype)).has_fast_form:
        return fast.transposed(x, kernel)
    y = tf.nn.conv2d_transpose(x, kernel, shape, stride, padding)
    y.set_shape([known[0], *(length and length * stride + extra for length in known[1:]), filters])
    return y


def fusable(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """A function of element-wise operations and sums, compiled in a step on a CPU. XLA fuses it by itself."""
    return _fused(function) if _on_cpu() else function


_fused = functools.cache(fusing.fused)


def prelu(x: tf.Tensor, slopes: tf.Tensor) -> tf.Tensor:
    """`slopes` are float32 [channels]."""
    return (cpu_prelu.fused if _on_cpu() else cpu_prelu.plain)(x, slopes)


def gather(flat: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """`tf.gather` of a float32 vector, optionally with its gradient summed in integers.

    The gradient is a scatter. When a GPU has to be deterministic, XLA turns a scatter of floats into a serial loop, but
    keeps a scatter of integers parallel.
    """
    state = context.current()
    return _gather(flat, indices) if state and state.integer_scatter else tf.gather(flat, indices)


def _gather(flat: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    def scatter(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        unit = (tf.reduce_sum(tf.abs(values)) + 1e-18) / 2.0**61  # so no sum overflows
        sums = tf.math.unsorted_segment_sum(tf.cast(values / unit, tf.int64), indices, flat.shape[0])
        return tf.cast(sums, tf.float32) * unit, lambda upstream: _gather(upstream, indices)

    return tf.custom_gradient(lambda x: (tf.gather(x, indices), tf.custom_gradient(scatter)))(flat)


def normalise(
    x: tf.Tensor, group_size: int, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Normalise each channel within each group of `group_size` consecutive samples.

    Also returns the float32 means and variances, [groups, channels], which carry no gradient.
    """
    channels = x.shape[-1]
    if _on_cpu() and norm.pays(x.shape, group_size):
        return norm.normalise(x, group_size, gamma, beta, epsilon)
    grouped = tf.reshape(tf.cast(x, tf.float32), [(x.shape[0] or tf.shape(x)[0]) // group_size, -1, channels])
    mean, variance = tf.nn.moments(grouped, [1], keepdims=True)
    y = (grouped - mean) * (tf.math.rsqrt(variance + epsilon) * gamma) + beta
    y = tf.ensure_shape(tf.reshape(tf.cast(y, x.dtype), tf.shape(x)), x.shape)
    return y, mean[:, 0], variance[:, 0]
