"""A process's part of each batch, read ahead of the step that needs it."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gan_dist.data.dataset import Dataset
from gan_dist.data.sampler import Sampler
from gan_dist.data.spec import DataSpec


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

    def stream(self, step: int) -> Generator[list[Reals], None, None]:
        with ThreadPoolExecutor(1, "feed") as pool:
            coming = pool.submit(self.read, step)
            while True:
                step += 1
                ready, coming = coming, pool.submit(self.read, step)
                yield ready.result()
