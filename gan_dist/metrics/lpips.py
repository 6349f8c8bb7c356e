"""LPIPS as a score: of two images of any size, in bounded memory."""

import hashlib
import itertools

import numpy as np

from gan_dist import nn
from gan_dist.data.images.coding import from_pixels
from gan_dist.data.images.decode import with_channels
from gan_dist.errors import UsageError
from gan_dist.runtime.chunked import Chunked
from gan_dist.runtime.keras_config import stock_keras

LEAST_SIDE = 16
_TILE, _MARGIN = 768, 96
"""Multiples of 16, so that all tiles pool alike. Beyond the margin, the last block sees nothing."""


class Lpips:
    def __init__(self, source: str) -> None:
        try:
            with stock_keras():
                layer = nn.LPIPS(source, dtype="float32")
        except UsageError as error:
            raise UsageError(f"{error} --lpips names the file, and --lpips none scores without it.") from None
        self.weights = hashlib.sha256(b"".join(x.numpy().tobytes() for x in layer.weights)).hexdigest()[:16]
        self._maps = Chunked(lambda pair: layer.maps(pair[:1], pair[1:]))

    def __call__(self, output: np.ndarray, target: np.ndarray) -> float:
        """Of two uint8 or uint16 images."""
        sums, counts, (height, width) = np.zeros(5), np.zeros(5), target.shape[:2]
        for top, left in itertools.product(range(0, height, _TILE), range(0, width, _TILE)):
            y, x = max(0, top - _MARGIN), max(0, left - _MARGIN)
            window = np.s_[y : top + _TILE + _MARGIN, x : left + _TILE + _MARGIN]
            pair = np.stack([from_pixels(with_channels(image[window], 3)) for image in (output, target)])
            for block, distances in enumerate(self._maps.whole(pair)):
                own = distances[0, (top - y) >> block :, (left - x) >> block :][: _TILE >> block, : _TILE >> block]
                sums[block] += own.sum(dtype=float)
                counts[block] += own.size
        return float((sums / counts).sum())
