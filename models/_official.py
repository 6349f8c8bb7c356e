"""The networks of pytorch-CycleGAN-and-pix2pix (Zhu, Park and Wang). CycleGAN and pix2pix can use either generator.

`s` is the model's settings. Layers are named as in the models' other designs, so --init-from works between them.
"""

import math
from typing import Any

from keras import layers, ops

from gan_dist import UsageError, nn


def with_depth(s: Any) -> Any:
    common = math.gcd(*s.height_and_width)
    halvings = (common & -common).bit_length() - 1
    s = s.with_defaults(depth=min(halvings, 8))
    if s.depth > halvings:
        raise UsageError(f"--image-size {s.image_size} can be halved {halvings} times. Give that --depth or less.")
    return s.with_defaults(dropout_layers=max(1, s.depth - 5))


def resnet(s: Any, x: Any) -> Any:
    def conv(x: Any, filters: int, size: int, stride: int, padding: Any, name: str) -> Any:
        return normalised(s, nn.Conv(filters, size, stride, padding, **options(s, name))(x), name)

    x = ops.relu(conv(x, s.width, 7, 1, "reflect", "first"))
    for level in (1, 2):
        x = ops.relu(conv(x, s.width * 2**level, 3, 2, 1, f"down{level}"))
    for block in (f"block{number}" for number in range(s.blocks)):
        y = ops.relu(conv(x, 4 * s.width, 3, 1, "reflect", f"{block}a"))
        x = x + conv(nn.Dropout(s.dropout, name=f"{block}_dropout")(y), 4 * s.width, 3, 1, "reflect", f"{block}b")
    for level in (1, 0):
        x = nn.ConvTranspose(s.width * 2**level, 3, 2, "valid", **options(s, f"up{level}"))(x)
        x = layers.Cropping2D(((1, 0), (1, 0)), name=f"up{level}_crop")(x)  # `same` would cut the last row and column
        x = ops.relu(normalised(s, x, f"up{level}"))
    return tanh(nn.Conv(s.channels, 7, padding="reflect", stddev=0.02, name="last")(x))


def unet(s: Any, x: Any) -> Any:
    skips = []
    for level in range(s.depth):
        x = nn.Conv(s.width * min(8, 2**level), 4, 2, **options(s, f"down{level}"))(x)
        skips.append(normalised(s, x, f"down{level}") if 0 < level < s.depth - 1 else x)
        x = ops.leaky_relu(skips[-1], 0.2)
    x = skips.pop()
    for level, skip in reversed(list(enumerate(skips))):
        x = nn.ConvTranspose(skip.shape[-1], 4, 2, **options(s, f"up{level}"))(ops.relu(x))
        x = normalised(s, x, f"up{level}")
        if level in dropout_levels(s):
            x = nn.Dropout(s.dropout, name=f"up{level}_dropout")(x)
        x = layers.Concatenate(name=f"up{level}_join")([x, skip])
    return tanh(nn.ConvTranspose(s.channels, 4, 2, stddev=0.02, name="to_image")(ops.relu(x)))


def dropout_levels(s: Any) -> range:
    """The U-Net's levels with dropout: the up-convolutions after the innermost. Level 0 is half the image's size."""
    first = max(0, s.depth - 3)
    return range(first, first - s.dropout_layers, -1)


def patch_gan(s: Any, images: Any) -> Any:
    x = ops.leaky_relu(nn.Conv(s.d_width, 4, 2, 1, stddev=0.02, name="down0")(images), 0.2)
    for level in range(1, s.d_depth + 1):
        x = nn.Conv(s.d_width * min(8, 2**level), 4, 2 if level < s.d_depth else 1, 1, **options(s, f"down{level}"))(x)
        x = ops.leaky_relu(normalised(s, x, f"down{level}"), 0.2)
    return nn.Conv(1, 4, padding=1, stddev=0.02, name="logits")(x)


def tanh(x: Any) -> Any:
    return layers.Activation("tanh", dtype="float32", name="tanh")(x)


def options(s: Any, name: str) -> dict[str, Any]:
    return dict(bias=s.norm == "instance", stddev=0.02, name=name)


def normalised(s: Any, x: Any, name: str) -> Any:
    if s.norm == "none":
        return x
    return (nn.BatchNorm if s.norm == "batch" else nn.InstanceNorm)(affine=s.norm == "batch", name=f"{name}_norm")(x)
