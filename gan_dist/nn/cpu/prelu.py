"""PReLU in one pass each way. TensorFlow's own operations make ten, which take half as long as a narrow convolution."""

from collections.abc import Callable

import tensorflow as tf


def plain(x: tf.Tensor, slopes: tf.Tensor) -> tf.Tensor:
    positive = tf.nn.relu(x)
    return positive + (x - positive) * tf.cast(slopes, x.dtype)


_forward = tf.function(plain, autograph=False, jit_compile=True)


@tf.function(autograph=False, jit_compile=True)
def _backward(x: tf.Tensor, slopes: tf.Tensor, dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    by_slope = tf.cast(tf.minimum(x, 0), tf.float32) * tf.cast(dy, tf.float32)
    return tf.where(x > 0, dy, dy * tf.cast(slopes, x.dtype)), tf.reshape(by_slope, [-1, x.shape[-1]])


def fused(x: tf.Tensor, slopes: tf.Tensor) -> tf.Tensor:
    def gradients(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        dx, by_slope = _backward(x, slopes, dy)
        return dx, tf.matmul(tf.ones([1, by_slope.shape[0]]), by_slope)[0]  # faster than any sum of columns

    def forward(
        x: tf.Tensor, slopes: tf.Tensor
    ) -> tuple[tf.Tensor, Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]]:
        return _forward(x, slopes), gradients

    return tf.custom_gradient(forward)(x, slopes)
