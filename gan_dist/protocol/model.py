"""What a model is: networks, optimizers and a list of phases. It knows nothing of workers."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from gan_dist import hashing, nn
from gan_dist.data.coding import Mask, codings_of, from_pixels
from gan_dist.data.spec import DataSpec, Domain
from gan_dist.nn.random import to_normal
from gan_dist.protocol.schedules import Schedules
from gan_dist.settings.schema import sides_of
from gan_dist.settings.training import Settings

Losses = dict[str, tf.Tensor]
"""By name, one float a sample."""


@dataclass(frozen=True)
class Batch:
    """Some whole groups of the global batch."""

    domains: tuple[tf.Tensor, ...]
    """Real images for each of the model's domains: float32 [samples, height, width, channels] in [-1, 1]."""
    labels: tf.Tensor
    """int32 [samples]: their classes, or zeros."""
    progress: tf.Tensor
    """How much of the run is done, from 0 to 1."""

    @property
    def images(self) -> tf.Tensor:
        return self.domains[0]


@dataclass(frozen=True)
class Optimizer:
    """A Keras optimizer, and the names of the networks that it updates."""

    optimizer: keras.optimizers.Optimizer
    networks: Sequence[str]


@dataclass(frozen=True)
class Phase:
    """One forward pass, and the updates that come from it."""

    losses: Callable[[Batch], Losses]
    trains: Mapping[str, str]
    """Which optimizer each loss drives. Other losses, and every `nn.Metric`, are only logged."""
    repeat: int = 1
    """Run this many times a step, each on new real images. The first shares its batch with the other phases."""
    every: int = 1
    """Run only at steps that this divides."""


class Model:
    """Subclass this, and write `build` and `phases`."""

    settings: Any
    """Annotate this with your `Settings`, and a type checker finds a misspelt one."""
    Settings: ClassVar[type[Settings]] = Settings
    """A frozen dataclass. Each field is a flag."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}
    domains: ClassVar[Mapping[str, str | None]] = {"": None}
    """The sets of real images, each with the class of the bundled sample that stands in for it. Domain a comes from
    the setting `data_a`, or from the folder trainA in `data`."""
    paired: ClassVar[bool] = False
    """Whether each image of the first of two domains, the input, comes with its target in the second."""
    one_hot_input: ClassVar[bool] = False
    """For pairs: whether an input that is a mask of classes gets a channel a class, 1 for its own and -1 elsewhere."""
    image_sizes: ClassVar[Sequence[int]] = range(1, 4097)
    """The squares that the networks can reach. The default is the one nearest to the data's, up to 256."""
    averaged: ClassVar[Sequence[str]] = ("generator",)
    """The networks whose averaged weights make the samples."""
    latent_limit: ClassVar[float | None] = None
    """Truncate z at this many deviations."""

    networks: dict[str, keras.Layer]
    optimizers: dict[str, Optimizer]
    _schedules: Schedules | None = None

    def __init__(self, settings: Any, classes: int = 0) -> None:
        self.settings = settings
        self.classes = classes
        """How many classes the data has; 0 without labels."""
        self.state: dict[str, keras.Layer] = {}
        """Layers that hold state outside the networks, such as an `nn.ImagePool` or an `nn.SharedState`."""
        self.progress = 1.0
        """Outside training: how far the run was when these weights were taken."""

    @functools.cached_property
    def data_spec(self) -> DataSpec:
        """The images and labels that this model is given."""
        return data_spec_of(type(self), self.settings, self.classes)

    @functools.cached_property
    def abilities(self) -> Collection[str]:
        """Which of generate, style, translate and reconstruct it has. Set this in the class, or it is those written."""
        written = [
            name for name in ("translate", "reconstruct") if getattr(type(self), name) is not getattr(Model, name)
        ]
        return ["generate", *written] if self.latent_size else written

    @functools.cached_property
    def frozen_networks(self) -> Mapping[str, keras.Layer]:
        """Networks that only training asks for, and that every rank makes alike. They are neither sent nor saved."""
        return {}

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        """The settings with whatever follows from the data filled in. Raise `UsageError` for what cannot work."""
        return settings

    @classmethod
    def stored_size(cls, settings: Any) -> int:
        """The shorter side at which real images arrive, if the model crops them itself. The other grows as much."""
        return min(sides_of(settings.image_size))

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        """A model that allows rectangles says which. For those, `settings.image_size` is text such as 96x64."""
        return height == width and height in cls.image_sizes

    @classmethod
    def shape_of(cls, settings: Any, domain: str) -> tuple[int, int, int]:
        """The height, width and channels of a domain's images."""
        is_input = cls.paired and domain == next(iter(cls.domains))
        channels = getattr(settings, "input_channels", None) if is_input else None
        if is_input and cls.one_hot_input and isinstance(mask := codings_of(settings, True, 2)[0], Mask):
            channels = len(mask)
        return *sides_of(settings.image_size), channels or settings.channels

    def build(self) -> None:
        """Set `self.networks` and `self.optimizers`. Every variable must exist when this returns."""
        raise NotImplementedError

    def phases(self, stage: int) -> Sequence[Phase]:
        """What one step does, in order."""
        raise NotImplementedError

    def discriminator_networks(self) -> Sequence[keras.Layer]:
        """Those whose first layers --freeze-d keeps."""
        return [network for name, network in self.networks.items() if name == "discriminator"]

    def stage(self, progress: float) -> int:
        """When this changes, the phases are asked for again and the optimizers start afresh."""
        return 0

    def rate(self, progress: float) -> float:
        """A factor on every learning rate, scheduled or not."""
        return 1.0

    def scheduled_values(self, progress: float, images: int) -> Mapping[str, float]:
        """The values for a step, after so many images in batches. The names are the same at every step.

        They are OPTIMIZER/learning_rate, OPTIMIZER/beta_1, OPTIMIZER/beta_2, ema_half_life, or read by `scheduled`.
        """
        return {}

    def scheduled(self, name: str) -> Any:
        """Inside a phase: this step's value as a tensor, or the setting of that name if it has no schedule."""
        if self._schedules and name in self._schedules.variables:
            return self._schedules.read(name)
        return getattr(self.settings, name)

    @property
    def conditional(self) -> bool:
        """Whether `generate` uses its labels."""
        return False

    @property
    def latent_size(self) -> int:
        """The length of z; 0 for a model that draws from no latent."""
        generator = self.networks.get("generator")
        return getattr(self.settings, "latent_size", None) or (generator.inputs[0].shape[-1] if generator else 0)

    def latents(self) -> tf.Tensor:
        """Inside a phase: a new z for each sample."""
        return nn.normal([self.latent_size], self.latent_limit)

    def seeded_latents(self, seeds: Sequence[int]) -> tf.Tensor:
        """The z of each seed, as `generate --seed` draws it."""
        return latents_for(self, seeds, hashing.Purpose.LATENT)

    def generate(self, z: Any, labels: Any) -> Any:
        """Images in [-1, 1]. Export calls this on symbolic tensors, so it keeps to layers and `keras.ops`."""
        return self.networks["generator"]([z, labels] if self.conditional else z)

    def generate_truncated(self, z: tf.Tensor, labels: tf.Tensor, truncation: float) -> tf.Tensor:
        """Below 1, more typical images."""
        return self.generate(z * truncation, labels)

    def to_styles(self, z: tf.Tensor, labels: tf.Tensor, truncation: float) -> tf.Tensor:
        """For a model with the ability "style": [samples, layers, length], from the coarsest layer on."""
        raise NotImplementedError

    def from_styles(self, styles: tf.Tensor) -> tf.Tensor:
        """Their images, in [-1, 1]."""
        raise NotImplementedError

    def translate(self, images: Any, direction: str) -> Any:
        """For a model of two domains: images of one as the other. `direction` is a2b or b2a."""
        raise NotImplementedError

    @property
    def tiling(self) -> tuple[int, int]:
        """For `translate`: what the sides of its input must be multiples of, and how far a pixel's effect reaches."""
        return 32, 128

    def reconstruct(self, images: tf.Tensor) -> tf.Tensor:
        """For a model with an encoder: the images, encoded and drawn again."""
        raise NotImplementedError

    def preview(self, reals: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """The rows of the sample grid, or none. `reals` holds a few fixed images of each domain."""
        if "generate" not in self.abilities:
            inputs, targets, mask = reals[0], reals[1:] if self.paired else [], self.data_spec.domains[0].coding
            if isinstance(mask, Mask):
                inputs = tf.constant(from_pixels(mask.to_picture(mask.of_floats(inputs))))
            return [inputs, self.translate(reals[0], "a2b"), *targets] if "translate" in self.abilities else []
        rows = min(self.classes, 10) if self.conditional else 8
        labels = np.repeat(np.arange(rows, dtype=np.int32), 8) * self.conditional
        return tf.split(self.generate(self.seeded_latents(range(rows * 8)), tf.constant(labels)), rows)


def data_spec_of(model_class: type[Model], settings: Any, classes: int = 0) -> DataSpec:
    margin = model_class.stored_size(settings) - min(sides_of(settings.image_size))
    codings = codings_of(settings, model_class.paired, len(model_class.domains))
    domains = tuple(
        Domain(name, *model_class.shape_of(settings, name), margin, coding)
        for name, coding in zip(model_class.domains, codings, strict=True)
    )
    return DataSpec(domains, classes, model_class.paired)


def schedules_of(model: Model) -> Schedules:
    """Of a model that is built."""
    if model._schedules is None:
        optimizers = {name: spec.optimizer for name, spec in model.optimizers.items()}
        model._schedules = Schedules(model.scheduled_values(0.0, 0), optimizers)
    return model._schedules


def draws_of(model: Model) -> int:
    """How many batches of real images a step takes."""
    return max(phase.repeat for phase in model.phases(model.stage(0.0)))


def latents_for(model: Model, seeds: Sequence[int], purpose: hashing.Purpose) -> tf.Tensor:
    """Done in float64, so that a seed's place in the batch changes no bit."""
    unit = np.stack([hashing.uniform(hashing.key(purpose, seed), model.latent_size) for seed in seeds])
    return tf.cast(to_normal(tf.constant(unit), model.latent_limit), tf.float32)


def seeded_labels(model: Model, seeds: Sequence[int]) -> tf.Tensor:
    """Seeds take the classes in turn."""
    return tf.constant([seed % model.classes if model.conditional else 0 for seed in seeds], tf.int32)
