"""Arrays in .npy, .npz and IDX files, mapped from disk so that their size does not matter."""

import contextlib
import gzip
import math
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from gan_dist.errors import UsageError, suggest
from gan_dist.files import cache_root, check_room, writing

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# The names that images usually have, each with those of its labels.
_KEYS = {
    "images": ("labels", "y"),
    "x_train": ("y_train",),
    "train_images": ("train_labels",),
    "x": ("y", "labels"),
    "data": ("labels", "target", "y"),
    "arr_0": ("arr_1",),
}
_HELD_OUT_KEYS = {"x_test": ("y_test",), "test_images": ("test_labels",)}
_IN_MEMORY = 32 * 2**20
Header = tuple[tuple[int, ...], bool, np.dtype]


@dataclass(frozen=True)
class StoredArray:
    """An array whose header has been read, and whose values have not."""

    path: Path
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]


@dataclass(frozen=True)
class ArrayFile:
    images: StoredArray
    labels: StoredArray | None = None
    classes: StoredArray | None = None


def is_array_file(path: Path) -> bool:
    if path.suffix.lower() in (".npy", ".npz"):
        return True
    with contextlib.suppress(OSError, EOFError, zlib.error), _open_plain(path) as file:
        head = file.read(6)
        return head == b"\x93NUMPY" or _is_idx(head)
    return False


def idx_in_folder(folder: Path, held_out: bool = False) -> Path | None:
    """The images of a folder laid out as MNIST is."""
    split = "t10k" if held_out else "train"
    names = (f"{split}-images{joint}idx3-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


def open_arrays(path: Path, key: str | None, held_out: bool = False) -> ArrayFile:
    with _explained(path):
        if path.suffix.lower() == ".npz":
            return _open_npz(path, key, held_out)
        sibling = path.with_name(re.sub(r"images([-.])idx\d", r"labels\1idx1", path.name))
        labels = _stored(sibling, lambda: _open_plain(sibling)) if sibling != path and sibling.exists() else None
        return ArrayFile(_stored(path, lambda: _open_plain(path)), labels)


def _open_npz(path: Path, key: str | None, held_out: bool) -> ArrayFile:
    archive = zipfile.ZipFile(path)
    members = {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}
    lowered = {name.lower(): name for name in members}

    def stored(name: str) -> StoredArray:
        return _stored(path, lambda: archive.open(members[name]))

    def optional(*names: str) -> StoredArray | None:
        return next((stored(lowered[name]) for name in names if name in lowered), None)

    if held_out:
        key = next((lowered[name] for name in _HELD_OUT_KEYS if name in lowered), key)
    if key is None:
        usual = [lowered[name] for name in _KEYS if name in lowered]
        candidates = usual[:1] or [name for name in members if len(stored(name).shape) > 2] or list(members)
        if len(candidates) != 1:
            raise UsageError(f"{path} holds {', '.join(members) or 'nothing'}. Name the images with --array-key.")
        key = candidates[0]
    if key not in members:
        raise UsageError(f"{path} has no array {key!r}. {suggest(key, members)}")
    label_keys = (_KEYS | _HELD_OUT_KEYS).get(key.lower(), ("y" + key.lower()[1:], "labels"))
    images, labels = stored(key), optional(*(name for name in label_keys if name != key.lower()))
    if key == "arr_0" and labels and len(labels.shape) > 2:
        labels = None  # a second set of images
    return ArrayFile(images, labels, optional("classes"))


def _open_plain(path: Path) -> Any:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def _is_idx(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and 1 <= head[3] <= 4


def _header(file: IO[bytes]) -> Header:
    head = file.read(4)
    if _is_idx(head):
        return struct.unpack(f">{head[3]}I", file.read(4 * head[3])), False, np.dtype(_IDX_TYPES[head[2]])
    file.seek(0)
    first_version = np.lib.format.read_magic(file) == (1, 0)
    return np.lib.format.read_array_header_1_0(file) if first_version else np.lib.format.read_array_header_2_0(file)


def _stored(path: Path, opener: Callable[[], IO[bytes]]) -> StoredArray:
    def load() -> np.ndarray:
        with _explained(path), opener() as file:
            shape, fortran, dtype = _header(file)
            if dtype.hasobject:
                raise ValueError("it holds pickled objects; save one numeric array of equal-sized images")
            values = _values(path, file, dtype, math.prod(shape))
            return values.reshape(shape, order="F" if fortran else "C")

    with opener() as file:
        return StoredArray(path, _header(file)[0], load)


def _values(path: Path, file: IO[bytes], dtype: np.dtype, count: int) -> np.ndarray:
    if count * dtype.itemsize <= _IN_MEMORY:
        return np.frombuffer(file.read(count * dtype.itemsize + 1), dtype, count)
    if not isinstance(file, gzip.GzipFile | zipfile.ZipExtFile):
        return np.memmap(file, dtype, "r", offset=file.tell(), shape=(count,))

    def read() -> bytes:
        with _explained(path):
            return file.read(_IN_MEMORY)

    with writing(cache_root()):
        cache_root().mkdir(parents=True, exist_ok=True)
        check_room(cache_root(), count * dtype.itemsize)
    with writing(cache_root()), tempfile.TemporaryFile(dir=cache_root()) as unpacked:
        unpacked.writelines(iter(read, b""))
        unpacked.flush()
        return np.memmap(unpacked, dtype, "r", shape=(count,))


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot read the array in {path}; it is cut short or not an array ({error}).") from None
