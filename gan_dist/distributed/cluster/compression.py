"""An all-reduce that sends float16 and cannot overflow."""

import tensorflow as tf

from gan_dist.distributed.cluster.base import Cluster

_BLOCK = 1024
_LARGEST = 2.0**15  # half of what float16 holds, which leaves room for rounding


def allreduce_float16(cluster: Cluster, flat: tf.Tensor, exact: int = 0) -> tf.Tensor:
    """Like `cluster.allreduce`. The last `exact` values keep their precision.

    The ranks first add up each block's largest magnitude. No partial sum can exceed that, so scaling by it
    uses the whole range of float16, for small gradients and for large ones.
    """
    length = flat.shape[0] - exact
    blocks = tf.reshape(tf.pad(flat[:length], [[0, -length % _BLOCK]]), [-1, _BLOCK])
    header = cluster.allreduce(tf.concat([tf.reduce_max(tf.abs(blocks), axis=1), flat[length:]], axis=0))
    unit = tf.maximum(header[: blocks.shape[0], None], 1e-30) / _LARGEST
    total = tf.cast(cluster.allreduce(tf.cast(blocks / unit, tf.float16)), tf.float32) * unit
    return tf.concat([tf.reshape(total, [-1])[:length], header[blocks.shape[0] :]], axis=0)
