"""Which image of one source is the partner of which in another."""

import functools
import itertools
import posixpath
import re
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from gan_dist.data.sources import side_names
from gan_dist.data.sources.base import Source
from gan_dist.data.sources.files import FileSource
from gan_dist.data.sources.side_names import Affixes
from gan_dist.data.storage import listing
from gan_dist.data.storage.listing import Entry
from gan_dist.errors import UsageError


class Misnumbered(UsageError):
    """The images are pairs, whose numbers do not agree."""


class Matching:
    """The index of each pair in both sources, and the files that have no partner."""

    def __init__(self, a: Source, b: Source, are_one: bool) -> None:
        """`are_one` says that both sources read the same images."""
        self.sources, self._are_one = (a, b), are_one

    @property
    def pairs(self) -> np.ndarray:
        """[pairs, 2]"""
        return self._found["pairs"]

    @property
    def note(self) -> str:
        return self._found["note"]

    def unmatched(self, side: int) -> list[str]:
        source = self.sources[side]
        is_alone = np.ones(len(source), bool)
        is_alone[self.pairs[:, side]] = False
        return [source.name(index) for index in np.flatnonzero(is_alone).tolist()]

    @functools.cached_property
    def _found(self) -> dict[str, Any]:
        a, b = self.sources
        if self._are_one or not (isinstance(a, FileSource) and isinstance(b, FileSource)):
            if len(a) != len(b):
                raise UsageError(
                    f"{a.label} has {len(a)} images and {b.label} {len(b)}. Pairs need as many on each side."
                )
            rows = np.arange(len(a), dtype=np.uint32)
            if self._are_one or not (isinstance(a, FileSource) or isinstance(b, FileSource)):
                return {"pairs": np.broadcast_to(rows[:, None], (len(a), 2)), "note": ""}
            pairs = np.stack([_numeric_order(one) if isinstance(one, FileSource) else rows for one in (a, b)], axis=1)
            return {"pairs": pairs, "note": "" if (pairs == rows[:, None]).all() else "files in numeric order"}
        key = ("matching", a.files.key, b.files.key, b.label, b.version())
        return a.tree.cache.values(key, self._by_name)

    def _by_name(self) -> dict[str, Any]:
        (a, b), note = self.sources, ""
        pairs, examples = self._without((Affixes(), Affixes()))
        if 2 * len(pairs) <= min(len(a), len(b)):
            samples = (side_names.sample(_stems(source)) for source in self.sources)
            if affixes := side_names.own_affixes(next(samples), next(samples), f"{a.label} and {b.label}"):
                pairs = max(pairs, self._without(affixes)[0], key=len)
                note = f"pairs such as {a.name(pairs[0, 0])} and {b.name(pairs[0, 1])}"
        if not len(pairs):
            raise UsageError(
                f"No image of {a.label} has one of its name in {b.label}, as {' and '.join(examples)} show. "
                "Name them alike."
            )
        if len(pairs) < len(a) == len(b):
            self._check_numbering()
        return {"pairs": pairs, "note": note}

    def _check_numbering(self) -> None:
        """If one side counts from 0 and the other from 1, equal numbers are the wrong partners."""
        a, b = (sorted(int(["0", *re.findall(r"\d+", stem)][-1]) for stem in _stems(one)) for one in self.sources)
        if a[0] != b[0] and all(x - a[0] == y - b[0] for x, y in zip(a, b, strict=True)):
            raise Misnumbered(
                f"{self.sources[0].label} is numbered from {a[0]} to {a[-1]}, and {self.sources[1].label} from {b[0]} "
                f"to {b[-1]}. Number partners alike. If they are, leave the others out with patterns in --data-a and "
                "--data-b."
            )

    def _without(self, affixes: tuple[Affixes, Affixes]) -> tuple[np.ndarray, list[str]]:
        """Match the names with these affixes removed. Returns the pairs, and one unmatched name from each side."""
        found, examples = array("I"), ["none", "none"]
        both = listing.merged([_in_order(source, side, affixes[side]) for side, source in enumerate(self.sources)])
        for stem, group in itertools.groupby(both, lambda entry: entry.name):
            entries = list(group)
            if len(entries) == 2:
                found.extend(entry.offset for entry in entries)
            elif examples[entries[0].shard] == "none":
                examples[entries[0].shard] = stem
        return np.asarray(found).reshape(-1, 2), examples


def _numeric_order(source: FileSource) -> np.ndarray:
    """The pages of one file stay in their order."""
    keys = [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name in source.file_names()]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), np.uint32)


def _stems(source: Source) -> Iterator[str]:
    """The relative names, without their extensions and without the leading folders that they all share."""
    ends = [source.name(0), source.name(len(source) - 1)] if len(source) else [""]
    wrapping = posixpath.commonpath([posixpath.dirname(name) for name in ends])
    return (posixpath.splitext(name[len(wrapping) + bool(wrapping) :])[0] for name in source.names())


def _in_order(source: Source, side: int, affixes: Affixes) -> Iterator[Entry]:
    """Entries sorted by stem without the affixes. `shard` holds the side, and `offset` the index in the source."""
    stems = enumerate(_stems(source))
    entries = (Entry(affixes.removed_from(stem), shard=side, offset=at) for at, stem in stems if affixes.fits(stem))
    before = None
    for entry in listing.in_order(entries):
        if before and before.name == entry.name:
            names = " and ".join(source.name(one.offset) for one in (before, entry))
            raise UsageError(f"{names} in {source.label} would share a partner. Remove one.")
        yield (before := entry)
