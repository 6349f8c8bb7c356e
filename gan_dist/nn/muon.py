"""Muon (Jordan et al., 2024) for convolutions. Keras's own takes only matrices."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

_MOMENTUM, _SIZE, _DECAY = 0.95, 0.24, 0.12
"""Over the rate: the RMS of an update, which is about Adam's, and the weight decay, without which kernels only grow."""
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 5


class Muon(keras.optimizers.Optimizer):
    """Moves each kernel that keeps its channels along its orthogonalised momentum, and all other weights by Adam.

    The former have weight decay. The state is never sharded.
    """

    def __init__(self, learning_rate: float = 1e-3, beta_1: float = 0.9, beta_2: float = 0.99, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)
        self._betas, self._moments = (beta_1, beta_2), dict[int, list[keras.Variable]]()

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        for variable in variables:
            is_hidden = variable.ndim == 4 and variable.shape[2] == variable.shape[3]
            roles = ["momentum"] if is_hidden else ["momentum", "velocity"]
            self._moments[self._get_variable_index(variable)] = [
                self.add_variable_from_reference(variable, x) for x in roles
            ]

    def update_step(self, gradient: tf.Tensor, variable: keras.Variable, learning_rate: Any) -> None:
        moments = self._moments[self._get_variable_index(variable)]
        values = [tf.convert_to_tensor(moment) for moment in moments]
        if len(moments) == 1:
            change, *values = _muon(gradient, *values)
            change += _DECAY * variable
        else:
            change, *values = _adam(gradient, *values, tf.cast(self.iterations + 1, tf.float32), *self._betas)
        for moment, value in zip(moments, values, strict=True):
            self.assign(moment, value)
        self.assign_sub(variable, change * tf.cast(learning_rate, change.dtype))


@tf.function(autograph=False, jit_compile=True)
def _muon(gradient: tf.Tensor, momentum: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Newton-Schulz iteration takes each singular value of Nesterov's direction to about 1."""
    momentum += (1 - _MOMENTUM) * (gradient - momentum)
    x = tf.reshape(gradient + _MOMENTUM * (momentum - gradient), [-1, gradient.shape[-1]])
    x, (a, b, c) = x / (tf.norm(x) + 1e-12), _QUINTIC
    for _ in range(_ROUNDS):
        gram = tf.matmul(x, x, transpose_a=True)
        x = a * x + x @ (b * gram + c * gram @ gram)
    return tf.reshape(x, gradient.shape) * (_SIZE * math.sqrt(x.shape[0])), momentum


@tf.function(autograph=False, jit_compile=True)
def _adam(
    gradient: tf.Tensor, momentum: tf.Tensor, velocity: tf.Tensor, step: tf.Tensor, beta_1: float, beta_2: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    momentum += (1 - beta_1) * (gradient - momentum)
    velocity += (1 - beta_2) * (gradient**2 - velocity)
    return momentum / (1 - beta_1**step) / (tf.sqrt(velocity / (1 - beta_2**step)) + 1e-8), momentum, velocity
