"""Find the latent that draws a picture, by the schedule of StyleGAN2's projector (Karras et al., 2020).

The search starts from the nearest of some random pictures. The noise maps stay as they are, so that the latent alone
draws the picture again.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from gan_dist import hashing, nn
from gan_dist.inference.latents import Latent
from gan_dist.inference.trained import Trained

_RATE, _RISE, _FALL = 0.1, 0.05, 0.25
_BETAS = (0.9, 0.999)
_JITTER, _JITTER_ENDS = 0.05, 0.75
_LAYERS_PART_AT = 0.25
_CANDIDATES, _A_CLASS, _THUMBNAIL = 256, 8, 16
_LARGEST_SEEN = 256
_FEATURE_WEIGHT = 0.1
_DRIFT_WEIGHT = 1e-3
"""Of the squared distance of each layer's w from their common one. It keeps the latent fit for edits and walks."""


class Projector:
    def __init__(self, run: Trained, backbone: str, steps: int, per_layer: bool, label: int | str | None) -> None:
        run.require("generate")
        self._run, self._steps, self._per_layer = run, steps, per_layer and bool(run.style_shape)
        count = max(_CANDIDATES, _A_CLASS * run.model.classes * (run.model.conditional and label is None))
        self._starts = run.typical(count, label)
        self._spread = float(np.sqrt(self._starts.vectors.var(axis=0).mean())) or 1.0
        with run.placed():
            self._features = None if backbone == "none" else nn.ProjectedFeatures(backbone, dtype="float32")
        self._gradients = tf.function(self._gradients_of, autograph=False)

    def __call__(self, targets: np.ndarray, report: Callable[[int], None] = lambda step: None) -> list[Latent]:
        """`targets` are floats of the run's shape. Each is searched for by itself, whatever else is in the batch."""
        run, count = self._run, len(targets)
        if count == 1:  # oneDNN has no fast gradient for a single picture
            targets = np.repeat(targets, 2, axis=0)
        with run.placed():
            distances = [((self._thumbnails - one) ** 2).sum(axis=1) for one in _thumbnails(targets)]
            vectors, labels = (part[np.argmin(distances, axis=1)] for part in self._starts)
            wanted = [tf.constant(targets), *self._seen(tf.constant(targets))]
            offsets = np.zeros((len(targets), *(run.style_shape or [1, vectors.shape[1]])), np.float32)
            adams = _Adam(vectors), _Adam(offsets)
            for step in range(self._steps):
                progress = step / self._steps
                rate = self._spread * _rate(progress)
                of_vectors, of_offsets = self._gradients(vectors + self._jitter(step), offsets, labels, wanted)
                vectors -= rate * adams[0].step(of_vectors.numpy())
                if self._per_layer and progress >= _LAYERS_PART_AT:
                    offsets -= rate * adams[1].step(of_offsets.numpy())
                report(step + 1)
        found = vectors[:, None] + offsets if run.style_shape else vectors
        return [Latent(vector, int(label)) for vector, label in zip(found[:count], labels, strict=False)]

    @functools.cached_property
    def _thumbnails(self) -> np.ndarray:
        (vectors, labels), size = self._starts, self._run.pictures_at_once
        parts = (slice(first, first + size) for first in range(0, len(vectors), size))
        return np.concatenate([_thumbnails(self._run.render(vectors[part], labels[part])) for part in parts])

    def _jitter(self, step: int) -> np.ndarray:
        """It shakes the search out of shallow minima, and dies away."""
        length = self._starts.vectors.shape[1]
        size = _JITTER * self._spread * math.sqrt(length) * max(0, 1 - step / self._steps / _JITTER_ENDS) ** 2
        unit = hashing.uniform(hashing.key(hashing.Purpose.SEARCH, step), length)
        return (size * math.sqrt(3) * (2 * unit - 1)).astype(np.float32)

    def _seen(self, images: tf.Tensor) -> list[tf.Tensor]:
        """The ResNet's maps, of a copy with sides that it can halve four times."""
        if self._features is None:
            return []
        sides = images.shape[1:3]
        scale = min(max(min(sides), 64), _LARGEST_SEEN) / min(sides)
        fitted = [16 * round(side * scale / 16) for side in sides]
        return self._features(images if fitted == list(sides) else tf.image.resize(images, fitted, antialias=True))

    def _gradients_of(
        self, vectors: tf.Tensor, offsets: tf.Tensor, labels: tf.Tensor, wanted: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        def mean_square(x: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(tf.square(x), list(range(1, len(x.shape))))

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([vectors, offsets])
            model = self._run.model
            styled = self._run.style_shape
            images = model.from_styles(vectors[:, None] + offsets) if styled else model.generate(vectors, labels)
            losses = mean_square(images - wanted[0]) + _DRIFT_WEIGHT * mean_square(offsets / self._spread)
            for made, real in zip(self._seen(images), wanted[1:], strict=True):
                losses += _FEATURE_WEIGHT * mean_square(made - real) / mean_square(real)
            total = tf.reduce_sum(losses)
        return tape.gradient(total, [vectors, offsets], unconnected_gradients="zero")


class _Adam:
    """On arrays, since a Keras optimizer would tie the compiled gradient to one batch's variables."""

    def __init__(self, like: np.ndarray) -> None:
        self._mean, self._square, self._count = np.zeros_like(like), np.zeros_like(like), 0

    def step(self, gradient: np.ndarray) -> np.ndarray:
        self._count += 1
        self._mean += (1 - _BETAS[0]) * (gradient - self._mean)
        self._square += (1 - _BETAS[1]) * (gradient**2 - self._square)
        mean, square = (x / (1 - beta**self._count) for x, beta in zip((self._mean, self._square), _BETAS, strict=True))
        return mean / (np.sqrt(square) + 1e-12)


def _rate(progress: float) -> float:
    falling = 0.5 - 0.5 * math.cos(math.pi * min(1, (1 - progress) / _FALL))
    return _RATE * falling * min(1, progress / _RISE)


def _thumbnails(images: np.ndarray | tf.Tensor) -> np.ndarray:
    return tf.image.resize(images, [_THUMBNAIL] * 2, "area").numpy().reshape(len(images), -1)
