"""A process's part of each batch, read ahead of the step that needs it."""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gan_dist import hashing
from gan_dist.data.dataset import Dataset, Decoded
from gan_dist.data.loading.degraded import Degraded
from gan_dist.data.loading.patches import Patches, Taken
from gan_dist.data.loading.sampler import Sampler
from gan_dist.data.loading.stream import Streamed
from gan_dist.data.spec import DataSpec, Domain
from gan_dist.errors import Failure
from gan_dist.runtime.threads import threads_in_use

_BYTES_AHEAD, _MOST_STEPS, _MOST_DEGRADING = 2**20, 32, 16
FORESIGHT = 3
"""A streamed data set is read at least this many steps ahead."""


class Reals(NamedTuple):
    images: tuple[np.ndarray, ...]
    """For each domain, levels [samples, height, width, channels]."""
    labels: np.ndarray
    """int32 [samples]: the labels of the first domain, or zeros if it has none."""


class Feed:
    def __init__(
        self,
        spec: DataSpec,
        datasets: Sequence[Dataset],
        seed: int,
        batch_size: int,
        rows: range,
        draws: int = 1,
        patches: int | None = None,
    ) -> None:
        """`rows` are this process's positions in the global batch, and a step takes `draws` batches.

        `patches` is for --crop patch: how many are taken from an image each time that it is read.
        """
        self.spec, self.datasets, self._seed = spec, datasets, seed
        self.batch_size, self.rows, self.draws, self._patches = batch_size, rows, draws, patches
        self.streams = isinstance(datasets[-1], Streamed)
        self.degradation = datasets[0].degradation if isinstance(datasets[0], Degraded) else None
        stored = range(bool(self.degradation), len(datasets))
        self._readers = [self._reader(own) for own in ([stored] if spec.paired else [[at] for at in stored])]

    def read(self, step: int, replaced: list[str] | None = None) -> list[Reals]:
        """The batches of one step. A line is added to `replaced` for each unusable streamed image that was replaced."""
        numbers = range(step * self.draws, (step + 1) * self.draws)
        return [self._batch(number, [] if replaced is None else replaced) for number in numbers]

    def forgiving(self) -> "Feed":
        """See `Dataset.forgiving`."""
        datasets = [dataset.forgiving() for dataset in self.datasets]
        return Feed(self.spec, datasets, self._seed, self.batch_size, self.rows, self.draws, self._patches)

    def ahead(self, step: int, send: Callable[[Reals], Reals], lag: int = 0) -> "ReadAhead":
        """`lag` is how many steps the device may be behind. A copy to it waits that long, so it must begin sooner."""
        return ReadAhead(self, step, send, lag)

    def _batch(self, number: int, replaced: list[str]) -> Reals:
        found = [reader(number) for reader in self._readers]
        images = [side for one in found for side in one.sides]
        replaced += [line for one in found for line in one.replaced]
        if self.degradation:
            stream = hashing.key(hashing.Purpose.DEGRADATION, self._seed, number)
            images.insert(
                0, self.degradation(images[0], hashing.words(stream, self.rows.stop)[self.rows.start :].tolist())
            )
        return Reals(tuple(images), found[0].labels)

    def _reader(self, own: Sequence[int]) -> Callable[[int], Taken]:
        """Reads a batch of the domains with these numbers, which are one domain or the sides of pairs."""
        sides, domains = [self.datasets[at] for at in own], [self.spec.domains[at] for at in own]
        leader = 0 if self.spec.paired else own[0]
        sampler = Sampler(len(sides[0]), self._seed, leader)
        if self._patches:
            stream = hashing.key(hashing.Purpose.PATCH, self._seed, leader)
            patches = Patches(sides, domains, sampler, stream, self.rows, self._patches)
            return functools.partial(patches.take, batch_size=self.batch_size)

        def read(number: int) -> Taken:
            indices, replaced = sampler.indices(number * self.batch_size + self.rows.start, len(self.rows)), list[str]()
            if isinstance(sides[0], Streamed):
                decoded, replaced = sides[0].draw(indices, salt=number)
                indices = np.arange(len(indices))
            else:
                decoded = [side.subset(indices)[0] for side in sides]
            stream = hashing.key(hashing.Purpose.CROP, self._seed, leader, number)
            return Taken(self._cropped(decoded, domains, indices, stream), decoded[0].labels_of(indices), replaced)

        return read

    def _cropped(
        self, sides: Sequence[Decoded], domains: Sequence[Domain], indices: np.ndarray, stream: int
    ) -> list[np.ndarray]:
        if not (wholes := [side.wholes for side in sides if side.wholes]):
            return [side.take(indices, domain.channels) for side, domain in zip(sides, domains, strict=True)]
        draws = hashing.uniform(stream, 2 * self.rows.stop).reshape(-1, 2)[self.rows.start :]
        rooms = [own.shapes[indices] - domain.stored_shape[:2] for own, domain in zip(wholes, domains, strict=True)]
        places = np.floor(draws * (rooms[0] + 1)) / np.maximum(rooms[0], 1)
        return [
            own.windows(indices, np.rint(places * room).astype(int), domain.levels_shape)
            for own, room, domain in zip(wholes, rooms, domains, strict=True)
        ]


class _Step(NamedTuple):
    reals: list[Reals]
    replaced: list[str]
    fault: Failure | None = None


class ReadAhead:
    """Prefetches each step's batches: background threads read them and send them to the device."""

    def __init__(self, feed: Feed, step: int, send: Callable[[Reals], Reals], lag: int) -> None:
        self._feed, self._next, self._send = feed, step, send
        self.replaced: list[str] = []
        """See `Feed.read`. Only the steps that have been handed out count."""
        pictures = feed.draws * len(feed.rows)
        size = pictures * sum(math.prod(domain.stored_shape) for domain in feed.spec.domains)
        # Waking a thread costs as much as reading a small cached batch, so one task reads several steps.
        self._stride, depth = min(_MOST_STEPS, max(1, _BYTES_AHEAD // size)), 1 + lag
        if isinstance(first := feed.datasets[-1], Streamed):
            self._stride, depth = 1, FORESIGHT + math.ceil(2 * first.threads / pictures)
        if feed.degradation:  # each core may have to work on a step of its own
            depth = max(depth, 1 + min(threads_in_use(), _MOST_DEGRADING))
        self._pool, self._ready = ThreadPoolExecutor(depth, "feed"), deque[_Step]()
        self._coming = deque(self._submit() for _ in range(depth))

    def __next__(self) -> list[Reals]:
        if not self._ready:
            self._coming.append(self._submit())
            self._ready.extend(self._coming.popleft().result())
        step = self._ready.popleft()
        if step.fault:
            raise step.fault
        self.replaced += step.replaced
        return step.reals

    def fault_within(self, steps: int) -> Failure | None:
        """Wait until the next `steps` steps of a stream have been read, and return the first failure among them."""
        faults = (self._coming[at].result()[0].fault for at in range(steps if self._feed.streams else 0))
        return next(filter(None, faults), None)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _submit(self) -> Future[list[_Step]]:
        self._next += self._stride
        return self._pool.submit(
            lambda steps: list(map(self._read, steps)), range(self._next - self._stride, self._next)
        )

    def _read(self, step: int) -> _Step:
        replaced: list[str] = []
        try:
            return _Step([self._send(reals) for reals in self._feed.read(step, replaced)], replaced)
        except Failure as fault:
            return _Step([], [], fault)
