"""Two ways to add up the parts of a gradient: in floats, and in fixed point, where the order cannot matter."""

from collections.abc import Sequence

import tensorflow as tf


class FloatSum:
    def encode(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """What is added up over a worker's parts."""
        return list(buckets)

    def sealed(self, encoded: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """What is added up over the workers."""
        return list(encoded)

    def decode(self, totals: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The buckets, and whether they are finite. The last may have grown at its end."""
        # Squares, so that it also overflows where Adam's would.
        return list(totals), tf.math.is_finite(2 * tf.add_n([tf.nn.l2_loss(total) for total in totals]))


class ShardedFloatSum(FloatSum):
    """For ranks that each see a part of the sum. The sum of the workers' norms bounds the norm of their sum."""

    def sealed(self, encoded: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(bucket) for bucket in encoded]))
        return [*encoded[:-1], tf.concat([encoded[-1], [norm]], axis=0)]

    def decode(self, totals: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
        return list(totals), tf.math.is_finite(tf.square(totals[-1][-1]))


class FixedPointSum(FloatSum):
    """int64 in units of 2^-40. One more element counts the parts that were out of range or not finite."""

    UNIT = 2.0**-40

    def __init__(self, parts: int) -> None:
        """`parts` are added up."""
        self.limit = 2.0**62 * self.UNIT / parts

    def encode(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        # The extremes may miss a NaN and the sum does not. What a NaN casts to differs by compiler, and is never used.
        sound = [
            (tf.reduce_max(flat) < self.limit)
            & (tf.reduce_min(flat) > -self.limit)
            & tf.math.is_finite(tf.reduce_sum(flat))
            for flat in buckets
        ]
        spoilt = tf.cast([~tf.reduce_all(sound)], tf.int64)
        return [*(tf.cast(flat * (1 / self.UNIT), tf.int64) for flat in buckets), spoilt]

    def sealed(self, encoded: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [*encoded[:-2], tf.concat(encoded[-2:], axis=0)]

    def decode(self, totals: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
        return [tf.cast(total, tf.float32) * self.UNIT for total in totals], tf.equal(totals[-1][-1], 0)
