"""Translate an image of any size in bounded memory.

Instance norm uses statistics of the whole image, so tiles translated separately would differ in colour. Here the
statistics are measured once, on patches from all over the image. With those fixed, a pixel depends only on its
receptive field, and tiles that overlap by that field's radius join without a seam.
"""

import itertools
import math

import numpy as np
import tensorflow as tf

from gan_dist.nn.norms import Moments, shared_moments
from gan_dist.protocol.model import Model

_LEAST_SIDE = 16


class Translator:
    def __init__(
        self, model: Model, direction: str, tile: int = 768, patch: int = 256, own_statistics: bool = False
    ) -> None:
        self._given, self._made = model.data_spec.sides(direction)
        self._multiple, reach = model.tiling
        self._tile, self._patch, self._margin = map(self._rounded, (tile, patch, reach))
        self._budget = (self._tile + 2 * self._margin) ** 2
        """The most pixels that pass through the network at once."""

        def with_moments(images: tf.Tensor, known: Moments) -> tuple[tf.Tensor, Moments]:
            moments = dict(known)
            with shared_moments(moments, own_statistics):
                return model.translate(images, direction), moments

        # Compiled, because a Keras model that runs eagerly keeps every layer's output until it returns.
        self._function = tf.function(with_moments, autograph=False)
        self._spec = tf.TensorSpec([None, None, None, self._given.channels])
        self._measure = self._function.get_concrete_function(self._spec, {})

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Translate one image. Input and output are integer pixel levels (see `data.coding`)."""
        height, width = image.shape[:2]
        extra = [(0, self._rounded(max(side, _LEAST_SIDE)) - side) for side in (height, width)]
        image = np.pad(image, [*extra, (0, 0)], "symmetric")
        if image.shape[0] * image.shape[1] <= self._budget:
            return self._part(self._measure(self._floats(image[None]), {})[0], image, 0, 0, height, width)
        moments = self._measure(self._floats(self._patches(image)), {})[1]
        apply = self._function.get_concrete_function(self._spec, moments)

        def tile(top: int, left: int) -> np.ndarray:
            y, x = max(0, top - self._margin), max(0, left - self._margin)
            window = image[y : top + self._tile + self._margin, x : left + self._tile + self._margin]
            translated = apply(self._floats(window[None]), moments)[0]
            return self._part(
                translated, window, top - y, left - x, min(self._tile, height - top), min(self._tile, width - left)
            )

        tops, lefts = (range(0, side, self._tile) for side in (height, width))
        return np.vstack([np.hstack([tile(top, left) for left in lefts]) for top in tops])

    def _floats(self, levels: np.ndarray) -> tf.Tensor:
        return tf.constant(self._given.coding.to_floats(levels, self._given.channels))

    def _rounded(self, length: int) -> int:
        return math.ceil(length / self._multiple) * self._multiple

    def _patches(self, image: np.ndarray) -> np.ndarray:
        """As many patches as `_budget` allows, each from the middle of a cell of an even grid."""
        height, width = image.shape[:2]
        tall, wide = min(self._patch, height), min(self._patch, width)
        count = max(1, self._budget // (tall * wide))
        rows = min(count, max(1, round(math.sqrt(count * (height / tall) / (width / wide)))))

        def starts(side: int, length: int, cells: int) -> np.ndarray:
            return ((np.arange(cells) + 0.5) * side / cells - length / 2).clip(0, side - length).astype(int)

        corners = itertools.product(starts(height, tall, rows), starts(width, wide, count // rows))
        return np.array([image[top : top + tall, left : left + wide] for top, left in corners])

    def _part(
        self, translated: tf.Tensor, source: np.ndarray, top: int, left: int, height: int, width: int
    ) -> np.ndarray:
        """The part of `translated` that corresponds to this rectangle of `source`, at the model's output scale."""
        down, across = (new / old for new, old in zip(translated.shape[1:3], source.shape[:2], strict=True))
        rows = slice(round(top * down), math.ceil((top + height) * down))
        return self._made.coding.of_floats(translated)[
            0, rows, round(left * across) : math.ceil((left + width) * across)
        ]
