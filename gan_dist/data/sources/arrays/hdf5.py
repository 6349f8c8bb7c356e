"""HDF5 files, which include MATLAB files from version 7.3 on."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from gan_dist.data.sources.arrays import stored
from gan_dist.data.sources.arrays.stored import Members, Rows, StoredArray
from gan_dist.data.storage import ranges
from gan_dist.data.storage.listing import Entry
from gan_dist.data.storage.tree import Tree
from gan_dist.errors import UsageError

_LARGEST_CHUNK = 16
"""The most images in a chunk for reading them one by one, which decompresses the chunk again for each image."""


def is_matlab(tree: Tree, entry: Entry) -> bool:
    with tree.stream(entry, 16) as file:
        return file.read(10) == b"MATLAB 7.3"


def members(tree: Tree, entry: Entry) -> Members:
    import h5py

    label, place = tree.describe(entry), tree.in_place(entry)
    path = place.location if place and entry.shard < 0 and not place.is_remote else None
    is_reversed, found = is_matlab(tree, entry), {}

    def member(array: h5py.Dataset) -> StoredArray:
        with _explained(label):
            stamp = hash((tree.stamp_of(entry), *_source_stamps(array, path, label)))
            own = StoredArray(stamp, array.shape, functools.partial(_load, array, label), _rows(array, place, label))
            if array.is_virtual and path and place:
                own = _by_path(own, place, array.name, label)
            own = own._replace(fill=array.fillvalue, has_gaps=not _is_whole(array))
            return own.transposed() if is_reversed else own

    def visit(name: str, item: object) -> None:
        is_array = isinstance(item, h5py.Dataset) and item.shape and not name.startswith("#refs#")
        if is_array and (item.dtype.kind in "buif" or h5py.check_string_dtype(item.dtype)):  # type: ignore[attr-defined]
            found[name] = functools.partial(member, item)

    def visit_link(name: str, link: object) -> None:
        if isinstance(link, h5py.ExternalLink):
            found[name] = functools.partial(_refuse, f"{name} in {label} is a link to {link.filename}. Give that file.")

    with _explained(label):
        file = h5py.File(tree.stream(entry, 2**18), "r")
        file.visititems(visit)
        file.visititems_links(visit_link)
    return found


def _by_path(array: StoredArray, place: ranges.File, name: str, label: str) -> StoredArray:
    """Read the array through the file's path: HDF5 finds a virtual data set's sources only if it opens the file."""
    import h5py

    def load() -> np.ndarray:
        with _explained(label):
            file = h5py.File(place.location, "r", locking=False)
        with file:
            return _load(file[name], label)

    opened = functools.cache(lambda: h5py.File(place.location, "r", locking=False)[name])

    def read(start: int, stop: int) -> np.ndarray:
        place.check()
        with _explained(label):
            return opened()[start:stop]

    return array._replace(load=load, rows=array.rows and array.rows._replace(read=read))


def _refuse(message: str) -> Any:
    raise UsageError(message)


def _load(array: Any, label: str) -> np.ndarray:
    import h5py

    def blocks() -> Iterator[bytes]:
        with _explained(label):
            yield from stored.blocks_of(array)

    with _explained(label):
        if h5py.check_string_dtype(array.dtype):
            return array.asstr()[:]
    return stored.spooled(array.shape, array.dtype, blocks())


def _rows(array: Any, place: ranges.File | None, label: str) -> Rows | None:
    if place is None or array.dtype.kind not in "buif" or array.external:
        return None
    if (offset := array.id.get_offset()) is not None and array.id.get_storage_size():
        return stored.rows_at(place.part(offset, array.nbytes), array.shape, array.dtype)
    if place.is_remote or (array.chunks and array.chunks[0] > _LARGEST_CHUNK):
        return None

    def read(start: int, stop: int) -> np.ndarray:
        place.check()
        with _explained(label):
            return array[start:stop]

    return Rows(0, array.dtype, read)


def _source_stamps(array: Any, path: str | None, label: str, depth: int = 0) -> Iterator[int]:
    """The stamps of a virtual data set's source files. A missing one is refused, as HDF5 would read it as zeros."""
    import h5py

    if array.external:
        raise UsageError(f"The values of {array.name} in {label} lie in other, raw files. Copy them in with h5repack.")
    for source in array.virtual_sources() if array.is_virtual else ():
        if path is None or depth > 8:
            raise UsageError(f"{array.name} in {label} is a virtual data set. Give it as a file, beside its sources.")
        name = path if source.file_name == "." else source.file_name
        beside = os.path.join(os.path.dirname(path), os.path.basename(name) if os.path.isabs(name) else name)
        found = next(filter(None, map(ranges.find, (name, beside) if os.path.isabs(name) else (beside, name))), None)
        with h5py.File(found.location, "r", locking=False) if found else contextlib.nullcontext({}) as file:
            if not found or source.dset_name not in file:
                raise UsageError(
                    f"{array.name} in {label} is a virtual data set, and its source {source.dset_name} in "
                    f"{source.file_name} is missing. Put that file where it was."
                )
            yield found.stamp
            yield from _source_stamps(file[source.dset_name], found.location, label, depth + 1)


def _is_whole(array: Any) -> bool:
    if array.is_virtual:
        return sum(source.vspace.get_select_npoints() for source in array.virtual_sources()) >= array.size
    if array.chunks:
        chunks = math.prod(-(-side // chunk) for side, chunk in zip(array.shape, array.chunks, strict=True))
        return array.id.get_num_chunks() >= chunks
    return array.id.get_storage_size() > 0


@contextlib.contextmanager
def _explained(label: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{label} is damaged, or is not an HDF5 file ({error}). Download it again.") from None
