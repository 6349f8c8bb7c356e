"""Adversarial losses and gradient penalties. Logits and results are float32 [samples]."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.math import softplus, square

from gan_dist.errors import UsageError
from gan_dist.nn import context, random

Critic = Callable[[tf.Tensor], tf.Tensor]


class Loss(NamedTuple):
    """An adversarial loss, for `AdversarialModel.named_losses`."""

    d: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    """The discriminator's loss, from the logits of the real and of the fake images."""
    g: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    """The generator's loss, from the logits of the real and of the fake images."""
    penalty: Callable[[Critic, tf.Tensor, tf.Tensor], tf.Tensor] | None = None
    """A gradient penalty. It takes a function from images to D's logits, the real images and the fake images."""
    boundary: float | None = 0.0
    """The logit that separates real from fake, for ADA. None if only the difference of the two logits matters."""
    relativistic: bool = True
    """Whether `g` reads the real logits. If not, it gets None, which saves a pass through D when updates alternate."""
    nonnegative: bool = False
    """Whether `d` falls to 0 when the discriminator wins outright, so that a run can warn of that."""

    @staticmethod
    def named(name: str) -> "Loss":
        """One of the losses that --loss can choose, such as hinge."""
        return LOSSES[name]


class Metric(str):
    """A key in a phase's losses for a value that is only logged, under exactly this name. `summed` does not add it."""


class ForwardPass:
    """The real and fake images that `d_loss` and `g_loss` get, with their logits, which are computed on first use.

    `critic(images, condition)` returns the discriminator's logits.
    """

    def __init__(
        self, critic: Callable[[tf.Tensor, Any], tf.Tensor], reals: tf.Tensor, fakes: tf.Tensor, condition: Any
    ) -> None:
        self.critic, self.reals, self.fakes = critic, reals, fakes
        self.condition = condition
        """What `critic` takes beside the images, such as their labels."""

    @functools.cached_property
    def real_logits(self) -> tf.Tensor:
        """The discriminator's logits for the real images."""
        return self.critic(self.reals, self.condition)

    @functools.cached_property
    def fake_logits(self) -> tf.Tensor:
        """The discriminator's logits for the fake images."""
        return self.critic(self.fakes, self.condition)


def summed(name: str, *terms: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Merge dicts of loss terms into a phase's losses, with the total under `name`.

    Each term is averaged to one value a sample. Terms that share a key are added. The total leaves out `Metric` keys.
    """
    means: dict[str, tf.Tensor] = {}
    for own in terms:
        if not isinstance(own, Mapping):
            raise UsageError(f'The terms of a loss are a dict, such as {{"{name}": loss}}, not a {type(own).__name__}.')
        for key, values in own.items():
            values = tf.cast(values, tf.float32)
            if not values.shape.rank:
                raise UsageError(f"The loss {key!r} is one number. Return one value a sample.")
            mean = tf.reduce_mean(values, list(range(1, values.shape.rank))) if values.shape.rank > 1 else values
            means[key] = means[key] + mean if key in means else mean
    total = functools.reduce(tf.add, (mean for key, mean in means.items() if not isinstance(key, Metric)))
    return means | {name: total}


def group_mean(values: tf.Tensor) -> tf.Tensor:
    """For each sample, the mean of `values` over its group: a batch mean that no worker count changes."""
    state = context.require("group_mean")
    grouped = tf.reshape(values, [state.groups, state.group_size, *values.shape[1:]])
    return tf.reshape(tf.broadcast_to(tf.reduce_mean(grouped, axis=1, keepdims=True), grouped.shape), values.shape)


def gradient_squared(critic: Critic, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return `critic(images)`, and for each image the squared norm of the gradient of the logits' sum, as in R1.

    It is safe in float16.
    """
    scale = state.gradient_scale if (state := context.current()) else 1.0
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(images)
        logits = critic(images)
        total = tf.reduce_sum(logits) * scale
    gradient = tf.convert_to_tensor(tape.gradient(total, images)) / scale
    return logits, tf.reduce_sum(square(gradient), axis=list(range(1, images.shape.rank)))


def _excess_slope(critic: Critic, images: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(gradient_squared(critic, tf.stop_gradient(images))[1] + 1e-12) - 1  # sqrt has no gradient at 0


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


_standard = functools.partial(Loss, relativistic=False, nonnegative=True)
_LOGISTIC = _standard(lambda r, f: softplus(-r) + softplus(f), lambda r, f: softplus(-f))
_WASSERSTEIN = Loss(lambda r, f: f - r, lambda r, f: -f, boundary=None, relativistic=False)
LOSSES = {
    "gan": _LOGISTIC,
    "lsgan": _standard(lambda r, f: square(r - 1) + square(f), lambda r, f: square(f - 1), boundary=0.5),
    "hinge": _standard(lambda r, f: tf.nn.relu(1 - r) + tf.nn.relu(1 + f), lambda r, f: -f),
    "wgan-gp": _WASSERSTEIN._replace(penalty=two_sided),
    "wgan-lp": _WASSERSTEIN._replace(penalty=one_sided),
    "dragan": _LOGISTIC._replace(penalty=near_data),
    "rpgan": Loss(lambda r, f: softplus(f - r), lambda r, f: softplus(r - f), boundary=None, nonnegative=True),
}
