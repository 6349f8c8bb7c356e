"""StyleGAN2's layers (Karras et al., 2020): modulated convolution, and resampling with the filter [1, 3, 3, 1]."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist.nn import ops
from gan_dist.nn.base import Layer, Shape, with_weights
from gan_dist.nn.cpu.convolution import THIN
from gan_dist.nn.kernels import Conv

_TAPS = np.array([1, 3, 3, 1], np.float32) / 8
_FILTER = np.outer(_TAPS, _TAPS)
_EPSILON = 1e-8


def _folded(kernel: tf.Tensor) -> tf.Tensor:
    """The kernel convolved with the blur filter, which makes it 3 taps larger. For export to stock Keras layers."""
    size = kernel.shape[0]
    spread = np.stack([np.pad(_TAPS, (tap, size - 1 - tap)) for tap in range(size)], axis=1)
    taps = tf.matmul(tf.constant(np.kron(spread, spread), kernel.dtype), tf.reshape(kernel, [size * size, -1]))
    return tf.reshape(taps, [size + 3, size + 3, *kernel.shape[2:]])


def _by_depth(taps: np.ndarray, x: Any) -> tf.Tensor:
    return tf.constant(np.tile(taps[:, :, None, None], [1, 1, x.shape[-1], 1]), x.dtype)


def _halve(x: tf.Tensor, gain: float) -> tf.Tensor:
    """Blur at stride 2. This and `_double` are each other's gradient, so none is computed for the constant filter."""

    def forward(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
        y = tf.nn.depthwise_conv2d(x, _by_depth(gain * _FILTER, x), [1, 2, 2, 1], "SAME")
        return y, lambda dy: _double(dy, gain)

    return tf.custom_gradient(forward)(x)


def _double(x: tf.Tensor, gain: float) -> tf.Tensor:
    def forward(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
        known = [side and side * factor for side, factor in zip(x.shape, (1, 2, 2, 1), strict=True)]
        shape = known if all(known) else tf.shape(x) * [1, 2, 2, 1]
        y = tf.nn.depthwise_conv2d_backprop_input(shape, _by_depth(gain * _FILTER, x), x, [1, 2, 2, 1], "SAME")
        y.set_shape(known)
        return y, lambda dy: _halve(dy, gain)

    return tf.custom_gradient(forward)(x)


def _filtered(x: tf.Tensor, margin: int) -> tf.Tensor:
    """Blur. The filter is symmetric, so the gradient is a blur too, several times faster than TensorFlow's own."""

    def forward(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
        padded = tf.pad(x, [[0, 0], [margin, margin], [margin, margin], [0, 0]])
        y = tf.nn.depthwise_conv2d(padded, _by_depth(_FILTER, x), [1, 1, 1, 1], "VALID")
        return y, lambda dy: _filtered(dy, 3 - margin)

    return tf.custom_gradient(forward)(x)


def _doubled(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """A transposed convolution of stride 2, and then a blur with gain 4. `kernel` is [3, 3, in, out]."""
    return _filtered(ops.conv_transpose(x, 4 * tf.transpose(kernel, [0, 1, 3, 2]), 2, "VALID"), 1)


def _by_channel(x: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    return x * tf.cast(factors, x.dtype)[:, None, None]


class BlurConv(Conv):
    """StyleGAN2's downsampling convolution: a [1, 3, 3, 1] blur against aliasing, then stride 2. `size` is 1 or 3."""

    def __init__(self, filters: int, size: int, **kwargs: Any) -> None:
        super().__init__(filters, size, 2, **kwargs)

    def _multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return ops.conv(_filtered(x, 1 + self.size // 2), kernel, 2, "VALID")

    def portable(self, x: Any) -> Any:
        kernel, *bias = self.effective_weights()
        stock = keras.layers.Conv2D(self.units, self.size + 3, 2, "same", use_bias=self.use_bias)
        return with_weights(stock, x, [_folded(kernel), *bias])


class BlurDownsample(Layer):
    """Halves the height and width of feature maps, with the blur filter [1, 3, 3, 1]. Both must be even."""

    def build(self, input_shape: Shape) -> None:
        if any(side and side % 2 for side in input_shape[1:3]):
            raise ValueError(f"{self.name} needs an even height and width, not {input_shape[1:3]}")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return _halve(x, 1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *(side and side // 2 for side in input_shape[1:3]), input_shape[3])

    def portable(self, x: Any) -> Any:
        return with_weights(keras.layers.DepthwiseConv2D(4, 2, "same", use_bias=False), x, [_by_depth(_FILTER, x)])


class BlurUpsample(Layer):
    """Doubles the height and width of feature maps, with the blur filter [1, 3, 3, 1]."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if x.shape[-1] > THIN:
            return _double(x, 4)
        kernel = 4 * _FILTER[:, :, None, None] * np.eye(x.shape[-1], dtype=np.float32)
        return ops.conv_transpose(x, tf.constant(kernel, x.dtype), 2, "SAME")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *(side and 2 * side for side in input_shape[1:3]), input_shape[3])

    def portable(self, x: Any) -> Any:
        """The filter [1, 3, 3, 1] factors into [1, 1], which repeats pixels, and [1, 2, 1]."""
        stock, taps = keras.layers.DepthwiseConv2D(3, padding="same", use_bias=False), np.outer([1, 2, 1], [1, 2, 1])
        return with_weights(stock, keras.layers.UpSampling2D()(x), [_by_depth(taps / 16, x)])


class ModulatedConv(Layer):
    """StyleGAN2's modulated convolution. Call it on [feature maps, scales], with scales [samples, input channels].

    Each sample's scales multiply the kernel's input channels, and `demodulate` then brings each filter to unit norm.
    `up` doubles the height and width, and needs `size` 3. The kernel has an equalised learning rate. `gain` multiplies
    the result, bias included.
    """

    def __init__(
        self, filters: int, size: int, *, demodulate: bool = True, up: bool = False, gain: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.filters, self.size, self.demodulate, self.up, self.gain = filters, size, demodulate, up, gain
        self.autocast = False  # the scales stay float32

    def build(self, input_shape: list[Shape]) -> None:
        shape = (self.size, self.size, input_shape[0][-1], self.filters)
        self.kernel = self._weight("kernel", shape, keras.initializers.RandomNormal(0, 1))
        self.bias = self._weight("bias", (self.filters,), "zeros")

    def _scaled_kernel(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.kernel) / math.sqrt(math.prod(self.kernel.shape[:3]))

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        x, scales = tf.cast(inputs[0], self.compute_dtype), tf.cast(inputs[1], tf.float32)
        kernel = self._scaled_kernel()
        if self.demodulate:
            if x.dtype == tf.float16:  # divide both to avoid overflow; demodulation cancels the factors
                scales /= tf.reduce_max(tf.abs(scales), axis=1, keepdims=True)
                kernel /= tf.reduce_max(tf.abs(self.kernel.value), axis=(0, 1, 2))
            norms = tf.matmul(tf.square(scales), tf.reduce_sum(tf.square(kernel), axis=(0, 1)))
        x, kernel = _by_channel(x, scales), tf.cast(kernel * (1.0 if self.demodulate else self.gain), x.dtype)
        y = _doubled(x, kernel) if self.up else ops.conv(x, kernel, 1, "SAME")
        if self.demodulate:
            y = _by_channel(y, self.gain * tf.math.rsqrt(norms + _EPSILON))
        return tf.nn.bias_add(y, tf.cast(self.gain * self.bias.value, y.dtype))

    def compute_output_shape(self, input_shape: Any) -> Shape:
        count, *sides, _ = input_shape[0]
        return (count, *(side and side * (1 + self.up) for side in sides), self.filters)

    def portable(self, inputs: Any) -> Any:
        (x, scales), kernel, layers = inputs, self._scaled_kernel(), keras.layers
        x = x * layers.Reshape([1, 1, -1])(scales)
        if self.up:
            stock = layers.Conv2DTranspose(self.filters, 6, 2, "same", use_bias=False)
            y = with_weights(stock, x, [_folded(4 * tf.transpose(kernel, [0, 1, 3, 2]))])
        else:
            y = with_weights(layers.Conv2D(self.filters, self.size, padding="same", use_bias=False), x, [kernel])
        if self.demodulate:
            weights = [tf.reduce_sum(tf.square(kernel), axis=(0, 1)), np.full(self.filters, _EPSILON)]
            norms = with_weights(layers.Dense(self.filters), scales * scales, weights)
            y = y * layers.Reshape([1, 1, -1])(keras.ops.rsqrt(norms))
        weights = [np.full((1, 1, self.filters, 1), self.gain), self.gain * self.bias.value]
        return with_weights(layers.DepthwiseConv2D(1), y, weights)
