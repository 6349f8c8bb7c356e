"""Pictures that belong together: the halves of one file, or files of one name in two folders."""

import copy
import dataclasses
import functools
import posixpath
import re
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from gan_dist.data import decode
from gan_dist.data.filesource import FileSource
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
    def _places(self) -> list[dict[str, int]]:
        return [_by_stem(source) for source in self.sources]

    @functools.cached_property
    def pairs(self) -> list[tuple[int, int]]:
        a, b = self.sources
        if a is b or not isinstance(a, FileSource):
            if len(a) != len(b):
                raise UsageError(
                    f"{a.label} has {len(a)} images and {b.label} {len(b)}. Pairs need as many on each side."
                )
            return [(index, index) for index in range(len(a))]
        ours, theirs = self._places
        if not ours.keys() & theirs.keys():
            examples = " and ".join(next(iter(places), "none") for places in self._places)
            raise UsageError(
                f"No picture of {a.label} has one of its name in {b.label}, as {examples} show. Name them alike."
            )
        return [(ours[stem], theirs[stem]) for stem in sorted(ours.keys() & theirs.keys())]

    def unmatched(self, side: int) -> list[str]:
        source, matched = self.sources[side], {pair[side] for pair in self.pairs}
        return [source.name(index) for index in range(len(source)) if index not in matched]


class Side(Source):
    """One side of each pair."""

    def __init__(self, matching: _Matching, side: int, settings: ReadingSettings, part: Part | None = None) -> None:
        super().__init__(settings)
        self._matching, self._side, self._part = matching, side, part
        self._whole = matching.sources[side]
        self.label = self._whole.label + f", side {'AB'[side]}"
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
    def _chosen(self) -> Sequence[int]:
        return self._limited([pair[self._side] for pair in self._matching.pairs])

    def __len__(self) -> int:
        return len(self._chosen)

    def name(self, index: int) -> str:
        return self._whole.name(self._chosen[index])

    def read(self, index: int, least_side: int | None = None, alpha: bool = False) -> decode.Picture:
        picture = self._whole.read(self._chosen[index], least_side and 2 * least_side, alpha)
        if index in self.excluded:
            raise decode.LeftOut("its partner cannot be used")
        return dataclasses.replace(picture, image=self._part(picture.image)) if self._part else picture

    def labels(self, used: Sequence[int]) -> tuple[np.ndarray | None, list[str]]:
        return None, []

    def ignored(self) -> int:
        return self._whole.ignored()

    def left_out(self) -> list[tuple[str, str]]:
        return [(name, f"it has no partner in {'BA'[self._side]}") for name in self._matching.unmatched(self._side)]

    def reading(self) -> str | None:
        reading, self.value_range = self._whole.reading(), self._whole.value_range
        return reading


def open_pairs(data: str | None, own: Sequence[str], settings: ReadingSettings, held_out: bool) -> list[Source]:
    """A and B: from their `own` sources if there are any, or else from `data`."""
    if settings.crop not in ("center", "random", "pad"):
        raise UsageError(
            f"--crop {settings.crop} would not cut both sides of a pair alike. Give center, random or pad."
        )
    every = dataclasses.replace(settings, max_images=None)
    sources = [open_source(path, every, held_out=held_out) for path in own] or _folders(data, every, held_out)
    parts: Sequence[Part | None] = (None, None)
    if not sources:
        sources = [open_source(data, every, held_out=held_out)] * 2
        parts = (_left, _right) if data else (_silhouette, None)
    matching = _Matching(*sources)
    return [Side(matching, side, settings, part) for side, part in enumerate(parts)]


def _folders(data: str | None, settings: ReadingSettings, held_out: bool) -> list[Source]:
    """Such as A/train, train/A and trainA, each as a tree whose names lack the letter."""
    if data is None or is_named(data):
        return []
    tree = open_tree(existing(data).absolute(), settings)
    sides = {letter: copy.copy(tree) for letter in "ab"}
    for letter, side in sides.items():
        found = ((entry, _SIDE.search(entry.name)) for entry in tree.entries)
        side.label = f"{tree.label} in {letter.upper()}"
        side.entries = [
            entry._replace(
                name=entry.name[: match.end(1)] + f"{match[2]}/" * bool(match[2]) + entry.name[match.end() :]
            )
            for entry, match in found
            if match and match[3].lower() == letter
        ]
    wanted = Wanted(None if held_out else settings.split, held_out)
    return (
        [FileSource(side, settings, wanted) for side in sides.values()]
        if all(s.entries for s in sides.values())
        else []
    )


def _by_stem(source: Source) -> dict[str, int]:
    names = [source.name(index) for index in range(len(source))]
    wrapping = posixpath.commonpath([posixpath.dirname(name) for name in names] or [""])
    places: dict[str, int] = {}
    for index, name in enumerate(names):
        stem = posixpath.splitext(name[len(wrapping) + bool(wrapping) :])[0]
        if places.setdefault(stem, index) != index:
            raise UsageError(f"{names[places[stem]]} and {name} in {source.label} would share a partner. Remove one.")
    return places


def _left(image: Image.Image) -> Image.Image:
    return image.crop((0, 0, max(1, image.width // 2), image.height))


def _right(image: Image.Image) -> Image.Image:
    return image.crop((image.width - max(1, image.width // 2), 0, image.width, image.height))


def _silhouette(image: Image.Image) -> Image.Image:
    """It makes pairs of the bundled sample."""
    return image.point(lambda value: 255 * (value > 20))
