"""L1, PSNR and SSIM between each output and its own target, on values from 0 to 1."""

import numpy as np
import tensorflow as tf

from gan_dist.data.images.decode import with_channels

NAMES = ("l1", "psnr", "ssim")
_WINDOW, _BEST_PSNR = 11, 100.0


def measure(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """L1, PSNR and SSIM of uint8 or uint16 images, as [count, 3]. SSIM has the Gaussian window of Wang et al. (2004).

    Alpha is composited over white.
    """
    x, y = (
        with_channels(images, min(3, images.shape[-1])).astype(np.float32) / np.iinfo(images.dtype).max
        for images in (outputs, targets)
    )
    ssim = tf.image.ssim(x, y, 1.0, filter_size=min(_WINDOW, *x.shape[1:3]))
    return np.stack([np.abs(x - y).mean(axis=(1, 2, 3)), np.minimum(tf.image.psnr(x, y, 1.0), _BEST_PSNR), ssim], 1)


def means(measured: np.ndarray) -> dict[str, float]:
    return dict(zip(NAMES, measured.mean(axis=0, dtype=float).tolist(), strict=True))
