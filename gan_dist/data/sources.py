"""Files or an array, as numbered pictures with labels."""

import abc
import contextlib
import errno
import functools
import hashlib
import io
import math
import posixpath
import statistics
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, TypeVar

import numpy as np

from gan_dist.data import arrays, decode
from gan_dist.data.arrayfiles import ArrayFile
from gan_dist.data.decode import Picture
from gan_dist.data.tree import Entry, Tree, file_stamp
from gan_dist.errors import Failure, UsageError
from gan_dist.settings.reading import ReadingSettings

T = TypeVar("T")
_PROBES = 64
_LARGEST_NATURAL = 256


class Source(abc.ABC):
    """Opening one, `version` and `typical_side` are cheap. The rest is needed only when the cache is cold."""

    label: str
    remark: str | None = None
    """Something that the user should know, found while reading."""

    def __init__(self, settings: ReadingSettings) -> None:
        self.settings = settings
        self.background = decode.parse_colour(settings.background)

    @abc.abstractmethod
    def version(self) -> str:
        """Changes when any file does."""

    @abc.abstractmethod
    def typical_side(self) -> int:
        """The shortest side of a typical picture."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def name(self, index: int) -> str: ...

    @abc.abstractmethod
    def read(self, index: int, least_side: int | None = None) -> Picture:
        """Raises `Unreadable` or `LeftOut`."""

    @abc.abstractmethod
    def labels(self, used: Sequence[int]) -> tuple[np.ndarray | None, list[str]]:
        """The class number of each of these pictures, and the names of the classes."""

    def natural_size(self) -> int:
        """The image size to use when none is given."""
        fixed = int(self.settings.crop) if self.settings.crop.isdecimal() else 0
        return min(self.typical_side(), fixed or _LARGEST_NATURAL, _LARGEST_NATURAL)

    def ignored(self) -> int:
        """How many files are not images."""
        return 0

    def reading(self) -> str | None:
        """How the source was interpreted, where there was a choice."""
        return None

    def _limited(self, items: Sequence[T]) -> Sequence[T]:
        limit = self.settings.max_images
        return [items[i * len(items) // limit] for i in range(limit)] if limit and limit < len(items) else items


class FileSource(Source):
    def __init__(self, tree: Tree, settings: ReadingSettings) -> None:
        super().__init__(settings)
        self.tree, self.label = tree, tree.label

    def version(self) -> str:
        digest = hashlib.sha256(repr(decode.formats()).encode())
        for entry in self.tree.entries:
            digest.update(f"{entry.name}\0{entry.stamp}\0".encode(errors="surrogateescape"))
        return digest.hexdigest()

    def typical_side(self) -> int:
        entries = [entry for entry in self.tree.entries if decode.named_like_image(entry.name)] or self._images
        sides = []
        for entry in entries[:: max(1, len(entries) // _PROBES)]:
            try:
                with self.tree.open(entry) as file:
                    sides += [min(size)] if (size := decode.header_size(file)) else []
            except OSError:
                continue  # decoding names it
        return statistics.median_low(sides or [1])

    @functools.cached_property
    def _images(self) -> list[Entry]:
        return [entry for entry in self.tree.entries if decode.named_like_image(entry.name) or self._sniff(entry)]

    @functools.cached_property
    def _chosen(self) -> Sequence[Entry]:
        return self._limited(self._images)

    def _sniff(self, entry: Entry) -> bool:
        try:
            with self.tree.open(entry) as file:
                return decode.looks_like_image(file)
        except OSError:
            return False

    def __len__(self) -> int:
        return len(self._chosen)

    def name(self, index: int) -> str:
        return self._chosen[index].name

    def checksum(self, index: int) -> int:
        with self._opened(index) as file:
            return zlib.crc32(file.read())

    def read(self, index: int, least_side: int | None = None) -> Picture:
        with self._opened(index) as file:
            data = file.read()
        picture = decode.decode(io.BytesIO(data), self.background, least_side)
        return Picture(picture.image, picture.converted, zlib.crc32(data))

    @contextlib.contextmanager
    def _opened(self, index: int) -> Iterator[BinaryIO]:
        try:
            with self.tree.open(self._chosen[index]) as file:
                yield file
        except OSError as error:
            if error.errno in (None, errno.ENOENT, errno.EACCES, errno.ELOOP):
                raise decode.Unreadable(error.strerror or str(error)) from None
            # The machine's trouble and not the file's, so the cache must not remember it.
            raise Failure(f"Reading {self.name(index)} failed: {error.strerror}. Run the command again.") from None

    def labels(self, used: Sequence[int]) -> tuple[np.ndarray | None, list[str]]:
        wrapping = posixpath.commonpath([posixpath.dirname(self.name(index)) for index in (used[0], used[-1])])
        start = len(wrapping) + bool(wrapping)
        numbers: dict[str, int] = {}
        labels = np.empty(len(used), np.int32)
        for position, index in enumerate(used):
            folder, slash, _ = self.name(index)[start:].partition("/")
            if not slash:
                if any("/" in self.name(other)[start:] for other in used):
                    self.remark = f"{self.name(index)} lies beside the subfolders, so they are not taken as classes."
                return None, []
            labels[position] = numbers.setdefault(folder, len(numbers))
        classes = sorted(numbers)
        return np.argsort([numbers[name] for name in classes]).astype(np.int32)[labels], classes

    def ignored(self) -> int:
        return len(self.tree.entries) - len(self._images)


class ArraySource(Source):
    def __init__(self, file: ArrayFile, label: str, settings: ReadingSettings, only: str | None = None) -> None:
        """`only` keeps the class of that name."""
        super().__init__(settings)
        self.file, self.label, self._only = file, label, only
        self._layout = arrays.choose_layout(file.images.shape, settings.layout, label)
        if (
            math.prod(n for axis, n in zip(self._layout, file.images.shape, strict=True) if axis in "HWP")
            > decode.MAX_PIXELS
        ):
            raise UsageError(f"The images in {label} have more than {decode.MAX_PIXELS:,} pixels each. Cut them up.")

    def version(self) -> str:
        return repr([file_stamp(array.path) for array in (self.file.images, self.file.labels) if array])

    def typical_side(self) -> int:
        return arrays.shortest_side(self.file.images.shape, self._layout)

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

    def read(self, index: int, least_side: int | None = None) -> Picture:
        pixels = arrays.to_uint8(self._pixels[self._chosen[index]], *self._range)
        image, has_alpha = decode.to_image(pixels), pixels.shape[-1] == 4
        image = decode.flatten(image, self.background).image if has_alpha else image
        return Picture(image, has_alpha, zlib.crc32(pixels.tobytes()))

    def labels(self, used: Sequence[int]) -> tuple[np.ndarray | None, list[str]]:
        labels, classes = self._labelling
        if labels is None or self._only or len(classes) < 2:
            return None, []
        return labels[np.asarray(self._chosen)[used]], classes

    def reading(self) -> str:
        black, white = self._range
        return (
            f"{self._pixels.dtype.name} {list(self.file.images.shape)} as {self._layout}, from {black:g} to {white:g}"
        )
