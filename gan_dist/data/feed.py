"""A process's part of each batch, read ahead of the step that needs it."""

import math
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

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
        self.spec, self.datasets = spec, datasets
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
        parts = zip(self.datasets, indices, self.spec.domains, strict=True)
        images = tuple(dataset.take(part, domain.channels) for dataset, part, domain in parts)
        return Reals(images, self.datasets[0].labels_of(indices[0]))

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
