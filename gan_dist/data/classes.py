"""The classes of the pictures in a tree: from a list of labels if it has one, or else from its folders."""

import contextlib
import json
import posixpath
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gan_dist.data.tree import Tree
from gan_dist.errors import UsageError

INDEX = "dataset.json"
"""StyleGAN's: {"labels": [[path, number], ...] or null}. Our repacked containers add the numbers' "classes"."""
BY_FOLDER = "classes by folder"


class Classes(NamedTuple):
    labels: np.ndarray | None = None
    names: list[str] = []
    note: str = ""
    """Where they came from, or why there are none."""
    remark: str | None = None


def of_folders(paths: Sequence[str]) -> Classes:
    wrapping = posixpath.commonpath([posixpath.dirname(path) for path in (min(paths), max(paths))])
    inside = [path[len(wrapping) + bool(wrapping) :] for path in paths]
    if loose := [path for path, own in zip(paths, inside, strict=True) if "/" not in own]:
        remark = f"{loose[0]} lies beside the subfolders, so they are not taken as classes."
        return Classes(remark=remark if len(loose) < len(paths) else None)
    return _numbered([path.partition("/")[0] for path in inside], BY_FOLDER)


def of_download(tree: Tree, paths: Sequence[str], split_depth: int | None) -> Classes:
    """`tree` has all the files, and `paths` are the pictures that are used."""
    if (listed := _of_index(tree, paths) or _of_sidecars(tree, paths)) is not None:
        return listed
    if split_depth is not None:
        parts = (path.split("/") for path in paths)
        paths = [
            "/".join(p if re.search("[a-z][AB]$", p[split_depth]) else p[:split_depth] + p[split_depth + 1 :])
            for p in parts
        ]
    found = of_folders(paths)
    by_thousands = all(re.fullmatch(r"\d{2,}000", name) for name in found.names)
    by_stylegan = all(re.search(r"(^|/)\d{5}/img\d{8}\.\w+$", path) for path in paths)
    return Classes(note="numbered folders as shards") if found.names and (by_thousands or by_stylegan) else found


def _of_index(tree: Tree, paths: Sequence[str]) -> Classes | None:
    labels: dict[str, Any] = {}
    indices = []
    for entry in (entry for entry in tree.entries if posixpath.basename(entry.name) == INDEX):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError), tree.open(entry) as file:  # another's
            index, folder = json.load(file), entry.name.removesuffix(INDEX)
            labels |= {folder + path.replace("\\", "/"): label for path, label in index["labels"] or ()}
            indices.append(index)
    if not indices:
        return None
    values = [labels.get(path) for path in paths]
    if all(isinstance(value, int | str) for value in values):
        return _numbered(values, f"classes from {indices[0].get('from', INDEX)}", indices[0].get("classes", ()))
    if any(isinstance(value, int | str) for value in values):
        raise UsageError(f"{tree.label} has labels, but none for {paths[values.index(None)]}. Add one, or remove it.")
    return Classes(note=f"no classes, by {indices[0].get('from', INDEX)}")


def _of_sidecars(tree: Tree, paths: Sequence[str]) -> Classes | None:
    """WebDataset's: N.cls holds the class of N.png."""
    sidecars = {entry.name.removesuffix(".cls"): entry for entry in tree.entries if entry.name.endswith(".cls")}
    texts = []
    for path in paths:
        if (entry := sidecars.get(posixpath.splitext(path)[0])) is None:
            return None
        with tree.open(entry) as file:
            texts.append(file.read().decode("utf-8-sig", "replace").strip())
    return _numbered(list(map(int, texts)) if all(map(str.isdecimal, texts)) else texts, "classes from .cls files")


def _numbered(values: Sequence[Any], note: str, names: Sequence[str] = ()) -> Classes:
    distinct = sorted(set(values), key=lambda value: (isinstance(value, str), value))
    numbers = {value: number for number, value in enumerate(distinct)}
    shown = [names[value] if value in range(len(names)) else str(value) for value in distinct]
    return Classes(np.array([numbers[v] for v in values], np.int32), shown, note) if len(distinct) > 1 else Classes()
