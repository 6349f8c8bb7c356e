"""Data sets in one or a few files of numbers: HDF5, MATLAB, CSV, IDX, and .npy or .npz files in a folder."""

import contextlib
import functools
import math
import os
import posixpath
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from gan_dist.data import splits
from gan_dist.data.sources.arrays import hdf5, matlab, stored
from gan_dist.data.sources.arrays.csvfile import open_csv
from gan_dist.data.sources.arrays.stored import ArrayFile, Rows, StoredArray, explained, spooled
from gan_dist.data.storage.listing import Entry
from gan_dist.data.storage.tree import Tree, of_files
from gan_dist.errors import UsageError
from gan_dist.settings.reading import ReadingSettings

_IDX = re.compile(r"images([-.])idx3-ubyte")
_BUFFER = 2**16
"""The read buffer is small, since for most arrays only the header is read."""


def _stem(entry: Entry) -> str:
    return posixpath.splitext(posixpath.basename(entry.name))[0]


def _with(tree: Tree, *suffixes: str) -> list[Entry]:
    return [entry for entry in tree.entries if entry.name.lower().endswith(suffixes)]


def open_arrays(location: str | Path, key: str | None, wanted: splits.Wanted | None = None) -> ArrayFile:
    """One .npz, .npy or IDX file. The labels of an IDX file lie beside it."""
    tree = of_files(location := str(location))
    if location.lower().endswith(".npz"):
        with explained(location):
            return stored.choose(_npz(tree, tree.entries[0]), key, wanted or splits.Wanted(), location)
    folder, name = os.path.split(location)
    labels = os.path.join(folder, re.sub(r"images([-.])idx\d", r"labels\1idx1", name))
    trees = [tree, of_files(labels)] if labels != location and os.path.isfile(labels) else [tree]
    images, *beside = (_array(each, each.entries[0]) for each in trees)
    return ArrayFile(images, next(iter(beside), None)).named(name)


def is_array_file(path: Path) -> bool:
    if path.suffix.lower() in (".npy", ".npz"):
        return True
    with contextlib.suppress(OSError, EOFError, zlib.error), stored.unzipped(path.open("rb")) as file:
        head = file.read(6)
        return head == b"\x93NUMPY" or stored.is_idx(head)
    return False


def idx_in_folder(folder: Path, held_out: bool = False) -> Path | None:
    """The IDX file of images in a folder that is laid out as MNIST is."""
    split = "t10k" if held_out else "train"
    names = (f"{split}-images{joint}idx3-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


def open_table(tree: Tree, settings: ReadingSettings, wanted: splits.Wanted) -> ArrayFile | None:
    """None if the tree has no array files, or only .npy files that hold one image each."""
    file = _open(tree, settings.array_key, wanted, settings.layout)
    return file and file._replace(is_remote=tree.is_remote)


def _open(tree: Tree, key: str | None, wanted: splits.Wanted, layout: str | None) -> ArrayFile | None:
    if idx := [entry for entry in tree.entries if _IDX.search(posixpath.basename(entry.name))]:
        entry, note = _one(tree, idx, wanted)
        labels = (_array(tree, e) for e in tree.entries if e.name == _IDX.sub(r"labels\1idx1-ubyte", entry.name))
        return ArrayFile(_array(tree, entry), next(labels, None), notes=note).named(entry.name)
    for suffixes, members in ((".h5", ".hdf5", ".hdf"), hdf5.members), ((".mat",), matlab.members), ((".npz",), _npz):
        if found := _with(tree, *suffixes):
            by_file = len(found) > 1 or splits.kind_of(found[0].name)
            entry, note = _one(tree, found, wanted) if by_file else (found[0], [])
            inner = splits.Wanted() if by_file else wanted
            with explained(tree.describe(entry)):
                file = stored.choose(members(tree, entry), key, inner, tree.describe(entry))
            if len(shape := file.images.shape) == 3 and hdf5.is_matlab(tree, entry):
                is_stack = not (shape[0] != shape[1] == shape[2] or shape[2] in (3, 4))
                file = file._replace(layout="HWN" if is_stack else None)  # MATLAB stacks along the last axis
            return file._replace(notes=[*note, *file.notes])
    if found := _with(tree, ".npy"):
        return _npy_files(tree, found, key, wanted, layout)
    if found := _with(tree, ".csv"):
        entry, note = _one(tree, found, wanted)
        return open_csv(tree, entry)._replace(notes=note)
    return None


def _one(tree: Tree, entries: Sequence[Entry], wanted: splits.Wanted) -> tuple[Entry, list[str]]:
    by_name = {entry.name: entry for entry in entries}
    name = wanted.one_of(by_name, tree.label)
    return by_name[name], splits.note([name], by_name)


def _array(tree: Tree, entry: Entry) -> StoredArray:
    def opener() -> IO[bytes]:
        return stored.unzipped(tree.stream(entry, _BUFFER))

    return stored.stored(tree.describe(entry), tree.stamp_of(entry), opener, tree.in_place(entry))


def _npz(tree: Tree, entry: Entry) -> stored.Members:
    file = tree.stream(entry, _BUFFER)
    return stored.npz_members(tree.describe(entry), tree.stamp_of(entry), file, tree.in_place(entry))


def _npy_files(
    tree: Tree, entries: Sequence[Entry], key: str | None, wanted: splits.Wanted, layout: str | None
) -> ArrayFile | None:
    members = {entry.name[:-4]: functools.partial(_array, tree, entry) for entry in entries}
    if key or len(entries) == 1 or any(stored.names_images(_stem(entry)) for entry in entries):
        return stored.choose(members, key, wanted, tree.label)
    shape = _array(tree, entries[0]).shape
    is_rows = (
        len(shape) == 2 and math.isqrt(shape[1]) ** 2 == shape[1] and (shape[1] == 784 or max(shape) > 8 * min(shape))
    )
    if not (layout or is_rows or len(shape) > 3 or (len(shape) == 3 and min(shape[0], shape[2]) > 4)):
        return None
    kinds = {splits.kind_of(name) for name in members}
    taken = (
        wanted.among(members, tree.label)
        if len(kinds - {None}) > 1 or (wanted.name and (kinds - {None} or wanted.held_out))
        else list(members)
    )
    parts = [members[name]() for name in taken]
    if odd := [name for name, part in zip(taken, parts, strict=True) if part.shape[1:] != parts[0].shape[1:]]:
        raise UsageError(f"{taken[0]}.npy and {odd[0]}.npy in {tree.label} differ in shape. Save them alike.")
    counts, stems = [part.shape[0] for part in parts], [posixpath.basename(name) for name in taken]
    shape = (sum(counts), *parts[0].shape[1:])

    def load() -> np.ndarray:
        dtype = np.result_type(*(part.load().dtype for part in parts))
        return spooled(
            shape, dtype, (block for part in parts for block in stored.blocks_of(part.load().astype(dtype, copy=False)))
        )

    images = StoredArray(hash(tuple(part.stamp for part in parts)), shape, load, _joined_rows(parts))
    notes = splits.note(taken, members) if len(taken) < len(members) else []
    if splits.are_shards(stems) or all(map(splits.kind_of, stems)):
        return ArrayFile(images, notes=notes)
    names, numbers = np.unique(stems, return_inverse=True)
    return ArrayFile(
        images, StoredArray.of(np.repeat(numbers, counts)), StoredArray.of(names), [*notes, "classes by file"]
    )


def _joined_rows(parts: Sequence[StoredArray]) -> Rows | None:
    own = [part.rows for part in parts if part.rows and part.rows.axis == 0]
    if len(own) < len(parts):
        return None
    dtype, starts = np.result_type(*{rows.dtype for rows in own}), np.cumsum([0, *(part.shape[0] for part in parts)])

    def read(start: int, stop: int) -> np.ndarray:
        blocks = [
            own[at].read(max(start, starts[at]) - starts[at], min(stop, starts[at + 1]) - starts[at])
            for at in range(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop))
        ]
        return np.concatenate(blocks, dtype=dtype)

    return Rows(0, dtype, read)
