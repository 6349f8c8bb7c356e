"""Resize and filter arrays [..., height, width, channels] as MATLAB and PyTorch do. Pillow's borders and taps differ.

Nothing here uses BLAS, whose rounding may depend on its threads.
"""

import functools
from typing import Any

import numpy as np


def resampled(images: np.ndarray, height: int, width: int, method: str = "matlab") -> np.ndarray:
    """As float32. "matlab" is its antialiased bicubic; "area", "bilinear" and "bicubic" are PyTorch's."""
    for axis, length in ((-3, height), (-2, width)):
        if images.shape[axis] != length:
            lines = np.moveaxis(images, axis, 0)
            made = _matrix(len(lines), length, method) @ lines.astype(np.float32, order="C").reshape(len(lines), -1)
            images = np.moveaxis(made.reshape(length, *lines.shape[1:]), 0, axis)
    return np.ascontiguousarray(images, np.float32)


@functools.lru_cache(maxsize=1024)
def _matrix(old: int, new: int, method: str) -> Any:
    from scipy.sparse import csr_array

    made = np.arange(new)[:, None]
    if method == "area":
        firsts, ends = made * old // new, -(-(made + 1) * old // new)
        taps = firsts + np.arange((ends - firsts).max())
        weights = 1.0 * (taps < ends)
    else:
        centres, stretch = (made + 0.5) * old / new - 0.5, max(1, old / new) if method == "matlab" else 1
        reach = 1 if method == "bilinear" else int(np.ceil(2 * stretch))
        taps = np.floor(centres).astype(int) + np.arange(1 - reach, reach + 1)
        t, a = np.abs(centres - taps) / stretch, -0.5 if method == "matlab" else -0.75
        cubic = np.where(t <= 1, ((a + 2) * t - a - 3) * t**2 + 1, a * (t - 1) * (t - 2) ** 2 * (t < 2))
        weights = 1 - t if method == "bilinear" else cubic
    taps = np.minimum(taps % (2 * old), (-1 - taps) % (2 * old)) if method == "matlab" else taps.clip(0, old - 1)
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    return csr_array((weights.ravel(), taps.ravel(), np.arange(new + 1) * taps.shape[1]), (new, old))


def convolved(image: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """One float32 image, with mirrored edges. The kernel's sides are odd."""
    from scipy import fft

    down, across = (side // 2 for side in kernel.shape)
    planes = np.pad(image.transpose(2, 0, 1), [(0, 0), (down, down), (across, across)], "reflect")
    shape = [fft.next_fast_len(side, real=True) for side in planes.shape[1:]]
    whole = fft.irfft2(fft.rfft2(planes, shape) * fft.rfft2(kernel.astype(np.float32), shape), shape)
    return whole[:, 2 * down : planes.shape[1], 2 * across : planes.shape[2]].transpose(1, 2, 0)
