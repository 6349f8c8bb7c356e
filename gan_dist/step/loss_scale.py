"""Dynamic loss scaling, which keeps float16 gradients in range."""

import tensorflow as tf


class LossScale:
    """Halves at each overflow, and doubles after `GROWTH_INTERVAL` steps without one. It is kept on the device."""

    GROWTH_INTERVAL = 2000
    LARGEST = 2.0**24

    def __init__(self) -> None:
        self.value = tf.Variable(2.0**15, trainable=False)
        self.streak = tf.Variable(0, dtype=tf.int64, trainable=False)

    def update(self, finite: tf.Tensor) -> None:
        value, streak = tf.convert_to_tensor(self.value), (self.streak + 1) * tf.cast(finite, tf.int64)
        grows = streak >= self.GROWTH_INTERVAL
        self.value.assign(tf.clip_by_value(value * tf.where(finite, tf.where(grows, 2.0, 1.0), 0.5), 1, self.LARGEST))
        self.streak.assign(streak * tf.cast(~grows, tf.int64))
