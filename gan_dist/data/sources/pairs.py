"""Images that belong together: the halves of one file, or two files whose names match."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np

from gan_dist.cache import Cache
from gan_dist.data.guesses.side_roles import input_among
from gan_dist.data.guesses.sides import parts_named, parts_of
from gan_dist.data.images import crop, decode
from gan_dist.data.images.coding import Coding
from gan_dist.data.images.values import Values
from gan_dist.data.sources.base import Source
from gan_dist.data.sources.files import FileSource
from gan_dist.data.sources.matching import Matching
from gan_dist.data.sources.opening import existing, is_named, open_source, open_tree
from gan_dist.data.splits import NoSuchSplit, Wanted
from gan_dist.data.storage.tree import Tree
from gan_dist.errors import UsageError
from gan_dist.settings.reading import ReadingSettings, SideSettings

_SIDE = re.compile(r"(^|/)(?:(train|val|test)[-_]?)?([ab])/", re.IGNORECASE)


class Side(Source):
    """One side of each pair."""

    def __init__(
        self, matching: Matching, side: int, settings: ReadingSettings, is_half: bool, guess: str = ""
    ) -> None:
        """`guess` is a warning that says how the sides were chosen, if they had to be guessed."""
        super().__init__(settings)
        self._matching, self._side, self.is_half, self.guess = matching, side, is_half, guess
        self.whole = matching.sources[side]
        self.label = self.whole.label + f", side {'AB'[side]}"
        self.is_remote, self.reads_in_order = self.whole.is_remote, self.whole.reads_in_order
        self.part = ""
        """As --sides has it, if the side is a part of one --data."""
        self.excluded: Sequence[int] = ()
        """The indices of the pairs whose other side cannot be used."""

    @property
    def coding(self) -> Coding:
        return self.whole.coding

    @coding.setter
    def coding(self, coding: Coding) -> None:
        self.whole.coding = coding

    def version(self) -> str:
        return repr([source.version() for source in self._matching.sources])

    def variant(self) -> str:
        return repr([self._matching.sources[1 - self._side].label, sorted(self.excluded), self.is_half])

    def typical_shape(self) -> tuple[int, int]:
        height, width = self.whole.typical_shape()
        return height, max(1, width // 2) if self.is_half else width

    @functools.cached_property
    def _chosen(self) -> np.ndarray:
        return self._limited(self._matching.pairs[:, self._side])

    def __len__(self) -> int:
        return len(self._chosen)

    def name(self, index: int) -> str:
        return self.whole.name(self._chosen[index])

    def shown(self, index: int, least_side: int | None, alpha: bool) -> decode.Picture:
        picture = self.whole.read(self._chosen[index], least_side and 2 * least_side, alpha)
        self._check(index)
        return picture.half(self._side) if self.is_half else picture

    def values(self, index: int) -> Values:
        values = self.whole.values(self._chosen[index])
        self._check(index)
        return values.half(self._side) if self.is_half else values

    def _check(self, index: int) -> None:
        if index in self.excluded:
            raise decode.LeftOut("its partner cannot be used")

    def seems_grey(self) -> bool:
        return self.whole.seems_grey()

    def checksum(self, index: int) -> int:
        return self.whole.checksum(self._chosen[index])

    def sizes(self) -> np.ndarray:
        return self.whole.sizes()[self._chosen]

    def known_grey(self) -> np.ndarray:
        return self.whole.known_grey()[self._chosen]

    def expect(self, indices: np.ndarray) -> None:
        self.whole.expect(self._chosen[indices])

    def stay_in_place(self, cache: Cache) -> None:
        self.whole.stay_in_place(cache)

    def labels(self, used: np.ndarray) -> tuple[np.ndarray | None, list[str]]:
        return None, []

    def ignored(self) -> int:
        return self.whole.ignored()

    def left_out(self) -> list[tuple[str, str]]:
        return [(name, f"it has no partner in {'BA'[self._side]}") for name in self._matching.unmatched(self._side)]

    def notes(self) -> list[str]:
        notes, self.value_range = self.whole.notes(), self.whole.value_range
        self.remark = "\n".join(filter(None, [self.whole.remark, "" if self._side else self.guess])) or None
        own = f"the {('left', 'right')[self._side]} half of each image" if self.is_half else self._matching.note
        return [*notes, *filter(None, [own])]


class _Silhouette(Side):
    """Side A of the bundled sample's pairs: each image thresholded to a silhouette."""

    def shown(self, index: int, least_side: int | None, alpha: bool) -> decode.Picture:
        picture = super().shown(index, least_side, alpha)
        return picture.holding(picture.image.point(lambda value: 255 * (value > 20)))


def open_pairs(
    data: str | None, own: Sequence[str], settings: Sequence[ReadingSettings], held_out: bool, layout: SideSettings
) -> list[Side]:
    """Open sides A and B, each with its settings: from the paths in `own` if there are any, or else from `data`."""
    if (rule := settings[0].crop) not in crop.ALIGNED:
        raise UsageError(f"--crop {rule} would not cut both sides of a pair alike. Give {', '.join(crop.ALIGNED)}.")
    every, whole = [dataclasses.replace(s, max_images=None) for s in settings], settings[0].max_images is None
    sources = [open_source(path, s, held_out=held_out, whole=whole) for path, s in zip(own, every, strict=False)]
    tree = open_tree(existing(data), every[0], whole) if data and not (own or is_named(data)) else None
    parts, is_half, guess = parts_named(tree, layout.sides) if tree else (), False, ""
    trees = _lettered_folders(tree) if tree and not parts else []
    if not (sources or parts or trees):
        both = open_source(data, every[0], held_out=held_out, whole=whole)
        both.is_side = True
        if data and (parts := parts_of(both, layout.halves, held_out)):
            if layout.sides and (first := input_among(*map(str, parts))) is not None:  # the run's have other names
                if (usual := input_among(*layout.sides)) is None:
                    usual = int(getattr(layout, "direction", "a2b") == "b2a")
                parts = parts if first == usual else parts[::-1]
            guess = f"Side A of {both.label} is taken to be {parts[0]}, and side B {parts[1]}. --sides chooses others."
        else:
            sources, is_half = [both, both.with_settings(every[1])], bool(data)
    if tree and not sources:
        trees = trees or [tree.derived(repr(part), f"{tree.label} in {part}", part.rename) for part in parts]
        sources = [FileSource(side, s, Wanted(s.split, held_out)) for side, s in zip(trees, every, strict=True)]
    for source in sources:
        source.is_side = True
    _check_splits(sources)
    matching = Matching(sources[0], sources[1], is_half or not (data or own))
    sides = [
        (Side if data or own else _Silhouette)(matching, 0, settings[0], is_half, guess),
        Side(matching, 1, settings[1], is_half),
    ]
    for side, part in zip(sides, parts, strict=False):
        side.part = str(part)
    return sides


def _check_splits(sources: Sequence[Source]) -> None:
    a, b = (source.files.split_kinds if isinstance(source, FileSource) else set() for source in sources)
    if a and b and a.isdisjoint(b):
        raise NoSuchSplit(f"{sources[0].label} and {sources[1].label} are different splits. Give one that both have.")


def _lettered_folders(tree: Tree) -> list[Tree]:
    """The sides in folders such as A/train, train/A or trainA, each as a tree whose paths lack the letter."""

    def without(letter: str, name: str) -> str | None:
        if not (match := _SIDE.search(name)) or match[3].lower() != letter:
            return None
        return name[: match.end(1)] + (f"{match[2]}/" if match[2] else "") + name[match.end() :]

    sides = [tree.derived(x, f"{tree.label} in {x.upper()}", functools.partial(without, x)) for x in "ab"]
    return sides if all(len(side.entries) for side in sides) else []
