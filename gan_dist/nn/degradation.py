"""Degradations, which make a restoration model's inputs from its targets. They run in NumPy, beside the step.

Each takes uint8 or uint16 images [count, height, width, 1 or 3] and a seed for each, and returns images of the same
type. An image's result depends on its own seed alone.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import simplejpeg

from gan_dist.nn.resampling import convolved, resampled
from gan_dist.settings.restoration import DegradationSettings

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_METHODS = ("area", "bilinear", "bicubic")
_UNSHARP = np.exp(-0.5 * (np.arange(-25, 26) / 8) ** 2).astype(np.float32)
_UNSHARP /= _UNSHARP.sum()


@dataclass(frozen=True)
class BicubicDegradation:
    """Reduces images `scale` times as MATLAB's imresize does, which is how papers make their inputs."""

    scale: int

    def __call__(self, images: np.ndarray, seeds: Sequence[int] = ()) -> np.ndarray:
        small = resampled(images, images.shape[1] // self.scale, images.shape[2] // self.scale)
        return np.rint(small).clip(0, np.iinfo(images.dtype).max).astype(images.dtype)

    def __str__(self) -> str:
        return f"reduced {self.scale} times by bicubic"


class _Round(NamedTuple):
    blur: Sequence[float]
    blur_chance: float
    resize: Sequence[float]
    up_down_keep: tuple[float, float, float]
    noise: Sequence[float]
    poisson: Sequence[float]


@dataclass(frozen=True)
class RealDegradation:
    """Real-ESRGAN's second-order degradation (Wang et al., 2021): blur, resizing, noise and JPEG, twice over.

    Every choice is drawn for each image. `settings`, such as a `RestorationSettings`, hold the scale and the ranges.
    """

    settings: DegradationSettings

    def __call__(self, images: np.ndarray, seeds: Sequence[int]) -> np.ndarray:
        white = np.iinfo(images.dtype).max
        pairs = zip(images, map(np.random.default_rng, seeds), strict=True)
        made = np.array([self._degraded(image / np.float32(white), random) for image, random in pairs])
        return np.rint(made.clip(0, 1) * white).astype(images.dtype)

    def __str__(self) -> str:
        return f"blurred, resized to 1/{self.settings.factor}, with noise and JPEG"

    def _degraded(self, x: np.ndarray, random: np.random.Generator) -> np.ndarray:
        s = self.settings
        small = x.shape[0] // s.factor, x.shape[1] // s.factor
        if s.sharpen:
            x = _unsharp_mask(x, lambda x: convolved(x, np.outer(_UNSHARP, _UNSHARP)), np)
        first = _Round(s.blur_1, 1, s.resize_1, (0.2, 0.7, 0.1), s.noise_1, s.poisson_1)
        second = _Round(s.blur_2, s.blur_2_chance, s.resize_2, (0.3, 0.4, 0.3), s.noise_2, s.poisson_2)
        x = _compressed(self._round(x, x.shape[:2], first, random), s.jpeg_1, random)
        x = self._round(x, small, second, random)
        if compresses_first := random.random() < 0.5:
            x = _compressed(x, s.jpeg_2, random)
        x = resampled(x, *small, _METHODS[random.integers(3)])
        if random.random() < s.final_sinc_chance:
            x = convolved(x, sinc_kernel(_kernel_size(random), random.uniform(np.pi / 3, np.pi)))
        return x if compresses_first else _compressed(x, s.jpeg_2, random)

    def _round(self, x: np.ndarray, shape: Sequence[int], own: _Round, random: np.random.Generator) -> np.ndarray:
        """Blur, resize to about `shape`, and add noise."""
        if random.random() < own.blur_chance:
            x = convolved(x, _blur_kernel(own.blur, self.settings.sinc_chance, random))
        middle = min(max(1, own.resize[0]), own.resize[1])
        ends = (middle, own.resize[1]), (own.resize[0], middle), (middle, middle)
        factor = random.uniform(*ends[random.choice(3, p=own.up_down_keep)])
        x = resampled(x, max(1, int(shape[0] * factor)), max(1, int(shape[1] * factor)), _METHODS[random.integers(3)])
        is_grey = random.random() < self.settings.grey_noise_chance and x.shape[2] == 3
        lit = (x * _LUMA).sum(axis=2, keepdims=True) if is_grey else x
        if random.random() < 0.5:
            noise = random.standard_normal(lit.shape, np.float32) * (random.uniform(own.noise[0], own.noise[1]) / 255)
        else:
            noise = _shot_noise(lit, random) * random.uniform(own.poisson[0], own.poisson[1])
        return (x + noise).clip(0, 1)


def _kernel_size(random: np.random.Generator) -> int:
    return 7 + 2 * int(random.integers(8))


def _blur_kernel(sigmas: Sequence[float], sinc_chance: float, random: np.random.Generator) -> np.ndarray:
    size = _kernel_size(random)
    if random.random() < sinc_chance:
        return sinc_kernel(size, random.uniform(np.pi / (3 if size < 13 else 5), np.pi))
    family, is_round = divmod(int(random.choice(6, p=(0.25, 0.45, 0.03, 0.12, 0.03, 0.12))), 2)
    along, across = random.uniform(sigmas[0], sigmas[1], 2)
    y, x = np.indices((size, size)) - size // 2
    turned = (x + 1j * y) * np.exp(1j * random.uniform(-np.pi, np.pi))
    q = (turned.real / along) ** 2 + (turned.imag / (along if is_round else across)) ** 2
    is_low = random.random() < 0.5
    if family == 0:
        kernel = np.exp(-q / 2)
    elif family == 1:  # a generalised Gaussian
        kernel = np.exp(-(q ** (random.uniform(0.5, 1) if is_low else random.uniform(1, 4))) / 2)
    else:  # a plateau
        kernel = 1 / (1 + q ** (1 if is_low else random.uniform(1, 2)))
    return kernel / kernel.sum()


def sinc_kernel(size: int, cutoff: float) -> np.ndarray:
    """The circular low-pass filter with this cutoff, in radians a pixel."""
    from scipy.special import j1

    phase = cutoff * np.maximum(np.hypot(*(np.indices((size, size)) - size // 2)), 1e-9)
    kernel = j1(phase) / phase
    return kernel / kernel.sum()


def _shot_noise(x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """White counts as many photons as the image has distinct 8-bit values, rounded up to a power of two."""
    levels = _in_8_bits(x)
    photons = 2 ** (int(np.count_nonzero(np.bincount(levels.ravel()))) - 1).bit_length()
    expected = levels * (photons / 255)
    return ((random.poisson(expected) - expected) / photons).astype(np.float32)


def _compressed(x: np.ndarray, qualities: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """The grid of blocks is shifted at random, or a network would learn where it lies in a patch."""
    top, left = random.integers(16, size=2)
    levels = np.pad(_in_8_bits(x), [(top, 0), (left, 0), (0, 0)], "edge")
    space, chroma = ("RGB", "420") if x.shape[2] == 3 else ("GRAY", "Gray")
    quality = int(random.integers(qualities[0], qualities[1] + 1))
    encoded = simplejpeg.encode_jpeg(np.ascontiguousarray(levels), quality, space, chroma)
    return simplejpeg.decode_jpeg(encoded, space)[top:, left:] / np.float32(255)


def _in_8_bits(x: np.ndarray) -> np.ndarray:
    return np.rint(x.clip(0, 1) * 255).astype(np.uint8)


def sharpen(images: Any) -> Any:
    """Real-ESRGAN's unsharp mask, for float32 tensors [samples, height, width, channels] in [-1, 1]."""
    down, across = map(_unsharp_matrix, images.shape[1:3])
    planes = keras.ops.transpose(images, [0, 3, 1, 2]) / 2 + 0.5
    planes = _unsharp_mask(planes, lambda x: keras.ops.matmul(down, keras.ops.matmul(x, across.T)), keras.ops)
    return keras.ops.transpose(planes, [0, 2, 3, 1]) * 2 - 1


@functools.cache
def _unsharp_matrix(side: int) -> np.ndarray:
    return convolved(np.eye(side, dtype=np.float32)[..., None], _UNSHARP[:, None])[..., 0]


def _unsharp_mask(x: Any, blur: Callable[[Any], Any], ops: Any) -> Any:
    detail = x - blur(x)
    mask = blur(ops.where(abs(detail) > 10 / 255, np.float32(1), np.float32(0)))
    return x + mask * (ops.clip(x + detail / 2, 0, 1) - x)


def degradation_of(settings: DegradationSettings) -> BicubicDegradation | RealDegradation:
    """The degradation that --degrade names."""
    return RealDegradation(settings) if settings.kind == "real" else BicubicDegradation(settings.factor)
