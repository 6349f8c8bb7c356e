"""Two ways to add up the parts of a gradient: in floats, and in fixed point, where the order cannot matter."""

import tensorflow as tf


class FloatSum:
    def encode(self, flat: tf.Tensor) -> tf.Tensor:
        return flat

    def decode(self, total: tf.Tensor) -> tf.Tensor:
        return total


class FixedPointSum(FloatSum):
    """int64 in units of 2^-40. One more element counts the parts that were out of range or not finite."""

    UNIT = 2.0**-40

    def __init__(self, parts: int, spared: int) -> None:
        """`parts` are added up. The last `spared` values stay readable when a part is spoilt."""
        self.limit = 2.0**62 * self.UNIT / parts
        self._spared = spared

    def encode(self, flat: tf.Tensor) -> tf.Tensor:
        body = flat[: flat.shape[0] - self._spared]
        # The maximum may miss a NaN and the sum does not. What a NaN casts to differs by compiler, and is never used.
        sound = (tf.reduce_max(tf.abs(body)) < self.limit) & tf.math.is_finite(tf.reduce_sum(body))
        return tf.cast(tf.concat([flat / self.UNIT, [1 - tf.cast(sound, tf.float32)]], axis=0), tf.int64)

    def decode(self, total: tf.Tensor) -> tf.Tensor:
        values = tf.cast(total[:-1], tf.float32) * self.UNIT
        poison = tf.where(total[-1] > 0, float("nan"), 0.0)
        return tf.concat([values[:1] + poison, values[1:]], axis=0)
