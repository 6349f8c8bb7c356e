"""Adversarial losses and gradient penalties. Logits and results are float32 [samples]."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from tensorflow.math import softplus, square

from gan_dist.nn import context, random

Critic = Callable[[tf.Tensor], tf.Tensor]


class Loss(NamedTuple):
    d: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    g: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    """Both take the logits of real and of fake images."""
    penalty: Callable[[Critic, tf.Tensor, tf.Tensor], tf.Tensor] | None = None
    """It takes the critic, the real images and the fake ones."""
    boundary: float | None = 0.0
    """The logit between real and fake. None if only their difference counts."""


def gradient_squared(critic: Critic, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The critic's logits, and for each image the squared norm of the gradient of their sum. Safe in float16."""
    scale = state.gradient_scale if (state := context.current()) else 1.0
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(images)
        logits = critic(images)
        total = tf.reduce_sum(logits) * scale
    gradient = tf.convert_to_tensor(tape.gradient(total, images)) / scale
    return logits, tf.reduce_sum(square(gradient), axis=list(range(1, images.shape.rank)))


def _excess_slope(critic: Critic, images: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(gradient_squared(critic, tf.stop_gradient(images))[1] + 1e-12) - 1  # the root has no slope at 0


def _between(real: tf.Tensor, fake: tf.Tensor) -> tf.Tensor:
    return real + random.uniform([1, 1, 1]) * (fake - real)


def two_sided(critic: Critic, real: tf.Tensor, fake: tf.Tensor) -> tf.Tensor:
    return square(_excess_slope(critic, _between(real, fake)))


def one_sided(critic: Critic, real: tf.Tensor, fake: tf.Tensor) -> tf.Tensor:
    return square(tf.nn.relu(_excess_slope(critic, _between(real, fake))))


def near_data(critic: Critic, real: tf.Tensor, fake: tf.Tensor) -> tf.Tensor:
    state = context.require("DRAGAN's penalty")
    deviation = tf.repeat(tf.math.reduce_std(tf.reshape(real, [state.groups, -1]), axis=1), state.group_size)
    step = random.uniform([1, 1, 1], -1, 1) * 0.5 * deviation[:, None, None, None] * random.uniform(real.shape[1:])
    return square(_excess_slope(critic, tf.clip_by_value(real + step, -1, 1)))


_LOGISTIC = Loss(lambda r, f: softplus(-r) + softplus(f), lambda r, f: softplus(-f))
_WASSERSTEIN = Loss(lambda r, f: f - r, lambda r, f: -f, boundary=None)
LOSSES = {
    "gan": _LOGISTIC,
    "lsgan": Loss(lambda r, f: square(r - 1) + square(f), lambda r, f: square(f - 1), boundary=0.5),
    "hinge": Loss(lambda r, f: tf.nn.relu(1 - r) + tf.nn.relu(1 + f), lambda r, f: -f),
    "wgan-gp": _WASSERSTEIN._replace(penalty=two_sided),
    "wgan-lp": _WASSERSTEIN._replace(penalty=one_sided),
    "dragan": _LOGISTIC._replace(penalty=near_data),
    "rpgan": Loss(lambda r, f: softplus(f - r), lambda r, f: softplus(r - f), boundary=None),
}
