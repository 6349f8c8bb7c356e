"""Find the generated images that are near copies of a training image, also when mirrored, shifted or recoloured.

A copy is much closer to one training image than to those that come next, however alike all of them are. So the test
is the ratio of those distances, as in Carlini et al. (2023), and the training images themselves give its threshold.
"""

import dataclasses
import functools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from gan_dist import console
from gan_dist.data.dataset import Dataset
from gan_dist.data.images.decode import to_8_bits, to_image, with_channels
from gan_dist.data.sources.base import spread
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.cluster.sharing import share_out
from gan_dist.metrics.scorer import Images

_MOST_GENERATED = 10_000
_SIDE, _MOST_SHIFT = 32, 4
"""Images are compared as grey thumbnails, at each shift of up to this many of their pixels."""
_FINE, _COARSE = 0.55, 1.25
"""Between blurs of these widths lies what compression and lighting leave alone."""
_CANDIDATES, _CALIBRATION, _FALSE_ALARMS = 16, 1000, 0.01
_LEAST_THRESHOLD, _MOST_THRESHOLD = 0.2, 0.75
_SLAB, _BLOCK = 8192, 128
"""So many training images are in memory at once, and are compared with so many others."""
_TINY = 1e-3


class Copies(NamedTuple):
    """A row for each generated image."""

    nearest: np.ndarray
    """The index of the closest training image."""
    ratios: np.ndarray
    """The distance to that image, over the median distance to the next closest."""
    threshold: float
    training: dict[str, Any]

    @property
    def share(self) -> float:
        return float(np.mean(self.ratios < self.threshold))

    @property
    def protocol(self) -> dict[str, Any]:
        return {"training": self.training, "generated": len(self.ratios), "threshold": round(self.threshold, 4)}


class Search:
    """All ranks use it together. It reads the training images once, and its memory does not grow with them."""

    def __init__(self, generated: Images, cluster: Cluster) -> None:
        self._generated, self._cluster, self._seen = generated, cluster, dict[range, np.ndarray]()
        blocks = math.ceil(generated.count / generated.block)
        self._starts = set(generated.block * spread(blocks, math.ceil(_MOST_GENERATED / generated.block)))
        """Of the blocks that are tested."""
        self.watching = dataclasses.replace(generated, read=self._read)
        """The generated images, for another metric to read, so that they need not be generated again."""

    def _read(self, rows: range) -> np.ndarray:
        pixels = self._generated.read(rows)
        if rows.start in self._starts:
            self._seen[rows] = _shrunk(pixels)
        return pixels

    def among(self, dataset: Dataset, shape: tuple[int, int, int]) -> Copies:
        cluster, generated = self._cluster, self._generated
        tested = [
            one for some in share_out(cluster, "", generated.count, generated.block, self._tested) for one in some
        ]
        training, probes = (Images.of(dataset, most, shape) for most in (len(dataset), _CALIBRATION))
        queries = np.concatenate([tested, _thumbnails(cluster, probes)])
        starts = range(0, len(queries), _BLOCK)
        own = {start: _Shortlists(queries[start : start + _BLOCK]) for start in starts[cluster.rank :: cluster.size]}
        with console.progress("seeking copies", training.count, brief=True) as report:
            for first in range(0, training.count, _SLAB):
                slab = _Slab.of(first, _thumbnails(cluster, training.part(first, _SLAB)))
                for shortlists in own.values():
                    shortlists.offer(slab)
                report(min(first + _SLAB, training.count), "")
        found = share_out(cluster, "", len(queries), _BLOCK, lambda rows: own[rows.start].aligned())
        nearest, distances = map(np.concatenate, zip(*found, strict=True))
        ratios, threshold = _ratios(distances[: len(tested)]), _threshold(distances[len(tested) :])
        return Copies(nearest[: len(tested)], ratios, threshold, training.origin | {"count": training.count})

    def _tested(self, rows: range) -> list[np.ndarray]:
        if rows.start not in self._starts:
            return []
        return list(self._seen.pop(rows) if rows in self._seen else _shrunk(self._generated.read(rows)))


class _Slab(NamedTuple):
    """Training images, each once. An image that is there many times would otherwise be its own next closest."""

    indices: np.ndarray
    checksums: np.ndarray
    thumbnails: np.ndarray
    spectra: np.ndarray

    @classmethod
    def of(cls, first: int, thumbnails: np.ndarray) -> "_Slab":
        checksums, rows = np.unique([zlib.crc32(one) for one in thumbnails], return_index=True)
        return cls(first + rows, checksums, thumbnails[rows], _spectra(thumbnails[rows]))


class _Shortlists:
    """For each of some images, the training images so far whose spectra are most like its own."""

    def __init__(self, images: np.ndarray) -> None:
        self._images, self._spectra = images, [_spectra(images), _spectra(images[..., ::-1])]
        self._likeness = np.zeros((len(images), 0), np.float32)
        self._indices = self._checksums = np.zeros((len(images), 0), int)
        self._candidates = np.zeros((len(images), 0, *images.shape[1:]), np.uint8)

    def offer(self, slab: _Slab) -> None:
        rows = np.arange(len(self._images))[:, None]
        likeness = np.maximum(*(own @ slab.spectra.T for own in self._spectra))
        best = _largest(likeness)
        is_known = (slab.checksums[best][..., None] == self._checksums[:, None]).any(axis=-1)
        likeness = np.hstack([self._likeness, np.where(is_known, -np.inf, likeness[rows, best])])
        kept = rows, _largest(likeness)
        self._likeness = likeness[kept]
        self._indices = np.hstack([self._indices, slab.indices[best]])[kept]
        self._checksums = np.hstack([self._checksums, slab.checksums[best]])[kept]
        self._candidates = np.hstack([self._candidates, slab.thumbnails[best]])[kept]

    def aligned(self) -> tuple[np.ndarray, np.ndarray]:
        """Each image's closest candidate, and its sorted distances: 1 - correlation, at the best mirror and shift."""
        height, width = self._images.shape[1:]
        margin = min(_MOST_SHIFT, min(height, width) // 6)
        window = height - 2 * margin, width - 2 * margin
        middles = _edges(self._candidates)[..., margin : height - margin, margin : width - margin]
        middles = _unit(np.concatenate([middles, middles[..., ::-1]], axis=1))
        shifted = _unit(sliding_window_view(_edges(self._images), window, axis=(1, 2)))
        correlations = shifted.reshape(len(middles), -1, middles.shape[-1]) @ middles.swapaxes(1, 2)
        distances = 1 - correlations.reshape(len(middles), -1, self._indices.shape[1]).max(axis=1)
        return self._indices[np.arange(len(middles)), distances.argmin(axis=1)], np.sort(distances.clip(0))


def _ratios(distances: np.ndarray) -> np.ndarray:
    others = np.median(distances[:, 1:], axis=1) if distances.shape[1] > 1 else 1
    return (distances[:, 0] + _TINY) / (others + _TINY)


def _threshold(distances: np.ndarray) -> float:
    """The ratio that few training images reach once they, and their duplicates, are taken out of the search."""
    others = (row[row >= _LEAST_THRESHOLD * np.median(row)] for row in distances[:, 1:] if len(row))
    ratios = [_ratios(row[None])[0] for row in others]
    return float(np.clip(np.quantile(ratios or [1], _FALSE_ALARMS), _LEAST_THRESHOLD, _MOST_THRESHOLD))


def _thumbnails(cluster: Cluster, images: Images) -> np.ndarray:
    return np.concatenate(share_out(cluster, "", images.count, images.block, lambda rows: _shrunk(images.read(rows))))


def _shrunk(pixels: np.ndarray) -> np.ndarray:
    scale = min(1.0, _SIDE / math.sqrt(pixels.shape[1] * pixels.shape[2]))
    width, height = (max(1, round(scale * side)) for side in pixels.shape[2:0:-1])
    greys = (to_image(one).convert("L") for one in with_channels(to_8_bits(pixels), min(3, pixels.shape[-1])))
    return np.array([grey.resize((width, height), Image.Resampling.BICUBIC) for grey in greys])


def _spectra(thumbnails: np.ndarray) -> np.ndarray:
    """Amplitudes, which a shift hardly changes. The borders are faded out, since a shift does change those."""
    down, across = ((2 * np.hanning(side + 2)[1:-1]).clip(max=1).astype(np.float32) for side in thumbnails.shape[1:])
    return _unit(np.abs(np.fft.rfft2(_edges(thumbnails) * np.outer(down, across))))


def _edges(thumbnails: np.ndarray) -> np.ndarray:
    (height, width), values = thumbnails.shape[-2:], thumbnails.astype(np.float32)
    fine, coarse = (_blur(height, blur) @ values @ _blur(width, blur).T for blur in (_FINE, _COARSE))
    return fine - coarse


@functools.cache
def _blur(length: int, deviation: float) -> np.ndarray:
    weights = np.exp(-0.5 * np.square((np.arange(length)[:, None] - np.arange(length)) / deviation))
    weights[weights < 1e-6] = 0  # denormal numbers are slow
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _unit(maps: np.ndarray) -> np.ndarray:
    """Each map as a vector of mean 0 and length 1. That of a blank map is 0, and so is like no other."""
    vectors = maps.reshape(*maps.shape[:-2], -1)
    vectors = vectors - vectors.mean(axis=-1, keepdims=True)
    return vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors)).clip(0.1)[..., None]


def _largest(values: np.ndarray) -> np.ndarray:
    count = min(_CANDIDATES, values.shape[1])
    return np.argpartition(values, -count, axis=1)[:, -count:]
