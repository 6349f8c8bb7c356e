"""Projected GAN (Sauer, Chitta, Müller and Geiger, 2021): small discriminators on the features of a frozen ResNet.

G is a narrow FastGAN whose blocks z steers. Its layers are numbered from the coarsest, so they keep their role when a
run is fine-tuned at another size.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
from keras import layers, ops

from gan_dist import AdversarialModel, AdversarialSettings, UsageError, nn, setting

_FEATURES, _STAGES = 64, 3
_THUMBNAIL = 16


@dataclass(frozen=True, kw_only=True)
class Settings(AdversarialSettings):
    backbone: str = setting("timm/resnet18.a1_in1k", adjustable=True, inherit="always")
    """The frozen ResNet: its name on Hugging Face, perhaps with @REVISION, or its .safetensors file."""
    width: int = setting(16, least=1, most=65536, inherit="always")
    """G's channels at 64 pixels and above. Coarser maps have 2, 4, 4 and 8 times as many."""
    d_width: int = setting(64, least=1, most=65536, inherit="always")
    """Channels in the discriminators."""
    conditional: bool = setting(None)
    """Draw by class. Default: whenever the data has labels."""


class ProjectedGAN(AdversarialModel):
    settings: Settings
    Settings = Settings
    abilities = ("generate",)
    image_sizes = (32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
    presets = {
        "default": dict(steps=10_000, batch_size=16, group_size=16, latent_size=64)
        | dict(flip=True, augment=("color", "translation"))
        | dict(loss="hinge", spectral_norm=True, lr_g=2e-3, lr_d=2e-3, beta1=0.0, beta2=0.99)
    }

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        shorter, longer = sorted((height, width))
        step = max(16, 2 ** (shorter.bit_length() - 3))
        return shorter in cls.image_sizes and longer in range(shorter, 4 * shorter + 1, step) and not longer % step

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        s: Settings = settings.with_defaults(conditional=classes > 1)
        if s.conditional and classes < 2:
            raise UsageError("--conditional needs labels. Put each class in a subfolder.")
        if (file := Path(s.backbone).expanduser()).is_file():
            s = dataclasses.replace(s, backbone=str(file.absolute()))
        return super().complete(s, classes)

    @property
    def conditional(self) -> bool:
        return self.settings.conditional

    def embedded(self, labels: Any, size: int, name: str, stddev: float) -> Any:
        return nn.Dense(size, bias=False, stddev=stddev, name=name)(nn.one_hot(labels, self.classes))

    def generator(self) -> keras.Model:
        s = self.settings
        z, labels = keras.Input([s.latent_size], name="z"), keras.Input([], dtype="int32", name="labels")
        style = z + self.embedded(labels, s.latent_size, "embedding", 0.5) if self.conditional else z
        doublings = min(s.height_and_width).bit_length() - 3  # from maps of 4 to 7 pixels
        rows, columns = (side >> doublings for side in s.height_and_width)
        widths = [2 * s.width * factor for factor in (8, 4, 4, 2, 1, 1, 1)]  # the gate takes half

        def gated(x: Any) -> Any:
            values, gates = ops.split(x, 2, axis=-1)
            return values * ops.sigmoid(gates)

        x = nn.Dense(rows * columns * widths[0], bias=False, name="project")(style)
        x = gated(nn.BatchNorm(name="project_norm")(layers.Reshape([rows, columns, -1], name="reshape")(x)))
        for level in range(1, doublings + 1):
            name, width = f"up{level}", widths[level]
            x = nn.BatchNorm(name=f"{name}_norm")(nn.UpConv(width, bias=False, name=name)(x))
            # One gain and shift for a whole picture is the short way to its colours.
            steering = (nn.Dense(width, bias=False, stddev=0.03, name=f"{name}_{role}") for role in ("gain", "shift"))
            x = gated(nn.modulate(x, *(dense(style) for dense in steering)))
        images = layers.Activation("tanh", dtype="float32", name="tanh")(nn.Conv(s.channels, 3, name="to_image")(x))
        return keras.Model([z, labels] if self.conditional else z, images, name="generator")

    @functools.cached_property
    def frozen_networks(self) -> dict[str, keras.Layer]:
        return {"backbone": nn.ProjectedFeatures(self.settings.backbone, _STAGES, _FEATURES)}

    @property
    def zoom(self) -> int:
        """Below 64 pixels, the ResNet's coarsest map would be too small to judge."""
        return 2 if min(self.settings.height_and_width) < 64 else 1

    @property
    def shrinking(self) -> int:
        return min(self.settings.height_and_width) // _THUMBNAIL

    def discriminator_inputs(self, images: Any) -> list[Any]:
        """The features, and a thumbnail, since they say little about colour."""
        seen = images if self.zoom == 1 else ops.repeat(ops.repeat(images, 2, axis=1), 2, axis=2)
        thumbnail = ops.average_pool(images, self.shrinking)
        return [*self.frozen_networks["backbone"](seen), thumbnail]

    def discriminator(self) -> keras.Model:
        s, compute_type = self.settings, keras.config.dtype_policy().compute_dtype
        shapes = [[side * self.zoom >> (2 + stage) for side in s.height_and_width] for stage in range(_STAGES)]
        features = [keras.Input([*shape, _FEATURES], dtype=compute_type) for shape in shapes]
        thumbnail = keras.Input([*(side // self.shrinking for side in s.height_and_width), s.channels])
        labels = keras.Input([], dtype="int32")
        logits = []

        def add_head(name: str, maps: Any, head: keras.Model) -> None:
            logit, summary = head(maps)
            if self.conditional:
                embedded = self.embedded(labels, summary.shape[-1], f"{name}_embedding", 0.02)
                logit += ops.sum(summary * embedded, axis=1, keepdims=True)
            logits.append(logit)

        for stage, maps in enumerate(features):
            add_head(
                f"shapes{stage}", maps, self.shape_head(f"shapes{stage}", maps, s.d_width, norm=not self.penalised)
            )
            add_head(f"textures{stage}", maps, self.texture_head(f"textures{stage}", maps))
        add_head("colours", thumbnail, self.shape_head("colours", thumbnail, max(1, s.d_width // 2), norm=False))
        inputs = [*features, thumbnail]
        outputs = ops.concatenate(logits, axis=1)
        return keras.Model([inputs, labels] if self.conditional else inputs, outputs, name="discriminator")

    def shape_head(self, name: str, like: Any, width: int, norm: bool) -> keras.Model:
        """Halves its maps until they are 4 to 7 pixels wide, and judges them whole."""
        options = dict(spectral_norm=self.settings.spectral_norm)
        x = maps = keras.Input(like.shape[1:], dtype=like.dtype)
        for level in range(min(like.shape[1:3]).bit_length() - 3):
            x = nn.Conv(width, 4, 2, bias=not norm, name=f"down{level}", **options)(x)
            x = ops.leaky_relu(nn.BatchNorm(name=f"down{level}_norm")(x) if norm else x, 0.2)
        logit = nn.Dense(1, name="logit", **options)(layers.Flatten(name="flatten")(x))
        return keras.Model(maps, [logit, ops.mean(x, axis=(1, 2))], name=name)

    def texture_head(self, name: str, like: Any) -> keras.Model:
        """Batch norm hides what a whole group has in common, such as a tint. This head has none."""
        maps = keras.Input(like.shape[1:], dtype=like.dtype)
        summary = ops.mean(ops.leaky_relu(nn.Conv(self.settings.d_width, 1, name="mix")(maps), 0.2), axis=(1, 2))
        return keras.Model(maps, [nn.Dense(1, name="logit")(summary), summary], name=name)

    def discriminator_networks(self) -> Sequence[keras.Layer]:
        """The heads that have more than their logit."""
        heads = [layer for layer in self.networks["discriminator"].layers if isinstance(layer, keras.Model)]
        return [head for head in heads if any(isinstance(layer, nn.Conv) for layer in head.layers)]
