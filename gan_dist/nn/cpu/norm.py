"""Normalisation within groups, by one fused batch-norm op for each group."""

import tensorflow as tf

_MOST_GROUPS = 8


def pays(shape: tf.TensorShape, group_size: int) -> bool:
    groups = shape[0] // group_size
    return groups <= _MOST_GROUPS and shape.num_elements() > groups * shape[-1]


def normalise(
    x: tf.Tensor, group_size: int, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    groups, channels = x.shape[0] // group_size, x.shape[-1]
    count = x.shape.num_elements() // (groups * channels)
    fused = [
        tf.raw_ops.FusedBatchNormV3(x=part, scale=gamma, offset=beta, mean=[], variance=[], epsilon=epsilon)
        for part in tf.split(tf.reshape(x, [groups, count, 1, channels]), groups)
    ]
    y = tf.reshape(tf.concat([result[0] for result in fused], axis=0), x.shape)
    unbiased = tf.stack([result[2] for result in fused])
    return y, tf.stack([result[1] for result in fused]), unbiased * ((count - 1) / count)
