"""Augmentation of float32 images [samples, height, width, channels] in [-1, 1], with the draws of `nn.random`.

`color`, `translation` and `cutout` are those of DiffAugment (Zhao et al., 2020), and are differentiable.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from gan_dist.nn import random


def random_flip(images: tf.Tensor) -> tf.Tensor:
    """Inside a phase: mirror each image left to right with probability one half."""
    return flip_together([images])[0]


def flip_together(domains: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    mirrored = random.uniform() < 0.5  # `Select` copies whole images, where `tf.where` would test each value
    return [tf.raw_ops.Select(condition=mirrored, x=tf.reverse(images, [2]), y=images) for images in domains]


def random_rotation(domains: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Inside a phase: turn square images by a random multiple of 90 degrees, a sample's alike in all domains."""
    turns = random.integers([], 4)

    def turned(images: tf.Tensor) -> tf.Tensor:
        count, side, _, channels = images.shape
        pixels = np.arange(side**2, dtype=np.int32).reshape(side, side)
        places = tf.gather(np.stack([np.rot90(pixels, turn) for turn in range(4)]), turns)
        return tf.gather(tf.reshape(images, [count, -1, channels]), places, batch_dims=1)

    return list(map(turned, domains))


def random_crop(images: tf.Tensor, size: int | tuple[int, int]) -> tf.Tensor:
    """Inside a phase: crop each image at a random position. `size` is a square's side, or (height, width)."""
    for axis, side in enumerate(size if isinstance(size, tuple) else (size, size), start=1):
        if images.shape[axis] != side:
            start = random.integers([1], images.shape[axis] - side + 1)
            images = tf.gather(images, start + tf.range(side), axis=axis, batch_dims=1)
    return images


def color(images: tf.Tensor) -> tf.Tensor:
    if images.shape[-1] == 4:
        return tf.concat([color(images[..., :3]), images[..., 3:]], axis=-1)
    images += random.uniform([1, 1, 1], -0.5, 0.5)
    for axes, low, high in (([3], 0, 2), ([1, 2, 3], 0.5, 1.5)):  # saturation, then contrast
        mean = tf.reduce_mean(images, axes, keepdims=True)
        images = mean + (images - mean) * random.uniform([1, 1, 1], low, high)
    return images


def translation(images: tf.Tensor) -> tf.Tensor:
    """Shift by up to an eighth each way, filling with zero. As a matrix product, it differentiates to any order."""
    for formula, side in (("nij,njwc->niwc", images.shape[1]), ("nij,nhjc->nhic", images.shape[2])):
        reach = int(side / 8 + 0.5)
        sources = tf.range(side) + random.integers([1], 2 * reach + 1) - reach
        images = tf.einsum(formula, tf.one_hot(sources, side), images)
    return images


def cutout(images: tf.Tensor) -> tf.Tensor:
    """Zero a square of half the side, which may hang over the edge."""
    inside = []
    for side in images.shape[1:3]:
        length = int(side / 2 + 0.5)
        offset = tf.range(side) - random.integers([1], side + 1 - length % 2) + length // 2
        inside.append((offset >= 0) & (offset < length))
    return images * tf.cast(~(inside[0][:, :, None, None] & inside[1][:, None, :, None]), images.dtype)


def diff_augment(
    images: tf.Tensor, names: Sequence[str] = ("color", "translation", "cutout"), kept_channels: int = 0
) -> tf.Tensor:
    """Inside a phase: apply the named DiffAugment transforms (Zhao et al., 2020) to images in [-1, 1].

    The order is always color, translation, cutout. The first `kept_channels` skip the colour transform.
    """
    transforms = {"color": lambda x: beyond(kept_channels, color, x), "translation": translation, "cutout": cutout}
    if unknown := set(names) - transforms.keys():
        raise ValueError(f"names must be among {', '.join(transforms)}, not {min(unknown)!r}")
    for name, transform in transforms.items():
        images = transform(images) if name in names else images
    return images


def beyond(kept_channels: int, transform: Callable[[tf.Tensor], tf.Tensor], images: tf.Tensor) -> tf.Tensor:
    if not kept_channels:
        return transform(images)
    return tf.concat([images[..., :kept_channels], transform(images[..., kept_channels:])], axis=-1)
