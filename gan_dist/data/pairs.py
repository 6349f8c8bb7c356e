"""Pictures that belong together: the halves of one file, or files of one name in two folders."""

import dataclasses
import functools
import itertools
import posixpath
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from gan_dist.data import decode
from gan_dist.data.filesource import FileSource
from gan_dist.data.index import listing
from gan_dist.data.index.listing import Entry
from gan_dist.data.index.shelf import Shelf
from gan_dist.data.opening import existing, is_named, open_source, open_tree
from gan_dist.data.sources import Source
from gan_dist.data.splits import Wanted
from gan_dist.errors import UsageError
from gan_dist.settings.reading import ReadingSettings

_SIDE = re.compile(r"(^|/)(?:(train|val|test)[-_]?)?([ab])/", re.IGNORECASE)
Part = Callable[[Image.Image], Image.Image]


class _Matching:
    """For each pair its name and its place in either source, and the files that have no partner."""

    def __init__(self, a: Source, b: Source) -> None:
        self.sources = a, b

    @functools.cached_property
    def pairs(self) -> np.ndarray:
        """[pairs, 2]"""
        a, b = self.sources
        if a is b or not isinstance(a, FileSource):
            if len(a) != len(b):
                raise UsageError(
                    f"{a.label} has {len(a)} images and {b.label} {len(b)}. Pairs need as many on each side."
                )
            return np.broadcast_to(np.arange(len(a), dtype=np.uint32)[:, None], (len(a), 2))
        theirs = b.files.key if isinstance(b, FileSource) else None
        key = ("pairs", a.files.key, theirs, b.label, b.version(), a.settings.reader)
        return a.tree.shelf.values(key, self._by_name)["pairs"]

    def _by_name(self) -> dict[str, Any]:
        found, examples = array("I"), ["none", "none"]
        both = listing.merged([_by_stem(source, side) for side, source in enumerate(self.sources)])
        for stem, group in itertools.groupby(both, lambda entry: entry.name):
            entries = list(group)
            if len(entries) == 2:
                found.extend(entry.offset for entry in entries)
            elif examples[entries[0].shard] == "none":
                examples[entries[0].shard] = stem
        if not found:
            a, b = self.sources
            raise UsageError(
                f"No picture of {a.label} has one of its name in {b.label}, as {' and '.join(examples)} show. "
                "Name them alike."
            )
        return {"pairs": np.asarray(found).reshape(-1, 2)}

    def unmatched(self, side: int) -> list[str]:
        source = self.sources[side]
        is_alone = np.ones(len(source), bool)
        is_alone[self.pairs[:, side]] = False
        return [source.name(index) for index in np.flatnonzero(is_alone).tolist()]


class Side(Source):
    """One side of each pair."""

    def __init__(self, matching: _Matching, side: int, settings: ReadingSettings, part: Part | None = None) -> None:
        super().__init__(settings)
        self._matching, self._side, self._part = matching, side, part
        self._whole = matching.sources[side]
        self.label = self._whole.label + f", side {'AB'[side]}"
        self.is_remote = self._whole.is_remote
        self.excluded: Sequence[int] = ()
        """The pairs whose other side cannot be used."""

    def version(self) -> str:
        return repr([source.version() for source in self._matching.sources])

    def variant(self) -> str:
        return repr([self._matching.sources[1 - self._side].label, sorted(self.excluded)])

    def typical_shape(self) -> tuple[int, int]:
        height, width = self._whole.typical_shape()
        return height, self._part(Image.new("1", (width, height))).width if self._part else width

    @functools.cached_property
    def _chosen(self) -> np.ndarray:
        return self._limited(self._matching.pairs[:, self._side])

    def __len__(self) -> int:
        return len(self._chosen)

    def name(self, index: int) -> str:
        return self._whole.name(self._chosen[index])

    def read(self, index: int, least_side: int | None = None, alpha: bool = False) -> decode.Picture:
        picture = self._whole.read(self._chosen[index], least_side and 2 * least_side, alpha)
        if index in self.excluded:
            raise decode.LeftOut("its partner cannot be used")
        return dataclasses.replace(picture, content=self._part(picture.image)) if self._part else picture

    def seems_grey(self) -> bool:
        return self._whole.seems_grey()

    def checksum(self, index: int) -> int:
        return self._whole.checksum(self._chosen[index])

    def sizes(self) -> np.ndarray:
        return self._whole.sizes()[self._chosen]

    def known_grey(self) -> np.ndarray:
        return self._whole.known_grey()[self._chosen]

    def expect(self, indices: np.ndarray) -> None:
        self._whole.expect(self._chosen[indices])

    def stay_in_place(self, shelf: Shelf) -> None:
        self._whole.stay_in_place(shelf)

    def labels(self, used: np.ndarray) -> tuple[np.ndarray | None, list[str]]:
        return None, []

    def ignored(self) -> int:
        return self._whole.ignored()

    def left_out(self) -> list[tuple[str, str]]:
        return [(name, f"it has no partner in {'BA'[self._side]}") for name in self._matching.unmatched(self._side)]

    def reading(self) -> str | None:
        reading, self.value_range, self.remark = self._whole.reading(), self._whole.value_range, self._whole.remark
        return reading


def open_pairs(data: str | None, own: Sequence[str], settings: ReadingSettings, held_out: bool) -> list[Source]:
    """A and B: from their `own` sources if there are any, or else from `data`."""
    if settings.crop not in ("center", "random", "pad"):
        raise UsageError(
            f"--crop {settings.crop} would not cut both sides of a pair alike. Give center, random or pad."
        )
    every, whole = dataclasses.replace(settings, max_images=None), settings.max_images is None
    sources = [open_source(path, every, held_out=held_out, whole=whole) for path in own]
    sources = sources or _folders(data, every, held_out, whole)
    parts: Sequence[Part | None] = (None, None)
    if not sources:
        sources = [open_source(data, every, held_out=held_out, whole=whole)] * 2
        parts = (_left, _right) if data else (_silhouette, None)
    matching = _Matching(*sources)
    return [Side(matching, side, settings, part) for side, part in enumerate(parts)]


def _folders(data: str | None, settings: ReadingSettings, held_out: bool, whole: bool) -> list[Source]:
    """Such as A/train, train/A and trainA, each as a tree whose names lack the letter."""
    if data is None or is_named(data):
        return []
    tree = open_tree(existing(data), settings, whole)

    def without(letter: str, name: str) -> str | None:
        if not (match := _SIDE.search(name)) or match[3].lower() != letter:
            return None
        return name[: match.end(1)] + (f"{match[2]}/" if match[2] else "") + name[match.end() :]

    sides = [tree.derived(x, f"{tree.label} in {x.upper()}", functools.partial(without, x)) for x in "ab"]
    wanted = Wanted(None if held_out else settings.split, held_out)
    return [FileSource(side, settings, wanted) for side in sides] if all(len(side.entries) for side in sides) else []


def _by_stem(source: Source, side: int) -> Iterator[Entry]:
    """In order of the relative names without their suffixes, with `side` as their shard and their place as offset."""
    ends = [source.name(0), source.name(len(source) - 1)] if len(source) else [""]
    wrapping = posixpath.commonpath([posixpath.dirname(name) for name in ends])
    stems = (posixpath.splitext(name[len(wrapping) + bool(wrapping) :])[0] for name in source.names())
    before = None
    for entry in listing.in_order(Entry(stem, shard=side, offset=index) for index, stem in enumerate(stems)):
        if before and before.name == entry.name:
            names = " and ".join(source.name(one.offset) for one in (before, entry))
            raise UsageError(f"{names} in {source.label} would share a partner. Remove one.")
        yield (before := entry)


def _left(image: Image.Image) -> Image.Image:
    return image.crop((0, 0, max(1, image.width // 2), image.height))


def _right(image: Image.Image) -> Image.Image:
    return image.crop((image.width - max(1, image.width // 2), 0, image.width, image.height))


def _silhouette(image: Image.Image) -> Image.Image:
    """It makes pairs of the bundled sample."""
    return image.point(lambda value: 255 * (value > 20))
