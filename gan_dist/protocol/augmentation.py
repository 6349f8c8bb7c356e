"""What --augment asks for, for one discriminator."""

import tensorflow as tf

from gan_dist import console
from gan_dist.errors import UsageError
from gan_dist.nn.ada import AdaptiveAugment
from gan_dist.nn.augment import diff_augment
from gan_dist.protocol.model import Losses, Model
from gan_dist.settings.training import AugmentSettings

_FASTER_WHEN_FINE_TUNING = 5


class Augmentation:
    """ADA and DiffAugment by the model's `AugmentSettings`. ADA's probability is `model.state[name]`."""

    def __init__(self, model: Model, name: str = "ada") -> None:
        self._model, self._name = model, name
        self._settings: AugmentSettings = model.settings

    def build(self) -> None:
        """Call this in the model's `build`."""
        s = self._settings
        if "ada" in s.augment:
            step = s.batch_size / s.ada_images * (_FASTER_WHEN_FINE_TUNING if s.init_from else 1)
            ada = AdaptiveAugment(s.ada_target, step, color=s.ada_color, cutout=s.ada_cutout, name=self._name)
            self._model.state[self._name] = ada
        elif s.ada_p is not None:
            console.warn_once("--ada-p has no effect without --augment ada.")

    def __call__(self, images: tf.Tensor, kept_channels: int = 0) -> tf.Tensor:
        """The first `kept_channels`, such as the input of a pair, are moved with the others and never recoloured."""
        if ada := self._ada:
            images = ada(images, p=self._model.scheduled("ada_p"), kept_channels=kept_channels)
        return diff_augment(images, [name for name in self._settings.augment if name != "ada"], kept_channels)

    def steer(self, margins: tf.Tensor) -> Losses:
        """Once an update of D. `margins` are positive where it takes a real image for real. Returns what to log."""
        return self._ada.steer(margins, self._model.scheduled("ada_p")) if self._ada else {}

    @property
    def _ada(self) -> AdaptiveAugment | None:
        if "ada" not in self._settings.augment:
            return None
        if self._name not in self._model.state:
            raise UsageError("--augment ada needs the state that the parent's `build` makes. Call that in `build`.")
        return self._model.state[self._name]
