"""The classes of the images in a tree: from its records, from a list of labels, or else from its folders."""

import functools
import json
import posixpath
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gan_dist.data.sources import label_tables
from gan_dist.data.splits import are_strays
from gan_dist.data.storage.formats.base import UNKNOWN_LABEL
from gan_dist.data.storage.listing import Entry
from gan_dist.data.storage.tree import Tree
from gan_dist.errors import UsageError

INDEX = label_tables.INDEX
_BY_STYLEGAN = re.compile(r"(^|/)\d{5}/img\d{8}\.\w+$")
_MOST_DOTS = 3
_ONE_HOT = re.compile(r"-r\d\d\.tfrecords$")
Pictures = Callable[[], Iterator[Entry]]
"""Returns a new iterator over the image files at each call, since they may be too many for a list."""


class Classes(NamedTuple):
    labels: np.ndarray | None = None
    """-1 for an image that has none."""
    names: list[str] = []
    note: str = ""
    """Where the classes came from, or why there are none."""
    remark: str | None = None


def of_folders(paths: Callable[[], Iterable[str]]) -> Classes:
    ends: list[str] = []
    for path in paths():
        ends = [min(ends[0], path), max(ends[1], path)] if ends else [path, path]
    above = posixpath.join(posixpath.commonpath([posixpath.dirname(path) for path in ends] or [""]), "")
    while True:
        counts = Counter[str | None]()

        def folders(above: str, counts: Counter[str | None]) -> Iterator[str | None]:
            for path in paths():
                folder, slash, _ = path[len(above) :].partition("/")
                counts[own := folder if slash and path.startswith(above) else None] += 1
                yield own

        found = _numbered(folders(above, counts), "classes by folder")
        named = [folder for folder in counts if folder]
        if counts[None] and not are_strays(counts[None], counts.total()):
            remark = f"{counts[None]} images lie beside the subfolders, so those are not taken as classes."
            return Classes(remark=remark if len(named) > 1 else None)
        if len(named) != 1:
            return found
        above += f"{named[0]}/"  # it only wraps the others, and a stray image lies beside it


def of_download(tree: Tree, pictures: Pictures, split_depth: int | None) -> Classes:
    """`tree` has all the files, and `pictures` gives those in use."""
    indices, sidecars, sheets = array("q"), array("q"), array("q")
    for row, name in enumerate(tree.entries.names()):
        if name.endswith(".cls"):
            sidecars.append(row)
        elif name.endswith(INDEX) and posixpath.basename(name) == INDEX:
            indices.append(row)
        elif label_tables.is_table(name):
            sheets.append(row)
    if listed := (
        _of_records(tree, pictures)
        or _of_index(tree, np.asarray(indices), pictures)
        or _of_sidecars(tree, np.asarray(sidecars), pictures)
        or _of_tables(tree, np.asarray(sheets), pictures)
    ):
        return listed

    def paths() -> Iterator[str]:
        for entry in pictures():
            if split_depth is None or re.search("[a-z][AB]$", (parts := entry.name.split("/"))[split_depth]):
                yield entry.name
            else:
                yield "/".join(parts[:split_depth] + parts[split_depth + 1 :])

    found = of_folders(paths)
    by_thousands = all(re.fullmatch(r"\d{2,}000", name) for name in found.names)
    if found.names and (by_thousands or all(map(_BY_STYLEGAN.search, paths()))):
        return Classes(note="numbered folders as shards")
    if sheets and not found.names:
        name = posixpath.basename(next(iter(tree.entries.at(np.asarray(sheets)))).name)
        return Classes(note=f"no classes, as {name} gives no file_name and label for these images")
    return found


def _of_records(tree: Tree, pictures: Pictures) -> Classes | None:
    """The classes that are stored in the records of parquet and TFRecord files."""
    if not (origin := tree.entries.about.get("from")):
        return None
    if one_hot := _of_one_hot_file(tree, pictures):
        return one_hot
    parse = functools.cache(lambda text: ... if text == UNKNOWN_LABEL else json.loads(text or "null"))
    names = tree.entries.about["classes"] or _names_beside(tree)
    return _listed((parse(entry.label) for entry in pictures()), origin, names)


def _names_beside(tree: Tree) -> Mapping[str, str]:
    """The class names, which TensorFlow Datasets lists in a file that is named after the label feature."""
    wanted = f"{tree.entries.about['from'].rpartition(' ')[2]}.labels.txt"
    assert tree.holder
    found = [entry for entry in tree.holder.entries if posixpath.basename(entry.name) == wanted]
    if len(found) != 1:
        return {}
    with tree.holder.stream(found[0]) as file:
        lines = file.read().decode("utf-8-sig", "replace").splitlines()
    return {str(number): name for number, name in enumerate(lines)}


def _of_one_hot_file(tree: Tree, pictures: Pictures) -> Classes | None:
    """StyleGAN keeps the labels of set-r08.tfrecords in set-rxx.labels."""
    assert tree.holder
    wanted = _ONE_HOT.sub("-rxx.labels", tree.shards[0].label)
    entry = next((e for e in tree.holder.entries if tree.holder.describe(e) == wanted != tree.shards[0].label), None)
    if entry is None or len(tree.shards) > 1:
        return None
    try:
        with tree.holder.stream(entry) as file:
            table = np.load(file)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"Cannot read the labels in {wanted} ({error}). Download them again.") from None
    if table.ndim != 2 or len(table) != len(tree.entries):
        raise UsageError(f"{wanted} has labels of shape {table.shape}, for {len(tree.entries)} images.")
    if not (np.isin(table, (0, 1)).all() and (table.sum(axis=1) == 1).all()):
        return Classes(note=f"no classes, as {posixpath.basename(wanted)} is not one-hot")
    values = table.argmax(axis=1)
    numbers = (int(values[int(entry.name[-13:-4])]) for entry in pictures())  # records are named by their number
    return _numbered(numbers, f"classes from {posixpath.basename(wanted)}")


def _of_index(tree: Tree, rows: np.ndarray, pictures: Pictures) -> Classes | None:
    indices = list(filter(None, (label_tables.read_index(tree, entry) for entry in tree.entries.at(rows))))
    if not indices:
        return None
    labels = {name: label for index in indices for name, label in index.labels.items()}
    if any(isinstance(label, list) for label in labels.values()):
        remark = (
            f"The labels in {INDEX} of {tree.label} are fractions, or lists that are not one-hot, so they are not used."
        )
        return Classes(note=f"no classes, by {INDEX}", remark=remark)
    return _by_name(tree, labels, pictures, INDEX, {str(at): name for at, name in enumerate(indices[0].classes)})


def _of_tables(tree: Tree, rows: np.ndarray, pictures: Pictures) -> Classes | None:
    if not len(rows):
        return None
    folders = {posixpath.dirname(entry.name) + "/" for entry in pictures()}
    labels: dict[str, int | str] = {}
    origin = ""
    for entry in tree.entries.at(rows):
        own, _, name = entry.name.rpartition("/")
        is_above = not own or any(folder.startswith(f"{own}/") for folder in folders)  # and not in another split
        if is_above and (found := label_tables.read(tree, entry)) is not None:
            labels, origin = labels | found, name
    return _by_name(tree, labels, pictures, origin, {}) if origin else None


def _by_name(
    tree: Tree, labels: Mapping[str, Any], pictures: Pictures, origin: str, names: Mapping[str, str]
) -> Classes:
    absent = sorted(labels.keys() - tree.entries.names())
    if absent and len(absent) == len(labels):
        raise UsageError(f"{origin} in {tree.label} names none of its images, but such as {absent[0]}. Correct it.")
    found = _listed((labels.get(entry.name) for entry in pictures()), origin, names)
    if absent and not tree.view:
        return found._replace(
            remark=f"{len(absent)} rows of {origin} in {tree.label} have no image, such as {absent[0]}."
        )
    return found


def _listed(labels: Iterable[Any], origin: str, names: Mapping[str, str]) -> Classes:
    """An ellipsis stands for a label that cannot be read."""
    found = _numbered(labels, f"classes from {origin}", names)
    return found if found.names else Classes(note=f"no classes, by {origin}")


def _of_sidecars(tree: Tree, rows: np.ndarray, pictures: Pictures) -> Classes | None:
    """WebDataset's labels: N.cls holds the class of N.png and N.left.png. Names are matched by their hashes."""
    if not len(rows):
        return None

    def read(entry: Entry) -> tuple[int, str]:
        if entry.label:
            return hash(entry.name[:-4]), parse(entry.label)
        with tree.open(entry) as file:
            return hash(entry.name[:-4]), file.read().decode("utf-8-sig", "replace").strip()

    parse, texts, keys, codes = functools.cache(json.loads), dict[str, int](), array("q"), array("i")
    is_listed = bool(tree.entries[rows[0]].label)
    for key, text in (map if is_listed else tree.map)(read, tree.entries.at(rows)):
        keys.append(key)
        codes.append(texts.setdefault(text, len(texts)))
    order = np.argsort(keys, kind="stable")
    known = np.asarray(keys)[order]
    own = np.zeros(0, int)
    for dots in range(1, _MOST_DOTS + 1):
        wanted = np.fromiter((hash(entry.name.rsplit(".", dots)[0]) for entry in pictures()), np.int64)
        places = np.searchsorted(known, wanted, "right") - 1
        found = np.where(known[places] == wanted, np.asarray(codes)[order[places]], -1)
        own = np.where(own < 0, found, own) if len(own) else found
        if (own >= 0).all():
            break
    if (own < 0).all():
        return None
    values: list[Any] = list(texts)
    if all(values[code].isdecimal() for code in np.unique(own[own >= 0])):
        values = [int(text) if text.isdecimal() else text for text in values]
    return _numbered(map([*values, None].__getitem__, own), "classes from .cls files")


def _numbered(values: Iterable[Any], note: str, names: Mapping[str, str] | None = None) -> Classes:
    codes: dict[Any, int] = {}
    coded = np.fromiter((codes.setdefault(value, len(codes)) for value in values), np.int32)
    distinct = sorted(codes.keys() - {..., None}, key=lambda value: (isinstance(value, str), value))
    if len(distinct) < 2:
        return Classes()
    numbers = {None: -1} | {value: number for number, value in enumerate(distinct)}
    shown = [(names or {}).get(str(value if isinstance(value, str) else int(value)), str(value)) for value in distinct]
    return Classes(np.array([numbers.get(value, 0) for value in codes], np.int32)[coded], shown, note)
