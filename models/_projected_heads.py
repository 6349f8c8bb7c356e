"""The projected GAN's discriminator: small heads on each feature map of a frozen ResNet, and one on a thumbnail."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from gan_dist import nn

FEATURES, STAGES = 64, 3
_THUMBNAIL = 16


def inputs_of(images: Any, backbone: keras.Layer) -> list[Any]:
    """The backbone's feature maps, and a thumbnail of the images, since the features say little about colour."""
    sides = images.shape[1:3]
    seen = images if _zoom(sides) == 1 else ops.repeat(ops.repeat(images, 2, axis=1), 2, axis=2)
    thumbnail = ops.average_pool(images, min(sides) // _THUMBNAIL)
    return [*backbone(seen), thumbnail]


def _zoom(sides: Sequence[int]) -> int:
    """The factor to enlarge images by: below 64 pixels, the ResNet's coarsest feature map would be too small."""
    return 2 if min(sides) < 64 else 1


def discriminator(name: str, sides: Sequence[int], s: Any, classes: int, norm: bool) -> keras.Model:
    """A discriminator for images whose height and width are `sides`. If `classes` is 0, it takes no labels."""
    compute_type = keras.config.dtype_policy().compute_dtype
    shapes = [[side * _zoom(sides) >> (2 + stage) for side in sides] for stage in range(STAGES)]
    features = [keras.Input([*shape, FEATURES], dtype=compute_type) for shape in shapes]
    thumbnail = keras.Input([*(side // (min(sides) // _THUMBNAIL) for side in sides), s.channels])
    labels = keras.Input([], dtype="int32")
    logits = []

    def add(head: keras.Model, maps: Any) -> None:
        logit, summary = head(maps)
        if classes:
            embedding = nn.Dense(summary.shape[-1], bias=False, stddev=0.02, name=f"{head.name}_embedding")
            logit += ops.sum(summary * embedding(nn.one_hot(labels, classes)), axis=1, keepdims=True)
        logits.append(logit)

    for stage, maps in enumerate(features):
        add(_shape_head(f"shapes{stage}", maps, s.d_width, norm, s.spectral_norm), maps)
        add(_texture_head(f"textures{stage}", maps, s.d_width), maps)
    add(_shape_head("colours", thumbnail, max(1, s.d_width // 2), False, s.spectral_norm), thumbnail)
    inputs = [*features, thumbnail]
    return keras.Model([inputs, labels] if classes else inputs, ops.concatenate(logits, axis=1), name=name)


def _shape_head(name: str, like: Any, width: int, norm: bool, spectral_norm: bool) -> keras.Model:
    """A head that downsamples its feature maps to 4 to 7 pixels, and then gives one logit for the whole image."""
    x = maps = keras.Input(like.shape[1:], dtype=like.dtype)
    for level in range(min(like.shape[1:3]).bit_length() - 3):
        x = nn.Conv(width, 4, 2, bias=not norm, name=f"down{level}", stddev=0.02, spectral_norm=spectral_norm)(x)
        x = ops.leaky_relu(nn.BatchNorm(name=f"down{level}_norm")(x) if norm else x, 0.2)
    logit = nn.Dense(1, name="logit", stddev=0.02, spectral_norm=spectral_norm)(layers.Flatten(name="flatten")(x))
    return keras.Model(maps, [logit, ops.mean(x, axis=(1, 2))], name=name)


def _texture_head(name: str, like: Any, width: int) -> keras.Model:
    """A head without batch norm, which would hide what a whole group has in common, such as a tint."""
    maps = keras.Input(like.shape[1:], dtype=like.dtype)
    summary = ops.mean(ops.leaky_relu(nn.Conv(width, 1, name="mix", stddev=0.02)(maps), 0.2), axis=(1, 2))
    return keras.Model(maps, [nn.Dense(1, name="logit", stddev=0.02)(summary), summary], name=name)
