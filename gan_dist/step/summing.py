"""Two ways to sum the parts of a gradient: in floating point, or in fixed point, where the order cannot matter."""

from collections.abc import Sequence

import tensorflow as tf


class FloatSum:
    def encode(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Convert one pass's buckets to the form in which a worker accumulates them."""
        return list(buckets)

    def sealed(self, encoded: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Convert the accumulated buckets to the form in which they are summed over the ranks."""
        return list(encoded)

    def decode(self, totals: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The buckets as floats, and whether they are finite. `sealed` may have appended a value to the last."""
        # Test the sum of squares, so that the check also fails where Adam's squared gradient would overflow.
        return list(totals), tf.math.is_finite(2 * tf.add_n([tf.nn.l2_loss(total) for total in totals]))


class ShardedFloatSum(FloatSum):
    """Each rank sees only a shard of the sum, so test the sum of the workers' norms, which bounds the sum's norm."""

    def sealed(self, encoded: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(bucket) for bucket in encoded]))
        return [*encoded[:-1], tf.concat([encoded[-1], [norm]], axis=0)]

    def decode(self, totals: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
        return list(totals), tf.math.is_finite(tf.square(totals[-1][-1]))


class FixedPointSum(FloatSum):
    """int64 in units of 2^-40. One more element counts the parts that were out of range or not finite."""

    UNIT = 2.0**-40

    def __init__(self, parts: int) -> None:
        """`parts` is the number of terms in the sum, which limits how large each may be."""
        self.limit = 2.0**62 * self.UNIT / parts

    def encode(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        # Max and min may miss a NaN, but the sum does not. A NaN's int64 value differs by compiler, and is never used.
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
