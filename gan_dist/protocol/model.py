"""The base class of models: networks, optimizers and a list of phases. A model knows nothing of workers."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from gan_dist import hashing, nn
from gan_dist.data.images.coding import Mask, codings_of, from_pixels
from gan_dist.data.spec import DataSpec, Domain
from gan_dist.errors import UsageError
from gan_dist.nn.degradation import degradation_of
from gan_dist.nn.random import to_normal
from gan_dist.protocol.schedules import Schedules
from gan_dist.settings.restoration import RestorationSettings
from gan_dist.settings.schema import sides_of
from gan_dist.settings.training import Settings

Losses = dict[str, tf.Tensor]
"""A phase's losses by name, each with one float a sample."""
_ABILITIES = ("generate", "translate", "reconstruct")


@dataclass(frozen=True)
class Batch:
    """The real images and labels that a phase's loss function gets: some whole groups of the global batch."""

    domains: tuple[tf.Tensor, ...]
    """Real images for each of the model's domains: float32 [samples, height, width, channels] in [-1, 1]."""
    labels: tf.Tensor
    """The images' classes as int32 [samples], or zeros for data without labels."""
    progress: tf.Tensor
    """How much of the run is done, from 0 to 1."""

    @property
    def images(self) -> tf.Tensor:
        """The real images of the first domain, or of the only one."""
        return self.domains[0]


@dataclass(frozen=True)
class Optimizer:
    """A Keras optimizer, and the names of the networks that it updates."""

    optimizer: keras.optimizers.Optimizer
    networks: Sequence[str]


@dataclass(frozen=True)
class Phase:
    """One forward pass of a training step, and the optimizer updates that come from its losses."""

    losses: Callable[[Batch], Losses]
    """Maps a `Batch` to a dict of losses, each with one value a sample."""
    trains: Mapping[str, str]
    """Maps a loss's name to the optimizer that minimises it. Other losses, and every `nn.Metric`, are only logged.

    It is empty for a phase that only measures.
    """
    repeat: int = 1
    """Run the phase this many times a step, each on new real images. The first shares its batch with other phases."""
    every: int = 1
    """Run the phase only at steps that are multiples of this, as lazy regularisation does."""
    own_batch: bool = False
    """Take real images that no other phase of the step sees."""
    start: int = 0
    """Run the phase only once this many steps have been taken, as for a discriminator that joins late."""
    stop: float = math.inf
    """Run the phase only until this many steps have been taken."""

    def is_due(self, step: int) -> bool:
        return self.start <= step < self.stop and step % self.every == 0


class Model:
    """The base class of models: networks, optimizers and the phases of a step. Write `build` and `phases`."""

    settings: Any
    """The run's resolved settings. Annotate this with your `Settings`, so that a type checker finds misspelt names."""
    Settings: ClassVar[type[Settings]] = Settings
    """The model's settings class: a frozen dataclass, each of whose fields is a flag."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}
    domains: ClassVar[Mapping[str, str | None]] = {"": None}
    """The names of the sets of real images, each with the class of the bundled sample data that stands in for it.

    Domain a comes from the setting `data_a`, or from the folder trainA in `data`.
    """
    paired: ClassVar[bool] = False
    """Whether the data is pairs: each image of the first of two domains is an input, with its target in the second."""
    directions: ClassVar[Sequence[str]] = ("a2b", "b2a")
    """The directions that `translate` takes: both, or a2b alone. A paired model has only a2b, whatever this says."""
    one_hot_input: ClassVar[bool] = False
    """For pairs: whether an input that is a class mask is one-hot, with 1 in its class's channel and -1 elsewhere."""
    image_sizes: ClassVar[Sequence[int]] = range(1, 4097)
    """The square sizes that the networks support. The default size is the one nearest to the data's, up to 256."""
    averaged: ClassVar[Sequence[str]] = ("generator",)
    """The names of the networks that keep an EMA of their weights. Samples are generated with the EMA."""
    best_by: ClassVar[str | None] = None
    """The default of --best-by. None is fd, and for a paired model l1."""
    latent_limit: ClassVar[float | None] = None
    """Draw z from a normal distribution truncated at this many standard deviations. None does not truncate."""

    networks: dict[str, keras.Layer]
    optimizers: dict[str, Optimizer]
    _schedules: Schedules | None = None
    _progress, _has_read_progress = 1.0, False

    def __init__(self, settings: Any, classes: int = 0) -> None:
        self.settings = settings
        self.classes = classes
        """How many classes the data has; 0 without labels."""
        self.state: dict[str, keras.Layer] = {}
        """Layers that hold state outside the networks, such as an `nn.ImagePool` or an `nn.SharedState`."""

    @property
    def progress(self) -> float:
        """Outside training: how much of the run was done when these weights were taken, from 0 to 1."""
        self._has_read_progress = True
        return self._progress

    @progress.setter
    def progress(self, progress: float) -> None:
        self._progress = progress

    @functools.cached_property
    def data_spec(self) -> DataSpec:
        """A description of the model's data. `data_spec.shape` is the images' height, width and channels."""
        return data_spec_of(type(self), self.settings, self.classes)

    @functools.cached_property
    def abilities(self) -> Collection[str]:
        """Which of "generate", "style", "translate", "reconstruct" and "encode" it offers. Set it as a class attribute.

        By default, it offers each of `generate`, `translate` and `reconstruct` that it overrides. It also generates if
        it has a `latent_size`, or has a generator and does not translate.
        """
        written = [name for name in _ABILITIES if getattr(type(self), name) is not getattr(Model, name)]
        has_latent = getattr(self.settings, "latent_size", None) or type(self).latent_size not in (Model.latent_size, 0)
        draws = has_latent or ("translate" not in written and "generator" in self.networks)
        return list(dict.fromkeys(["generate", *written] if draws else written))

    @functools.cached_property
    def frozen_networks(self) -> Mapping[str, keras.Layer]:
        """Pretrained networks by name, used only in training. Each rank builds its own: none is broadcast or saved."""
        return {}

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        """Return the settings with data-dependent defaults filled in. Raise `UsageError` for ones that cannot work."""
        return settings

    @classmethod
    def default_size(cls, settings: Any, side: int) -> int | None:
        """The default of --image-size, for images whose shorter side is typically `side`. None follows that side."""
        return None

    @classmethod
    def degradation(cls, settings: Any) -> Callable[[np.ndarray, Sequence[int]], np.ndarray]:
        """For a model with `RestorationSettings`: what makes its inputs from --data alone. By default, --degrade's.

        It maps uint8 or uint16 targets [count, height, width, channels], and a seed for each, to inputs of that type.
        """
        return degradation_of(settings)

    @classmethod
    def stored_size(cls, settings: Any) -> int:
        """The shorter side at which real images are loaded. Return more than `image_size` to crop them yourself.

        The longer side grows by the same number of pixels.
        """
        return min(sides_of(settings.image_size))

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        """Whether the model supports this size. For a rectangle, `settings.image_size` is text such as 96x64."""
        return height == width and height in cls.image_sizes

    @classmethod
    def shape_of(cls, settings: Any, domain: str) -> tuple[int, int, int]:
        """The height, width and channels of a domain's images."""
        is_input = cls.paired and domain == next(iter(cls.domains))
        channels = getattr(settings, "input_channels", None) if is_input else None
        if is_input and cls.one_hot_input and isinstance(mask := codings_of(settings, True, 2)[0], Mask):
            channels = len(mask)
        height, width = sides_of(settings.image_size)
        scale = settings.factor if is_input and isinstance(settings, RestorationSettings) else 1
        if height % scale or width % scale:
            raise UsageError(f"--image-size {settings.image_size} is no multiple of --scale {scale}.")
        return height // scale, width // scale, channels or settings.channels

    def build(self) -> None:
        """Set `self.networks` and `self.optimizers`. Every variable must exist when this returns."""
        raise NotImplementedError

    def phases(self, stage: int) -> Sequence[Phase]:
        """The phases that a training step runs, in order. `stage` comes from the method `stage`."""
        raise NotImplementedError

    @property
    def kept_networks(self) -> Sequence[str]:
        """The names of networks that are not trained. --init-from must give all of each, and gives it its EMA."""
        return ()

    def discriminator_networks(self) -> Sequence[keras.Layer]:
        """The networks whose first layers --freeze-d freezes. By default, the one named discriminator."""
        return [network for name, network in self.networks.items() if name == "discriminator"]

    def stage(self, progress: float) -> int:
        """The training stage at `progress` (0 to 1). A new stage calls `phases` again and resets the optimizers."""
        return 0

    def rate(self, progress: float) -> float:
        """A factor on every learning rate, scheduled or not, at `progress` (0 to 1)."""
        return 1.0

    def scheduled_values(self, progress: float, images: int) -> Mapping[str, float]:
        """The scheduled values by name, at `progress` (0 to 1) and after `images` training images.

        A name is OPTIMIZER/learning_rate, OPTIMIZER/beta_1, OPTIMIZER/beta_2, ema_half_life, or one that a loss reads
        with `scheduled`. Return the same names at every step.
        """
        return {}

    def scheduled(self, name: str) -> Any:
        """Inside a phase: this step's `scheduled_values[name]` as a tensor, or if unscheduled the setting `name`."""
        if self._schedules and name in self._schedules.variables:
            return self._schedules.read(name)
        return getattr(self.settings, name)

    @property
    def conditional(self) -> bool:
        """Whether the model is class-conditional, so that `generate` uses its labels."""
        return False

    @classmethod
    def may_use_labels(cls, settings: Any) -> bool:
        """Whether a set in which many images have no label is refused. If not, it is read without classes."""
        return cls.conditional is not Model.conditional and getattr(settings, "conditional", None) is not False

    @property
    def latent_size(self) -> int:
        """The length of z, or 0 for a model that has no latent."""
        generator = self.networks.get("generator") if "generate" in self.abilities else None
        return getattr(self.settings, "latent_size", None) or (generator.inputs[0].shape[-1] if generator else 0)

    def latents(self) -> tf.Tensor:
        """Inside a phase: draw a new z for each sample."""
        return nn.normal([self.latent_size], self.latent_limit)

    def seeded_latents(self, seeds: Sequence[int]) -> tf.Tensor:
        """The z of each seed, as `generate --seed` draws it."""
        return latents_for(self, seeds, hashing.Purpose.LATENT)

    def generate(self, z: Any, labels: Any) -> Any:
        """Generate images in [-1, 1]. Export passes symbolic tensors, so use only layers and `keras.ops`."""
        return self.networks["generator"]([z, labels] if self.conditional else z)

    def generate_truncated(self, z: tf.Tensor, labels: tf.Tensor, truncation: float) -> tf.Tensor:
        """Generate with the truncation trick: `truncation` below 1 gives more typical images. By default, scales z."""
        return self.generate(z * truncation, labels)

    def to_styles(self, z: tf.Tensor, labels: tf.Tensor, truncation: float) -> tf.Tensor:
        """For the ability "style": map z to a w for each layer, [samples, layers, length], coarsest layer first."""
        raise NotImplementedError

    def from_styles(self, styles: tf.Tensor) -> tf.Tensor:
        """For the ability "style": generate images in [-1, 1] from styles [samples, layers, length]."""
        raise NotImplementedError

    def translate(self, images: Any, direction: str) -> Any:
        """For a model of two domains: translate images from one to the other. `direction` is a2b or b2a."""
        raise NotImplementedError

    @property
    def tiling(self) -> tuple[int, int]:
        """For `translate`: (the number that input sides must be multiples of, the receptive field's radius)."""
        return 32, 128

    def reconstruct(self, images: tf.Tensor) -> tf.Tensor:
        """For a model with an encoder: encode the images, and generate them again from their latents."""
        raise NotImplementedError

    def encoded(self, images: tf.Tensor) -> Mapping[str, tf.Tensor]:
        """For the ability "encode": the arrays that the command of that name stores, each with a row for each image.

        Such a model reconstructs images of any size that `tiling` allows, and is also scored image by image.
        """
        raise NotImplementedError

    def preview(self, reals: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """The rows of the sample grid, or an empty list. `reals` holds a few fixed images of each domain.

        Here `generate`, `translate` and the like are compiled, and take any number of images in bounded memory.
        """
        if "generate" not in self.abilities:
            inputs, targets, mask = reals[0], reals[1:] if self.paired else [], self.data_spec.domains[0].coding
            if isinstance(mask, Mask):
                inputs = tf.constant(from_pixels(mask.to_picture(mask.of_floats(inputs))))
            if "translate" in self.abilities:
                return [inputs, self.translate(reals[0], "a2b"), *targets]
            return [inputs, self.reconstruct(reals[0])] if "reconstruct" in self.abilities else []
        columns = grid_columns(self)
        rows = min(self.classes, columns + columns // 4) if self.conditional else columns
        labels = np.repeat(np.arange(rows, dtype=np.int32), columns) * self.conditional
        return tf.split(self.generate(self.seeded_latents(range(rows * columns)), tf.constant(labels)), rows)


def takes_pictures(model: Model) -> bool:
    return bool({"translate", "reconstruct"} & set(model.abilities))


def grid_columns(model: Model) -> int:
    """How many images stand in a row of the sample grid."""
    pixels = model.data_spec.pixels
    return 8 if pixels <= 256**2 else 4 if pixels <= 1024**2 else 2


def data_spec_of(model_class: type[Model], settings: Any, classes: int = 0) -> DataSpec:
    margin = model_class.stored_size(settings) - min(sides_of(settings.image_size))
    codings = codings_of(settings, model_class.paired, len(model_class.domains))
    domains = tuple(
        Domain(name, *model_class.shape_of(settings, name), margin, coding)
        for name, coding in zip(model_class.domains, codings, strict=True)
    )
    return DataSpec(domains, classes, model_class.paired)


def schedules_of(model: Model) -> Schedules:
    """The model's schedules, created on first use. The model must be built."""
    if model._schedules is None:
        optimizers = {name: spec.optimizer for name, spec in model.optimizers.items()}
        model._schedules = Schedules(model.scheduled_values(0.0, 0), optimizers)
    return model._schedules


def draws_of(model: Model) -> int:
    """How many batches a step counts as, in the log and in --epochs: the most that one phase trains on."""
    return max(phase.repeat for phase in model.phases(model.stage(0.0)))


def batches_of(model: Model) -> int:
    """How many batches of real images a step reads."""
    return max(own.stop for own in batch_numbers(model.phases(model.stage(0.0))))


def batch_numbers(phases: Sequence[Phase]) -> list[range]:
    """Which of a step's batches each phase takes."""
    end, numbers = max((phase.repeat for phase in phases if not phase.own_batch), default=0), []
    for phase in phases:
        numbers.append(range(end, end + phase.repeat) if phase.own_batch else range(phase.repeat))
        end = max(end, numbers[-1].stop)
    return numbers


def latents_for(model: Model, seeds: Sequence[int], purpose: hashing.Purpose) -> tf.Tensor:
    """The z of each seed, computed in float64 so that a seed's place in the batch changes no bit of it."""
    unit = np.stack([hashing.uniform(hashing.key(purpose, seed), model.latent_size) for seed in seeds])
    return tf.cast(to_normal(tf.constant(unit), model.latent_limit), tf.float32)


def seeded_labels(model: Model, seeds: Sequence[int]) -> tf.Tensor:
    """The label of each seed: the seed modulo the number of classes, or 0 for an unconditional model."""
    return tf.constant([seed % model.classes if model.conditional else 0 for seed in seeds], tf.int32)
