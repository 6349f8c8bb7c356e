"""Find the two sides of pairs in one set: the halves of each image, two folders, or two families of names."""

import contextlib
import enum
import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gan_dist.data import splits
from gan_dist.data.guesses.side_roles import input_among, names_both_roles
from gan_dist.data.images import decode
from gan_dist.data.images.values import Values
from gan_dist.data.sources.base import Source, spread
from gan_dist.data.sources.files import FileSource
from gan_dist.data.sources.side_names import Affixes, common_affixes, own_affixes, sample
from gan_dist.data.storage.tree import Tree
from gan_dist.errors import UsageError

_PROBES, _DEEPEST, _MOST_FOLDERS = 8, 3, 8
_OTHERS = "all but "


class Middle(enum.Enum):
    """What an image looks like where its halves meet."""

    SEAM = enum.auto()
    CONTINUOUS = enum.auto()
    UNCLEAR = enum.auto()


class Part(NamedTuple):
    """Selects one side's files in a tree: by the name of a folder, or by a prefix, a suffix or an extension."""

    folder: str = ""
    depth: int = 0
    prefix: str = ""
    suffix: str = ""
    extension: str = ""
    others: bool = False
    """Select instead the files that do not match the prefix, suffix and extension."""

    def __str__(self) -> str:
        """As --sides has it."""
        pattern = f"{self.prefix}*{self.suffix}{self.extension or '.*'}"
        return self.folder or (_OTHERS + pattern if self.others else pattern)

    @classmethod
    def parse(cls, text: str, depth: int) -> "Part":
        if not (match := re.fullmatch(rf"({_OTHERS})?([^*]*)\*([^*]*?)(?:\.\*|(\.\w+))?", text)):
            return cls(text.rstrip("/"), depth)
        others, prefix, suffix, extension = match.groups("")
        return cls("", 0, prefix, suffix, extension.lower(), bool(others))

    def rename(self, name: str) -> str | None:
        """The name without the side's folder, but with any split that the folder names. None for the other side."""
        if self.folder:
            parts = name.split("/")
            if parts[self.depth : -1][:1] != [self.folder]:
                return None
            return "/".join(filter(None, [*parts[: self.depth], splits.kind_of(self.folder), *parts[self.depth + 1 :]]))
        stem, extension = posixpath.splitext(name)
        fits = Affixes(self.prefix, self.suffix).fits(stem) and self.extension in ("", extension.lower())
        return name if fits != self.others else None


def parts_named(tree: Tree, sides: Sequence[str]) -> Sequence[Part]:
    """The parts that --sides names, or nothing if the tree lacks one of them."""
    if len(sides) not in (0, 2) or len(set(sides)) == 1:
        raise UsageError("--sides takes two folders or two patterns of names, as in photos,masks.")
    options = ([Part.parse(text, depth) for text in sides] for depth in range(_DEEPEST))
    return next((parts for parts in options if all(any(map(part.rename, tree.entries.names())) for part in parts)), ())


def parts_of(source: Source, as_halves: bool | None, held_out: bool) -> Sequence[Part]:
    """Which files form each side, or nothing if each image holds both. Held-out data may have a layout of its own."""
    if (as_halves and not held_out) or not len(source):
        return ()
    middle = None if as_halves is False else middle_among(source)
    if middle is not Middle.SEAM and isinstance(source, FileSource):

        def find() -> dict[str, Sequence[Part]]:
            return {"parts": _find_sides(source.names, source.label) or ()}

        if parts := source.tree.cache.values(("sides", source.files.key), find)["parts"]:
            return [Part(*part) for part in parts]
    middle, (height, width) = middle or (middle_among(source) if held_out else None), source.typical_shape()
    if as_halves or middle is Middle.SEAM or (middle is Middle.UNCLEAR and width >= 2 * height):
        return ()
    raise UsageError(
        f"{source.label} has no two folders or kinds of names that match, and its images, such as {source.name(0)}, "
        "do not look like pairs side by side. Give the sides as --data-a and --data-b, or pass --halves to cut "
        "each image in two."
    )


def holds_inputs_and_targets(source: Source, sides: Sequence[str]) -> bool:
    """Whether its files are partners: under the names of `sides`, under names such as LR and HR, or by size."""
    if not isinstance(source, FileSource):
        return False

    def find() -> dict[str, bool]:
        parts = names_both_roles(" ".join(sample(source.names()))) and _find_sides(source.names, source.label)
        return {"found": bool(parts and input_among(*map(str, parts)) is not None) or _has_reduced_copies(source)}

    is_named = bool(sides and parts_named(source.tree, sides))
    return is_named or source.tree.cache.values(("inputs and targets", source.files.key), find)["found"]


def _has_reduced_copies(source: Source) -> bool:
    """Whether most images have namesakes that are a whole number of times smaller, as 0001.png has in 0001x4.png."""
    sampled, namesakes = set(sample(source.names())), defaultdict(list)
    for index, name in enumerate(source.names()):
        if name in sampled:
            namesakes[re.sub(r"[-_]?[xX]\d$", "", posixpath.splitext(posixpath.basename(name))[0])].append(index)
    groups = [own for own in namesakes.values() if 1 < len(own) <= _MOST_FOLDERS]

    def are_reduced(indices: list[int]) -> bool:
        with contextlib.suppress(decode.Unreadable, decode.LeftOut):  # decoding reports the bad file later
            shapes = np.array([source.values(index).colours.shape[:2] for index in indices])
            factors = np.rint(shapes[:, :1].max() / shapes[:, :1])
            return bool(factors.max() > 1 and (np.abs(shapes.max(axis=0) - shapes * factors) < factors).all())
        return False

    probes = groups[:_PROBES] if 2 * sum(map(len, groups)) > len(sampled) else []
    return 2 * sum(map(are_reduced, probes)) > len(probes)


def middle_among(source: Source) -> Middle:
    """Whether the images have a seam in the middle, by a majority vote over a few of them."""
    source.expect(indices := spread(len(source), _PROBES))
    votes = Counter[Middle]()
    for index in indices:
        with contextlib.suppress(decode.Unreadable, decode.LeftOut):  # decoding reports the bad file later
            votes[middle_of(source.values(index))] += 1
    return next((middle for middle in Middle if 2 * votes[middle] > votes.total()), Middle.UNCLEAR)


def middle_of(values: Values) -> Middle:
    pixels = values.in_colours().colours
    if (half := pixels.shape[1] // 2) < 2:
        return Middle.UNCLEAR
    before, left, right, after = (pixels[:, at].astype(np.float64) for at in (half - 2, half - 1, -half, 1 - half))
    across, within = np.abs(left - right).mean(), (np.abs(before - left).mean() + np.abs(right - after).mean()) / 2
    unrelated = np.abs(left - np.roll(right, len(right) // 2, axis=0)).mean()
    slack = (float(pixels.max()) - float(pixels.min())) / 50  # JPEG's blocks leave a faint seam too
    if across > 3 * within + slack:
        return Middle.SEAM
    return Middle.CONTINUOUS if across < unrelated / 2 and across <= 2 * within + slack else Middle.UNCLEAR


def _find_sides(names: Callable[[], Iterator[str]], label: str) -> tuple[Part, Part] | None:
    """Two folders, or two families of names, whose images have partners. A is the first in alphabetical order."""
    for depth in range(_DEEPEST):
        folders = set()
        for name in names():
            folders.update(name.split("/")[depth:-1][:1])
            if len(folders) > _MOST_FOLDERS:
                break
        are_numbered = len({re.sub(r"\d+", "", folder) for folder in folders}) < 2
        are_splits = len(set(map(splits.kind_of, folders)) - {None}) > 1
        if len(folders) <= _MOST_FOLDERS and not (are_numbered or are_splits):
            parts = {part: _stems(part, names()) for part in (Part(folder, depth) for folder in sorted(folders))}
            found = [(a, b) for a, b in itertools.combinations(parts, 2) if own_affixes(parts[a], parts[b], label)]
            if len(found) > 1:
                listed = ", ".join(sorted({part.folder for pair in found for part in pair}))
                raise UsageError(f"The folders {listed} of {label} could all be sides. Name two with --sides.")
            if found:
                return found[0]
    return _families(sample(names()), label)


def _families(names: list[str], label: str) -> tuple[Part, Part] | None:
    stems, extensions = zip(*map(posixpath.splitext, names), strict=True) if names else ((), ())
    options = [
        Part(prefix=a.prefix, suffix=a.suffix) for a in common_affixes(stems) if bool(a.prefix) != bool(a.suffix)
    ]
    for part in [*options, *(Part(extension=extension) for extension in sorted({x.lower() for x in extensions}))]:
        sides = (part, part._replace(others=True))
        first, second = sorted(sides, key=lambda side: min(filter(side.rename, names), default=""))
        a, b = _stems(first, names), _stems(second, names)
        if min(len(a), len(b)) > len(names) / 4 and own_affixes(a, b, label):
            return first, second
    return None


def _stems(part: Part, names: Iterable[str]) -> list[str]:
    return [posixpath.splitext(name)[0] for name in sample(filter(None, map(part.rename, names)))]
