"""The upscaler's networks. The generators map images in [0, 1] to larger ones, as their published files do."""

import math
from typing import Any

import numpy as np
from keras import layers, ops

from gan_dist import nn

_GROWTH = 32
_MEAN = np.array([0.4488, 0.4371, 0.4040], np.float32)


def _conv(x: Any, filters: int, name: str, size: int = 3, stride: int = 1, **options: Any) -> Any:
    """By default, the kernel starts with PyTorch's variance."""
    options.setdefault("stddev", (3 * size**2 * x.shape[-1]) ** -0.5)
    return nn.Conv(filters, size, stride, name=name, **options)(x)


def _leaky(x: Any) -> Any:
    return ops.leaky_relu(x, 0.2)


def compact(s: Any, images: Any) -> Any:
    """SRVGGNetCompact (Wang et al., 2021): plain convolutions at the input's size, which add to its enlargement."""
    x = images
    for index in range(s.blocks + 1):
        x = nn.PReLU(0.0, name=f"body{index}_slope")(_conv(x, s.width, f"body{index}"))
    x = _conv(x, s.channels * s.scale**2, "to_pixels")
    x = layers.Add(dtype="float32", name="add_input")([x, ops.concatenate([images] * s.scale**2, axis=-1)])
    return nn.PixelShuffle(s.scale, dtype="float32", name="shuffle")(x)


def span(s: Any, images: Any) -> Any:
    """SPAN (Wan et al., 2024), with each convolution's linear branches folded into one kernel."""
    x = first = _conv((images - _MEAN) * 255 if s.span_norm else images, s.width, "head")
    for index in range(1, 7):
        inner = ops.silu(_conv(x, s.width, f"block_{index}_c1"))
        h = _conv(ops.silu(_conv(inner, s.width, f"block_{index}_c2")), s.width, f"block_{index}_c3")
        x = (h + x) * (ops.tanh(h / 2) / 2)  # sigmoid(h) - 1/2, which would lose its bits in 16
        if index == 1:
            early = x
    x = _conv(ops.concatenate([first, _conv(x, s.width, "tail"), early, inner], axis=-1), s.width, "conv_cat", 1)
    return nn.PixelShuffle(s.scale, name="shuffle")(_conv(x, s.channels * s.scale**2, "upsampler"))


def rrdb(s: Any, images: Any) -> Any:
    """ESRGAN's RRDBNet (Wang et al., 2018)."""
    x = nn.PixelUnshuffle(s.unshuffle, dtype="float32", name="unshuffle")(images) if s.unshuffle > 1 else images
    x = first = _conv(x, s.width, "conv_first")
    for block in range(s.blocks):
        y = x
        for unit in range(1, 4):
            y = _dense_unit(y, f"block{block}_rdb{unit}")
        x = x + 0.2 * y
    x = first + _conv(x, s.width, "conv_body")
    for stage in range(1, 1 + int(math.log2(s.scale * s.unshuffle))):
        x = _leaky(nn.UpConv(s.width, stddev=(27 * s.width) ** -0.5, name=f"conv_up{stage}")(x))
    return _conv(_leaky(_conv(x, s.width, "conv_hr")), s.channels, "conv_last")


def _dense_unit(x: Any, name: str) -> Any:
    def conv(seen: Any, filters: int, number: int) -> Any:
        return _conv(seen, filters, f"{name}_conv{number}", stddev=0.1 * (2 / 9 / seen.shape[-1]) ** 0.5)

    seen = x
    for number in range(1, 5):
        seen = ops.concatenate([seen, _leaky(conv(seen, _GROWTH, number))], axis=-1)
    return x + 0.2 * conv(seen, x.shape[-1], 5)


def unet(width: int, images: Any) -> Any:
    """Real-ESRGAN's discriminator: a U-Net with spectral norm, and a logit for each pixel."""

    def normed(x: Any, filters: int, number: int, size: int = 3, stride: int = 1) -> Any:
        return _leaky(_conv(x, filters, f"conv{number}", size, stride, bias=False, spectral_norm=True))

    skips = [_leaky(_conv(images, width, "conv0"))]
    for number in (1, 2, 3):
        skips.append(normed(skips[-1], width * 2**number, number, 4, 2))
    x = skips.pop()
    for number, skip in zip((4, 5, 6), reversed(skips), strict=True):
        x = normed(nn.BilinearUpsample(name=f"up{number}")(x), skip.shape[-1], number) + skip
    return _conv(normed(normed(x, width, 7), width, 8), 1, "conv9")
