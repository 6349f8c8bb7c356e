"""A process's part of each batch, read ahead of the step that needs it."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gan_dist.data.dataset import Dataset
from gan_dist.data.sampler import Sampler


class Reals(NamedTuple):
    images: tuple[np.ndarray, ...]
    """For each domain, uint8 [samples, size, size, channels]."""
    labels: np.ndarray
    """int32 [samples], of the first domain; zeros where it has none."""


class Feed:
    def __init__(
        self, datasets: Sequence[Dataset], seed: int, batch_size: int, channels: int, rows: range, draws: int = 1
    ) -> None:
        """`rows` are this process's positions in the global batch, and a step takes `draws` batches."""
        self.datasets, self.batch_size, self.channels, self.rows, self.draws = (
            datasets,
            batch_size,
            channels,
            rows,
            draws,
        )
        self._samplers = [Sampler(len(dataset), seed, domain) for domain, dataset in enumerate(datasets)]

    def read(self, step: int) -> list[Reals]:
        return [self._batch(step * self.draws + draw) for draw in range(self.draws)]

    def _batch(self, number: int) -> Reals:
        indices = [
            sampler.indices(number * self.batch_size + self.rows.start, len(self.rows)) for sampler in self._samplers
        ]
        images = tuple(dataset.take(part, self.channels) for dataset, part in zip(self.datasets, indices, strict=True))
        return Reals(images, self.datasets[0].labels_of(indices[0]))

    def stream(self, step: int) -> Generator[list[Reals], None, None]:
        with ThreadPoolExecutor(1, "feed") as pool:
            coming = pool.submit(self.read, step)
            while True:
                step += 1
                ready, coming = coming, pool.submit(self.read, step)
                yield ready.result()
