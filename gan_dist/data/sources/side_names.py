"""Match the two sides of pairs by name, as in 17_photo.jpg and 17_mask.png, and find which files form each side."""

import heapq
import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gan_dist.data import splits
from gan_dist.errors import UsageError

_SAMPLE, _DEEPEST, _MOST_FOLDERS = 1024, 3, 8
_MOST_AFFIXES = 16
_TOKEN = re.compile(r"[^\W\d_]+|\d+|.", re.DOTALL)


class Affixes(NamedTuple):
    """The prefix and the suffix that one side's names have and the other side's lack."""

    prefix: str = ""
    suffix: str = ""

    def __str__(self) -> str:
        return f"{self.prefix}*{self.suffix}"

    def fits(self, stem: str) -> bool:
        base = posixpath.basename(stem)
        return (
            len(base) > len(self.prefix + self.suffix) and base.startswith(self.prefix) and base.endswith(self.suffix)
        )

    def removed_from(self, stem: str) -> str:
        folder, base = posixpath.split(stem)
        return posixpath.join(folder, base[len(self.prefix) : len(base) - len(self.suffix)])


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
        return self.folder or f"{'all but ' if self.others else ''}{self.prefix}*{self.suffix}{self.extension}"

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


def sample(names: Iterable[str]) -> list[str]:
    """The first names when sorted by the numbers in them, so that both files of a pair fall in the sample."""
    return heapq.nsmallest(_SAMPLE, names, key=lambda name: (re.findall(r"\d+", posixpath.basename(name)), name))


def own_affixes(a: Sequence[str], b: Sequence[str], label: str) -> tuple[Affixes, Affixes] | None:
    """The affixes whose removal gives most stems of the smaller side a partner. The shortest, if several do as well."""
    options = [
        {
            affixes: {affixes.removed_from(stem): stem for stem in side if affixes.fits(stem)}
            for affixes in _affixes(side)
        }
        for side in (a, b)
    ]
    counts = {(x, y): len(options[0][x].keys() & options[1][y].keys()) for x, y in itertools.product(*options)}
    most = max(counts.values())
    if 2 * most <= min(len(a), len(b)):
        return None
    best = sorted((pair for pair, count in counts.items() if count == most), key=lambda pair: len(str(pair)))

    def partners(x: Affixes, y: Affixes) -> set[tuple[str, str]]:
        return {(stem, options[1][y][key]) for key, stem in options[0][x].items() if key in options[1][y]}

    chosen = partners(*best[0])
    for rival in best[1:]:
        if others := partners(*rival) - chosen:
            clashes = ((one, other) for one in sorted(chosen) for other in sorted(others) if set(one) & set(other))
            one, other = next(clashes, (min(chosen), min(others)))
            side = int(rival[0] == best[0][0])
            raise UsageError(
                f"The names in {label} give {one[0]} with {one[1]}, and also {other[0]} with {other[1]}. Choose each "
                f"side's files with --data-a and --data-b, by a pattern such as 'FOLDER/**/{rival[side]}.*'."
            )
    return best[0]


def find_sides(names: Callable[[], Iterator[str]], label: str) -> tuple[Part, Part] | None:
    """Two folders, or two families of names, whose pictures have partners. A is the first in alphabetical order."""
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
                raise UsageError(
                    f"The folders {listed} of {label} could all be sides. Give two, as --data-a and --data-b."
                )
            if found:
                return found[0]
    return _families(sample(names()), label)


def _families(names: list[str], label: str) -> tuple[Part, Part] | None:
    stems, extensions = zip(*map(posixpath.splitext, names), strict=True) if names else ((), ())
    options = [Part(prefix=a.prefix, suffix=a.suffix) for a in _affixes(stems) if bool(a.prefix) != bool(a.suffix)]
    for part in [*options, *(Part(extension=extension) for extension in sorted({x.lower() for x in extensions}))]:
        sides = (part, part._replace(others=True))
        first, second = sorted(sides, key=lambda side: min(filter(side.rename, names), default=""))
        a, b = _stems(first, names), _stems(second, names)
        if min(len(a), len(b)) > len(names) / 4 and own_affixes(a, b, label):
            return first, second
    return None


def _stems(part: Part, names: Iterable[str]) -> list[str]:
    return [posixpath.splitext(name)[0] for name in sample(filter(None, map(part.rename, names)))]


def _affixes(stems: Sequence[str]) -> list[Affixes]:
    """The affixes that at least a fifth of the stems have. An affix contains a letter, and never splits a number."""
    ends: dict[bool, Counter[str]] = defaultdict(Counter)
    for stem in stems:
        tokens = _TOKEN.findall(posixpath.basename(stem))
        for at in range(1, len(tokens)):
            if not tokens[at - 1].isdecimal():
                ends[True]["".join(tokens[:at])] += 1
            if not tokens[at].isdecimal():
                ends[False]["".join(tokens[at:])] += 1
    least = max(min(2, len(stems)), len(stems) / 5)
    prefixes, suffixes = (
        [
            "",
            *[end for end, n in ends[is_prefix].most_common() if n >= least and any(map(str.isalpha, end))][
                :_MOST_AFFIXES
            ],
        ]
        for is_prefix in (True, False)
    )
    return sorted(itertools.starmap(Affixes, itertools.product(prefixes, suffixes)), key=lambda own: len(str(own)))
