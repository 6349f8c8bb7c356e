"""The training images that look most like a generated one."""

import numpy as np

from gan_dist.metrics.scorer import Images

_SIDE, _BLOCKS_AT_ONCE = 32, 4


def nearest(queries: np.ndarray, images: Images, count: int) -> np.ndarray:
    """For each query, the rows of the `count` nearest images by pixel distance, nearest first."""
    step = max(1, queries.shape[1] // _SIDE)

    def vectors(pixels: np.ndarray) -> np.ndarray:
        return pixels[:, ::step, ::step].reshape(len(pixels), -1).astype(np.float32) / np.iinfo(pixels.dtype).max

    wanted, distances, size = vectors(queries), [], _BLOCKS_AT_ONCE * images.block
    for start in range(0, images.count, size):
        block = vectors(images.read(range(start, min(start + size, images.count))))
        distances.append(np.square(block).sum(axis=1) - 2 * wanted @ block.T)
    return np.argsort(np.concatenate(distances, axis=1), axis=1, kind="stable")[:, :count]
