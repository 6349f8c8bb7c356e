"""The features for small images: a convolutional network with fixed random weights, so there is nothing to download.

Spatial means of the early layers measure texture and sharpness, and a coarse feature map of the last measures layout.
docs/evaluation.md has the evidence. Any change here needs a new VERSION, since scores would change.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from gan_dist import hashing

VERSION = "1"
SIZE = 64
_LAYERS = ((4, 3, 32), (3, 32, 64), (3, 64, 64), (3, 64, 16))
_TEXTURE_GAIN = 4.0
"""The gain of the filters that see only fine detail, which has little energy and would otherwise count for little."""


def network() -> Callable[[tf.Tensor], tf.Tensor]:
    kernels = []
    for index, (size, inputs, outputs) in enumerate(_LAYERS):
        shape = (size, size, inputs, outputs)
        kernel = hashing.uniform(hashing.key(hashing.Purpose.FEATURES, index), math.prod(shape)).reshape(shape) * 2 - 1
        kernel *= math.sqrt(6 / (size * size * inputs))
        if index == 0:  # half of the first layer's filters have zero mean, so they ignore flat colour
            kernel[..., ::2] = _TEXTURE_GAIN * (kernel[..., ::2] - kernel[..., ::2].mean(axis=(0, 1)))
        kernels.append(kernel.astype(np.float32))

    def features(x: tf.Tensor) -> tf.Tensor:
        averages = []
        for kernel in kernels[:-1]:
            x = tf.nn.relu(tf.nn.conv2d(x, kernel, 2, "SAME"))
            averages.append(tf.reduce_mean(x, axis=(1, 2)))
        layout = tf.nn.avg_pool2d(tf.nn.conv2d(x, kernels[-1], 1, "SAME"), 2, 2, "VALID")
        return tf.concat([*(2 * average for average in averages), tf.reshape(layout, [-1, 256]) / 2], axis=1)

    return features
