"""L1, PSNR and SSIM between each output and its own target, on values from 0 to 1."""

import typing
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from gan_dist.data.images.decode import with_channels
from gan_dist.settings.training import OfPairs, OfRestoration

NAMES = typing.get_args(typing.Literal[OfPairs, OfRestoration])
_WINDOW, _BEST_PSNR, _BAND_PIXELS = 11, 100.0, 2**20
_LUMA = np.array([65.481, 128.553, 24.966], np.float32) / 255


def measure(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """L1, PSNR and SSIM of uint8 or uint16 images, as [count, 3]. SSIM has the Gaussian window of Wang et al. (2004).

    Alpha is composited over white.
    """
    return _in_bands(outputs, targets, lambda images: _floats(images, min(3, images.shape[-1])))


def of_luma(output: np.ndarray, target: np.ndarray, border: int) -> dict[str, float]:
    """PSNR and SSIM as super-resolution papers take them: on BT.601's Y, from 16 to 235, without the borders."""
    inner = np.s_[None, border:-border, border:-border]
    _, psnr, ssim = _in_bands(output[inner], target[inner], lambda x: _floats(x, 3) @ _LUMA[:, None] + 16 / 255)[0]
    return {"psnr_y": float(psnr), "ssim_y": float(ssim)}


def _floats(images: np.ndarray, channels: int) -> np.ndarray:
    return with_channels(images, channels).astype(np.float32) / np.iinfo(images.dtype).max


def _in_bands(outputs: np.ndarray, targets: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """SSIM makes a dozen copies of its images, so a large one is taken some rows at a time."""
    count, height, width, _ = targets.shape
    window, rows, sums = min(_WINDOW, height, width), max(_WINDOW, _BAND_PIXELS // width), np.zeros((3, count))
    for top in range(0, height, rows):
        x, y = (convert(images[:, top : top + rows + window - 1]) for images in (outputs, targets))
        error = np.abs(x - y)[:, :rows]
        sums[:2] += [(error**power).mean(axis=(2, 3)).sum(axis=1, dtype=float) / height for power in (1, 2)]
        if (places := x.shape[1] - window + 1) > 0:
            sums[2] += np.asarray(tf.image.ssim(x, y, 1.0, filter_size=window)) * places / (height - window + 1)
    return np.stack([sums[0], -10 * np.log10(np.maximum(sums[1], 10 ** (-_BEST_PSNR / 10))), sums[2]], axis=1)


def means(measured: np.ndarray) -> dict[str, float]:
    return dict(zip(typing.get_args(OfPairs), measured.mean(axis=0, dtype=float).tolist(), strict=True))
