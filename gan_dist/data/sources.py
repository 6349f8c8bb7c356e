"""Numbered pictures with labels, and an array as such."""

import abc
import functools
import math
import zlib
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from gan_dist.data import arrays, decode
from gan_dist.data.arrayfiles import ArrayFile
from gan_dist.data.decode import Picture
from gan_dist.errors import UsageError
from gan_dist.settings.reading import ReadingSettings

T = TypeVar("T")
_LARGEST_NATURAL = 256


class Source(abc.ABC):
    """Opening one, `version` and `typical_side` are cheap. The rest is needed only when the cache is cold."""

    label: str
    remark: str | None = None
    """Something that the user should know, found while reading."""
    value_range: tuple[float, ...] = ()
    """Black and white, if one pair was found for all files of more than 8 bits."""

    def __init__(self, settings: ReadingSettings) -> None:
        self.settings = settings
        self.background = decode.parse_colour(settings.background)

    @abc.abstractmethod
    def version(self) -> str:
        """Changes when any file does."""

    @abc.abstractmethod
    def typical_shape(self) -> tuple[int, int]:
        """The height and width of a typical picture."""

    def variant(self) -> str:
        """Tells apart readings of one source that are cached side by side."""
        return ""

    def typical_side(self) -> int:
        return min(self.typical_shape())

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def name(self, index: int) -> str: ...

    @abc.abstractmethod
    def read(self, index: int, least_side: int | None = None, alpha: bool = False) -> Picture:
        """Raises `Unreadable` or `LeftOut`."""

    @abc.abstractmethod
    def labels(self, used: Sequence[int]) -> tuple[np.ndarray | None, list[str]]:
        """The class number of each of these pictures, and the names of the classes."""

    def natural_size(self) -> int:
        """The image size to use when none is given."""
        fixed = int(self.settings.crop) if self.settings.crop.isdecimal() else 0
        return min(self.typical_side(), fixed or _LARGEST_NATURAL, _LARGEST_NATURAL)

    def natural_shape(self) -> tuple[int, int]:
        """The same for a model that keeps the pictures' proportions."""
        height, width = self.typical_shape()
        scale = min(1, _LARGEST_NATURAL / math.sqrt(height * width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def left_out(self) -> list[tuple[str, str]]:
        """The names of sound files that are not among the pictures, each with the reason."""
        return []

    def ignored(self) -> int:
        """How many files are not images."""
        return 0

    def reading(self) -> str | None:
        """How the source was interpreted, where there was a choice."""
        return None

    def corrections(self) -> list[str]:
        """What of that --reader 1 gets wrong."""
        return []

    def _limited(self, items: Sequence[T]) -> Sequence[T]:
        limit = self.settings.max_images
        return [items[i * len(items) // limit] for i in range(limit)] if limit and limit < len(items) else items


class ArraySource(Source):
    def __init__(self, file: ArrayFile, label: str, settings: ReadingSettings, only: str | None = None) -> None:
        """`only` keeps the class of that name."""
        super().__init__(settings)
        self.file, self.label, self._only = file, label, only
        self._layout = arrays.choose_layout(file.images.shape, settings.layout or file.layout, label)
        if (
            math.prod(n for axis, n in zip(self._layout, file.images.shape, strict=True) if axis in "HWP")
            > decode.MAX_PIXELS
        ):
            raise UsageError(f"The images in {label} have more than {decode.MAX_PIXELS:,} pixels each. Cut them up.")

    def version(self) -> str:
        return repr([array.stamp for array in (self.file.images, self.file.labels, self.file.classes) if array])

    def typical_shape(self) -> tuple[int, int]:
        return arrays.height_and_width(self.file.images.shape, self._layout)

    @functools.cached_property
    def _pixels(self) -> np.ndarray:
        return arrays.as_nhwc(self.file.images.load(), self._layout)

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        return arrays.choose_range(self._pixels, self.settings.value_range, self.label)

    @functools.cached_property
    def _labelling(self) -> tuple[np.ndarray | None, list[str]]:
        if self.file.labels is None:
            return None, []
        values = arrays.read_labels(self.file.labels.load(), len(self._pixels), self.label)
        distinct, labels = np.unique(values, return_inverse=True)
        names = self.file.classes.load() if self.file.classes else distinct
        return labels.astype(np.int32), [str(name) for name in (names if len(names) == len(distinct) else distinct)]

    @functools.cached_property
    def _chosen(self) -> Sequence[int]:
        if self._only is None:
            return self._limited(range(len(self._pixels)))
        labels, classes = self._labelling
        return self._limited(np.flatnonzero(labels == classes.index(self._only)).tolist())

    def __len__(self) -> int:
        return len(self._chosen)

    def name(self, index: int) -> str:
        return f"image {self._chosen[index]}"

    def read(self, index: int, least_side: int | None = None, alpha: bool = False) -> Picture:
        pixels = arrays.to_uint8(self._pixels[self._chosen[index]], *self._range)
        image, has_alpha = decode.to_image(pixels), pixels.shape[-1] == 4
        image = decode.flatten(image, self.background, alpha).image if has_alpha else image
        return Picture(image, has_alpha, zlib.crc32(pixels.tobytes()))

    def labels(self, used: Sequence[int]) -> tuple[np.ndarray | None, list[str]]:
        labels, classes = self._labelling
        if labels is None or self._only or len(classes) < 2:
            return None, []
        return labels[np.asarray(self._chosen)[used]], classes

    def reading(self) -> str:
        black, white = self._range
        array = f"{self._pixels.dtype.name} {list(self.file.images.shape)} as {self._layout}"
        return "; ".join([*self.file.notes, f"{array}, from {black:g} to {white:g}"])

    def corrections(self) -> list[str]:
        return list(self.file.notes[-1:]) if self.file.layout and not self.settings.layout else []
