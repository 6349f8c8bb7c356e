"""A trained model, loaded from a checkpoint."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist import console
from gan_dist.cluster import devices
from gan_dist.data.decode import with_channels
from gan_dist.errors import UsageError, suggest
from gan_dist.inference.tiles import Translator
from gan_dist.output.checkpoint import Checkpoint
from gan_dist.output.folder import RunFolder, open_checkpoint
from gan_dist.output.pictures import from_pixels, to_pixels
from gan_dist.settings.schema import as_stored
from gan_dist.training import registry, state
from gan_dist.training.model import Model, can, seeded_labels

DIRECTIONS = ("a2b", "b2a")
_ABILITIES = {"generate": "draws from z", "translate": "translates", "reconstruct": "has an encoder"}


class Run:
    """The averaged weights of a run, in float32. `gan_dist.load` makes one. Images are uint8."""

    def __init__(self, checkpoint: Checkpoint, model_class: type[Model], device: str) -> None:
        record = checkpoint.record
        self.step: int = record.step
        self.classes: list[str] = record.classes
        self.settings: Any = model_class.Settings(
            **as_stored(model_class.Settings, record.settings, str(checkpoint.path))
        )
        self._checkpoint = checkpoint
        self._device = devices.for_inference(device)
        with tf.device(self._device):
            self._model = model = state.build_model(model_class, self.settings, len(record.classes))
        model.progress = record.progress
        self.networks: dict[str, keras.Layer] = {name: model.networks[name] for name in model.averaged}
        variables = state.variables_of(self.networks, "ema")
        state.check_fit(variables, checkpoint.tensors, str(checkpoint.path))
        state.assign(variables, checkpoint.tensors)
        self._drawer = functools.cache(self._make_drawer)
        self._translator = functools.cache(functools.partial(Translator, model))

    def generate(
        self, count: int = 1, *, seed: int = 0, label: int | str | None = None, truncation: float = 1.0
    ) -> np.ndarray:
        """[count, size, size, channels]. Image i has the seed `seed` + i, and depends on nothing else."""
        self._require("generate")
        if count < 1 or seed < 0:
            raise UsageError(f"count must be at least 1 and seed at least 0, not {count} and {seed}.")
        seeds = range(seed, seed + count)
        with tf.device(self._device):
            return np.array([self._draw(self._model.seeded_latents([one]), one, label, truncation) for one in seeds])

    def translate(self, image: np.ndarray, direction: str = "a2b") -> np.ndarray:
        """One image [height, width] or [height, width, 1 or 3] of any size, at the same size."""
        self._require("translate")
        if direction not in DIRECTIONS:
            raise UsageError(f"direction must be a2b or b2a, not {direction!r}.")
        with tf.device(self._device):
            return self._translator(direction)(self._checked(image))

    def reconstruct(self, image: np.ndarray) -> np.ndarray:
        """One image of the run's size, encoded and drawn again."""
        self._require("reconstruct")
        image = self._checked(image)
        if image.shape[:2] != (size := self.settings.image_size, size):
            raise UsageError(f"This run reconstructs images of {size}x{size}, not {image.shape[:2]}.")
        with tf.device(self._device):
            return to_pixels(self._reconstructor(from_pixels(image[None])))[0]

    @functools.cached_property
    def _reconstructor(self) -> Callable[..., tf.Tensor]:
        return tf.function(self._model.reconstruct, autograph=False)

    def _make_drawer(self, truncation: float) -> Callable[..., tf.Tensor]:
        truncated = functools.partial(self._model.generate_truncated, truncation=truncation)
        return tf.function(self._model.generate if truncation == 1 else truncated, autograph=False)

    def _draw(self, z: Any, seed: int, label: int | str | None, truncation: float) -> np.ndarray:
        """One at a time: in a batch, an image's rounding would depend on its place."""
        labels = seeded_labels(self._model, [seed]) if label is None else tf.constant([self._class_number(label)])
        return to_pixels(self._drawer(float(truncation))(z, labels))[0]

    def _class_number(self, label: int | str) -> int:
        if not self._model.conditional:
            raise UsageError(
                "This run is unconditional, so --class cannot work. Train --model biggan on labelled data."
            )
        if isinstance(label, str) and label in self.classes:
            return self.classes.index(label)
        if not (str(label).isdecimal() and int(label) < len(self.classes)):
            raise UsageError(f"This run has no class {label!r}. {suggest(str(label), self.classes)}")
        return int(label)

    def _checked(self, image: np.ndarray) -> np.ndarray:
        image = np.atleast_3d(image)
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
            raise UsageError(f"An image is uint8 [height, width, 1 or 3], not {image.dtype} {list(image.shape)}.")
        return with_channels(image, self.settings.channels)

    def _require(self, ability: str) -> None:
        has = [
            name for name in _ABILITIES if (self._model.latent_size if name == "generate" else can(self._model, name))
        ]
        if ability not in has:
            model = registry.short_name(self.settings.model)
            instead = f" Use `gan-dist {has[0]}`." if has else ""
            raise UsageError(
                f"`{ability}` needs a model that {_ABILITIES[ability]}, and this run is a {model}.{instead}"
            )


def load_run(
    run: str | Path, which: str | int = "last", model_class: type[Model] | None = None, device: str = "auto"
) -> Run:
    checkpoint = open_checkpoint(run, which)
    name = checkpoint.record.settings["model"]
    if model_class is None and registry.is_file(name):
        copy = RunFolder(checkpoint.path.absolute().parent.parent).model_file
        origin, name = name, str(copy) if copy.exists() else name
        console.say(f"Running the model's code in {name}")
        model_class = registry.find(name, neighbours=Path(origin).parent)
    return Run(checkpoint, model_class or registry.find(name), device)
