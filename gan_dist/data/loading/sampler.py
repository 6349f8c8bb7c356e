"""Which rank reads which image at which step. The order depends only on the seed and the position in the stream."""

import functools
import threading

import numpy as np

from gan_dist import hashing


def shard(groups: int, workers: int, worker: int) -> range:
    """A worker's contiguous range of groups. If the shares are uneven, rank 0 gets one of the smaller."""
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
        with self._lock:  # or each prefetching thread would compute a new epoch's permutation
            parts = [
                self._epoch(first // count)[max(0, start - first) : stop - first]
                for first in range(start - start % count, stop, count)
            ]
        return np.concatenate(parts, dtype=np.int64)
