"""The augmentation that --augment asks for, applied to one discriminator's inputs."""

import tensorflow as tf

from gan_dist import console
from gan_dist.errors import UsageError
from gan_dist.nn.ada import AdaptiveAugment
from gan_dist.nn.augment import diff_augment
from gan_dist.protocol.model import Losses, Model
from gan_dist.settings.training import AugmentSettings

_FASTER_WHEN_FINE_TUNING = 5


class Augmentation:
    """ADA and DiffAugment for one discriminator, as the model's `AugmentSettings` ask.

    ADA's probability is kept in `model.state[name]`.
    """

    def __init__(self, model: Model, name: str = "ada") -> None:
        self._model, self._name = model, name
        self._settings: AugmentSettings = model.settings

    def build(self) -> None:
        """Create ADA's state, if ADA is on. Call this in the model's `build`."""
        s = self._settings
        if "ada" in s.augment:
            step = s.batch_size / s.ada_images * (_FASTER_WHEN_FINE_TUNING if s.init_from else 1)
            ada = AdaptiveAugment(s.ada_target, step, color=s.ada_color, cutout=s.ada_cutout, name=self._name)
            self._model.state[self._name] = ada
        elif s.ada_p is not None:
            console.warn_once("--ada-p has no effect without --augment ada.")

    def __call__(self, images: tf.Tensor, kept_channels: int = 0) -> tf.Tensor:
        """Augment images. The first `kept_channels`, such as a pair's input, skip the colour transforms."""
        if ada := self._ada:
            images = ada(images, p=self._model.scheduled("ada_p"), kept_channels=kept_channels)
        return diff_augment(images, [name for name in self._settings.augment if name != "ada"], kept_channels)

    def steer(self, margins: tf.Tensor) -> Losses:
        """Adapt ADA's probability, and return the metrics to log. Call this once for each discriminator update.

        `margins` are the real images' logits, shifted to be positive where the discriminator classifies them as real.
        """
        return self._ada.steer(margins, self._model.scheduled("ada_p")) if self._ada else {}

    @property
    def _ada(self) -> AdaptiveAugment | None:
        if "ada" not in self._settings.augment:
            return None
        if self._name not in self._model.state:
            raise UsageError("--augment ada needs the state that the parent's `build` makes. Call that in `build`.")
        return self._model.state[self._name]
