"""Arrays in .npy, .npz and IDX files, mapped from disk so that their size does not matter."""

import contextlib
import functools
import gzip
import io
import math
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from gan_dist.data.splits import Wanted, kind_of, note
from gan_dist.data.storage.formats.zip import read_header
from gan_dist.data.storage.ranges import File
from gan_dist.errors import UsageError, suggest
from gan_dist.files import cache_folder, check_room, writing

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# The usual names of an array of images, each with the usual names of its labels.
_KEYS = {
    "images": ("labels", "y"),
    "x_train": ("y_train",),
    "train_images": ("train_labels",),
    "x": ("y", "labels"),
    "data": ("labels", "target", "y"),
    "arr_0": ("arr_1",),
}
_IMAGES = re.compile(r"(?<![a-z])(images?|imgs|x|data)(?![a-z])")
_IN_MEMORY = 32 * 2**20
Header = tuple[tuple[int, ...], bool, np.dtype]


class Rows(NamedTuple):
    """How to read a slice of an array straight from its file, without loading the rest."""

    axis: int
    """The axis that is sliced: 0 or -1."""
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]


class StoredArray(NamedTuple):
    """An array whose header has been read, and whose values have not."""

    stamp: int
    """Changes when the values do."""
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    rows: Rows | None = None
    fill: Any = None
    """What its values are before they are written, in a format that can be written bit by bit."""
    has_gaps: bool = False
    """Whether the file says that some were never written."""

    def transposed(self) -> "StoredArray":
        """The array with its axes in reverse order."""
        rows = self.rows
        turned = rows and Rows(-1 - rows.axis, rows.dtype, lambda start, stop: rows.read(start, stop).T)
        return self._replace(shape=self.shape[::-1], load=lambda: self.load().T, rows=turned)

    @staticmethod
    def of(values: np.ndarray) -> "StoredArray":
        return StoredArray(zlib.crc32(values.tobytes()), values.shape, lambda: values)


class ArrayFile(NamedTuple):
    images: StoredArray
    labels: StoredArray | None = None
    classes: StoredArray | None = None
    notes: Sequence[str] = ()
    """The choices that were made in opening it."""
    layout: str | None = None
    """The order of the axes, where the file's name implies it and the shape does not."""
    is_remote: bool = False

    def named(self, name: str) -> "ArrayFile":
        if not re.search(r"(^|/)emnist-[^/]*idx3", name.lower()):
            return self
        return self._replace(layout="NWH", notes=[*self.notes, "EMNIST, which is stored transposed"])


Members = Mapping[str, Callable[[], StoredArray]]
"""The arrays of a file that has several, by name."""


def npz_members(label: str, stamp: int, file: IO[bytes], place: File | None) -> Members:
    archive = zipfile.ZipFile(file)

    def member(name: str) -> StoredArray:
        about, own = archive.getinfo(name), None
        if place and about.compress_type == zipfile.ZIP_STORED:
            with explained(label), place.part(about.header_offset, 64).open() as header:
                own = place.part(about.header_offset + read_header(header)[1], about.file_size)
        return stored(label, stamp, functools.partial(archive.open, name), own)

    return {name[:-4]: functools.partial(member, name) for name in archive.namelist() if name.endswith(".npy")}


def names_images(name: str) -> bool:
    """Whether the name suggests an array of many images: images and x_test do, but image_007 does not."""
    return bool(_IMAGES.search(name.lower())) and not re.search(r"\d", name)


def are_statistics(names: Iterable[str]) -> bool:
    return {"mu", "sigma"} <= set(names) and not any(map(names_images, names))


def choose(members: Members, key: str | None, wanted: Wanted, label: str) -> ArrayFile:
    """Pick the array of images among a file's arrays, with its labels."""
    lowered = {name.lower(): name for name in members}
    if key is None and are_statistics(members):
        raise UsageError(
            f"{label} holds the mean and the covariance of features, as published for FID, and no images. "
            "It serves as the --data of `gan-dist evaluate --features fid`."
        )

    def optional(*names: str) -> StoredArray | None:
        return next((members[lowered[name]]() for name in names if name in lowered), None)

    parts = [name for name in members if kind_of(name) and (names_images(name) or len(members[name]().shape) > 2)]
    usual = [lowered[name] for name in _KEYS if name in lowered]
    has_other = any(kind_of(name) != "train" for name in parts)
    if (wanted.held_out and (has_other or wanted.name)) or (key is None and (wanted.name or (has_other and not usual))):
        key = wanted.one_of(parts or usual[:1] or members, label)
    if key is None:
        candidates = usual[:1] or [name for name in members if len(members[name]().shape) > 2] or list(members)
        if len(candidates) != 1:
            raise UsageError(f"{label} holds {', '.join(members) or 'nothing'}. Name the images with --array-key.")
        key = candidates[0]
    if key not in members:
        raise UsageError(f"{label} has no array {key!r}. {suggest(key, members)}")
    notes = note([key], parts) if key in parts else []
    akin = [_IMAGES.sub(word, key.lower()) for word in ("labels", "label", "y")]
    label_keys = (_KEYS | {"test_images": ("test_labels",)}).get(key.lower(), ("y" + key.lower()[1:], *akin, "labels"))
    images, labels = members[key](), optional(*(name for name in label_keys if name != key.lower()))
    if key == "arr_0" and labels and len(labels.shape) > 2:
        labels = None  # a second set of images
    return ArrayFile(images, labels, optional("classes"), notes)


def unzipped(file: IO[bytes]) -> Any:
    packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return gzip.open(file) if packed else file


def is_idx(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and 1 <= head[3] <= 4


def _header(file: IO[bytes]) -> Header:
    head = file.read(4)
    if is_idx(head):
        return struct.unpack(f">{head[3]}I", file.read(4 * head[3])), False, np.dtype(_IDX_TYPES[head[2]])
    file.seek(0)
    first_version = np.lib.format.read_magic(file) == (1, 0)
    return np.lib.format.read_array_header_1_0(file) if first_version else np.lib.format.read_array_header_2_0(file)


def stored(label: str, stamp: int, opener: Callable[[], IO[bytes]], place: File | None = None) -> StoredArray:
    """Read the header of an .npy or IDX file. `place` gives the file's bytes, if they can be read by offset."""

    def blocks(file: IO[bytes], left: int) -> Iterator[bytes]:
        with explained(label):
            while left > 0 and (block := file.read(min(left, 2**24))):
                left -= len(block)
                yield block
            file.read(1)  # reaching the end makes a compressed file verify its checksum

    def load() -> np.ndarray:
        with explained(label), opener() as file:
            shape, fortran, dtype = _header(file)
            if dtype.hasobject:
                raise ValueError("it holds pickled objects; save one numeric array of equal-sized images")
            count = math.prod(shape)
            if not fits_in_memory(count * dtype.itemsize) and isinstance(getattr(file, "raw", None), io.FileIO):
                values: np.ndarray = np.memmap(file, dtype, "r", offset=file.tell(), shape=(count,))
            else:
                values = spooled((count,), dtype, blocks(file, count * dtype.itemsize))
            return values.reshape(shape, order="F" if fortran else "C")

    with explained(label), opener() as file:
        (shape, fortran, dtype), rows = _header(file), None
        if place and shape and dtype.kind in "buif" and not isinstance(file, gzip.GzipFile):
            if place.size < file.tell() + math.prod(shape) * dtype.itemsize:
                raise EOFError("its last values are missing")
            rows = rows_at(place.part(file.tell(), place.size), shape[::-1] if fortran else shape, dtype)
            rows = StoredArray(stamp, shape, load, rows).transposed().rows if fortran else rows
        return StoredArray(stamp, shape, load, rows)


def rows_at(place: File, shape: tuple[int, ...], dtype: np.dtype) -> Rows:
    """A reader for slices of an array that is stored at `place` in C order."""
    size = math.prod(shape[1:]) * dtype.itemsize

    def read(start: int, stop: int) -> np.ndarray:
        data = place.part(int(start) * size, int(stop - start) * size).read()
        return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])

    return Rows(0, dtype, read)


def blocks_of(array: Any) -> Iterator[bytes]:
    rows = max(1, 2**24 // max(1, array.dtype.itemsize * math.prod(array.shape[1:])))
    return (array[start : start + rows].tobytes() for start in range(0, len(array), rows))


def fits_in_memory(size: int) -> bool:
    return size <= _IN_MEMORY


def spooled(shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[bytes]) -> np.ndarray:
    """The blocks as one array: in memory if it is small, or else memory-mapped from a temporary file in the cache."""
    size = math.prod(shape) * dtype.itemsize
    if fits_in_memory(size):
        return np.frombuffer(b"".join(blocks), dtype, math.prod(shape)).reshape(shape)
    with writing(folder := cache_folder("arrays")):
        check_room(folder, size)
        with tempfile.TemporaryFile(dir=folder) as unpacked:
            unpacked.writelines(blocks)
            unpacked.flush()
            return np.memmap(unpacked, dtype, "r", shape=shape)


@contextlib.contextmanager
def explained(label: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot read the array in {label}; it is cut short or not an array ({error}).") from None
