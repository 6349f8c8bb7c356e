"""State that is the same on every rank."""

import math
from typing import Any

import keras
import tensorflow as tf

from gan_dist.nn import context


class SharedState(keras.layers.Layer):
    """A float32 value of `shape` that follows a mean over the global batch. Keep it in a network or `Model.state`."""

    def __init__(
        self,
        shape: tuple[int, ...] = (),
        *,
        initial: float = 0.0,
        decay: float = 0.0,
        inherit: bool = True,
        **kwargs: Any,
    ) -> None:
        """Without `inherit`, one in `Model.state` starts at `initial` even with --init-from."""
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
        """Report [samples, *shape]. When the phase is applied, the value moves 1 - `decay` of the way to their mean."""
        state = context.current()
        if state is None:
            return
        if tuple(values.shape) != (expected := (state.size, *self.value.shape)):
            raise ValueError(f"{self.name} takes one value a sample, of shape {expected}, not {values.shape}")
        state.report(self, tf.reshape(tf.cast(values, tf.float32), [state.size, math.prod(self.value.shape)]))

    def commit(self, mean: tf.Tensor) -> None:
        self.value.assign(self.decay * self.read() + (1 - self.decay) * tf.reshape(mean, self.value.shape))
