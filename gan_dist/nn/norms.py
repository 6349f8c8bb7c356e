"""Normalisation and statistics that never look beyond one group of the batch."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from gan_dist.nn import context
from gan_dist.nn.base import Layer, Shape, with_weights
from gan_dist.nn.ops import fusable, normalise

Moments = dict[int, tuple[tf.Tensor, tf.Tensor]]
_shared: contextvars.ContextVar[Moments | None] = contextvars.ContextVar("moments", default=None)
_own_statistics = contextvars.ContextVar("own_statistics", default=False)


class _Norm(Layer):
    def __init__(self, *, affine: bool = True, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.affine, self.epsilon = affine, epsilon

    def build(self, input_shape: Shape) -> None:
        self._channels = input_shape[-1]
        if self.affine:
            self.gamma = self._weight("gamma", (self._channels,), "ones")
            self.beta = self._weight("beta", (self._channels,), "zeros")

    def _scale_and_shift(self) -> tuple[tf.Tensor, tf.Tensor]:
        if self.affine:
            return tf.convert_to_tensor(self.gamma), tf.convert_to_tensor(self.beta)
        return tf.ones(self._channels), tf.zeros(self._channels)

    def _with_moments(self, x: tf.Tensor, mean: Any, variance: Any) -> tf.Tensor:
        gamma, beta = self._scale_and_shift()
        return tf.cast(
            tf.nn.batch_normalization(tf.cast(x, tf.float32), mean, variance, beta, gamma, self.epsilon), x.dtype
        )

    def _by_image(self, x: tf.Tensor) -> tf.Tensor:
        shared = _shared.get()
        if shared is None:
            return normalise(x, 1, *self._scale_and_shift(), self.epsilon)[0]
        if id(self) not in shared:
            shared[id(self)] = tf.nn.moments(x, [0, 1, 2])
        return self._with_moments(x, *shared[id(self)])

    def _portable_by_image(self, x: Any) -> Any:
        centred = x - ops.mean(x, axis=(1, 2), keepdims=True)
        y = centred * ops.rsqrt(ops.mean(centred * centred, axis=(1, 2), keepdims=True) + self.epsilon)
        if not self.affine:
            return y
        gamma, beta = self._scale_and_shift()
        return with_weights(keras.layers.DepthwiseConv2D(1), y, [gamma[None, None, :, None], beta])


class BatchNorm(_Norm):
    """Batch norm within each group of the batch (--group-size), so that the number of workers does not matter.

    The trainer updates the running statistics, from their mean over the global batch.
    """

    def __init__(self, *, momentum: float = 0.9, running: bool = True, **kwargs: Any) -> None:
        """Without `running`, inference uses each image's own statistics."""
        super().__init__(**kwargs)
        self.momentum, self.running = momentum, running

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.moving_mean = self._weight("moving_mean", (self._channels,), "zeros", trainable=False)
        self.moving_variance = self._weight("moving_variance", (self._channels,), "ones", trainable=False)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        state = context.current()
        if state is None and (_own_statistics.get() or not self.running):
            return self._by_image(x)
        if state is None:
            return self._with_moments(x, self.moving_mean.value, self.moving_variance.value)
        y, mean, variance = normalise(x, state.group_size, *self._scale_and_shift(), self.epsilon)
        state.report(self, tf.concat([mean, variance], axis=1))
        return y

    def commit(self, statistics: tf.Tensor, momentum: float | None = None) -> None:
        kept = self.momentum if momentum is None else momentum
        for variable, value in zip((self.moving_mean, self.moving_variance), tf.split(statistics, 2), strict=True):
            variable.assign(kept * variable.value + (1 - kept) * value)

    def portable(self, x: Any) -> Any:
        if not self.running:
            return self._portable_by_image(x)
        stock = keras.layers.BatchNormalization(epsilon=self.epsilon)
        return with_weights(stock, x, [*self._scale_and_shift(), self.moving_mean, self.moving_variance])


class InstanceNorm(_Norm):
    """Instance norm: normalises each channel of each image, with a learnt scale and shift if `affine`."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self._by_image(x)

    def portable(self, x: Any) -> Any:
        return self._portable_by_image(x)


class GroupNorm(_Norm):
    """Group norm: normalises each of `groups` runs of channels in each image. With `silu`, that activation follows."""

    def __init__(self, groups: int, *, silu: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups, self.silu = groups, silu

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if (shared := _shared.get()) is None:
            return fusable(_group_norm(self.groups, self.epsilon, self.silu))(x, *self._scale_and_shift())
        if id(self) not in shared:
            shared[id(self)] = _by_group(x, self.groups, [0, 1, 2])
        y = self._with_moments(x, *shared[id(self)])
        return tf.nn.silu(y) if self.silu else y


def _by_group(x: tf.Tensor, groups: int, axes: list[int]) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the variance of each channel's group. Channels are summed first, since they lie side by side."""

    def pooled(values: tf.Tensor) -> tf.Tensor:
        same = np.kron(np.eye(groups), np.ones([x.shape[-1] // groups] * 2)) * groups / x.shape[-1]
        return tf.tensordot(tf.reduce_mean(values, axes, keepdims=True), same.astype(np.float32), 1)

    mean = pooled(x)
    return mean, pooled(tf.square(x - mean))


@functools.cache
def _group_norm(groups: int, epsilon: float, silu: bool) -> Callable[..., tf.Tensor]:
    def apply(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        mean, variance = _by_group(wide := tf.cast(x, tf.float32), groups, [1, 2])
        y = (wide - mean) * (tf.math.rsqrt(variance + epsilon) * gamma) + beta
        return tf.cast(y * tf.sigmoid(y) if silu else y, x.dtype)

    return apply


class MinibatchDeviation(Layer):
    """Minibatch standard deviation: appends a channel with the deviation within each group, averaged over features.

    Outside a phase, the whole input is one group.
    """

    def call(self, x: tf.Tensor) -> tf.Tensor:
        state = context.current()
        group_size = state.group_size if state else tf.shape(x)[0]
        groups = tf.reshape(tf.cast(x, tf.float32), [-1, group_size, tf.size(x[0])])
        deviation = tf.reduce_mean(tf.sqrt(tf.math.reduce_variance(groups, axis=1) + 1e-8), axis=1)
        each = tf.reshape(tf.tile(deviation[:, None], [1, group_size]), [-1] + [1] * (x.shape.rank - 1))
        return tf.concat([x, tf.zeros_like(x[..., :1]) + tf.cast(each, x.dtype)], axis=-1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], input_shape[-1] and input_shape[-1] + 1)


@contextlib.contextmanager
def shared_moments(moments: Moments | None, batch_norms: bool = False) -> Iterator[None]:
    """Make instance norms treat all inputs as parts of one image, by using the statistics in `moments`.

    A layer that has no entry there adds one, measured on its whole batch. With `batch_norms`, batch norms that keep
    running statistics act as instance norms too.
    """
    token, other = _shared.set(moments), _own_statistics.set(batch_norms)
    try:
        yield
    finally:
        _shared.reset(token)
        _own_statistics.reset(other)
