"""Translate or reconstruct an image of any size in bounded memory.

Instance norm uses statistics of the whole image, so tiles translated separately would differ in colour. Here the
statistics are measured once, on patches from all over the image. With those fixed, a pixel depends only on its
receptive field, and tiles that overlap by that field's radius join without a seam.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from gan_dist.data.images.coding import to_pixels
from gan_dist.data.images.decode import with_channels
from gan_dist.nn.norms import Moments, shared_moments
from gan_dist.protocol.model import Model
from gan_dist.runtime.chunked import Chunked, check_elements, memory
from gan_dist.runtime.footprint import MOST_ELEMENTS

_LEAST_SIDE = 16
_SURELY_FITS = 512**2
"""An image of no more pixels is spared the trace that measures a tile."""


class Translator:
    def __init__(
        self,
        model: Model,
        direction: str,
        tile: int = 768,
        patch: int = 256,
        own_statistics: bool = False,
        keeps_kind: bool = False,
    ) -> None:
        """With `keeps_kind`, a result has the type and the channels of its input, not those of the training data."""
        self._given, self._made = model.data_spec.sides(direction)
        self._multiple, reach = model.tiling
        self._keeps_kind = keeps_kind
        if (enlargement := self._made.height / self._given.height) > 2:  # bound the result's tile too
            tile, patch = (math.ceil(2 * side / enlargement) for side in (tile, patch))
        translates = "translate" in model.abilities
        self._surely_fits = _SURELY_FITS / max(1, enlargement) ** 2 if translates else 0  # attention grows faster
        self._tile, self._patch, self._margin = map(self._rounded, (tile, patch, reach))
        self._budget = (self._tile + 2 * self._margin) ** 2
        """The most pixels that pass through the network at once."""
        self._is_fitted = False

        def with_moments(images: tf.Tensor, known: Moments) -> tuple[tf.Tensor, Moments]:
            moments = dict(known)
            with shared_moments(moments, own_statistics):
                return model.translate(images, direction) if translates else model.reconstruct(images), moments

        self._function = Chunked(with_moments)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Translate one image. Input and output are integer pixel levels (see `data.coding`)."""
        height, width = image.shape[:2]
        extra = [(0, self._rounded(max(side, _LEAST_SIDE)) - side) for side in (height, width)]
        image = np.pad(image, [*extra, (0, 0)], "symmetric")
        if image.shape[0] * image.shape[1] > self._surely_fits and not self._is_fitted:
            self._fit()
        if image.shape[0] * image.shape[1] <= self._budget:
            return self._part(self._apply(image[None], {})[0], image, 0, 0, height, width)
        has_norms = self._function.structure_of(tf.TensorSpec([None, None, None, self._given.channels]), {})[1]
        moments = self._apply(self._patches(image), {})[1] if has_norms else {}

        def tile(top: int, left: int) -> np.ndarray:
            y, x = max(0, top - self._margin), max(0, left - self._margin)
            window = image[y : top + self._tile + self._margin, x : left + self._tile + self._margin]
            translated = self._apply(window[None], moments)[0]
            return self._part(
                translated, window, top - y, left - x, min(self._tile, height - top), min(self._tile, width - left)
            )

        tops, lefts = (range(0, side, self._tile) for side in (height, width))
        return _stacked((np.hstack([tile(top, left) for left in lefts]) for top in tops), len(tops))

    def _fit(self) -> None:
        """Halve the tiles of a network so wide that one would not fit in memory, or in a tensor."""
        while True:
            side = self._tile + 2 * self._margin
            found = self._function.footprint_of(tf.TensorSpec([1, side, side, self._given.channels]), {})
            if (found.largest <= MOST_ELEMENTS and found.peak <= memory() / 4) or self._tile <= max(
                self._patch, self._multiple
            ):
                break
            self._tile = self._rounded(self._tile // 2)
        check_elements(found, "Translate smaller images.")
        self._budget, self._is_fitted = min(self._budget, side**2), True

    def _apply(self, levels: np.ndarray, moments: Moments) -> tuple[np.ndarray, Moments]:
        return self._function.whole(self._given.coding.to_floats(levels, self._given.channels), moments)

    def _rounded(self, length: int) -> int:
        return math.ceil(length / self._multiple) * self._multiple

    def _patches(self, image: np.ndarray) -> np.ndarray:
        """As many patches as `_budget` allows, each from the middle of a cell of an even grid."""
        height, width = image.shape[:2]
        tall, wide = min(self._patch, height), min(self._patch, width)
        count = max(1, self._budget // (tall * wide))
        rows = min(count, max(1, round(math.sqrt(count * (height / tall) / (width / wide)))))

        def starts(side: int, length: int, cells: int) -> np.ndarray:
            return ((np.arange(cells) + 0.5) * side / cells - length / 2).clip(0, side - length).astype(int)

        corners = itertools.product(starts(height, tall, rows), starts(width, wide, count // rows))
        return np.array([image[top : top + tall, left : left + wide] for top, left in corners])

    def _part(
        self, translated: np.ndarray, source: np.ndarray, top: int, left: int, height: int, width: int
    ) -> np.ndarray:
        """The part of `translated` that corresponds to this rectangle of `source`, at the model's output scale."""
        down, across = (new / old for new, old in zip(translated.shape[1:3], source.shape[:2], strict=True))
        rows = slice(round(top * down), math.ceil((top + height) * down))
        part = translated[0, rows, round(left * across) : math.ceil((left + width) * across)]
        if self._keeps_kind:
            return with_channels(to_pixels(part, source.dtype.type), source.shape[2])
        return self._made.coding.of_floats(part)


def _stacked(bands: Iterator[np.ndarray], count: int) -> np.ndarray:
    """`np.vstack` without a second copy of the whole. No band is more than a pixel higher than the first."""
    first, filled = next(bands), 0
    whole = np.empty((count * (len(first) + 1), *first.shape[1:]), first.dtype)
    for band in itertools.chain([first], bands):
        whole[filled : filled + len(band)] = band
        filled += len(band)
    return whole[:filled]
