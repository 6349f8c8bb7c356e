"""Find the latent that generates an image, with the schedule of StyleGAN2's projector (Karras et al., 2020).

The search starts from the few random samples that are nearest to the target. The noise maps are not optimised, so that
the latent alone reproduces the image.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gan_dist import hashing, nn
from gan_dist.inference.trained import Latent, Trained, thumbnails_of
from gan_dist.runtime.chunked import Chunked

_RATE, _RISE, _FALL = 0.1, 0.05, 0.25
_BETAS = (0.9, 0.999)
_JITTER, _JITTER_ENDS = 0.05, 0.75
_LAYERS_PART_AT = 0.25
_CANDIDATES, _A_CLASS = 256, 8
_LARGEST_BATCH, _PIXELS_AT_ONCE = 16, 2**18
_PAIR = 2
"""oneDNN has no fast gradient for a batch of one."""
_TRIALS, _TRIALS_SHARE = 8, 0.4
"""One start often ends in a poor local minimum, so a share of the steps goes to short searches from several."""
_LARGEST_SEEN = 256
_FEATURE_WEIGHT = 0.1
_DRIFT_WEIGHT = 1e-3
"""The weight of each layer's squared distance from the shared w. It keeps the latent usable for edits and walks."""


class Projector:
    def __init__(self, run: Trained, backbone: str, steps: int, per_layer: bool, label: int | str | None) -> None:
        run.require("generate")
        self._run, self._steps, self._per_layer = run, steps, per_layer and bool(run.style_shape)
        classes = run.model.classes if run.model.conditional and label is None else 1
        self._starts = run.typical(max(_CANDIDATES, _A_CLASS * classes), label)
        self._spread = float(np.sqrt(self._starts.vectors.var(axis=0).mean())) or 1.0
        with run.placed():
            self._features = None if backbone == "none" else nn.ProjectedFeatures(backbone, dtype="float32")
        self._functions: dict[tuple[Any, int], Chunked] = {}
        self.batch_size = max(_PAIR, min(_LARGEST_BATCH, _PIXELS_AT_ONCE // run.compiled.pixels))
        """How many images to project at once."""

    def __call__(self, targets: np.ndarray, report: Callable[[int], None] = lambda step: None) -> list[Latent]:
        """Project float images of the run's shape. Each search is independent of the other images in the batch."""
        done = itertools.count(1)
        with self._run.placed():
            distances = [((self._thumbnails - one) ** 2).sum(axis=1) for one in thumbnails_of(targets).numpy()]
            nearest = np.argsort(distances, axis=1)
            wanted = [targets, *self._chunked(self._seen, len(targets))(targets)]
            search = functools.partial(self._search, wanted=wanted, stepped=lambda: report(next(done)))
            brief, rows = int(self._steps * _TRIALS_SHARE / _TRIALS), np.arange(len(targets))
            starts = nearest.T[: _TRIALS if brief else 1]
            vectors, labels = self._starts
            trials = [search(vectors[own], labels[own], brief, per_layer=False) for own in starts]
            best = np.argmin([trial.losses for trial in trials], axis=0)
            vectors, labels = np.array([trial.vectors for trial in trials])[best, rows], labels[starts[best, rows]]
            found = search(vectors, labels, self._steps - _TRIALS * brief, per_layer=self._per_layer)
        if self._run.style_shape:
            return [Latent(styles) for styles in (found.vectors[:, None] + found.offsets)]
        return [Latent(z, int(label)) for z, label in zip(found.vectors, labels, strict=True)]

    def _search(
        self,
        vectors: np.ndarray,
        labels: np.ndarray,
        steps: int,
        *,
        per_layer: bool,
        wanted: list[np.ndarray],
        stepped: Callable[[], None],
    ) -> "_Found":
        offsets = np.zeros((len(vectors), *(self._run.style_shape or [1, vectors.shape[1]])), np.float32)
        adams, losses = (_Adam(vectors), _Adam(offsets)), np.zeros(len(vectors))
        gradients = self._chunked(self._gradients_of, len(vectors))
        for step in range(steps):
            progress, shaken = step / steps, vectors + self._jitter(step, step / steps)
            losses, of_vectors, of_offsets = gradients(shaken, offsets, labels, wanted)
            vectors = vectors - self._spread * _rate(progress) * adams[0].step(of_vectors)
            if per_layer and progress >= _LAYERS_PART_AT:
                offsets = offsets - self._spread * _rate(progress) * adams[1].step(of_offsets)
            stepped()
        return _Found(vectors, offsets, losses)

    @functools.cached_property
    def _thumbnails(self) -> np.ndarray:
        return self._run.thumbnails(*self._starts)

    def _chunked(self, function: Callable[..., Any], count: int) -> Chunked:
        most = 1 << (count - 1).bit_length()
        fresh = Chunked(function, self._run.compiled.pixels, unit=_PAIR, most=most)
        return self._functions.setdefault((function, most), fresh)

    def _jitter(self, step: int, progress: float) -> np.ndarray:
        """Noise for the latent, which shakes the search out of shallow minima and decays to zero."""
        length = self._starts.vectors.shape[1]
        size = _JITTER * self._spread * math.sqrt(length) * max(0, 1 - progress / _JITTER_ENDS) ** 2
        unit = hashing.uniform(hashing.key(hashing.Purpose.SEARCH, step), length)
        return (size * math.sqrt(3) * (2 * unit - 1)).astype(np.float32)

    def _seen(self, images: tf.Tensor) -> list[tf.Tensor]:
        """The ResNet's feature maps of the images, resized to sides that are multiples of 16."""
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
        return [losses, *tape.gradient(total, [vectors, offsets], unconnected_gradients="zero")]


class _Found(NamedTuple):
    vectors: np.ndarray
    offsets: np.ndarray
    """The offset of each layer's w from the shared w in `vectors`."""
    losses: np.ndarray


class _Adam:
    """Adam in NumPy, since a Keras optimizer would tie the compiled gradient to one batch's variables."""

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
