"""A model with the EMA weights of a checkpoint, in float32. `Run` is its public wrapper."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from gan_dist.data import domains
from gan_dist.data.dataset import Dataset
from gan_dist.data.images.coding import PLAIN
from gan_dist.data.images.decode import to_8_bits
from gan_dist.errors import UsageError, suggest
from gan_dist.inference.compiled import CompiledModel
from gan_dist.inference.restoring import restored
from gan_dist.inference.tiles import Translator
from gan_dist.protocol import registry, trust
from gan_dist.protocol.building import build_model
from gan_dist.protocol.model import Model
from gan_dist.protocol.variables import assign, averaged_networks, check_fit, shared_state, variables_of
from gan_dist.run_storage.checkpoint import Checkpoint
from gan_dist.run_storage.folder import RunFolder
from gan_dist.run_storage.published.opening import open_weights
from gan_dist.runtime import devices
from gan_dist.runtime.chunked import block_of
from gan_dist.runtime.keras_config import stock_keras
from gan_dist.settings import migration
from gan_dist.settings.restoration import RestorationSettings
from gan_dist.settings.schema import Size, sides_of
from gan_dist.settings.training import Resolved

_ABILITIES = {"generate": "draws from z", "translate": "translates", "reconstruct": "has an encoder"}
_ABILITIES |= {"encode": "is an autoencoder"}
_THUMBNAIL = 16
_SEEDS = 1024
"""How many latents are drawn at once."""


class Latent(NamedTuple):
    vector: np.ndarray
    """z as [length], or styles as [layers, length]."""
    label: int = 0
    truncation: float = 1.0
    """`label` and `truncation` apply only to z. Styles already include them."""

    @property
    def is_styles(self) -> bool:
        return self.vector.ndim == 2


class Cloud(NamedTuple):
    """Many latents, each as one vector: w if the model has styles, or else z."""

    vectors: np.ndarray
    labels: np.ndarray


class Trained:
    """Images are pixel levels [height, width, channels]."""

    def __init__(self, checkpoint: Checkpoint, model_class: type[Model], device: str) -> None:
        self.checkpoint, record, origin = checkpoint, checkpoint.record, str(checkpoint.path)
        self.step, self.classes = record.step, record.classes
        schema = model_class.Settings
        self.settings = cast(Resolved, schema(**migration.of_checkpoint(schema, record.settings, origin)))
        self.device, self._device = device, devices.for_inference(device)
        with self.placed():
            self.model = model = build_model(model_class, self.settings, len(record.classes))
        model.progress = record.progress
        self.networks = averaged_networks(model)
        self._directions = model.directions
        """The directions that the run can translate in. The first is the default."""
        self._is_published = record.published_directions is not None
        self.own_statistics = self._is_published
        """Whether batch norm takes each image's own statistics by default, as in the official test.py."""
        if record.published_directions:
            self._directions = record.published_directions
            self.networks = {name: self.networks[name] for name in record.published_directions}
        state = {k: v for k, v in shared_state(model).items() if k in checkpoint.tensors or not self._is_published}
        variables = variables_of(self.networks, "ema") | state
        check_fit(variables, checkpoint.tensors, origin)
        assign(variables, checkpoint.tensors)
        self.coding = model.data_spec.domains[-1].coding
        """The pixel coding of the generated images."""
        self.restores = isinstance(self.settings, RestorationSettings)
        self.keeps_kind = self.restores and {domain.coding for domain in model.data_spec.domains} == {PLAIN}
        """Whether `translate` takes grey, alpha and 16 bits, and gives them back."""
        self.compiled = CompiledModel(model)
        self._translator = functools.cache(functools.partial(Translator, model))

    def at_size(self, size: Size) -> "Trained":
        """An autoencoder, with its data cropped and resized to another size."""
        if any(side % (factor := self.model.tiling[0]) or side < 16 for side in sides_of(size)):
            raise UsageError(f"The sides of --image-size must be multiples of {factor}, and at least 16.")
        without_critic = {"gan_weight": 0.0} if hasattr(self.settings, "gan_weight") else {}
        settings = {**self.checkpoint.record.settings, "image_size": size} | without_critic
        record = dataclasses.replace(self.checkpoint.record, settings=settings)
        return Trained(dataclasses.replace(self.checkpoint, record=record), type(self.model), self.device)

    def require(self, ability: str) -> None:
        if ability == "style" and ability not in self.model.abilities:
            raise UsageError("--mix needs a model that has styles, such as stylegan2.")
        if ability not in self.model.abilities:
            name = registry.short_name(self.settings.model)
            instead = "".join(
                [f" Use `gan-dist {other}`." for other in _ABILITIES if other in self.model.abilities][:1]
            )
            raise UsageError(
                f"`{ability}` needs a model that {_ABILITIES[ability]}, and this run is a {name}.{instead}"
            )

    @contextlib.contextmanager
    def placed(self) -> Iterator[None]:
        with tf.device(self._device), stock_keras():
            yield

    @functools.cached_property
    def style_shape(self) -> tuple[int, int] | None:
        """The (layers, length) of one image's styles, or None for a model without styles."""
        return self.settled(self.of_seed(0)).vector.shape if "style" in self.model.abilities else None

    def of_seed(self, seed: int, label: int | str | None = None, truncation: float = 1.0) -> Latent:
        return self.of_seeds([seed], label, truncation)[0]

    def of_seeds(self, seeds: Sequence[int], label: int | str | None = None, truncation: float = 1.0) -> list[Latent]:
        self.require("generate")
        with self.placed():
            blocks = (self.model.seeded_latents(seeds[at : at + _SEEDS]) for at in range(0, len(seeds), _SEEDS))
            vectors = [z for block in blocks for z in np.array(block)]
        return [Latent(z, self.class_of(seed, label), truncation) for seed, z in zip(seeds, vectors, strict=True)]

    def settled(self, latent: Latent) -> Latent:
        return next(self.settle([latent]))

    def settle(self, latents: Iterable[Latent]) -> Iterator[Latent]:
        """The latents as styles if the model has them, since a straight line in W changes the image evenly."""
        for some in self._alike(latents):
            if some[0].is_styles or "style" not in self.model.abilities:
                yield from some
                continue
            with self.placed():
                styles = self.compiled.to_styles(*_stacked(some), some[0].truncation)
            yield from (Latent(own, z.label) for z, own in zip(some, styles.astype(np.float32), strict=True))

    def typical(self, count: int, label: int | str | None = None) -> Cloud:
        """The latents of seeds 0 to `count` - 1."""
        labels = np.array([self.class_of(seed, label) for seed in range(count)], np.int32)
        with self.placed():
            vectors = self.model.seeded_latents(range(count))
            if self.style_shape:
                vectors = self.compiled.chunked(_first_style, self.model, pixels=1)(vectors, labels)
        return Cloud(np.array(vectors, np.float32), labels)

    def thumbnails(self, vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """What vectors and labels like those of a `Cloud` generate, as `thumbnails_of` gives it."""
        with self.placed():
            return self.compiled.chunked(_thumbnails, self.model, self.style_shape)(vectors, labels)

    def draw(self, latent: Latent) -> np.ndarray:
        return next(self.draw_all([latent]))

    def draw_all(self, latents: Iterable[Latent]) -> Iterator[np.ndarray]:
        for some in self._alike(latents):
            (vectors, labels), truncation = _stacked(some), some[0].truncation
            with self.placed():
                if some[0].is_styles:
                    images = self.compiled.from_styles(vectors)
                elif truncation == 1:
                    images = self.compiled.generate(vectors, labels)
                else:
                    images = self.compiled.generate_truncated(vectors, labels, truncation)
            yield from self.coding.of_floats(images)

    def _alike(self, latents: Iterable[Latent]) -> Iterator[list[Latent]]:
        """Runs of latents that one call can take."""
        for _, same in itertools.groupby(latents, lambda latent: (latent.is_styles, latent.truncation)):
            while some := list(itertools.islice(same, block_of(self.compiled.pixels))):
                yield some

    def shown(self, levels: np.ndarray) -> np.ndarray:
        """Convert generated pixel levels to an 8-bit image for display."""
        return to_8_bits(self.coding.to_picture(levels))

    def translate(self, image: np.ndarray, direction: str | None, own_statistics: bool | None = None) -> np.ndarray:
        self.require("translate")
        own_statistics = self.own_statistics if own_statistics is None else own_statistics
        with self.placed():
            translator = self._translator(
                self.direction(direction), own_statistics=own_statistics, keeps_kind=self.keeps_kind
            )
            return restored(translator, self.settings.channels, image) if self.keeps_kind else translator(image)

    def direction(self, given: str | None) -> str:
        """The direction to pass to the model. A paired model always translates from its first domain to its second."""
        if given not in (None, "a2b", "b2a"):
            raise UsageError(f"direction must be a2b or b2a, not {given!r}.")
        if not self.model.paired:
            if given not in (None, *self.model.directions):
                raise UsageError("This model translates only from A to B. Leave out --direction.")
            if given not in (None, *self._directions):
                raise UsageError(
                    f"{self.checkpoint.path} holds one generator, and the opposite one is not beside it. "
                    "Leave out --direction, or give that generator's file."
                )
            return given or self._directions[0]
        learnt = getattr(self.settings, "direction", "a2b")
        if given not in (None, learnt) and not self._is_published:  # published files record no direction
            raise UsageError(f"This run has learnt only {learnt}. Train another with --direction {given}.")
        return "a2b"

    def reconstruct(self, image: np.ndarray) -> np.ndarray:
        self.require("reconstruct")
        if "encode" in self.model.abilities:
            with self.placed():
                return self._translator("a2b")(image)
        height, width, channels = self.model.data_spec.shape
        if image.shape[:2] != (height, width):
            raise UsageError(f"This run reconstructs images of {width}x{height}, not {image.shape[:2]}.")
        with self.placed():
            return self.coding.of_floats(self.compiled.reconstruct(self.coding.to_floats(image[None], channels)))[0]

    @property
    def knows_its_data(self) -> bool:
        record = self.checkpoint.record
        return bool(record.data_fingerprint) and not {"data", "data_a", "data_b"} & set(record.withheld or ())

    def check_outside_data(self, out: Path, **changes: Any) -> None:
        domains.check_outside(self.model, dataclasses.replace(self.settings, **changes), out)

    def training_data(self, **changes: Any) -> list[Dataset]:
        """The training data, read with the run's settings except for `changes`."""
        sources = domains.open_domains(self.model, dataclasses.replace(self.settings, **changes))
        return domains.decode_all(sources, self.model.data_spec)

    def class_of(self, seed: int, label: int | str | None) -> int:
        """The class index of `label`. Without a label, seeds cycle through the classes."""
        if label is None:
            return seed % self.model.classes if self.model.conditional else 0
        if not self.model.conditional:
            raise UsageError(
                "This run is unconditional, so --class cannot work. Train a conditional model on labelled data."
            )
        if isinstance(label, str) and label in self.classes:
            return self.classes.index(label)
        if not (str(label).isdecimal() and int(label) < len(self.classes)):
            raise UsageError(f"This run has no class {label!r}. {suggest(str(label), self.classes)}")
        return int(label)


def _stacked(latents: Sequence[Latent]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([one.vector for one in latents], np.float32), np.array([one.label for one in latents], np.int32)


def _first_style(z: tf.Tensor, labels: tf.Tensor, model: Model) -> tf.Tensor:
    return model.to_styles(z, labels, 1.0)[:, 0]


def _thumbnails(vectors: tf.Tensor, labels: tf.Tensor, model: Model, style_shape: tuple[int, int] | None) -> tf.Tensor:
    if style_shape:
        return thumbnails_of(model.from_styles(tf.repeat(vectors[:, None], style_shape[0], axis=1)))
    return thumbnails_of(model.generate(vectors, labels))


def thumbnails_of(images: np.ndarray | tf.Tensor) -> tf.Tensor:
    """Float images, each shrunk to a few pixels and flattened."""
    return tf.reshape(tf.image.resize(images, [_THUMBNAIL] * 2, "area"), [images.shape[0], -1])


def open_trained(
    run: str | Path,
    which: str | int = "last",
    model_class: type[Model] | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> Trained:
    checkpoint = open_weights(run, which)
    model = checkpoint.record.settings["model"]
    if model_class is None and registry.is_file(model):
        model = trust.of_run(model, RunFolder.around(checkpoint.path), trust_code)
    return Trained(checkpoint, model_class or registry.find(model), device)
