"""The images that `translate` is given, read as training read that domain."""

from collections import Counter

import numpy as np

from gan_dist import console
from gan_dist.data.guesses.sides import Middle, middle_of
from gan_dist.data.images import crop
from gan_dist.data.images.coding import PLAIN, sides_of_domains
from gan_dist.data.images.decode import Picture
from gan_dist.data.sources.base import Source
from gan_dist.errors import UsageError
from gan_dist.inference.trained import Trained
from gan_dist.settings.layers import data_paths

_TWICE_AS_WIDE = 1.5
_OTHER_SCALE = 1.25


class Inputs:
    def __init__(self, source: Source, run: Trained, domain: int, as_halves: bool | None, resize: bool | None) -> None:
        spec, shapes = run.model.data_spec, run.checkpoint.record.data_shapes
        if as_halves and not spec.paired:
            raise UsageError("--halves needs a run that has learnt from pairs.")
        self._source, self._domain, self._resize = source, spec.domains[domain], resize
        self._side = sides_of_domains(run.settings, spec.paired, len(spec.domains))[domain]
        self._as_halves, self._learnt_halves = as_halves if spec.paired else False, run.settings.halves
        self._stored = shapes[domain] if shapes else self._domain.shape[:2]
        """The height and width of the training files, or the model's if the run did not record them."""
        self._counts = Counter[str]()
        was_resized = data_paths(run.settings) and run.settings.crop != "patch"
        self._trained_scale = min(self._stored) / min(self._domain.shape[:2]) if was_resized else 1
        self.may_resize = not _is_near_one(self._trained_scale) if resize is None else resize

    def read(self, index: int) -> np.ndarray:
        source = self._source
        if source.coding == PLAIN:
            picture = source.read(index, alpha=self._domain.has_alpha)
            return self._scaled(picture.half(self._side) if self._is_pair(index, *picture.shape) else picture)
        values = source.values(index)  # only the input's half need fit the coding
        is_pair = self._is_pair(index, *values.colours.shape[:2])
        return self._scaled(source.coded(values.half(self._side) if is_pair else values))

    def tell(self) -> None:
        """Print notes and warnings about the images that were read."""
        half = ("left", "right")[self._side]
        if count := self._counts["halved"]:
            console.say(f"{count} images are pairs, and their {half} halves were taken. --no-halves takes them whole.")
        if count := self._counts["whole"]:
            console.warn(f"{count} images look like pairs side by side. --halves translates their {half} halves.")
        if count := self._counts["resized"]:
            console.say(f"{count} images were resized as those of training were. --no-resize keeps their size.")

    def _is_pair(self, index: int, height: int, width: int) -> bool:
        if self._as_halves is not None or width / height < _TWICE_AS_WIDE * self._stored[1] / self._stored[0]:
            return bool(self._as_halves)
        middle = middle_of(self._source.values(index))
        is_pair = bool(self._learnt_halves) and middle is not Middle.CONTINUOUS
        self._counts["halved" if is_pair else "whole"] += is_pair or bool(self._learnt_halves) or middle is Middle.SEAM
        return is_pair

    def _scaled(self, image: Picture) -> np.ndarray:
        rule, shape = self._source.settings.crop, self._domain.shape[:2]
        if self._resize:
            image = crop.resized(image, crop.scaled_shape(image, rule, shape), self._source.background)
        elif self.may_resize:
            scaled = crop.scaled_shape(image, "center" if rule == "face" else rule, shape)
            if not _is_near_one(scale := image.shape[0] / scaled[0]) and (scale > 1) == (self._trained_scale > 1):
                image = crop.resized(image, scaled, self._source.background)
                self._counts["resized"] += 1
        return image.array


def _is_near_one(scale: float) -> bool:
    return 1 / _OTHER_SCALE <= scale <= _OTHER_SCALE
