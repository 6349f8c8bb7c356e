"""A trained model, as the library's users see it."""

import typing
from typing import Any

import keras
import numpy as np

from gan_dist.inference.trained import Trained
from gan_dist.protocol.variables import averaged_networks
from gan_dist.settings.schema import Samples, Seed, Truncation


class Run:
    """The averaged weights of a run, in float32. `gan_dist.load` makes one. Images are uint8."""

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self.step: int = trained.step
        self.classes: list[str] = trained.classes
        self.settings: Any = trained.settings
        self.networks: dict[str, keras.Layer] = averaged_networks(trained.model)

    def generate(
        self, count: int = 1, *, seed: int = 0, label: int | str | None = None, truncation: float = 1.0
    ) -> np.ndarray:
        """[count, height, width, channels]. Image i has the seed `seed` + i, and depends on nothing else."""
        for name, value, kind in (
            ("count", count, Samples),
            ("seed", seed, Seed),
            ("truncation", truncation, Truncation),
        ):
            typing.get_args(kind)[1].check(value, name)
        return np.array([self._trained.draw(one, label, truncation) for one in range(seed, seed + count)])

    def translate(self, image: np.ndarray, direction: str | None = None) -> np.ndarray:
        """One image [height, width] or [height, width, channels] of any size: a2b, or as learnt from pairs."""
        return self._trained.translate(image, direction)

    def reconstruct(self, image: np.ndarray) -> np.ndarray:
        """One image of the run's size, encoded and drawn again."""
        return self._trained.reconstruct(image)
