"""State that is the same on every rank."""

import math
from typing import Any

import keras
import tensorflow as tf

from gan_dist.nn import context


class SharedState(keras.layers.Layer):
    """A float32 value of `shape`, the same on every rank, that tracks an EMA of a mean over the global batch.

    Keep it in a network or in `Model.state`.
    """

    def __init__(
        self,
        shape: tuple[int, ...] = (),
        *,
        initial: float = 0.0,
        decay: float = 0.0,
        inherit: bool = True,
        **kwargs: Any,
    ) -> None:
        """With `inherit`, --init-from copies a value in `Model.state` from its source. Else it starts at `initial`."""
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, not {decay!r}")
        super().__init__(**kwargs)
        self.decay, self.inherit = decay, inherit
        start = keras.initializers.Constant(initial)
        self.value = self.add_weight(name="value", shape=shape, initializer=start, trainable=False, autocast=False)
        self.built = True

    def read(self) -> tf.Tensor:
        """The value as it was before this phase."""
        return tf.convert_to_tensor(self.value)

    def update(self, values: tf.Tensor) -> None:
        """Report values [samples, *shape] from a phase. The state then moves 1 - `decay` of the way to their mean.

        The mean is over the global batch, and takes effect when the phase's update is applied.
        """
        state = context.current()
        if state is None:
            return
        if tuple(values.shape) != (expected := (state.size, *self.value.shape)):
            raise ValueError(f"{self.name} takes one value a sample, of shape {expected}, not {values.shape}")
        state.report(self, tf.reshape(tf.cast(values, tf.float32), [state.size, math.prod(self.value.shape)]))

    def commit(self, mean: tf.Tensor) -> None:
        self.value.assign(self.decay * self.read() + (1 - self.decay) * tf.reshape(mean, self.value.shape))


class GradientNorm(SharedState):
    """The norm of a loss's gradient for one weight of `shape`, over the global batch. It balances losses, as in VQGAN.

    Keep it in `Model.state`. Measure in an earlier phase for this step's norm, or in the same one for the last step's.
    """

    def measure(self, losses: tf.Tensor, weight: keras.Variable) -> None:
        """Report a loss, or a map of them, for each sample. The state becomes the gradient of their mean."""
        if state := context.current():
            total = tf.reduce_mean(tf.cast(losses, tf.float32)) * state.size
            state.gradients.append((self, total * state.gradient_scale, weight))

    def norm(self) -> tf.Tensor:
        """The L2 norm of the gradient that was measured before this phase. No gradient flows through it."""
        return tf.stop_gradient(tf.norm(self.read()))
