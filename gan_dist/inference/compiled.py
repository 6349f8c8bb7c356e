"""A model whose methods for drawing take any number of images, and run compiled, in chunks."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gan_dist import hashing, nn
from gan_dist.nn import context
from gan_dist.protocol.model import Model
from gan_dist.protocol.variables import averaged_networks, layers_of
from gan_dist.runtime.chunked import Chunked


class CompiledModel:
    """Each method is that of `Model`, with NumPy arrays as results."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.pixels = model.data_spec.pixels
        self.has_noise = any(isinstance(layer, nn.Noise) for layer in layers_of(averaged_networks(model)).values())
        self._functions: dict[tuple[Any, ...], Chunked] = {}

    def move_to(self, progress: float) -> None:
        """Set the model's progress. A trace holds it as a constant, so a model that reads it is traced anew."""
        if self.model._has_read_progress and progress != self.model.progress:
            self._functions = {}
        self.model.progress = progress

    def generate(self, z: Any, labels: Any) -> np.ndarray:
        return self.chunked(self.model.generate)(z, labels)

    def generate_truncated(self, z: Any, labels: Any, truncation: float) -> np.ndarray:
        return self.chunked(self.model.generate_truncated, float(truncation))(z, labels)

    def generate_with_noise(self, seeds: range, labels: Any) -> np.ndarray:
        """Like `generate`, but each image has noise maps of its own, which follow from its seed."""
        z = self.model.seeded_latents(seeds)
        return self.chunked(self._noisy)(z, labels, np.array(seeds)) if self.has_noise else self.generate(z, labels)

    def to_styles(self, z: Any, labels: Any, truncation: float) -> np.ndarray:
        return self.chunked(self.model.to_styles, float(truncation), pixels=1)(z, labels)

    def from_styles(self, styles: Any) -> np.ndarray:
        return self.chunked(self.model.from_styles)(styles)

    def translate(self, images: Any, direction: str) -> np.ndarray:
        return self.chunked(self.model.translate, direction)(images)

    def reconstruct(self, images: Any) -> np.ndarray:
        return self.chunked(self.model.reconstruct, most=2)(images)  # its callers have one image at a time

    def convert(self, images: Any, direction: str = "a2b") -> np.ndarray:
        """What a model that draws from no latent makes of images: their translation, or else their reconstruction."""
        if "translate" in self.model.abilities:
            return self.translate(images, direction)
        return self.chunked(self.model.reconstruct)(images)

    def preview(self, reals: Sequence[np.ndarray]) -> Sequence[Any]:
        """The model's own `preview`, on a copy whose methods run in chunks."""
        stand_in = copy.copy(self.model)
        for name in ("generate", "generate_truncated", "to_styles", "from_styles", "translate", "reconstruct"):
            setattr(stand_in, name, functools.partial(self._call, getattr(self.model, name)))
        return stand_in.preview(list(map(tf.constant, reals)))

    def chunked(self, function: Callable[..., Any], *constants: Any, pixels: int = 0, **options: Any) -> Chunked:
        """The `function` of arrays and then `constants`, compiled once. The keywords are those of `Chunked`."""
        if (key := (function, *constants, *options.items())) not in self._functions:
            self._functions[key] = Chunked(lambda *x: function(*x, *constants), pixels or self.pixels, **options)
        return self._functions[key]

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> tf.Tensor:
        """A user's method may take more arguments. Unless arrays come first and plain values last, it runs eagerly."""
        given = inspect.signature(method).bind(*args, **kwargs)
        arrays = [np.asarray(x) for x in itertools.takewhile(np.ndim, given.args)]
        constants = given.args[len(arrays) :]
        is_plain = not given.kwargs and all(isinstance(x, str | float | int | None) for x in constants)
        if not is_plain or len(set(map(len, arrays))) != 1:
            return method(*args, **kwargs)
        return tf.constant(self.chunked(method, *constants)(*arrays))

    def _noisy(self, z: tf.Tensor, labels: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        key = tf.constant(np.uint64(hashing.key(hashing.Purpose.NOISE)))
        with context.drawing_noise(context.Pass(key, seeds[0], z.shape[0], 1)):
            return self.model.generate(z, labels)
