"""Who reads which image when. All of it is a function of the seed and a position in the stream."""

import functools

import numpy as np

from gan_dist import hashing
from gan_dist.errors import UsageError


def shard(groups: int, workers: int, worker: int) -> range:
    """A worker's contiguous run of groups. The first workers, and so the chief, get the smaller shares."""
    return range(groups * worker // workers, groups * (worker + 1) // workers)


def check_workers(batch_size: int, group_size: int, workers: int) -> None:
    groups = batch_size // group_size
    if workers > groups:
        remedies = [
            f"use at most {groups} workers",
            f"pass --batch-size {workers * group_size} --group-size {group_size}",
        ]
        sizes = [size for size in range(1, group_size) if batch_size % size == 0 and batch_size // size >= workers]
        remedies += [f"pass --group-size {sizes[-1]}"] if sizes else []
        raise UsageError(
            f"There are {workers} workers, and --batch-size {batch_size} has only {groups} groups of {group_size}. "
            f"Each worker needs a group: {', or '.join(remedies)}."
        )


class Sampler:
    """An endless stream of permutations of `count` images."""

    def __init__(self, count: int, seed: int, domain: int = 0) -> None:
        self.count = count
        stream = functools.partial(hashing.key, hashing.Purpose.ORDER, seed, domain)
        self._epoch = functools.lru_cache(maxsize=2)(lambda epoch: hashing.permutation(stream(epoch), count))

    def indices(self, start: int, length: int) -> np.ndarray:
        epochs, places = np.divmod(np.arange(start, start + length), self.count)
        return np.concatenate([self._epoch(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)])
