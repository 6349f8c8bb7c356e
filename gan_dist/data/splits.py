"""Recognise the names of a data set's splits (train, val, test), and choose the wanted one."""

import re
from collections.abc import Collection
from typing import NamedTuple

from gan_dist.errors import UsageError

ALL = "all"
_WORDS = {"train": "train|training", "val": "val|valid|validation|dev", "test": "test|testing|t10k"}
_DEEPEST = 3


def kind_of(name: str) -> str | None:
    """train, val or test, for names such as seg_train, Validation, test2017 and trainA."""
    words = re.findall("[a-z]+|t10k", name.lower().replace("t10k", "test"))
    kinds = [kind for kind, own in _WORDS.items() if any(re.fullmatch(f"({own})[ab]?", word) for word in words)]
    return kinds[0] if len(kinds) == 1 else None


class Wanted(NamedTuple):
    name: str | None = None
    """As --split gave it."""
    held_out: bool = False

    @classmethod
    def of(cls, split: str | None, held_out: bool) -> "Wanted":
        return cls(None if held_out else split, held_out)

    def among(self, names: Collection[str], label: str) -> list[str]:
        """The wanted splits among `names`. If the names are not splits, all of them are wanted."""
        kinds = {name: kind_of(name) for name in names}
        if self.name in names and not self.held_out:
            return [str(self.name)]
        for kind in ("test", "val") if self.held_out else (kind_of(self.name or "train"),):
            if kind and (found := [name for name in names if kinds[name] == kind]):
                return found
        is_free = self.held_out or self.name == ALL or (self.name is None and len(set(kinds.values())) == 1)
        if is_free or (kind_of(self.name or "") == "train" and not any(kinds.values())):
            return list(names)
        if not any(kinds.values()):
            raise UsageError(f"{label} has no splits, so leave out --split {self.name}.")
        raise UsageError(
            f"{label} has no split {self.name or 'train'}. Give --split: {', '.join(sorted(names))} or {ALL}."
        )

    def one_of(self, names: Collection[str], label: str) -> str:
        """Like `among`, but refuses several matches, for formats of which only one file or array is read at a time."""
        if len(found := self.among(names, label)) > 1:
            raise UsageError(f"{label} holds several sets: {', '.join(sorted(found))}. Give the one that you mean.")
        return found[0]


def level_of(paths: Collection[str]) -> tuple[int, set[str]] | None:
    """The depth at which these paths have the folders of splits, and the names of those folders.

    A class may be called train too, so a level counts only if it has two kinds of split, or one split and nothing else.
    """
    folders = [path.split("/") for path in paths if path]
    levels = [{parts[depth] for parts in folders if len(parts) > depth} for depth in range(_DEEPEST)]
    for depth, names in enumerate(levels):
        kinds = [kind_of(name) for name in names]
        if len(set(kinds) - {None}) > 1 and kinds.count(None) <= len(kinds) / 2:
            return depth, names
    return next(((depth, names) for depth, names in enumerate(levels) if len(names) == 1 and kind_of(*names)), None)


def note(taken: Collection[str], names: Collection[str]) -> list[str]:
    if len(names) < 2:
        return []
    text, left = f"the split {', '.join(sorted(taken))}", sorted(set(names) - set(taken))
    return [f"{text} (not {', '.join(left)})" if left else text]


def are_shards(stems: Collection[str]) -> bool:
    """Whether the names are numbered shards, such as part-000. ImageNet's n01440764 and n01443537 are classes."""
    return all(re.search(r"(^|[-_.])\d+$", stem) for stem in stems)
