"""The Inception network of the standard FID (Heusel et al., 2017), from a state dict under torchvision's names."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

SIZE = 299
STANDARD_FILE, STANDARD_DIGEST = "pt_inception-2015-12-05-6726825d.pth", "6726825d0af5f729"
_EPSILON = 1e-3


def network(state: Mapping[str, np.ndarray]) -> Callable[[tf.Tensor], tf.Tensor]:
    """From [count, 299, 299, 3] in [-1, 1] to [count, 2048]. It raises KeyError for a weight that is missing."""

    def conv(x: tf.Tensor, name: str, stride: int = 1, padding: str = "SAME") -> tf.Tensor:
        gain = state[f"{name}.bn.weight"] / np.sqrt(state[f"{name}.bn.running_var"] + _EPSILON)
        kernel = state[f"{name}.conv.weight"].transpose(2, 3, 1, 0) * gain
        shift = state[f"{name}.bn.bias"] - state[f"{name}.bn.running_mean"] * gain
        return tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, padding if stride == 1 else "VALID"), shift))

    def chain(x: tf.Tensor, stem: str, length: int, last_stride: int = 1) -> tf.Tensor:
        for number in range(1, length + 1):
            x = conv(x, f"{stem}_{number}", last_stride if number == length else 1)
        return x

    def fork(x: tf.Tensor, stem: str) -> list[tf.Tensor]:
        return [conv(x, stem + end) for end in "ab"]

    def mixed(x: tf.Tensor, name: str) -> tf.Tensor:
        at = f"Mixed_{name}.branch"
        if name == "6a":
            return tf.concat([conv(x, f"{at}3x3", 2), chain(x, f"{at}3x3dbl", 3, 2), halve(x)], -1)
        if name == "7a":
            return tf.concat([chain(x, f"{at}3x3", 2, 2), chain(x, f"{at}7x7x3", 4, 2), halve(x)], -1)
        if name[0] == "5":
            middle = [chain(x, f"{at}5x5", 2), chain(x, f"{at}3x3dbl", 3)]
        elif name[0] == "6":
            middle = [chain(x, f"{at}7x7", 3), chain(x, f"{at}7x7dbl", 5)]
        else:
            middle = [*fork(chain(x, f"{at}3x3", 1), f"{at}3x3_2"), *fork(chain(x, f"{at}3x3dbl", 2), f"{at}3x3dbl_3")]
        pool = tf.nn.max_pool2d if name == "7c" else tf.nn.avg_pool2d
        return tf.concat([conv(x, f"{at}1x1"), *middle, conv(pool(x, 3, 1, "SAME"), f"{at}_pool")], -1)

    halve = functools.partial(tf.nn.max_pool2d, ksize=3, strides=2, padding="VALID")

    def features(x: tf.Tensor) -> tf.Tensor:
        x = conv(conv(conv(x, "Conv2d_1a_3x3", 2), "Conv2d_2a_3x3", padding="VALID"), "Conv2d_2b_3x3")
        x = halve(conv(conv(halve(x), "Conv2d_3b_1x1"), "Conv2d_4a_3x3", padding="VALID"))
        for name in ("5b", "5c", "5d", "6a", "6b", "6c", "6d", "6e", "7a", "7b", "7c"):
            x = mixed(x, name)
        return tf.reduce_mean(x, axis=(1, 2))

    return features
