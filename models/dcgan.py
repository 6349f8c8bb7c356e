"""DCGAN (Radford, Metz and Chintala, 2015): transposed convolutions in G, and strided convolutions in D."""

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
    depth: int = setting(None, least=1, most=8, inherit="same-size")
    """How many times the networks halve the image. Default: until it is 3 or 4 pixels wide."""
    multiplier: float = setting(2.0, least=1, most=1e6, inherit="always")
    """Each coarser level is this many times as wide, up to 16 times --width."""
    kernel: int = setting(4, least=2, most=63, inherit="always")
    """The side of the convolutions."""
    design: Literal["radford", "mnist", "celeba"] = setting("radford", inherit="always")
    """The order of the layers: that of the preset of this name."""
    upsampling: Literal["transposed", "resize"] = setting(None, inherit="always")
    """How G doubles its maps. resize repeats pixels and then convolves by 3x3, which leaves no checkerboard.
    Default: resize above 32 pixels, and transposed up to there."""


class DCGAN(AdversarialModel):
    settings: Settings
    Settings = Settings
    abilities = ("generate",)
    image_sizes = range(16, 257)
    presets = {
        "default": dict(steps=4000, batch_size=64, latent_size=64),
        "mnist": dict(design="mnist", upsampling="transposed", image_size=28, channels=1, width=64, depth=2, kernel=5)
        | dict(epochs=30, batch_size=256, group_size=32, lr_g=1e-4, lr_d=1e-4, beta1=0.9),
        "celeba": dict(design="celeba", upsampling="transposed", image_size=80, channels=3, width=128, depth=4)
        | dict(multiplier=1, latent_size=128, crop="128")
        | dict(epochs=100, batch_size=128, group_size=16, lr_g=2e-4, lr_d=2e-4, updates="alternating"),
        "radford": dict(upsampling="transposed", image_size=64, channels=3, width=64)
        | dict(epochs=25, batch_size=128, group_size=32, lr_g=2e-4, lr_d=2e-4, updates="alternating"),
    }

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        return height in cls.image_sizes and width in cls.image_sizes

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        s: Settings = settings
        shorter, size = sorted(s.height_and_width)
        deepest, rate = math.ceil(math.log2(shorter)), 1.5e-3 * min(1, 32 / size)
        s = s.with_defaults(depth=deepest - 2, lr_g=rate, lr_d=2 * rate)
        s = s.with_defaults(upsampling="resize" if size > 32 else "transposed")
        if not 1 <= s.depth <= deepest:
            raise UsageError(f"--depth {s.depth} cannot reach --image-size {s.image_size}. Give 1 to {deepest}.")
        if s.design == "mnist" and s.group_size < 2:
            raise UsageError(
                "This design normalises a dense layer over each group, so it needs --group-size 2 or more."
            )
        return super().complete(s, classes)

    def generator(self) -> keras.Model:
        designs = {"radford": self._radford_g, "mnist": self._mnist_g, "celeba": self._celeba_g}
        z = keras.Input([self.settings.latent_size], name="z")
        x = designs[self.settings.design](z)
        if any(excesses := [have - want for have, want in zip(x.shape[1:3], self.data_spec.shape, strict=False)]):
            x = layers.Cropping2D([(excess // 2, excess - excess // 2) for excess in excesses], name="crop")(x)
        return keras.Model(z, layers.Activation("tanh", dtype="float32", name="tanh")(x), name="generator")

    def discriminator(self) -> keras.Model:
        designs = {"radford": self._radford_d, "mnist": self._mnist_d, "celeba": self._celeba_d}
        images = keras.Input(self.data_spec.shape, name="images")
        return keras.Model(images, designs[self.settings.design](images), name="discriminator")

    # The paper: batch norm except in G's last layer and D's first, no biases, and weights initialised with stddev 0.02.

    def _radford_g(self, z: Any) -> Any:
        s, shape = self.settings, (*self._corner, self._width(self.settings.depth - 1))
        x = nn.Dense(math.prod(shape), bias=False, stddev=0.02, name="project")(z)
        x = nn.BatchNorm(name="project_norm")(layers.Reshape(shape, name="reshape")(x))
        for level in reversed(range(s.depth - 1)):
            x = self._double(layers.ReLU()(x), self._width(level), bias=False, stddev=0.02, name=f"up{level}")
            x = nn.BatchNorm(name=f"up{level}_norm")(x)
        return self._double(layers.ReLU()(x), s.channels, bias=False, stddev=0.02, name="to_image")

    def _radford_d(self, x: Any) -> Any:
        s = self.settings
        for level in range(s.depth):
            x = self._halve(x, level, s.kernel, bias=False, stddev=0.02)
            if level and not self.penalised:
                x = nn.BatchNorm(name=f"down{level}_norm")(x)
            x = layers.LeakyReLU(0.2)(x)
        return self._logit(x, stddev=0.02)

    # TensorFlow's tutorial: one more convolution at the coarsest size, and dropout in place of D's batch norm.

    def _mnist_g(self, z: Any) -> Any:
        s, shape = self.settings, (*self._corner, self._width(self.settings.depth))
        x = nn.BatchNorm(name="project_norm")(nn.Dense(math.prod(shape), bias=False, name="project")(z))
        x = layers.Reshape(shape, name="reshape")(layers.LeakyReLU(0.3)(x))
        x = nn.ConvTranspose(self._width(s.depth - 1), s.kernel, bias=False, name="mix")(x)
        x = layers.LeakyReLU(0.3)(nn.BatchNorm(name="mix_norm")(x))
        for level in reversed(range(s.depth - 1)):
            x = self._double(x, self._width(level), bias=False, name=f"up{level}")
            x = layers.LeakyReLU(0.3)(nn.BatchNorm(name=f"up{level}_norm")(x))
        return self._double(x, s.channels, bias=False, name="to_image")

    def _mnist_d(self, x: Any) -> Any:
        for level in range(self.settings.depth):
            x = layers.LeakyReLU(0.3)(self._halve(x, level, self.settings.kernel))
            x = nn.Dropout(0.3, name=f"down{level}_dropout")(x)
        return self._logit(x)

    # For CelebA: batch norm after the activation, and a discriminator that halves once more.

    def _celeba_g(self, z: Any) -> Any:
        s, x = self.settings, layers.Reshape([1, 1, -1], name="reshape")(z)
        x = nn.ConvTranspose(self._width(s.depth - 1), max(self._corner), 1, "valid", bias=False, name="project")(x)
        for level in reversed(range(s.depth - 1)):
            x = layers.LeakyReLU(0.2)(self._double(x, self._width(level), name=f"up{level}"))
            x = nn.BatchNorm(name=f"up{level}_norm")(x)
        return self._double(x, s.channels, name="to_image")

    def _celeba_d(self, x: Any) -> Any:
        for level in range(self.settings.depth + 1):
            x = layers.LeakyReLU(0.2)(self._halve(x, level, 3 if level else 5))
            x = nn.Dropout(0.4, name=f"down{level}_dropout")(x)
        return self._logit(x)

    @property
    def _corner(self) -> list[int]:
        """The height and width of the coarsest feature maps."""
        return [math.ceil(side / 2**self.settings.depth) for side in self.settings.height_and_width]

    def _width(self, level: int) -> int:
        """The channels at a level. Level 0 is half the image's size, level 1 a quarter, and so on."""
        return round(self.settings.width * min(16, self.settings.multiplier**level))

    def _double(self, x: Any, width: int, **options: Any) -> Any:
        if self.settings.upsampling == "resize":
            return nn.UpConv(width, **options)(x)
        return nn.ConvTranspose(width, self.settings.kernel, 2, **options)(x)

    def _halve(self, x: Any, level: int, kernel: int, **options: Any) -> Any:
        options |= dict(spectral_norm=self.settings.spectral_norm, name=f"down{level}")
        return nn.Conv(self._width(level), kernel, 2, **options)(x)

    def _logit(self, x: Any, **options: Any) -> Any:
        options |= dict(spectral_norm=self.settings.spectral_norm, dtype="float32", name="logit")
        return nn.Dense(1, **options)(layers.Flatten(name="flatten")(x))
