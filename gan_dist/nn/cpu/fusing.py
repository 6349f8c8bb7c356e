"""Compile a function of element-wise operations and sums, which TensorFlow would run as a pass over memory each."""

from collections.abc import Callable

import tensorflow as tf


def fused(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Its gradient is compiled too, and keeps nothing but the arguments."""
    forward = tf.function(function, autograph=False, jit_compile=True)

    @tf.function(autograph=False, jit_compile=True)
    def backward(dy: tf.Tensor, *arguments: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(arguments)
            y = function(*arguments)
        return tape.gradient(y, list(arguments), dy)

    def call(*arguments: tf.Tensor) -> tf.Tensor:
        return tf.custom_gradient(lambda *own: (forward(*own), lambda dy: backward(dy, *arguments)))(*arguments)

    return call
