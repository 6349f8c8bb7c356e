"""Who reads which image when. All of it is a function of the seed and a position in the stream."""

import functools
import threading

import numpy as np

from gan_dist import hashing


def shard(groups: int, workers: int, worker: int) -> range:
    """A worker's contiguous run of groups. The first workers, and so the chief, get the smaller shares."""
    return range(groups * worker // workers, groups * (worker + 1) // workers)


class Sampler:
    """An endless stream of permutations of `count` images."""

    def __init__(self, count: int, seed: int, domain: int = 0) -> None:
        self.count = count
        stream = functools.partial(hashing.key, hashing.Purpose.ORDER, seed, domain)
        self._epoch = functools.lru_cache(maxsize=2)(
            lambda epoch: hashing.permutation(stream(epoch), count).astype(np.uint32)
        )
        self._lock = threading.Lock()

    def indices(self, start: int, length: int) -> np.ndarray:
        count, stop = self.count, start + length
        with self._lock:  # or each of a stream's threads would sort a new epoch
            parts = [
                self._epoch(first // count)[max(0, start - first) : stop - first]
                for first in range(start - start % count, stop, count)
            ]
        return np.concatenate(parts, dtype=np.int64)
