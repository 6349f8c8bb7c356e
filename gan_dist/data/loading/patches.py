"""--crop patch: squares of the images as they are, from the cache or from a stream, with the same result.

Decoding a large image for one small patch would starve a stream. So each place in the batch has a few images in turn,
and takes several patches from each before it goes on to the next. That is a visit. A stream decodes an image once a
visit and keeps only its patches, so its memory does not depend on the images' size.
"""

import functools
import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gan_dist import hashing
from gan_dist.data.dataset import Dataset, Decoded
from gan_dist.data.loading.sampler import Sampler
from gan_dist.data.loading.stream import Streamed
from gan_dist.data.spec import Domain

_TURNS = 8
"""How many images take turns at one place in the batch."""
VISITS_HELD = _TURNS + 2
"""By a stream, for each place in the batch. Steps are read ahead, so a visit may begin before the last has ended."""
_MOST_A_VISIT, _BYTES_A_VISIT = 128, 2**22


class Taken(NamedTuple):
    sides: list[np.ndarray]
    labels: np.ndarray
    replaced: list[str]
    """A line for each image that was replaced."""


def per_image(typical_shape: tuple[int, int], domain: Domain) -> int:
    """As many patches as cover a typical image, within a stream's memory."""
    area = math.prod(domain.stored_shape[:2])
    return max(1, min(math.prod(typical_shape) // area, _MOST_A_VISIT, _BYTES_A_VISIT // (3 * area)))


class Patches:
    def __init__(
        self, sides: Sequence[Dataset], domains: Sequence[Domain], sampler: Sampler, stream: int, rows: range, each: int
    ) -> None:
        """`sides` are one data set or those of pairs, `stream` keys the places, and `each` is the patches a visit."""
        self._sides, self._domains, self._sampler, self._stream = sides, domains, sampler, stream
        self._rows, self._each = np.array(rows), each
        if isinstance(first := sides[0], Streamed):
            pool, self._lock = ThreadPoolExecutor(first.threads, "patches"), threading.Lock()
            remembered = functools.lru_cache(VISITS_HELD * len(rows))
            self._begun = remembered(lambda visit, index: pool.submit(self._visit, first, visit, index))

    def take(self, number: int, batch_size: int) -> Taken:
        """This process's rows of the batch with this number."""
        lap, turn = divmod(number, _TURNS)
        head_start = (self._rows * _TURNS + turn) * self._each // (batch_size * _TURNS)  # spreads the decoding
        rounds, patches = np.divmod(lap + head_start, self._each)
        visits = (rounds * _TURNS + turn) * batch_size + self._rows
        starts, firsts = np.unique(visits - np.arange(len(visits)), return_index=True)
        runs = zip(starts + firsts, np.diff([*firsts, len(visits)]), strict=True)
        indices = np.concatenate([self._sampler.indices(int(start), int(length)) for start, length in runs])
        if not isinstance(self._sides[0], Streamed):
            decoded = [side.subset(indices)[0] for side in self._sides]
            return Taken(self._cut(decoded, indices, visits * self._each + patches), decoded[0].labels_of(indices), [])
        with self._lock:
            begun: list[Future[Taken]] = list(map(self._begun, visits.tolist(), indices.tolist()))
        found = [(future.result(), patch) for future, patch in zip(begun, patches, strict=True)]
        images = [np.array([own.sides[side][patch] for own, patch in found]) for side in range(len(self._sides))]
        replaced = [line for own, _ in found for line in own.replaced]
        return Taken(images, np.array([own.labels[0] for own, _ in found]), replaced)

    def _visit(self, dataset: Streamed, visit: int, index: int) -> Taken:
        drawn, only = dataset.draw(np.array([index]), salt=visit), np.zeros(self._each, int)
        patches = self._cut(drawn.sides, only, visit * self._each + np.arange(self._each))
        return Taken(patches, drawn.sides[0].labels_of(only), drawn.replaced)

    def _cut(self, sides: Sequence[Decoded], indices: np.ndarray, numbers: np.ndarray) -> list[np.ndarray]:
        """The patches with these numbers. They lie on a grid of places that are whole pixels on every side."""
        wholes, sizes = [side.wholes for side in sides if side.wholes], np.array([side.shape for side in sides])
        units = sizes // np.gcd.reduce(sizes)
        room = (wholes[0].shapes[indices] - sizes[0]) // units[0]
        places = (hashing.uniform_at(self._stream, 2 * numbers[:, None] + [0, 1]) * (room + 1)).astype(int)
        return [
            own.windows(indices, places * unit, domain.levels_shape)
            for own, unit, domain in zip(wholes, units, self._domains, strict=True)
        ]
