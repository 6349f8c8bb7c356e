"""Adaptive discriminator augmentation (Karras et al., 2020): the `bgc` transforms, and their adaptive probability.

Images are float32 [samples, height, width, channels]. Every transform is differentiable to any order.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist.nn import augment, ops, random, wavelet
from gan_dist.nn.losses import Metric
from gan_dist.nn.shared import SharedState

_CROSS = np.array([[0, 1, -1], [-1, 0, 1], [1, -1, 0]], np.float32) / math.sqrt(3)
"""A colour multiplied by this matrix gives the cross product of the grey axis and that colour."""


class AdaptiveAugment(keras.layers.Layer):
    """Adaptive discriminator augmentation (ADA; Karras et al., 2020). Keep it in `Model.state`.

    Call it on the images that the discriminator sees, and call `steer` once for each discriminator update. Both accept
    `p`, which replaces the adapted probability.
    """

    def __init__(
        self, target: float, step: float, *, color: float = 1.0, cutout: bool = False, name: str = "ada"
    ) -> None:
        """Each `steer` moves the probability by `step`: up if the mean sign of the real logits is above `target`.

        `color` is a factor on the probability of the colour transforms, and `cutout` adds cutout.
        """
        super().__init__(name=name, dtype="float32")
        self.target, self.step, self.color, self.cutout = target, step, color, cutout
        self.probability = SharedState(inherit=False, name="probability")
        self.signs = SharedState(decay=0.75, inherit=False, name="signs")
        self.built = True

    def call(self, images: tf.Tensor, p: Any = None, kept_channels: int = 0) -> tf.Tensor:
        """Augment the images. The first `kept_channels` skip the colour transforms."""
        p = self.probability.read() if p is None else tf.convert_to_tensor(p, tf.float32)
        images = warp(images, *placement(p, *images.shape[1:3]))
        images = augment.beyond(kept_channels, lambda own: recolour(own, self.color * p), images)
        return tf.where(random.uniform([1, 1, 1]) < p, augment.cutout(images), images) if self.cutout else images

    def steer(self, margins: tf.Tensor, p: Any = None) -> dict[str, tf.Tensor]:
        """Adapt the probability, and return the metrics to log.

        `margins` are the real images' logits, shifted to be positive where the discriminator classifies them as real.
        """
        signs = tf.stop_gradient(tf.reduce_mean(tf.sign(tf.reshape(margins, [margins.shape[0], -1])), axis=1))
        if p is None:
            p = tf.clip_by_value(self.probability.read() + self.step * tf.sign(self.signs.read() - self.target), 0, 1)
        p = tf.broadcast_to(tf.cast(p, tf.float32), signs.shape)
        self.signs.update(signs)
        self.probability.update(p)
        return {Metric(f"{self.name}/p"): p, Metric(f"{self.name}/real_sign"): signs}


def placement(p: tf.Tensor, height: int, width: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Draw each image's map from output to source (x, y) about the centre: matrices [n, 2, 2] and shifts [n, 2]."""
    chances, u = (tf.unstack(part, axis=1) for part in tf.split(random.uniform([14]), [8, 6], axis=1))
    n = tf.unstack(random.normal([4]), axis=1)
    odds = [p, p, p, p, 1 - tf.sqrt(1 - p), p, 1 - tf.sqrt(1 - p), p]
    mirror, turn, hop, scale, first, stretch, second, glide = (
        tf.cast(chance < limit, tf.float32) for chance, limit in zip(chances, odds, strict=True)
    )
    sides = np.array([width, height], np.float32)
    blit = _diagonal(1 - 2 * mirror * tf.floor(2 * u[0]), 1.0) @ tf.round(_rotation(turn * tf.floor(4 * u[1]) / 4))
    hops = tf.round(hop[:, None] * (2 * tf.stack(u[2:4], axis=1) - 1) * 0.125 * sides)
    zoom, aspect = 2 ** (scale * 0.2 * n[0]), 2 ** (stretch * 0.2 * n[1])
    free = _rotation(first * u[4]) @ _diagonal(zoom * aspect, zoom / aspect) @ _rotation(second * u[5])
    glides = glide[:, None] * 0.125 * tf.stack(n[2:], axis=1) * sides
    return blit @ free, tf.linalg.matvec(blit, hops + tf.linalg.matvec(free, glides))


def _diagonal(x: tf.Tensor, y: tf.Tensor | float) -> tf.Tensor:
    return tf.reshape(tf.stack([x, 0 * x, 0 * x, y + 0 * x], axis=1), [-1, 2, 2])


def _rotation(turns: tf.Tensor) -> tf.Tensor:
    cos, sin = tf.cos(2 * math.pi * turns), tf.sin(2 * math.pi * turns)
    return tf.reshape(tf.stack([cos, -sin, sin, cos], axis=1), [-1, 2, 2])


def warp(images: tf.Tensor, matrices: tf.Tensor, shifts: tf.Tensor) -> tf.Tensor:
    """Upsample by 2, apply the affine maps bilinearly, and downsample. Beyond its edges an image is mirrored."""
    count, height, width, channels = images.shape
    doubled = wavelet.doubled(tf.transpose(images, [3, 0, 1, 2]))
    ys, xs = ((np.arange(n) - (n - 1) / 2 - wavelet.LEAN).astype(np.float32) for n in doubled.shape[2:])
    cells, fractions = [], []
    for axis, (centred, side) in enumerate(((xs, width), (ys, height))):
        factors = matrices[:, axis, :, None, None]
        place = factors[:, 0] * xs + (factors[:, 1] * ys[:, None] + 2 * shifts[:, axis, None, None])
        edge = side - 1.0
        folded = tf.abs(place - 4 * edge * tf.floor((place + edge) / (4 * edge)) - edge)
        place = tf.where((centred[0] <= place) & (place <= centred[-1]), place, edge - folded) - centred[0]
        cell = tf.minimum(tf.floor(place), len(centred) - 2.0)
        cells.append(tf.cast(cell, tf.int32))
        fractions.append(place - cell)
    starts = np.arange(channels * count, dtype=np.int32).reshape(channels, count, 1, 1) * len(xs) * len(ys)
    corners = np.array([0, 1, len(xs), len(xs) + 1], np.int32).reshape(4, 1, 1, 1, 1)
    a, b, c, d = tf.unstack(ops.gather(tf.reshape(doubled, [-1]), cells[1] * len(xs) + cells[0] + (starts + corners)))
    top, bottom = a + (b - a) * fractions[0], c + (d - c) * fractions[0]
    return tf.transpose(wavelet.halved(top + (bottom - top) * fractions[1]), [1, 2, 3, 0])


def recolour(images: tf.Tensor, p: tf.Tensor) -> tf.Tensor:
    """Random brightness, contrast and luma flip, and for RGB also hue and saturation. Alpha is unchanged."""
    *chances, coin, turns = tf.unstack(random.uniform([7, 1, 1, 1]), axis=1)
    brighten, contrast, negate, hue, saturate = (tf.cast(chance < p, tf.float32) for chance in chances)
    n = tf.unstack(random.normal([3, 1, 1, 1]), axis=1)
    colours = (images[..., :3] + brighten * 0.2 * n[0]) * 2 ** (contrast * 0.5 * n[1])
    grey = tf.reduce_mean(colours, axis=-1, keepdims=True)
    result = grey * (1 - 2 * negate * tf.floor(2 * coin))
    if colours.shape[-1] == 3:
        angle, across = 2 * math.pi * hue * turns, colours - grey
        turned = across * tf.cos(angle) + tf.einsum("nhwc,cd->nhwd", across, _CROSS) * tf.sin(angle)
        result += turned * 2 ** (saturate * n[2])
    return tf.concat([result, images[..., 3:]], axis=-1) if images.shape[-1] == 4 else result
