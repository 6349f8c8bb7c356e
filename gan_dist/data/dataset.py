"""Decoded images, with a summary of how they were read."""

import abc
import math
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from gan_dist.data.identity import Identity, outline_of
from gan_dist.data.images.coding import PLAIN, Coding, Mask, parse
from gan_dist.data.images.decode import with_channels
from gan_dist.data.sources.base import Source, batches, spread
from gan_dist.errors import UsageError
from gan_dist.files import replacing

_LISTED = 50


@dataclass
class Summary:
    label: str
    identity: Identity = field(default_factory=Identity)
    classes: list[str] = field(default_factory=list)
    reading: str | None = None
    remark: str | None = None
    misaligned: str = ""
    """For the first side of pairs: a message about those whose sides do not line up."""
    value_range: list[float] = field(default_factory=list)
    """The values of black and white, if they were detected from files of more than 8 bits."""
    coding: str = str(PLAIN)
    typical_shape: list[int] = field(default_factory=list)
    """The height and width of the images as they are stored."""
    used: int = 0
    dropped: list[int] = field(default_factory=list)
    """The indices in the source of the images that were not used."""
    converted: int = 0
    upscaled: int = 0
    ignored: int = 0
    left_out: list[tuple[str, str]] = field(default_factory=list)
    rejected: list[tuple[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.identity = Identity(*self.identity)  # JSON gives a list

    @classmethod
    def of(cls, source: Source, used: np.ndarray) -> tuple["Summary", np.ndarray | None]:
        """What the source itself knows of the images in use, and their labels."""
        labels, classes = source.labels(used)
        identity = Identity(outline=outline_of(source, used, labels))
        summary = cls(
            source.label, identity, classes, source.reading(), source.remark, value_range=list(source.value_range)
        )
        summary.coding, summary.typical_shape = str(source.coding), list(source.typical_shape())
        summary.used, summary.ignored, summary.left_out = len(used), source.ignored(), source.left_out()
        return summary, labels

    @property
    def fingerprint(self) -> str:
        return self.identity.fingerprint

    @property
    def is_streamed(self) -> bool:
        return self.identity.is_streamed

    def add_remark(self, remark: str) -> None:
        self.remark = f"{self.remark}\n{remark}" if self.remark else remark

    def counts(self) -> str:
        if self.is_streamed:  # conversions and rejections show only once an image is read
            return f"{self.used} used, {self.ignored} ignored, {len(self.left_out)} left out"
        return (
            f"{self.used} used, {self.converted} converted, {self.ignored} ignored, "
            f"{len(self.rejected)} rejected, {len(self.left_out)} left out"
        )

    def warnings(self) -> list[str]:
        found = []
        if self.upscaled:
            found.append(f"{self.upscaled} of the images in {self.label} are too small, and were upscaled.")
        found += filter(None, [self.remark, self.misaligned])
        by_reason = defaultdict(list)
        for name, reason in self.left_out:
            by_reason[reason].append(name)
        found += [f"{len(names)} left out, as {reason}:{listing(names)}" for reason, names in by_reason.items()]
        if self.rejected:
            found.append(self._rejects())
        return found

    def check(self, skip_bad: bool) -> None:
        if self.rejected and self.used and not skip_bad:
            raise UsageError(f"{self._rejects()}\nRepair or remove them, or pass --skip-bad to go on without them.")
        if not self.used and (self.left_out or self.rejected):
            raise UsageError("\n".join([f"None of the images in {self.label} can be used.", *self.warnings()]))
        if not self.used:
            advice = f"{self.ignored} other files were ignored. Give a folder or an archive of PNG or JPEG files."
            raise UsageError("\n".join([f"No images in {self.label}. {advice}", *self.warnings()]))

    def _rejects(self) -> str:
        files = "1 file" if len(self.rejected) == 1 else f"{len(self.rejected)} files"
        return f"{files} of {self.label} cannot be read:" + listing([f"{name}: {why}" for name, why in self.rejected])


def check_usable(source: Source) -> None:
    """Refuse ambiguous or empty data now, before anything is written and not in a decoding thread."""
    source.reading()
    if not len(source):
        Summary(source.label, ignored=source.ignored(), remark=source.remark).check(skip_bad=True)


def write_pixels_header(file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})


def listing(lines: list[str]) -> str:
    more = [f"and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else []
    return "".join(f"\n  {line}" for line in lines[:_LISTED] + more)


class UncroppedImages:
    """The images that random crops come from. Their shapes differ, so they are joined as one [pixels, channels]."""

    def __init__(self, rows: np.ndarray, shapes: np.ndarray) -> None:
        self.rows, self.shapes, self._ends = rows, shapes, np.cumsum(shapes.prod(axis=1))

    def windows(self, indices: np.ndarray, corners: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A crop of each image. `corners` gives each crop's top and left."""
        found = []
        for end, (height, width, top, left) in zip(
            self._ends[indices].tolist(), np.hstack([self.shapes[indices], corners]).tolist(), strict=True
        ):
            whole = self.rows[end - height * width : end].reshape(height, width, -1)
            found.append(whole[top : top + shape[0], left : left + shape[1]])
        return with_channels(np.array(found), shape[2])


class Dataset(abc.ABC):
    """Images of one size, accessed by index."""

    labels: np.ndarray | None
    summary: Summary
    shape: tuple[int, int]

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    @abc.abstractmethod
    def channels(self) -> int:
        """1, 3 or 4: the fewest channels that can represent all the images."""

    @abc.abstractmethod
    def subset(self, indices: np.ndarray) -> "tuple[Decoded, np.ndarray]":
        """A decoded data set that contains these images, and their indices in it."""

    @property
    def coding(self) -> Coding:
        return parse(self.summary.coding)

    def forgiving(self) -> "Dataset":
        """This data set, but with any unreadable image replaced by another instead of raising an error."""
        return self

    def warnings(self) -> list[str]:
        """Warnings about the images that have been read so far, beyond those of the summary."""
        return []

    def take(self, indices: np.ndarray, channels: int) -> np.ndarray:
        return self.middles(indices, (*self.shape, channels))

    def middles(self, indices: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
        """The centre crop of each image, of this shape."""
        (height, width, channels), (decoded, places) = shape, self.subset(indices)
        top, left = (self.shape[0] - height) // 2, (self.shape[1] - width) // 2
        levels = decoded.pixels[places, top : top + height, left : left + width]
        return with_channels(levels, self.coding.kept_channels(channels))

    def floats(self, indices: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
        """The centre crops as floats in [-1, 1], as a network takes them."""
        return self.coding.to_floats(self.middles(indices, shape), shape[2])

    def save(self, path: Path, channels: int, comment: str) -> None:
        """Save the data set as an .npz, in blocks so that the images need not fit in memory."""
        with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            archive.comment, labels = comment.encode(), []
            like = self.coding.to_native(np.zeros((1, self.coding.kept_channels(channels)), self.coding.level_type))
            with archive.open("images.npy", "w", force_zip64=True) as file:
                write_pixels_header(file, (len(self), *self.shape, like.shape[-1]), like.dtype)
                for indices in batches(len(self), max(1, 2**22 // math.prod(self.shape))):
                    decoded, places = self.subset(indices)
                    file.write(self.coding.to_native(decoded.take(places, channels)).tobytes())
                    labels.append(decoded.labels_of(places))
            if self.summary.classes:
                for name, values in {"labels": np.concatenate(labels), "classes": self.summary.classes}.items():
                    with archive.open(f"{name}.npy", "w") as file:
                        np.save(file, np.asarray(values))

    def spread(self, count: int) -> np.ndarray:
        """The indices of up to `count` images, evenly spaced."""
        return spread(len(self), count)


class Decoded(Dataset):
    def __init__(
        self,
        pixels: np.ndarray,
        labels: np.ndarray | None,
        summary: Summary,
        wholes: UncroppedImages | None = None,
        proportions: np.ndarray | None = None,
    ) -> None:
        """`pixels` are levels [count, height, width, channels], usually mapped from the cache.

        With `wholes`, `pixels` are the centre crops of the same images. `proportions` are the stored aspect ratios.
        """
        self.proportions = np.ones(len(pixels)) if proportions is None else proportions
        self.pixels, self.labels, self.summary, self.wholes = pixels, labels, summary, wholes
        self.shape = pixels.shape[1], pixels.shape[2]

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def channels(self) -> int:
        return self.coding.channels if isinstance(self.coding, Mask) else self.pixels.shape[-1]

    def subset(self, indices: np.ndarray) -> "tuple[Decoded, np.ndarray]":
        return self, indices

    def take(self, indices: np.ndarray, channels: int) -> np.ndarray:
        is_all = len(indices) == len(self) and (indices == np.arange(len(self))).all()  # as in a stream's batch
        return with_channels(self.pixels if is_all else self.pixels[indices], self.coding.kept_channels(channels))

    def labels_of(self, indices: np.ndarray) -> np.ndarray:
        return np.zeros(len(indices), np.int32) if self.labels is None else self.labels[indices]


def readings_of(datasets: Sequence[Dataset]) -> list[str]:
    return [f"{dataset.summary.label.rpartition('/')[2]}: {dataset.summary.reading}" for dataset in datasets]


def identity_of(datasets: Sequence[Dataset]) -> Identity:
    return Identity.joined([dataset.summary.identity for dataset in datasets])
