"""The interface of a data source: images and their labels, accessed by index."""

import abc
import copy
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from gan_dist.cache import Cache
from gan_dist.data.images import decode
from gan_dist.data.images.coding import PLAIN, Coding, Mask
from gan_dist.data.images.decode import Picture
from gan_dist.data.images.values import Values
from gan_dist.settings.reading import ReadingSettings

_LARGEST_NATURAL = 256
Degradation = Callable[[np.ndarray, Sequence[int]], np.ndarray]
"""See `nn.degradation`."""


class Source(abc.ABC):
    """Opening a source, `version` and `typical_side` are cheap. The rest is needed only when the cache is cold."""

    label: str
    remark: str | None = None
    """Something that the user should know, found while reading."""
    value_range: tuple[float, ...] = ()
    """The values of black and white, if one range was detected for all files of more than 8 bits."""
    is_remote = False
    reads_in_order = False
    """Whether an image comes much faster after the one before it, as the frames of a video do."""
    is_side = False
    """Whether it holds a side of pairs, so that its labels do not count and its masks do."""
    needs_labels = True
    """Whether an image without a label is left out, so that the others keep theirs."""
    may_lack_labels = False
    """Whether a set in which many images have no label is read without classes, and not refused."""
    clips_values = True
    """Whether values far outside the coding's range are clipped, and not refused."""
    coding: Coding = PLAIN
    """The code that opens the source may set another coding, before any image is read."""
    degradation: Degradation | None = None
    """If it is set, the source stands for the inputs that this makes of its images."""

    def __init__(self, settings: ReadingSettings) -> None:
        self.settings = settings
        self.background = decode.parse_colour(settings.background)

    def with_settings(self, settings: ReadingSettings) -> Self:
        """A copy that may have another value range and coding. Call this before any image has been `read`."""
        twin = copy.copy(self)
        twin.settings = settings
        return twin

    @abc.abstractmethod
    def version(self) -> str:
        """Changes when any file does."""

    @abc.abstractmethod
    def typical_shape(self) -> tuple[int, int]:
        """The height and width of a typical image."""

    @abc.abstractmethod
    def seems_grey(self) -> bool:
        """Whether the images are grey, judging by a few headers."""

    def variant(self) -> str:
        """A cache key that tells apart different readings of one source, which are cached side by side."""
        return ""

    def typical_side(self) -> int:
        return min(self.typical_shape())

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def name(self, index: int) -> str: ...

    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def read(self, index: int, least_side: int | None = None, alpha: bool = False) -> Picture:
        """The image, as levels of the source's coding. Raises `Unreadable` or `LeftOut`. Any thread may call it."""
        return self.shown(index, least_side, alpha) if self.coding == PLAIN else self.coded(self.values(index))

    def coded(self, values: Values) -> Picture:
        if not self.clips_values:
            self.coding.check_range(values, f"An image of {self.label}")
        levels = self.coding.of_values(values, self.background)
        return Picture(levels, False, zlib.crc32(values.colours.tobytes()), isinstance(self.coding, Mask))

    @abc.abstractmethod
    def shown(self, index: int, least_side: int | None, alpha: bool) -> Picture:
        """The image in 8 bits, as a viewer shows it. It may be shrunk, as long as no side is below `least_side`."""

    @abc.abstractmethod
    def values(self, index: int) -> Values:
        """The upright image, with its values as they are stored."""

    @abc.abstractmethod
    def checksum(self, index: int) -> int:
        """A checksum of the image as it is stored. Raises the same errors as `read`."""

    @abc.abstractmethod
    def labels(self, used: np.ndarray) -> tuple[np.ndarray | None, list[str]]:
        """The class number of each of these images, and the names of the classes."""

    def sizes(self) -> np.ndarray:
        """The stored size of each image in bytes, or zeros if the sizes cannot differ."""
        return np.zeros(len(self), np.uint32)

    def known_grey(self) -> np.ndarray:
        """For each image, whether it is known to be grey without being read."""
        return np.zeros(len(self), bool)

    def expect(self, indices: np.ndarray) -> None:  # noqa: B027
        """Announce which images will be read, so that a container can unpack them in one pass."""

    @abc.abstractmethod
    def stay_in_place(self, cache: Cache) -> None:
        """Prepare for streaming in any order, without a pass over all the images where that can be avoided."""

    def natural_size(self) -> int:
        """The image size to use when none is given."""
        fixed = int(self.settings.crop) if self.settings.crop.isdecimal() else 0
        return min(self.typical_side(), fixed or _LARGEST_NATURAL, _LARGEST_NATURAL)

    def natural_shape(self) -> tuple[int, int]:
        """The height and width to use when none is given, for a model that keeps the images' aspect ratio."""
        height, width = self.typical_shape()
        scale = min(1, _LARGEST_NATURAL / math.sqrt(height * width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def left_out(self) -> list[tuple[str, str]]:
        """The names of valid files that are not used, each with the reason."""
        return []

    def ignored(self) -> int:
        """How many files are not images."""
        return 0

    def reading(self) -> str | None:
        """How the source was interpreted, where there was a choice."""
        return "; ".join(self.notes()) or None

    def notes(self) -> list[str]:
        return []

    def _limited(self, items: np.ndarray, labels: Callable[[], np.ndarray | None] = lambda: None) -> np.ndarray:
        """Keep --max-images of `items`, evenly spaced. A class that would be missed takes a place from the largest."""
        limit = self.settings.max_images
        if not limit or limit >= len(items):
            return items
        chosen = spread(len(items), limit)
        if (own := labels()) is not None:
            classes, firsts = np.unique(own, return_index=True)
            counts = np.bincount(own[chosen], minlength=classes[-1] + 1)
            for first in firsts[counts[classes] == 0]:
                if counts[largest := counts.argmax()] > 1:
                    chosen[np.flatnonzero(own[chosen] == largest)[-1]] = first
                    counts[largest] -= 1
        return items[np.sort(chosen)]


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` of the numbers below `count`, evenly spaced."""
    most = min(most, count)
    return np.arange(most) * count // max(1, most)


def batches(count: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))
