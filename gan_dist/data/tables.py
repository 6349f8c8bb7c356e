"""Sets that are one or a few files of numbers: HDF5, MATLAB, CSV, IDX, and .npy or .npz files in a folder."""

import csv
import functools
import importlib.util
import io
import itertools
import math
import posixpath
import re
from collections.abc import Iterator, Sequence

import numpy as np

from gan_dist.data import arrayfiles, splits
from gan_dist.data.arrayfiles import ArrayFile, StoredArray, explained, spooled
from gan_dist.data.tree import Entry, Tree
from gan_dist.errors import UsageError

_IDX = re.compile(r"images([-.])idx3-ubyte")
_BLOCK_BYTES = 2**24


def _stem(entry: Entry) -> str:
    return posixpath.splitext(posixpath.basename(entry.name))[0]


def _with(tree: Tree, *suffixes: str) -> list[Entry]:
    return [entry for entry in tree.entries if entry.name.lower().endswith(suffixes)]


def open_table(tree: Tree, key: str | None, wanted: splits.Wanted, layout: str | None) -> ArrayFile | None:
    """None if the tree has no such files, or only .npy files that are a picture each."""
    if idx := [entry for entry in tree.entries if _IDX.search(posixpath.basename(entry.name))]:
        entry, note = _one(tree, idx, wanted)
        labels = (_array(tree, e) for e in tree.entries if e.name == _IDX.sub(r"labels\1idx1-ubyte", entry.name))
        return ArrayFile(_array(tree, entry), next(labels, None), notes=note).named(entry.name)
    for suffixes, members in ((".h5", ".hdf5", ".hdf"), _hdf5), ((".mat",), _matlab), ((".npz",), _npz):
        if found := _with(tree, *suffixes):
            by_file = len(found) > 1 or splits.kind_of(found[0].name)
            entry, note = _one(tree, found, wanted) if by_file else (found[0], [])
            inner = splits.Wanted() if by_file else wanted
            with explained(tree.describe(entry)):
                file = arrayfiles.choose(members(tree, entry), key, inner, tree.describe(entry))
            return file._replace(notes=[*note, *file.notes])
    if found := _with(tree, ".npy"):
        return _npy_files(tree, found, key, wanted, layout)
    if found := _with(tree, ".csv"):
        entry, note = _one(tree, found, wanted)
        return _csv(tree, entry)._replace(notes=note)
    return None


def _one(tree: Tree, entries: Sequence[Entry], wanted: splits.Wanted) -> tuple[Entry, list[str]]:
    by_name = {entry.name: entry for entry in entries}
    name = wanted.one_of(by_name, tree.label)
    return by_name[name], splits.note([name], by_name)


def _array(tree: Tree, entry: Entry) -> StoredArray:
    return arrayfiles.stored(tree.describe(entry), entry.stamp, lambda: arrayfiles.unzipped(tree.stream(entry)))


def _npz(tree: Tree, entry: Entry) -> arrayfiles.Members:
    return arrayfiles.npz_members(tree.describe(entry), entry.stamp, tree.stream(entry))


def _blocks(array: np.ndarray) -> Iterator[bytes]:
    rows = max(1, _BLOCK_BYTES // max(1, array.dtype.itemsize * math.prod(array.shape[1:])))
    return (array[start : start + rows].tobytes() for start in range(0, len(array), rows))


def _hdf5(tree: Tree, entry: Entry) -> arrayfiles.Members:
    import h5py

    file, members = h5py.File(tree.stream(entry), "r"), {}

    def load(array: h5py.Dataset) -> np.ndarray:
        with explained(tree.describe(entry)):
            return (
                array.asstr()[:]
                if h5py.check_string_dtype(array.dtype)
                else spooled(array.shape, array.dtype, _blocks(array))
            )

    def visit(name: str, item: object) -> None:
        if (
            isinstance(item, h5py.Dataset)
            and item.shape
            and (item.dtype.kind in "buif" or h5py.check_string_dtype(item.dtype))
        ):
            members[name] = functools.partial(StoredArray, entry.stamp, item.shape, functools.partial(load, item))

    file.visititems(visit)
    return members


def _matlab(tree: Tree, entry: Entry) -> arrayfiles.Members:
    if not importlib.util.find_spec("scipy"):
        raise UsageError("Reading MATLAB files needs the formats extra: pip install scipy")
    import scipy.io

    def load(name: str) -> np.ndarray:
        with explained(tree.describe(entry)), tree.stream(entry) as file:
            return scipy.io.loadmat(file, variable_names=[name])[name]

    try:
        with tree.stream(entry) as file:
            listed = scipy.io.whosmat(file)
    except NotImplementedError:  # from version 7.3 on it is HDF5, with its axes reversed
        return _hdf5(tree, entry)
    except scipy.io.matlab.MatReadError as error:
        raise ValueError(error) from None
    return {n: functools.partial(StoredArray, entry.stamp, shape, functools.partial(load, n)) for n, shape, _ in listed}


def _npy_files(
    tree: Tree, entries: Sequence[Entry], key: str | None, wanted: splits.Wanted, layout: str | None
) -> ArrayFile | None:
    members = {entry.name[:-4]: functools.partial(_array, tree, entry) for entry in entries}
    if key or len(entries) == 1 or any(arrayfiles.names_images(_stem(entry)) for entry in entries):
        return arrayfiles.choose(members, key, wanted, tree.label)
    shape = _array(tree, entries[0]).shape
    is_rows = (
        len(shape) == 2 and math.isqrt(shape[1]) ** 2 == shape[1] and (shape[1] == 784 or max(shape) > 8 * min(shape))
    )
    if not (layout or is_rows or len(shape) > 3 or (len(shape) == 3 and min(shape[0], shape[2]) > 4)):
        return None
    kinds = {splits.kind_of(name) for name in members}
    taken = (
        wanted.among(members, tree.label)
        if kinds - {None} and (len(kinds - {None}) > 1 or wanted.name)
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
            shape, dtype, (block for part in parts for block in _blocks(part.load().astype(dtype, copy=False)))
        )

    images = StoredArray(hash(tuple(part.stamp for part in parts)), shape, load)
    notes = splits.note(taken, members) if len(taken) < len(members) else []
    if splits.are_shards(stems) or all(map(splits.kind_of, stems)):
        return ArrayFile(images, notes=notes)
    names, numbers = np.unique(stems, return_inverse=True)
    return ArrayFile(
        images, StoredArray.of(np.repeat(numbers, counts)), StoredArray.of(names), [*notes, "classes by file"]
    )


def _csv(tree: Tree, entry: Entry) -> ArrayFile:
    """A row of pixels a picture, perhaps with a label in the first column or in the one named so."""

    def rows() -> Iterator[list[str]]:
        with io.TextIOWrapper(tree.stream(entry), "utf-8-sig", newline="") as file:
            delimiter = max(",;\t", key=file.readline().count)
            file.seek(0)
            yield from filter(None, csv.reader(file, delimiter=delimiter))

    with explained(tree.describe(entry)):
        first = [name.strip().lower() for name in next(rows(), [])]
        has_header = any(re.search("[a-df-z]", name) for name in first)
        width = math.isqrt(len(first)) ** 2
        if width < 16 or len(first) - width > 1:
            raise UsageError(
                f"The CSV file {tree.describe(entry)} has {len(first)} columns, which are not a label and a square of "
                "pixels. Save the pictures as PNG files, or as an .npy file of [count, height, width, channels]."
            )
        column = None if len(first) == width else next((first.index(n) for n in ("label", "class") if n in first), 0)
        labels = [row[column or 0].strip() for row in itertools.islice(rows(), has_header, None)]

    def load() -> np.ndarray:
        body = itertools.islice(rows(), has_header, None)
        pixels = (np.array([x for i, x in enumerate(row) if i != column], np.float32).reshape(width) for row in body)
        with explained(tree.describe(entry)):
            return spooled((len(labels), width), np.dtype(np.float32), (row.tobytes() for row in pixels))

    images = StoredArray(entry.stamp, (len(labels), width), load)
    values = np.array(labels, int if all(map(str.isdecimal, labels)) else str)
    return ArrayFile(images, None if column is None else StoredArray.of(values))
