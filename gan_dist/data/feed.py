"""A process's part of each batch, read ahead of the step that needs it."""

import math
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gan_dist import hashing
from gan_dist.data.dataset import Dataset
from gan_dist.data.sampler import Sampler
from gan_dist.data.spec import DataSpec

_BYTES_AHEAD, _MOST_STEPS = 2**20, 32


class Reals(NamedTuple):
    images: tuple[np.ndarray, ...]
    """For each domain, uint8 [samples, height, width, channels]."""
    labels: np.ndarray
    """int32 [samples], of the first domain; zeros where it has none."""


class Feed:
    def __init__(
        self, spec: DataSpec, datasets: Sequence[Dataset], seed: int, batch_size: int, rows: range, draws: int = 1
    ) -> None:
        """`rows` are this process's positions in the global batch, and a step takes `draws` batches."""
        self.spec, self.datasets, self._seed = spec, datasets, seed
        self.batch_size, self.rows, self.draws = batch_size, rows, draws
        self._samplers = [
            Sampler(len(dataset), seed, 0 if spec.paired else domain) for domain, dataset in enumerate(datasets)
        ]

    def read(self, step: int) -> list[Reals]:
        return [self._batch(step * self.draws + draw) for draw in range(self.draws)]

    def _batch(self, number: int) -> Reals:
        indices = [
            sampler.indices(number * self.batch_size + self.rows.start, len(self.rows)) for sampler in self._samplers
        ]
        images = tuple(self._images(number, domain, own) for domain, own in enumerate(indices))
        return Reals(images, self.datasets[0].labels_of(indices[0]))

    def _images(self, number: int, domain: int, indices: np.ndarray) -> np.ndarray:
        dataset, shape = self.datasets[domain], self.spec.domains[domain].stored_shape
        leader = 0 if self.spec.paired else domain
        if dataset.wholes is None or (leading := self.datasets[leader].wholes) is None:
            return dataset.take(indices, shape[2])
        stream = hashing.key(hashing.Purpose.CROP, self._seed, leader, number)
        draws = hashing.uniform(stream, 2 * self.rows.stop).reshape(-1, 2)[self.rows.start :]
        room = leading.shapes[indices] - self.spec.domains[leader].stored_shape[:2]
        return dataset.wholes.windows(indices, np.floor(draws * (room + 1)) / np.maximum(room, 1), shape)

    def stream(self, step: int, send: Callable[[Reals], Reals]) -> Generator[list[Reals], None, None]:
        """Another thread reads and sends. Waking it costs as much as a small batch, so it takes several of those."""
        size = self.draws * len(self.rows) * sum(math.prod(domain.stored_shape) for domain in self.spec.domains)
        steps = min(_MOST_STEPS, max(1, _BYTES_AHEAD // size))

        def read(first: int) -> list[list[Reals]]:
            return [[send(reals) for reals in self.read(step)] for step in range(first, first + steps)]

        with ThreadPoolExecutor(1, "feed") as pool:
            coming = pool.submit(read, step)
            while True:
                step += steps
                ready, coming = coming, pool.submit(read, step)
                yield from ready.result()
