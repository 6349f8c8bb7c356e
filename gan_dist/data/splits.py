"""Recognise the names of a data set's splits (train, val, test), and choose the wanted one."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from gan_dist.errors import UsageError

ALL = "all"
_WORDS = {"train": "train|training", "val": "val|valid|validation|dev|eval", "test": "test|testing|holdout"}
_HELD_OUT = ("test", "testing", "holdout", "val", "validation")
"""Folders of these names are held out even beside classes. A class may well be called valid or dev."""
_FILLERS = {"set", "data", "dataset", "split", "image", "images", "img", "imgs", "files", "public", "private"}
_DEEPEST = 3


class NoSuchSplit(UsageError):
    pass


def _words_of(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("h[eo]ld[-_ ]?out", "holdout", name.lower().replace("t10k", "test")))


def kind_of(name: str) -> str | None:
    """train, val or test, for names such as seg_train, Validation, test2017 and trainA."""
    words = _words_of(name)
    kinds = [kind for kind, own in _WORDS.items() if any(re.fullmatch(f"({own})[ab]?", word) for word in words)]
    return kinds[0] if len(kinds) == 1 else None


class Wanted(NamedTuple):
    name: str | None = None
    """As --split gave it."""
    held_out: bool = False
    """Without a name: the test split, or else val, or else all that there is."""

    def among(self, names: Collection[str], label: str) -> list[str]:
        """The wanted splits among `names`. If the names are not splits, all of them are wanted."""
        kinds = {name: kind_of(name) for name in names}
        if self.name in names:
            return [str(self.name)]
        takes_any = self.held_out and not self.name
        for kind in ("test", "val") if takes_any else (kind_of(self.name or "train"),):
            if kind and (found := [name for name in names if kinds[name] == kind]):
                return found
        is_free = takes_any or self.name == ALL or (self.name is None and len(set(kinds.values())) == 1)
        if is_free or (kind_of(self.name or "") == "train" and not any(kinds.values())):
            return list(names)
        if not any(kinds.values()):
            raise NoSuchSplit(f"{label} has no splits, so leave out --split {self.name}.")
        raise NoSuchSplit(
            f"{label} has no split {self.name or 'train'}. Give --split: {', '.join(sorted(names))} or {ALL}."
        )

    def one_of(self, names: Collection[str], label: str) -> str:
        """Like `among`, but refuses several matches, for formats of which only one file or array is read at a time."""
        if len(found := self.among(names, label)) > 1:
            raise UsageError(f"{label} holds several sets: {', '.join(sorted(found))}. Give the one that you mean.")
        return found[0]


class Level(NamedTuple):
    """Where paths have the folders of splits."""

    depth: int
    names: list[str]
    is_rest_training: bool = False
    """The folders are only the held-out ones, and the training images have none of their own."""


def are_strays(count: int, total: int) -> bool:
    """Whether so few images outside the folders or the labels are a slip, and not a part of the data."""
    return count <= max(2, total / 100) and count < total / 2


def level_of(paths: Counter[str]) -> Level | None:
    """`paths` counts each folder's images. A class may be called train, so one split counts only if alone."""
    folders = [path.split("/") if path else [] for path in paths]
    levels = [sorted({parts[depth] for parts in folders if len(parts) > depth}) for depth in range(_DEEPEST)]
    for depth, names in enumerate(levels):
        held = [name for name in names if "".join(set(_words_of(name)) - _FILLERS) in _HELD_OUT]
        others = {name for name in names if not kind_of(name)} if held else set()
        loose = sum(count for parts, count in zip(folders, paths.values(), strict=True) if len(parts) <= depth)
        has_rest = others or not are_strays(loose, paths.total())
        are_splits = _are_splits(names)
        if held and has_rest and not (are_splits and "train" in map(kind_of, names)):
            return Level(depth, held, is_rest_training=True)
        if are_splits:
            return Level(depth, names)
    return next((Level(at, names) for at, names in enumerate(levels) if len(names) == 1 and kind_of(*names)), None)


def _are_splits(names: Collection[str]) -> bool:
    """Among other folders, two splits must agree in the rest of their names, which train and test_tube do not."""
    kinds, families = [kind_of(name) for name in names], defaultdict[tuple[str, ...], set[str | None]](set)
    for name, kind in zip(names, kinds, strict=True):
        rest = tuple(word for word in _words_of(name) if word not in _FILLERS and not kind_of(word))
        families[rest if None in kinds else ()] |= {kind} - {None}
    return any(len(own) > 1 for own in families.values()) and kinds.count(None) <= len(kinds) / 2


def note(taken: Collection[str], names: Collection[str]) -> list[str]:
    if len(names) < 2:
        return []
    text, left = f"the split {', '.join(sorted(taken))}", sorted(set(names) - set(taken))
    return [f"{text} (not {', '.join(left)})" if left else text]


def are_shards(stems: Collection[str]) -> bool:
    """Whether the names are numbered shards, such as part-000. ImageNet's n01440764 and n01443537 are classes."""
    return all(re.search(r"(^|[-_.])\d+$", stem) for stem in stems)
