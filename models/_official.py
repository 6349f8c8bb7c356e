"""The networks of pytorch-CycleGAN-and-pix2pix (Zhu, Park and Wang), where either model takes either generator.

`s` are the model's settings. Layers are named as in the models' other designs, so --init-from works between them.
"""

import math
from typing import Any

import keras
from keras import layers, ops

from gan_dist import UsageError, nn

DESIGNS = ("official-resnet", "official-unet")


def with_depth(s: Any) -> Any:
    common = math.gcd(*s.height_and_width)
    halvings = (common & -common).bit_length() - 1
    s = s.with_defaults(depth=min(halvings, 8))
    if s.depth > halvings:
        raise UsageError(f"--image-size {s.image_size} can be halved {halvings} times. Give that --depth or less.")
    return s


def generator(s: Any, channels: int, name: str) -> keras.Model:
    images = keras.Input([None, None, channels], name="images")
    x = unet(s, images) if s.design == "official-unet" else resnet(s, images)
    return keras.Model(images, layers.Activation("tanh", dtype="float32", name="tanh")(x), name=name)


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
    return nn.Conv(s.channels, 7, padding="reflect", stddev=0.02, name="last")(x)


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
        if 3 <= level < len(skips) - 1:
            x = nn.Dropout(s.dropout, name=f"up{level}_dropout")(x)
        x = layers.Concatenate(name=f"up{level}_join")([x, skip])
    return nn.ConvTranspose(s.channels, 4, 2, stddev=0.02, name="to_image")(ops.relu(x))


def patch_discriminator(s: Any, channels: int, name: str) -> keras.Model:
    images = keras.Input([*s.height_and_width, channels], name="images")
    x = ops.leaky_relu(nn.Conv(s.d_width, 4, 2, 1, stddev=0.02, name="down0")(images), 0.2)
    for level in range(1, s.d_depth + 1):
        x = nn.Conv(s.d_width * min(8, 2**level), 4, 2 if level < s.d_depth else 1, 1, **options(s, f"down{level}"))(x)
        x = ops.leaky_relu(normalised(s, x, f"down{level}"), 0.2)
    x = nn.Conv(1, 4, padding=1, stddev=0.02, name="logits")(x)
    return keras.Model(images, layers.Identity(dtype="float32", name="float32")(x), name=name)


def options(s: Any, name: str) -> dict[str, Any]:
    return dict(bias=s.norm == "instance", stddev=0.02, name=name)


def normalised(s: Any, x: Any, name: str) -> Any:
    if s.norm == "none":
        return x
    return (nn.BatchNorm if s.norm == "batch" else nn.InstanceNorm)(affine=s.norm == "batch", name=f"{name}_norm")(x)
