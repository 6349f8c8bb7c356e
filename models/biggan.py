"""BigGAN (Brock, Donahue and Simonyan, 2018): residual networks with spectral norm, attention and classes."""

import math
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers, ops

from gan_dist import AdversarialModel, AdversarialSettings, UsageError, nn, setting
from gan_dist.models._sizes import doubles_from_four


@dataclass(frozen=True, kw_only=True)
class Settings(AdversarialSettings):
    width: int = setting(16, least=1, most=65536, inherit="always")
    """Channels at the finest level. They double at each coarser one, up to --most-width."""
    most_width: int = setting(None, least=1, most=65536, inherit="always")
    """The most channels at any level. Default: 4 times --width at 32 pixels, and more with the size, up to 16 times."""
    attention: int = setting(None, least=0, most=256, inherit="same-size")
    """The size of the maps on which self-attention works; 0 is none. Default: a quarter of the image, at most 64."""
    embedding: int = setting(32, least=1, most=65536, inherit="always")
    """The length of the class embedding that G's blocks share."""
    conditional: bool = setting(None)
    """Draw by class. Default: whenever the data has labels."""


class BigGAN(AdversarialModel):
    settings: Settings
    Settings = Settings
    abilities = ("generate",)
    image_sizes = (32, 64, 128, 256, 512)
    latent_limit = 2.0
    _shared = dict(loss="hinge", latent_size=128, spectral_norm=True, beta1=0.0, beta2=0.9)
    _published = _shared | dict(embedding=128, n_critic=2, ema_decay=0.9999)
    presets = {
        "default": _shared | dict(steps=10_000, batch_size=32, lr_g=5e-4, lr_d=2e-3),
        "small-batch": _published | dict(width=64, steps=100_000, batch_size=64, lr_g=1e-4, lr_d=4e-4),
        "paper": _published | dict(width=96, steps=150_000, batch_size=2048, lr_g=5e-5, lr_d=2e-4),
    }

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        return doubles_from_four(height, width, cls.image_sizes)

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        s: Settings = settings
        size = min(s.height_and_width)
        s = s.with_defaults(
            conditional=classes > 1, attention=min(64, size // 4), most_width=s.width * min(16, size // 8)
        )
        if s.conditional and classes < 2:
            raise UsageError(
                "--conditional needs labels. Put each class in a subfolder, or add labels to the array file."
            )
        if s.attention not in (places := [0, *(2**level for level in range(3, int(math.log2(size))))]):
            raise UsageError(f"At {size} pixels, --attention can be {', '.join(map(str, places))}, not {s.attention}.")
        if s.latent_size < (parts := int(math.log2(size))):
            raise UsageError(f"--latent-size needs a part for each block, so give {parts} or more.")
        return super().complete(s, classes)

    @property
    def conditional(self) -> bool:
        return self.settings.conditional

    def width(self, side: int) -> int:
        s = self.settings
        return min(s.most_width, s.width * min(s.height_and_width) // side)

    @property
    def sides(self) -> list[int]:
        return [2**level for level in range(3, int(math.log2(min(self.settings.height_and_width))) + 1)]

    def conv(self, x: Any, filters: int, size: int, name: str, bias: bool = True) -> Any:
        return nn.Conv(filters, size, bias=bias, spectral_norm=self.settings.spectral_norm, name=name)(x)

    def dense(self, x: Any, units: int, name: str, **options: Any) -> Any:
        return nn.Dense(units, spectral_norm=self.settings.spectral_norm, name=name, **options)(x)

    def attend(self, x: Any) -> Any:
        _, rows, columns, channels = x.shape
        if min(rows, columns) != self.settings.attention:
            return x

        def project(name: str, share: int, pooled: bool) -> Any:
            y = self.conv(x, max(1, channels // share), 1, f"attention_{name}", bias=False)
            y = layers.AveragePooling2D(2, name=f"attention_{name}_pool")(y) if pooled else y
            return layers.Reshape([-1, y.shape[-1]], name=f"attention_{name}_rows")(y)

        queries, keys, values = project("query", 8, False), project("key", 8, True), project("value", 2, True)
        y = ops.matmul(ops.softmax(ops.matmul(queries, ops.transpose(keys, [0, 2, 1]))), values)
        y = layers.Reshape([rows, columns, -1], name="attention_maps")(y)
        y = self.conv(y, channels, 1, "attention_out", bias=False)
        return x + nn.Gain(name="attention_gain")(y)

    def generator(self) -> keras.Model:
        s = self.settings
        z, labels = keras.Input([s.latent_size], name="z"), keras.Input([], dtype="int32", name="labels")
        # Hierarchical z: each block is conditioned on one chunk and the class. The last chunk makes the 4x4 maps.
        step = s.latent_size // (len(self.sides) + 1)
        parts = [z[:, index * step : (index + 1) * step] for index in range(len(self.sides))]
        if self.conditional:
            embedded = nn.Dense(s.embedding, bias=False, stddev=0.1, name="embedding")(nn.one_hot(labels, self.classes))
            parts = [layers.Concatenate(name=f"condition{index}")([part, embedded]) for index, part in enumerate(parts)]

        def activate(x: Any, condition: Any, name: str) -> Any:
            gain = self.dense(condition, x.shape[-1], f"{name}_gain", bias=False)
            shift = self.dense(condition, x.shape[-1], f"{name}_shift", bias=False)
            return ops.relu(nn.modulate(nn.BatchNorm(affine=False, name=f"{name}_norm")(x), gain, shift))

        rows, columns = (side >> len(self.sides) for side in s.height_and_width)
        x = self.dense(z[:, len(parts) * step :], rows * columns * self.width(4), "project")
        x = layers.Reshape([rows, columns, -1], name="reshape")(x)
        for side, condition in zip(self.sides, parts, strict=True):
            name, width = f"block{side}", self.width(side)
            y = self.conv(nn.Upsample(name=f"{name}_up")(activate(x, condition, f"{name}a")), width, 3, f"{name}a")
            y = self.conv(activate(y, condition, f"{name}b"), width, 3, f"{name}b")
            x = self.attend(y + nn.Upsample(name=f"{name}_skip_up")(self.conv(x, width, 1, f"{name}_skip")))
        x = self.conv(ops.relu(nn.BatchNorm(name="last_norm")(x)), s.channels, 3, "to_image")
        images = layers.Activation("tanh", dtype="float32", name="tanh")(x)
        return keras.Model([z, labels] if self.conditional else z, images, name="generator")

    def discriminator(self) -> keras.Model:
        x = images = keras.Input(self.data_spec.shape, name="images")
        labels = keras.Input([], dtype="int32", name="labels")
        for side in (*reversed(self.sides), 4):
            name, width = f"block{side}", self.width(side)
            y = self.conv(x if x is images else ops.relu(x), width, 3, f"{name}a")
            y = self.conv(ops.relu(y), width, 3, f"{name}b")
            if side > 4:
                x = layers.AveragePooling2D(2, name=f"{name}_down0")(x)
                y = layers.AveragePooling2D(2, name=f"{name}_down1")(y)
            x = self.attend(y + (x if x.shape[-1] == width and side == 4 else self.conv(x, width, 1, f"{name}_skip")))
        features = ops.sum(ops.cast(ops.relu(x), "float32"), axis=(1, 2))
        logit = self.dense(features, 1, "logit", dtype="float32")
        if not self.conditional:
            return keras.Model(images, logit, name="discriminator")
        one_hot = nn.one_hot(labels, self.classes)
        embedded = self.dense(one_hot, features.shape[-1], "embedding", bias=False, dtype="float32")
        projection = ops.sum(embedded * features, axis=1, keepdims=True)
        return keras.Model([images, labels], logit + projection, name="discriminator")
