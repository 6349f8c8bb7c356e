"""Dense and convolution layers, with spectral norm and equalised learning rates as options."""

import math
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from gan_dist.nn import context, ops
from gan_dist.nn.base import Layer, Shape, with_weights


class KernelLayer(Layer):
    _output_axis = -1

    def __init__(
        self,
        units: int,
        *,
        bias: bool = True,
        stddev: float | None = None,
        spectral_norm: bool = False,
        equalized: float | None = None,
        gain: float | None = None,
        **kwargs: Any,
    ) -> None:
        """The kernel is initialised from a normal distribution with `stddev`, or else Glorot-uniform.

        `spectral_norm` divides the kernel by its largest singular value. `equalized` turns on the equalised learning
        rate, and is its multiplier: the kernel starts with a deviation of 1 / `equalized`, and He's factor is applied
        at run time. If `gain` is given too, the factor is 1 / sqrt(fan-in), and `gain` multiplies kernel and bias.
        """
        super().__init__(**kwargs)
        self.units, self.use_bias, self.spectral_norm, self.equalized = units, bias, spectral_norm, equalized
        self.gain = gain
        stddev = 1 / equalized if equalized else stddev
        initializers = keras.initializers
        self._initializer = initializers.GlorotUniform() if stddev is None else initializers.RandomNormal(0, stddev)

    def build(self, input_shape: Shape) -> None:
        self.kernel = self._weight("kernel", self._kernel_shape(input_shape[-1]), self._initializer)
        self.bias = self._weight("bias", (self.units,), "zeros") if self.use_bias else None
        if self.spectral_norm:
            self.vector = self._weight("vector", (1, self.units), keras.initializers.RandomNormal(), trainable=False)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        kernel, *bias = context.once(self, x.dtype, lambda: [tf.cast(w, x.dtype) for w in self.effective_weights()])
        y = self._multiply(x, kernel)
        return tf.nn.bias_add(y, bias[0]) if bias else y

    def effective_weights(self) -> list[tf.Tensor]:
        """The kernel, and the bias if any, after equalised scaling and spectral norm."""
        kernel = tf.convert_to_tensor(self.kernel)
        bias = [tf.convert_to_tensor(self.bias)] if self.use_bias else []
        if self.equalized and self.gain:
            kernel *= self.equalized * self.gain * math.sqrt(self.units / math.prod(kernel.shape))
            bias = [value * (self.equalized * self.gain) for value in bias]
        elif self.equalized:
            kernel *= self.equalized * math.sqrt(2 * self.units / math.prod(kernel.shape))
            bias = [value * self.equalized for value in bias]
        if self.spectral_norm:
            # One round of power iteration from the stored vector. Only `refresh` updates that vector.
            kernel /= tf.norm(self._iterate(kernel, self.vector))
        return [kernel, *bias]

    def refresh(self, rounds: int = 1) -> None:
        """Move spectral norm's vector towards the kernel's first singular vector, by power iteration."""
        vector = tf.convert_to_tensor(self.vector)
        for _ in range(rounds):
            vector = tf.math.l2_normalize(self._iterate(tf.convert_to_tensor(self.kernel), vector), epsilon=1e-24)
        self.vector.assign(vector)

    def _iterate(self, kernel: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
        matrix = tf.reshape(kernel if self._output_axis == -1 else tf.transpose(kernel, [0, 1, 3, 2]), [-1, self.units])
        other = tf.math.l2_normalize(tf.matmul(vector, matrix, transpose_b=True), epsilon=1e-24)
        return tf.matmul(tf.stop_gradient(other), matrix)

    def _kernel_shape(self, inputs: int | None) -> Shape:
        raise NotImplementedError

    def _multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError


class Dense(KernelLayer):
    """A fully connected layer, with the keywords `bias`, `stddev`, `spectral_norm`, `equalized` and its `gain`."""

    def _kernel_shape(self, inputs: int | None) -> Shape:
        return (inputs, self.units)

    def _multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.matmul(x, kernel)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def portable(self, x: Any) -> Any:
        return with_weights(keras.layers.Dense(self.units, use_bias=self.use_bias), x, self.effective_weights())


class Conv(KernelLayer):
    """A 2-D convolution with a square kernel. It takes the keywords of `Dense`, such as `spectral_norm`.

    `padding` is "same", "valid", a number of zeros on each side, or "reflect", which is "same" with mirrored edges.
    """

    def __init__(
        self,
        filters: int,
        size: int,
        stride: int = 1,
        padding: Literal["same", "valid", "reflect"] | int = "same",
        *,
        groups: int = 1,
        **kwargs: Any,
    ) -> None:
        """With `groups`, the channels and filters are split into that many groups, each convolved separately."""
        if groups > 1 and (stride > 1 or size % 2 == 0 or padding != "same"):
            raise ValueError("a convolution with groups needs an odd size, stride 1 and same padding")
        super().__init__(filters, **kwargs)
        self.size, self.stride, self.padding, self.groups = size, stride, padding, groups
        self._margin = size // 2 if padding == "reflect" else padding if isinstance(padding, int) else 0
        self._rule = "same" if padding == "same" else "valid"

    def _kernel_shape(self, inputs: int | None) -> Shape:
        if not inputs or inputs % self.groups or self.units % self.groups:
            raise ValueError(f"groups must divide {inputs} channels and {self.units} filters, not {self.groups}")
        return (self.size, self.size, inputs // self.groups, self.units)

    def _pad(self, x: Any) -> Any:
        margins = [[0, 0], [self._margin] * 2, [self._margin] * 2, [0, 0]]
        return keras.ops.pad(x, margins, "reflect" if self.padding == "reflect" else "constant") if self._margin else x

    def _multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if self.groups > 1:
            return ops.grouped_conv(x, kernel)
        return ops.conv(self._pad(x), kernel, self.stride, self._rule.upper())

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        lost = 1 if self._rule == "same" else self.size - 2 * self._margin
        return (input_shape[0], *(side and (side - lost) // self.stride + 1 for side in input_shape[1:3]), self.units)

    def portable(self, x: Any) -> Any:
        """One layer for each group, since Keras compiles its grouped convolution by XLA, which ONNX cannot export."""

        def stock(x: Any, weights: list[tf.Tensor]) -> Any:
            filters = self.units // self.groups
            layer = keras.layers.Conv2D(filters, self.size, self.stride, self._rule, use_bias=self.use_bias)
            return with_weights(layer, x, weights)

        if self.groups == 1:
            return stock(self._pad(x), self.effective_weights())
        weights = zip(*(tf.split(weight, self.groups, axis=-1) for weight in self.effective_weights()), strict=True)
        return keras.ops.concatenate(list(map(stock, keras.ops.split(x, self.groups, axis=-1), map(list, weights))), -1)


class ConvTranspose(KernelLayer):
    """A 2-D transposed convolution with a square kernel. It takes the keywords of `Dense`, such as `spectral_norm`."""

    _output_axis = -2

    def __init__(
        self, filters: int, size: int, stride: int = 1, padding: Literal["same", "valid"] = "same", **kwargs: Any
    ) -> None:
        super().__init__(filters, **kwargs)
        self.size, self.stride, self.padding = size, stride, padding

    def _kernel_shape(self, inputs: int | None) -> Shape:
        return (self.size, self.size, self.units, inputs)

    def _multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return ops.conv_transpose(x, kernel, self.stride, self.padding.upper())

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        extra = max(self.size - self.stride, 0) if self.padding == "valid" else 0
        return (input_shape[0], *(side and side * self.stride + extra for side in input_shape[1:3]), self.units)

    def portable(self, x: Any) -> Any:
        stock = keras.layers.Conv2DTranspose(self.units, self.size, self.stride, self.padding, use_bias=self.use_bias)
        return with_weights(stock, x, self.effective_weights())


class UpConv(ConvTranspose):
    """`Upsample` followed by a 3x3 `Conv`, in less than half the arithmetic. It takes the keywords of `Dense`.

    It runs as a 4x4 transposed convolution whose taps are sums of the 3x3 kernel's, so it makes no checkerboard of a
    flat feature map.
    """

    _SUMS = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(filters, 3, 2, **kwargs)

    def _multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        taps = tf.matmul(tf.constant(np.kron(self._SUMS, self._SUMS), kernel.dtype), tf.reshape(kernel, [9, -1]))
        return ops.conv_transpose(x, tf.reshape(taps, [4, 4, *kernel.shape[2:]]), 2, "SAME")

    def portable(self, x: Any) -> Any:
        kernel, *bias = self.effective_weights()
        stock = keras.layers.Conv2D(self.units, 3, padding="same", use_bias=self.use_bias)
        return with_weights(stock, keras.layers.UpSampling2D()(x), [tf.transpose(kernel, [0, 1, 3, 2]), *bias])
