"""Fréchet distance, KID, precision and recall between two sets of features [count, length].

Pairs are visited a block of rows at a time, so memory stays flat and ranks can share out the blocks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

NEIGHBOUR = 3
"""The k of precision and recall (Kynkäänniemi et al., 2019): each point's ball reaches its kth nearest neighbour."""
_BLOCK = 512
Map = Callable[[str, int, int, Callable[[range], Any]], list[Any]]
"""Given a title, a count and a block size, it applies a function to each block of rows."""


def frechet(real: np.ndarray, fake: np.ndarray) -> float:
    return frechet_from(*_moments(real), fake)


def frechet_from(mean_r: np.ndarray, covariance_r: np.ndarray, fake: np.ndarray) -> float:
    mean_f, covariance_f = _moments(fake)
    # The covariances' product has the eigenvalues of a symmetric matrix, which are stable to compute even if singular.
    values, vectors = np.linalg.eigh(covariance_r)
    root = vectors * np.sqrt(values.clip(0))
    shared = np.sqrt(np.linalg.eigvalsh(root.T @ covariance_f @ root).clip(0)).sum()
    return max(0.0, float(np.square(mean_r - mean_f).sum() + np.trace(covariance_r + covariance_f) - 2 * shared))


def pairwise(real: np.ndarray, fake: np.ndarray, map_blocks: Map) -> dict[str, float]:
    """KID (Bińkowski et al., 2018: the unbiased estimate, over all pairs), precision and recall."""
    real_radii, real_kernel = _within(real, "real pairs", map_blocks)
    fake_radii, fake_kernel = _within(fake, "generated pairs", map_blocks)
    real_norms = _norms(real)

    def across(rows: range) -> tuple[float, int, np.ndarray]:
        kernel, squared = _compare(fake[rows.start : rows.stop], real, real_norms)
        recalled = (squared <= fake_radii[rows.start : rows.stop, None]).any(axis=0)
        return kernel.sum(dtype=np.float64), int((squared <= real_radii).any(axis=1).sum()), np.packbits(recalled)

    kernels, precise, recalled = zip(*map_blocks("mixed pairs", len(fake), _BLOCK, across), strict=True)
    return {
        "kid": float(real_kernel + fake_kernel - 2 * sum(kernels) / (len(real) * len(fake))),
        "precision": sum(precise) / len(fake),
        "recall": int(np.unpackbits(np.bitwise_or.reduce(recalled)).sum()) / len(real),
    }


def _within(features: np.ndarray, title: str, map_blocks: Map) -> tuple[np.ndarray, float]:
    """Each point's squared distance to its kth nearest neighbour, and the mean kernel between different points."""
    count, norms = len(features), _norms(features)
    neighbour = min(NEIGHBOUR, count - 1)

    def block(rows: range) -> tuple[np.ndarray, float]:
        kernel, squared = _compare(features[rows.start : rows.stop], features, norms)
        np.fill_diagonal(kernel[:, rows.start :], 0)
        squared.partition(neighbour, axis=1)
        return squared[:, neighbour].copy(), kernel.sum(dtype=np.float64)

    radii, kernels = zip(*map_blocks(title, count, _BLOCK, block), strict=True)
    return np.concatenate(radii), sum(kernels) / (count * (count - 1))


def _compare(rows: np.ndarray, others: np.ndarray, other_norms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cubic kernel and the squared distance of every pair."""
    products = rows @ others.T
    base = products / rows.shape[1]
    base += 1
    kernel = base * base
    kernel *= base
    products *= -2
    products += other_norms
    products += _norms(rows)[:, None]
    return kernel, products


def _norms(features: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", features, features)


def _moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = features.mean(axis=0, dtype=np.float64)
    centred = (features[start : start + 4096] - mean for start in range(0, len(features), 4096))
    return mean, sum((block.T @ block for block in centred), np.zeros(1)) / (len(features) - 1)
