"""DCGAN (Radford, Metz and Chintala, 2015): transposed convolutions from z to an image, strided ones back."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import keras
from keras import layers

from gan_dist import AdversarialModel, AdversarialSettings, UsageError, nn, setting


@dataclass(frozen=True, kw_only=True)
class Settings(AdversarialSettings):
    width: int = setting(32, least=1, most=65536, inherit="always")
    """Channels at the finest level."""
    depth: int | None = setting(None, least=1, most=8, inherit="same-size")
    """How many times the networks halve the image. Default: until it is 3 or 4 pixels wide."""
    multiplier: float = setting(2.0, least=1, most=1e6, inherit="always")
    """Each coarser level is this many times as wide, up to 16 times --width."""
    kernel: int = setting(4, least=2, most=63, inherit="always")
    """The side of the convolutions."""
    design: Literal["radford", "mnist", "celeba"] = setting("radford", inherit="always")
    """The order of the layers: that of the preset of this name."""
    upsampling: Literal["transposed", "resize"] | None = setting(None, inherit="always", before="transposed")
    """How G doubles its maps. resize repeats pixels and then convolves by 3x3, which leaves no checkerboard.
    Default: resize above 32 pixels, and transposed up to there and in the papers' presets."""


class DCGAN(AdversarialModel):
    Settings = Settings
    abilities = ("generate",)
    image_sizes = range(16, 257)
    presets = {
        "default": dict(steps=4000, batch_size=64, latent_size=64),
        "mnist": dict(design="mnist", image_size=28, channels=1, width=64, depth=2, kernel=5)
        | dict(epochs=30, batch_size=256, group_size=32, lr_g=1e-4, lr_d=1e-4, beta1=0.9),
        "celeba": dict(design="celeba", image_size=80, channels=3, width=128, depth=4, multiplier=1, latent_size=128)
        | dict(epochs=100, batch_size=128, group_size=16, lr_g=2e-4, lr_d=2e-4, updates="alternating", crop="128"),
        "radford": dict(image_size=64, channels=3, width=64)
        | dict(epochs=25, batch_size=128, group_size=32, lr_g=2e-4, lr_d=2e-4, updates="alternating"),
    }

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        return height in cls.image_sizes and width in cls.image_sizes

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        shorter, size = sorted(settings.height_and_width)
        deepest, rate = math.ceil(math.log2(shorter)), 1.5e-3 * min(1, 32 / size)
        s = settings.with_defaults(depth=deepest - 2, lr_g=rate, lr_d=2 * rate)
        s = s.with_defaults(upsampling="resize" if size > 32 and s.preset == "default" else "transposed")
        if not 1 <= s.depth <= deepest:
            raise UsageError(f"--depth {s.depth} cannot reach --image-size {s.image_size}. Give 1 to {deepest}.")
        if s.design == "mnist" and s.group_size < 2:
            raise UsageError(
                "This design normalises a dense layer over each group, so it needs --group-size 2 or more."
            )
        return super().complete(s, classes)

    def width(self, level: int) -> int:
        """Level 0 is half the image's size, level 1 a quarter, and so on."""
        return round(self.settings.width * min(16, self.settings.multiplier**level))

    def generator(self) -> keras.Model:
        s = self.settings
        rows, columns = (math.ceil(side / 2**s.depth) for side in s.height_and_width)
        options = dict(bias=s.design == "celeba", stddev=0.02 if s.design == "radford" else None)

        def activate(x: Any, name: str) -> Any:
            norm = nn.BatchNorm(name=f"{name}_norm")
            if s.design == "celeba":
                return norm(layers.LeakyReLU(0.2, name=f"{name}_relu")(x))
            if s.design == "mnist":
                return layers.LeakyReLU(0.3, name=f"{name}_relu")(norm(x))
            return layers.ReLU(name=f"{name}_relu")(norm(x))

        def double(x: Any, width: int, name: str) -> Any:
            if s.upsampling == "resize":
                return nn.UpConv(width, name=name, **options)(x)
            return nn.ConvTranspose(width, s.kernel, 2, name=name, **options)(x)

        z = keras.Input([s.latent_size], name="z")
        first = self.width(s.depth if s.design == "mnist" else s.depth - 1)
        if s.design == "celeba":
            x = layers.Reshape([1, 1, -1], name="reshape")(z)
            x = nn.ConvTranspose(first, max(rows, columns), padding="valid", bias=False, name="project")(x)
        else:
            x = nn.Dense(rows * columns * first, name="project", **options)(z)
            if s.design == "mnist":
                x = layers.Reshape([rows, columns, first], name="reshape")(activate(x, "project"))
                x = activate(nn.ConvTranspose(self.width(s.depth - 1), s.kernel, name="mix", **options)(x), "mix")
            else:
                x = activate(layers.Reshape([rows, columns, first], name="reshape")(x), "project")
        for level in reversed(range(s.depth - 1)):
            x = activate(double(x, self.width(level), f"up{level}"), f"up{level}")
        x = double(x, s.channels, "to_image")
        if any(excesses := [have - want for have, want in zip(x.shape[1:3], s.height_and_width, strict=True)]):
            x = layers.Cropping2D([(excess // 2, excess - excess // 2) for excess in excesses], name="crop")(x)
        return keras.Model(z, layers.Activation("tanh", dtype="float32", name="tanh")(x), name="generator")

    def discriminator(self) -> keras.Model:
        s = self.settings
        slope, dropout = {"radford": (0.2, 0.0), "mnist": (0.3, 0.3), "celeba": (0.2, 0.4)}[s.design]
        kernels = [5] + [3] * s.depth if s.design == "celeba" else [s.kernel] * s.depth
        options = dict(spectral_norm=s.spectral_norm, stddev=0.02 if s.design == "radford" else None)
        x = images = keras.Input(self.data_spec.shape, name="images")
        for level, kernel in enumerate(kernels):
            x = nn.Conv(self.width(level), kernel, 2, bias=s.design != "radford", name=f"down{level}", **options)(x)
            if s.design == "radford" and level > 0 and not self.penalised:
                x = nn.BatchNorm(name=f"down{level}_norm")(x)
            x = layers.LeakyReLU(slope, name=f"down{level}_relu")(x)
            if dropout:
                x = nn.Dropout(dropout, name=f"down{level}_dropout")(x)
        logit = nn.Dense(1, name="logit", dtype="float32", **options)(layers.Flatten(name="flatten")(x))
        return keras.Model(images, logit, name="discriminator")
