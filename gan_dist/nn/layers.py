"""Layers whose random draws do not depend on the workers, and a few layers that Keras lacks or runs slowly."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from gan_dist.nn import context, random
from gan_dist.nn.base import Layer, Shape, with_weights
from gan_dist.nn.ops import fusable


class Dropout(Layer):
    """Dropout whose mask depends on the sample's place in the global batch, and not on the worker.

    Each mask value comes from one random byte, so the rate is rounded to 256ths.
    """

    def __init__(self, rate: float, **kwargs: Any) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"rate must be at least 0 and below 1, not {rate!r}")
        super().__init__(**kwargs)
        self._dropped = min(255, round(rate * 256))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if context.current() is None or not self._dropped:
            return x
        kept = tf.reshape(random.random_bytes(x.shape[0], math.prod(x.shape[1:])), x.shape) >= self._dropped
        return x * (tf.cast(kept, x.dtype) * (256 / (256 - self._dropped)))

    def portable(self, x: Any) -> Any:
        return x


class Noise(Layer):
    """StyleGAN's noise input: adds one map of Gaussian noise to all channels, times `gain` and a learnt strength.

    There is a strength for each channel, or one for all without `per_channel`. Inference uses a fixed noise map,
    except in scores, which draw one for each image.
    """

    def __init__(self, *, per_channel: bool = True, gain: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.per_channel, self.gain = per_channel, gain

    def build(self, input_shape: Shape) -> None:
        self.strength = self._weight("strength", input_shape[-1:] if self.per_channel else (1,), "zeros")
        self.fixed = self._weight(
            "fixed", (*input_shape[1:3], 1), keras.initializers.RandomNormal(0, 1), trainable=False
        )

    def call(self, x: tf.Tensor) -> tf.Tensor:
        noise = self.fixed.value
        if state := context.of_noise():
            with context.training(state):
                noise = random.normal(self.fixed.shape)
        return x + tf.cast(noise, x.dtype) * tf.cast(self.gain * self.strength.value, x.dtype)

    def portable(self, x: Any) -> Any:
        noise = _constant(x, self.fixed.numpy())
        strength = self.gain * self.strength.numpy()
        return x + with_weights(keras.layers.Dense(len(strength), use_bias=False), noise, [strength[None]])


class Constant(Layer):
    """A learnt tensor of `shape`, such as StyleGAN's constant input, repeated for each sample of the layer's input."""

    def __init__(self, shape: tuple[int, ...], *, stddev: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape, self.stddev = shape, stddev

    def build(self, input_shape: Shape) -> None:
        self.value = self._weight("value", self.shape, keras.initializers.RandomNormal(0, self.stddev))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.repeat(tf.cast(self.value.value, x.dtype)[None], x.shape[0] or tf.shape(x)[0], axis=0)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *self.shape)

    def portable(self, x: Any) -> Any:
        return _constant(x, self.value.numpy())


class Gain(Layer):
    """Multiplies its input by one learnt scalar, which starts at zero."""

    def build(self, input_shape: Shape) -> None:
        self.value = self._weight("value", (), "zeros")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * tf.cast(self.value.value, x.dtype)

    def portable(self, x: Any) -> Any:
        return x * float(self.value)


def modulate(x: Any, gain: Any, shift: Any) -> Any:
    """Return x * (1 + gain) + shift, for feature maps x [n, h, w, c] and a gain and a shift [n, c]."""
    return x * ops.expand_dims(ops.expand_dims(1 + gain, 1), 1) + ops.expand_dims(ops.expand_dims(shift, 1), 1)


def one_hot(labels: Any, classes: int) -> Any:
    """One-hot encode labels as float32 [n, classes]. Unlike Keras's, this avoids int64, which a TPU lacks."""
    return ops.cast(ops.equal(ops.expand_dims(labels, 1), np.arange(classes, dtype=np.int32)), "float32")


class Upsample(Layer):
    """Doubles the height and the width, by repeating pixels."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.depth_to_space(tf.concat([x] * 4, axis=-1), 2)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *(side and 2 * side for side in input_shape[1:3]), input_shape[3])

    def portable(self, x: Any) -> Any:
        return keras.layers.UpSampling2D()(x)


class BlurPool(Layer):
    """Antialiased downsampling (Zhang, 2019): the filter [1, 2, 1] at stride 2, with mirrored edges."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return fusable(_blur_pool)(x)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *(side and (side + 1) // 2 for side in input_shape[1:3]), input_shape[3])

    def portable(self, x: Any) -> Any:
        taps = np.tile(np.outer([1, 2, 1], [1, 2, 1])[..., None, None] / 16, [1, 1, x.shape[-1], 1])
        x = ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "reflect")
        return with_weights(keras.layers.DepthwiseConv2D(3, 2, use_bias=False), x, [taps.astype(np.float32)])


def _blur_pool(x: tf.Tensor) -> tf.Tensor:
    y = tf.cast(tf.concat([x[:, 1:2], x, x[:, -2:-1]], axis=1), tf.float32)
    y = y[:, :-2:2] + 2 * y[:, 1:-1:2] + y[:, 2::2]
    y = tf.concat([y[:, :, 1:2], y, y[:, :, -2:-1]], axis=2)
    return tf.cast((y[:, :, :-2:2] + 2 * y[:, :, 1:-1:2] + y[:, :, 2::2]) / 16, x.dtype)


def at_places(maps: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Each sample's vectors at its own `places`, int32 [samples, count], which number the pixels row by row."""
    return tf.gather(tf.reshape(maps, [maps.shape[0], -1, maps.shape[-1]]), places, batch_dims=1)


def _constant(x: Any, value: np.ndarray) -> Any:
    """`value` for each row of `x`: the bias of a dense layer with a zero kernel, so that it is saved as a weight."""
    column = ops.expand_dims(ops.mean(x, axis=tuple(range(1, len(x.shape)))), -1)
    flat = with_weights(keras.layers.Dense(value.size), column, [np.zeros((1, value.size), np.float32), value.ravel()])
    return keras.layers.Reshape(value.shape)(flat)
