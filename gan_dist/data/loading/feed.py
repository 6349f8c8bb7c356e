"""A process's part of each batch, read ahead of the step that needs it."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gan_dist import hashing
from gan_dist.data.dataset import Dataset, Decoded
from gan_dist.data.loading.sampler import Sampler
from gan_dist.data.loading.stream import Streamed
from gan_dist.data.spec import DataSpec
from gan_dist.errors import Failure

_BYTES_AHEAD, _MOST_STEPS = 2**20, 32
FORESIGHT = 3
"""A streamed data set is read at least this many steps ahead."""


class Reals(NamedTuple):
    images: tuple[np.ndarray, ...]
    """For each domain, levels [samples, height, width, channels]."""
    labels: np.ndarray
    """int32 [samples]: the labels of the first domain, or zeros if it has none."""


class Feed:
    def __init__(
        self, spec: DataSpec, datasets: Sequence[Dataset], seed: int, batch_size: int, rows: range, draws: int = 1
    ) -> None:
        """`rows` are this process's positions in the global batch, and a step takes `draws` batches."""
        self.spec, self.datasets, self._seed = spec, datasets, seed
        self.batch_size, self.rows, self.draws = batch_size, rows, draws
        self.streams = isinstance(datasets[0], Streamed)
        self._samplers = [
            Sampler(len(dataset), seed, domain) for domain, dataset in enumerate(datasets[: 1 if spec.paired else None])
        ]

    def read(self, step: int, replaced: list[str] | None = None) -> list[Reals]:
        """The batches of one step. A line is added to `replaced` for each unusable streamed image that was replaced."""
        numbers = range(step * self.draws, (step + 1) * self.draws)
        return [self._batch(number, [] if replaced is None else replaced) for number in numbers]

    def forgiving(self) -> "Feed":
        """See `Dataset.forgiving`."""
        datasets = [dataset.forgiving() for dataset in self.datasets]
        return Feed(self.spec, datasets, self._seed, self.batch_size, self.rows, self.draws)

    def ahead(self, step: int, send: Callable[[Reals], Reals], lag: int = 0) -> "ReadAhead":
        """`lag` is how many steps the device may be behind. A copy to it waits that long, so it must begin sooner."""
        return ReadAhead(self, step, send, lag)

    def _batch(self, number: int, replaced: list[str]) -> Reals:
        found: list[tuple[Decoded, np.ndarray]] = []
        for dataset, sampler in zip(self.datasets, self._samplers, strict=False):
            indices = sampler.indices(number * self.batch_size + self.rows.start, len(self.rows))
            if isinstance(dataset, Streamed):
                drawn = dataset.draw(indices, salt=number)
                found += [(side, np.arange(len(indices))) for side in drawn.sides]
                replaced += drawn.replaced
            else:
                found += [side.subset(indices) for side in (self.datasets if self.spec.paired else [dataset])]
        images = tuple(self._images(number, domain, found) for domain in range(len(found)))
        return Reals(images, found[0][0].labels_of(found[0][1]))

    def _images(self, number: int, domain: int, found: Sequence[tuple[Decoded, np.ndarray]]) -> np.ndarray:
        (dataset, indices), shape = found[domain], self.spec.domains[domain].stored_shape
        leader = 0 if self.spec.paired else domain
        if dataset.wholes is None or (leading := found[leader][0].wholes) is None:
            return dataset.take(indices, shape[2])
        stream = hashing.key(hashing.Purpose.CROP, self._seed, leader, number)
        draws = hashing.uniform(stream, 2 * self.rows.stop).reshape(-1, 2)[self.rows.start :]
        room = leading.shapes[indices] - self.spec.domains[leader].stored_shape[:2]
        places = np.floor(draws * (room + 1)) / np.maximum(room, 1)
        return dataset.wholes.windows(indices, places, (*shape[:2], dataset.coding.kept_channels(shape[2])))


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
        if isinstance(first := feed.datasets[0], Streamed):
            self._stride, depth = 1, FORESIGHT + math.ceil(2 * first.threads / pictures)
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
