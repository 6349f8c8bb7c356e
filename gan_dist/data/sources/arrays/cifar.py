"""CIFAR-10 and CIFAR-100 as their authors pack them."""

import functools
import posixpath
import re
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from gan_dist.data import splits
from gan_dist.data.sources.arrays.stored import ArrayFile, StoredArray, spooled
from gan_dist.data.storage.listing import Entry
from gan_dist.data.storage.tree import Tree
from gan_dist.errors import UsageError
from gan_dist.pickles import arrays, reader

_BATCH = re.compile(r"(?:^|/)(?:(?:data_batch_\d|test_batch)|cifar-100-\w+/(?:train|test))(?:\.bin)?$")
_OF_100 = {"meta": ("train", "test"), "fine_label_names.txt": ("train.bin", "test.bin")}
"""In a folder of any name, CIFAR-100's data files (the values) are recognised by the file beside them (the key)."""
_PIXELS = 3 * 32 * 32


def is_batch(path: str) -> bool:
    return bool(_BATCH.search(path))


def open_cifar(tree: Tree, wanted: splits.Wanted, with_names: bool = True) -> ArrayFile | None:
    paths = map(posixpath.split, tree.entries.names())
    of_100 = {posixpath.join(folder, own) for folder, name in paths for own in _OF_100.get(name, ())}
    batches = {
        entry: "test" if "test" in posixpath.basename(entry.name) else "train"
        for entry in tree.entries
        if is_batch(entry.name) or entry.name in of_100
    }
    if not batches:
        return None
    if len(folders := {posixpath.dirname(entry.name) for entry in batches}) > 1:
        raise UsageError(f"{tree.label} holds several sets: {', '.join(sorted(folders))}. Give the one that you mean.")
    taken = wanted.among(set(batches.values()), tree.label)
    chosen = [entry for entry, split in batches.items() if split in taken]
    tree.expect(chosen)
    labels = np.concatenate([_batch(tree, entry)[1] for entry in chosen])
    shape, stamp = (len(labels), 3, 32, 32), hash(tuple(tree.stamp_of(entry) for entry in chosen))
    names = _names(tree, folders.pop()) if with_names else ()
    return ArrayFile(
        StoredArray(
            stamp,
            shape,
            functools.partial(spooled, shape, np.dtype("u1"), (_batch(tree, e)[0].tobytes() for e in chosen)),
        ),
        StoredArray.of(labels),
        StoredArray.of(np.array(names)[np.unique(labels)]) if len(names) > labels.max() else None,
        splits.note(taken, set(batches.values())),
    )


def _batch(tree: Tree, entry: Entry) -> tuple[np.ndarray, np.ndarray]:
    """The images of one batch file, each as a row of pixels, and their labels."""

    def read(file: IO[bytes]) -> tuple[np.ndarray, np.ndarray]:
        if entry.name.endswith(".bin"):
            rows = np.frombuffer(file.read(), np.uint8).reshape(-1, _PIXELS + 1 + ("batch" not in entry.name))
            return rows[:, -_PIXELS:], rows[:, -_PIXELS - 1]
        batch = _unpickled(file)
        labels = np.array(_numbers(batch.get("labels", batch.get("fine_labels"))), np.int64)
        return np.asarray(arrays.array_of(batch["data"]), np.uint8).reshape(len(labels), _PIXELS), labels

    return _explained(tree, entry, read)


def _names(tree: Tree, folder: str) -> Sequence[str]:
    for entry in tree.entries:
        if entry.name in (posixpath.join(folder, name) for name in ("batches.meta", "meta")):
            about = _explained(tree, entry, _unpickled)
            return [_text(name) for name in about.get("label_names", about.get("fine_label_names", ()))]
        if entry.name in (posixpath.join(folder, name) for name in ("batches.meta.txt", "fine_label_names.txt")):
            return _explained(tree, entry, lambda file: _text(file.read()).split())
    return ()


def _unpickled(file: IO[bytes]) -> dict[str, Any]:
    return {_text(key): value for key, value in reader.read(file, arrays.MAKERS).items()}


def _numbers(node: Any) -> Any:
    return [int(arrays.plain(each)) for each in node] if isinstance(node, list | tuple) else arrays.array_of(node)


def _text(name: bytes | str) -> str:
    return name.decode() if isinstance(name, bytes) else name


def _explained(tree: Tree, entry: Entry, read: Any) -> Any:
    try:
        with tree.open(entry) as file:
            return read(file)
    except Exception as error:  # unpickling can raise any exception
        raise UsageError(f"{tree.describe(entry)} is not a file of CIFAR's: {error}. Download it again.") from None
