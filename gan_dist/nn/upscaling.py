"""The layers of super-resolution networks."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist.nn import ops
from gan_dist.nn.base import Layer, Shape, with_weights
from gan_dist.nn.cpu.convolution import depth_to_space
from gan_dist.nn.resampling import resampled


class PReLU(Layer):
    """A leaky ReLU with a learnt slope for each channel, which starts at `slope`."""

    def __init__(self, slope: float = 0.25, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._first_slope = slope

    def build(self, input_shape: Shape) -> None:
        self.slope = self._weight("slope", input_shape[-1:], keras.initializers.Constant(self._first_slope))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return ops.prelu(x, tf.convert_to_tensor(self.slope.value))

    def portable(self, x: Any) -> Any:
        return with_weights(keras.layers.PReLU(shared_axes=[1, 2]), x, [self.slope.numpy()[None, None]])


class PixelShuffle(Layer):
    """Enlarges `factor` times, by laying out channels as pixels.

    Channel (row * factor + column) * channels + c becomes channel c, as in TensorFlow. PyTorch has c outermost.
    """

    def __init__(self, factor: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return depth_to_space(x, self.factor)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        count, height, width, depth = input_shape
        return count, height and height * self.factor, width and width * self.factor, depth and depth // self.factor**2

    def portable(self, x: Any) -> Any:
        kernel = _choosing(self.factor, x.shape[-1])
        stock = keras.layers.Conv2DTranspose(kernel.shape[2], self.factor, self.factor, use_bias=False)
        return with_weights(stock, x, [kernel])


class PixelUnshuffle(Layer):
    """The inverse of `PixelShuffle`. The height and the width must be multiples of `factor`."""

    def __init__(self, factor: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.space_to_depth(x, self.factor)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        count, height, width, depth = input_shape
        return count, height and height // self.factor, width and width // self.factor, depth and depth * self.factor**2

    def portable(self, x: Any) -> Any:
        kernel = _choosing(self.factor, x.shape[-1] * self.factor**2)
        return with_weights(keras.layers.Conv2D(kernel.shape[3], self.factor, self.factor, use_bias=False), x, [kernel])


def _choosing(factor: int, depth: int) -> np.ndarray:
    """A kernel that only moves values. Stock Keras has no shuffle for a free height and width."""
    return np.eye(depth, dtype=np.float32).reshape(factor, factor, -1, depth)


class BilinearUpsample(Layer):
    """Doubles the height and the width bilinearly, with half-pixel centres."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """XLA has no gradient of `tf.image.resize`, so known sizes take two matrix products."""
        count, height, width, channels = x.shape
        if None in x.shape:
            return tf.cast(tf.image.resize(x, 2 * tf.shape(x)[1:3]), x.dtype)
        down, across = (tf.constant(_doubling(side), x.dtype) for side in (height, width))
        wide = tf.reshape(across @ tf.reshape(x, [-1, width, channels]), [count, height, -1])
        return tf.reshape(down @ wide, [count, 2 * height, 2 * width, channels])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *(side and 2 * side for side in input_shape[1:3]), input_shape[3])

    def portable(self, x: Any) -> Any:
        return keras.layers.UpSampling2D(interpolation="bilinear")(x)


def _doubling(side: int) -> np.ndarray:
    return resampled(np.eye(side)[..., None], 2 * side, side, "bilinear")[..., 0]
