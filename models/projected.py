"""Projected GAN (Sauer, Chitta, Müller and Geiger, 2021): small discriminators on the features of a frozen ResNet.

G is a narrow FastGAN whose blocks are modulated by z. Its layers are numbered from the coarsest, so they keep their
role when a run is fine-tuned at another size. Large images grow progressively, in levels: each level upsamples the
image of the one below and adds detail, has its own discriminator, and is added in its own stage of training.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import keras
from keras import layers, ops

from gan_dist import (
    AdversarialModel,
    AdversarialSettings,
    Augmentation,
    Batch,
    Optimizer,
    Phase,
    UsageError,
    nn,
    setting,
)
from gan_dist.models import _projected_heads as heads

_WIDTHS = (8, 4, 4, 2, 1, 1, 1, 0.5, 0.5)
_LARGEST_BASE = 256


@dataclass(frozen=True, kw_only=True)
class Settings(AdversarialSettings):
    backbone: str = setting("timm/resnet18.a1_in1k", adjustable=True, inherit="always")
    """The frozen ResNet: its name on Hugging Face, perhaps with @REVISION, or its .safetensors file."""
    width: int = setting(16, least=1, most=65536, inherit="always")
    """G's channels from 64 to 256 pixels. Coarser maps have 2, 4, 4 and 8 times as many, and finer ones half."""
    d_width: int = setting(64, least=1, most=65536, inherit="always")
    """Channels in the discriminators."""
    g_norm: Literal["rms", "batch"] = setting("rms", inherit="always")
    """G's normalisation. rms is per image. With batch, small groups leave some images far out of range."""
    base_size: int = setting(None, least=32, most=_LARGEST_BASE, inherit="always")
    """The largest shorter side of the first level. Each further level doubles it. Default: 112."""
    grow_from: int = setting(None, least=1, most=1024)
    """Begin with the first level of this shorter side or more. Default: the first, or with --init-from the second."""
    d_size: int = setting(None, least=64, most=1024, inherit="always")
    """Of a further level that is larger, D sees a random square of this side. Default: 256, or 128 on CPUs."""
    conditional: bool = setting(None)
    """Draw by class. Default: whenever the data has labels."""


class ProjectedGAN(AdversarialModel):
    settings: Settings
    Settings = Settings
    image_sizes = (32, 48, *(side << doublings for doublings in range(4) for side in (64, 80, 96, 112)), 1024)
    presets = {
        "default": dict(steps=10_000, batch_size=16, group_size=4, latent_size=64)
        | dict(augment=("color", "translation"))
        | dict(loss="hinge", spectral_norm=True, lr_g=2e-3, lr_d=2e-3, beta1=0.0, beta2=0.99)
    }
    _traced_level = -1
    """The level of the phase that is running."""

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        shorter, longer = sorted((height, width))
        step = max(16, 2 ** (shorter.bit_length() - 3))
        return shorter in cls.image_sizes and longer in range(shorter, 4 * shorter + 1, step) and not longer % step

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        s: Settings = settings.with_defaults(conditional=classes > 1, d_size=128 if settings.device == "cpu" else 256)
        if s.conditional and classes < 2:
            raise UsageError("--conditional needs labels. Put each class in a subfolder.")
        if s.d_size % 16:
            raise UsageError(f"--d-size must be a multiple of 16, not {s.d_size}.")
        if (file := Path(s.backbone).expanduser()).is_file():
            s = dataclasses.replace(s, backbone=str(file.absolute()))
        has_own_networks = any(map(cls._overrides, ("generator", "discriminator", "discriminator_inputs")))
        s = s.with_defaults(base_size=_LARGEST_BASE if has_own_networks else 112)
        sides = list(map(min, levels := cls._levels_of(s)))
        if has_own_networks and len(levels) > 1:
            raise UsageError(f"A subclass with networks of its own has one level, of at most {_LARGEST_BASE} pixels.")
        s = s.with_defaults(grow_from=sides[:2][-1] if s.init_from else sides[0])
        if s.device == "cpu" and sides[-1] > _LARGEST_BASE:  # a whole batch would take many gigabytes
            s = s.with_defaults(micro_batch=s.group_size)
        return super().complete(s, classes)

    @classmethod
    def _overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(ProjectedGAN, method)

    @classmethod
    def _levels_of(cls, s: Any) -> list[tuple[int, int]]:
        """The height and width of each level, smallest first."""
        levels = [s.height_and_width]
        while min(levels[0]) > s.base_size and cls.takes_size(*(half := tuple(side // 2 for side in levels[0]))):
            levels.insert(0, half)
        return levels

    @functools.cached_property
    def _levels(self) -> list[tuple[int, int]]:
        return self._levels_of(self.settings)

    @functools.cached_property
    def abilities(self) -> Sequence[str]:
        return ["generate"] if self._overrides("generator") else ["generate", "style"]

    @property
    def conditional(self) -> bool:
        return self.settings.conditional

    def stage(self, progress: float) -> int:
        """The level in training. The run's first level gets half of the steps, and later levels share the rest."""
        last = len(self._levels) - 1
        first = min(last, sum(min(level) < self.settings.grow_from for level in self._levels))
        return first if progress < 0.5 else min(last, first + 1 + int((2 * progress - 1) * (last - first)))

    def build(self) -> None:
        super().build()
        for level in range(1, len(self._levels)):
            self.networks[self._judge(level)] = self._discriminator_of(level)
        judges = list(map(self._judge, range(len(self._levels))))
        self.optimizers["discriminator"] = Optimizer(self.optimizers["discriminator"].optimizer, judges)

    def phases(self, stage: int) -> Sequence[Phase]:
        def at_level(losses: Callable[[Batch], dict[str, Any]], batch: Batch) -> dict[str, Any]:
            self._traced_level, factor = stage, 2 ** (len(self._levels) - 1 - stage)
            size = ops.full(batch.labels.shape, min(self._levels[stage]), "float32")
            shrunk = dataclasses.replace(batch, domains=(shrink(batch.images, factor),))
            return losses(shrunk) | {nn.Metric("size"): size}

        phases = super().phases(stage)
        if len(self._levels) == 1:
            return phases
        return [dataclasses.replace(phase, losses=functools.partial(at_level, phase.losses)) for phase in phases]

    # The generator. Its layers are created on first use, and shared by all the methods that generate images.

    @functools.cached_property
    def _layers(self) -> dict[str, keras.Layer]:
        return {}

    def _layer(self, name: str, kind: Callable[..., keras.Layer], *arguments: Any, **options: Any) -> keras.Layer:
        if name not in self._layers:
            self._layers[name] = kind(*arguments, name=name, **options)
        return self._layers[name]

    @property
    def _style_count(self) -> int:
        """The number of styles: one for the first feature maps, of 4 to 7 pixels, and one for each upsampling."""
        return min(self.settings.height_and_width).bit_length() - 2

    def _style(self, z: Any, labels: Any) -> Any:
        if not self.conditional:
            return z
        embedding = self._layer("embedding", nn.Dense, self.settings.latent_size, bias=False, stddev=0.5)
        return ops.add(z, embedding(nn.one_hot(labels, self.classes)))

    def _draw(self, styles: Sequence[Any], level: int) -> Any:
        s, layer, first = self.settings, self._layer, self._style_count - len(self._levels)
        rows, columns = (side >> (self._style_count - 1) for side in s.height_and_width)
        widths = [2 * max(1, int(s.width * factor)) for factor in _WIDTHS]  # the gated linear unit halves the channels
        is_batch = s.g_norm == "batch"
        x = layer("project", nn.Dense, rows * columns * widths[0], bias=not is_batch, stddev=0.02)(styles[0])
        x = layer("reshape", layers.Reshape, [rows, columns, -1])(x)
        x, image = gated(layer("project_norm", nn.BatchNorm)(x) if is_batch else x * inverse_rms(x)), None
        for index in range(1, first + level + 1):
            name, width = f"up{index}", widths[index]
            x = layer(name, nn.UpConv, width, bias=not is_batch, stddev=0.02)(x)
            x = layer(f"{name}_noise", nn.Noise)(x) if index > first else x
            # A gain and shift a channel, computed from z, let the latent set global colour directly.
            steering = (layer(f"{name}_{role}", nn.Dense, width, bias=False, stddev=0.03) for role in ("gain", "shift"))
            x = layer(f"{name}_norm", nn.BatchNorm)(x) if is_batch else x
            gain, shift = (dense(styles[index]) for dense in steering)
            if is_batch:
                x = gated(nn.modulate(x, gain, shift))
            else:  # the norm is folded into the gain, which saves a pass over the feature maps
                x = gated(x * (inverse_rms(x) * (1 + gain)[:, None, None]) + shift[:, None, None])
            if index == first:
                image = layer("to_image", nn.Conv, s.channels, 3, stddev=0.02)(x)
            elif index > first:  # the detail layer starts at zero, so a new level at first adds nothing
                detail = layer(f"{name}_detail", nn.Conv, s.channels, 3, stddev=0.0)(x)
                image = layer(f"{name}_below", nn.BlurUpsample)(image) + detail
        return layer("tanh", layers.Activation, "tanh", dtype="float32")(image)

    def generator(self) -> keras.Model:
        z, labels = keras.Input([self.settings.latent_size], name="z"), keras.Input([], dtype="int32", name="labels")
        images = self._draw([self._style(z, labels)] * self._style_count, len(self._levels) - 1)
        return keras.Model([z, labels] if self.conditional else z, images, name="generator")

    def generate_for_training(self, z: Any, labels: Any) -> Any:
        if self._traced_level in (-1, len(self._levels) - 1):
            return super().generate_for_training(z, labels)
        return self._draw([self._style(z, labels)] * self._style_count, self._traced_level)

    def generate(self, z: Any, labels: Any) -> Any:
        if self.stage(self.progress) == len(self._levels) - 1:
            return super().generate(z, labels)
        return self._at_full_size([self._style(z, labels)] * self._style_count)

    def to_styles(self, z: Any, labels: Any, truncation: float) -> Any:
        return ops.repeat(self._style(z * truncation, labels)[:, None], self._style_count, axis=1)

    def from_styles(self, styles: Any) -> Any:
        return self._at_full_size(ops.unstack(styles, axis=1))

    def _at_full_size(self, styles: Sequence[Any]) -> Any:
        """Generate at the level that training has reached, and enlarge to the full size."""
        images = self._draw(styles, level := self.stage(self.progress))
        factor = 2 ** (len(self._levels) - 1 - level)
        return images if factor == 1 else ops.repeat(ops.repeat(images, factor, axis=1), factor, axis=2)

    # The discriminators.

    @functools.cached_property
    def frozen_networks(self) -> dict[str, keras.Layer]:
        return {"backbone": nn.ProjectedFeatures(self.settings.backbone, heads.STAGES, heads.FEATURES)}

    def _judge(self, level: int) -> str:
        return f"discriminator{level + 1 if level else ''}"

    def _seen(self, level: int) -> tuple[int, int]:
        """The height and width of the images or crops that this level's discriminator sees."""
        most = self.settings.d_size
        return (most, most) if level and min(self._levels[level]) > most else self._levels[level]

    def _discriminator_of(self, level: int) -> keras.Model:
        classes = self.classes if self.conditional else 0
        return heads.discriminator(self._judge(level), self._seen(level), self.settings, classes, not self.penalised)

    def discriminator(self) -> keras.Model:
        return self._discriminator_of(0)

    def discriminator_inputs(self, images: Any) -> list[Any]:
        return heads.inputs_of(images, self.frozen_networks["backbone"])

    def critic(self, images: Any, condition: Any) -> Any:
        """The logits of the discriminators of all levels up to the images' size, concatenated."""
        top = [height for height, _ in self._levels].index(images.shape[1]) if len(self._levels) > 1 else 0
        logits = []
        for level in range(top, 0, -1):
            inputs = self.discriminator_inputs(Augmentation(self)(nn.random_crop(images, self._seen(level))))
            found = self.networks[self._judge(level)]([inputs, condition] if self.conditional else inputs)
            logits.append(ops.cast(found, "float32"))
            images = shrink(images, 2)
        base = super().critic(images, condition)
        return ops.concatenate([base, *logits], axis=1) if logits else base

    def discriminator_networks(self) -> Sequence[keras.Layer]:
        """The heads of the first level's discriminator, except any that has only its logit layer."""
        found = [layer for layer in self.networks["discriminator"].layers if isinstance(layer, keras.Model)]
        return [head for head in found if any(isinstance(layer, nn.Conv) for layer in head.layers)]


def inverse_rms(x: Any) -> Any:
    """1 / RMS of each sample's feature maps, as [samples, 1, 1, 1]."""
    wide = ops.cast(x, "float32")
    return ops.cast(ops.rsqrt(ops.mean(wide * wide, axis=(1, 2, 3), keepdims=True) + 1e-6), x.dtype)


def gated(x: Any) -> Any:
    values, gates = ops.split(x, 2, axis=-1)
    return values * ops.sigmoid(gates)


def shrink(images: Any, factor: int) -> Any:
    return images if factor == 1 else ops.average_pool(images, factor, factor)
