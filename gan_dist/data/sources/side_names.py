"""Match the two sides of pairs by name, as in 17_photo.jpg and 17_mask.png."""

import heapq
import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gan_dist.errors import UsageError

_SAMPLE, _MOST_AFFIXES = 1024, 16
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


def sample(names: Iterable[str]) -> list[str]:
    """The first names when sorted by the numbers in them, so that both files of a pair fall in the sample."""
    return heapq.nsmallest(_SAMPLE, names, key=lambda name: (re.findall(r"\d+", posixpath.basename(name)), name))


def own_affixes(a: Sequence[str], b: Sequence[str], label: str) -> tuple[Affixes, Affixes] | None:
    """The affixes whose removal gives most stems of the smaller side a partner. The shortest, if several do as well."""
    options = [
        {
            affixes: {affixes.removed_from(stem): stem for stem in side if affixes.fits(stem)}
            for affixes in common_affixes(side)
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


def common_affixes(stems: Sequence[str]) -> list[Affixes]:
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

    def common(counts: Counter[str]) -> list[str]:
        found = [end for end, count in counts.most_common() if count >= least and any(map(str.isalpha, end))]
        return ["", *found[:_MOST_AFFIXES]]

    prefixes, suffixes = common(ends[True]), common(ends[False])
    return sorted(itertools.starmap(Affixes, itertools.product(prefixes, suffixes)), key=lambda own: len(str(own)))
