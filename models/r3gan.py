"""R3GAN (Huang, Gokaslan, Kuleshov and Tompkin, 2024): a relativistic loss with R1 and R2, on ResNets without norms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
from keras import layers, ops

from gan_dist import AdversarialModel, AdversarialSettings, Phase, UsageError, nn, setting
from gan_dist.models._sizes import doubles_from_four

_GROUP_WIDTH = 16


@dataclass(frozen=True, kw_only=True)
class Settings(AdversarialSettings):
    base: int = setting(None, least=1, most=2**20, inherit="always")
    """Maps of r pixels have base / r channels. Default: 24576, or less on CPUs."""
    most_width: int = setting(None, least=1, most=65536, inherit="always")
    """The most channels at any size. Default: 768, or less on CPUs."""
    blocks: int = setting(None, least=1, most=100, inherit="always")
    """Residual blocks at each size. Default: 2, or 1 on CPUs."""
    r1: float = setting(None, least=0, most=1e30)
    """Gamma of the R1 penalty at the start. Default: by the image size."""
    r2: float = setting(None, least=0, most=1e30)
    """Gamma of the R2 penalty at the start. Default: as --r1."""
    ramp_images: int = setting(None, least=1, most=10**15)
    """The cosine ramp's length in images: learning rates and gammas fall, and --beta2, --ema-half-life and --ada-p are
    reached from --first-beta2, 0 and 0. Default: the run, up to 20 million, or 120,000 on CPUs."""
    final_lr: float = setting(0.25, least=0, most=1e6)
    """The learning rates end at this factor."""
    final_gamma: float = setting(0.1, least=0, most=1e6)
    """The gammas end at this factor."""
    first_beta2: float = setting(0.9, least=0, most=0.999999)
    """Adam's beta2 at the start."""
    conditional: bool = setting(None)
    """Draw by class. Default: whenever the data has labels."""


class R3GAN(AdversarialModel):
    settings: Settings
    Settings = Settings
    abilities = ("generate",)
    image_sizes = tuple(2**level for level in range(3, 11))
    _shared = dict(loss="rpgan", latent_size=64, beta1=0.0, beta2=0.99, updates="alternating", group_size=4)
    _paper = _shared | dict(channels=3, base=24576, most_width=768, blocks=2, lr_g=2e-4, lr_d=2e-4, flip=True)
    _paper |= dict(ramp_images=20_000_000, augment=("ada",), ada_color=0.5, ada_cutout=True)
    _ffhq = _paper | dict(steps=100_000_000 // 256, batch_size=256, ema_half_life=500_000, ada_p=0.3)
    presets = {
        "default": _shared | dict(steps=20_000, batch_size=16, ema_half_life=5000),
        "cifar": _paper
        | dict(image_size=32, r1=0.05, steps=250_000_000 // 512, batch_size=512, ema_half_life=5_000_000, ada_p=0.55),
        "ffhq64": _ffhq | dict(image_size=64, r1=2),
        "ffhq256": _ffhq | dict(image_size=256, r1=150),
    }

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        return doubles_from_four(height, width, cls.image_sizes)

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        s: Settings = settings.with_defaults(conditional=classes > 1)
        if s.conditional and classes < 2:
            raise UsageError("--conditional needs labels. Put each class in a subfolder.")
        pixels = math.prod(s.height_and_width)
        if s.device == "cpu" and (s.most_width or 0) <= 64:  # small networks, and learning rates for a short run
            s = s.with_defaults(most_width=64, base=max(256, 8 * min(s.height_and_width)), blocks=1)
            s = s.with_defaults(lr_g=2e-3, lr_d=4e-3, r1=pixels / 50, ramp_images=120_000)
        gamma = 2 * (pixels / 64**2) ** 1.5  # the published 2 at 64 pixels, and near the published 150 at 256
        ramp = min(20_000_000, s.batch_size * (s.steps or 20_000_000))
        s = s.with_defaults(most_width=768, base=24576, blocks=2, r1=gamma, ramp_images=ramp)
        return super().complete(s.with_defaults(r2=s.r1), classes)

    def scheduled_values(self, progress: float, images: int) -> dict[str, float]:
        s = self.settings
        done = (1 - math.cos(math.pi * min(1, images / s.ramp_images))) / 2
        ends = {name: (gamma, gamma * s.final_gamma) for name, gamma in (("r1", s.r1), ("r2", s.r2)) if gamma}
        for name, rate in (("generator", s.lr_g), ("discriminator", s.lr_d)):
            ends |= {f"{name}/learning_rate": (rate, rate * s.final_lr), f"{name}/beta_2": (s.first_beta2, s.beta2)}
        rising = {"ema_half_life": s.ema_half_life, "ada_p": s.ada_p if "ada" in s.augment else None}
        ends |= {name: (0, end) for name, end in rising.items() if end}
        if s.init_from and s.ema_half_life:  # a ramp from 0 would forget the source's average in the first step
            ends["ema_half_life"] = (s.ema_half_life, s.ema_half_life)
        return {name: first + (last - first) * done for name, (first, last) in ends.items()}

    def phases(self, stage: int) -> Sequence[Phase]:
        """G's relativistic loss reads real images too, and gets others than D has just been trained on."""
        return [replace(phase, own_batch=list(phase.trains) == ["g"]) for phase in super().phases(stage)]

    def build(self) -> None:
        super().build()
        for spec in self.optimizers.values():
            spec.optimizer.epsilon = 1e-8

    @property
    def conditional(self) -> bool:
        return self.settings.conditional

    def generator(self) -> keras.Model:
        s, widths = self.settings, self._widths
        z, labels = keras.Input([s.latent_size], name="z"), keras.Input([], dtype="int32", name="labels")
        x = z
        if s.conditional:
            x = layers.Concatenate()([z, _dense(nn.one_hot(labels, self.classes), 64, "embedding")])
        corner = [side >> (len(widths) - 1) for side in s.height_and_width]
        x = nn.Constant((*corner, widths[0]), name="basis")(x) * _dense(x, widths[0], "project")[:, None, None]
        for level, width in enumerate(widths):
            if level:
                x = nn.BlurUpsample()(x if x.shape[-1] == width else _conv(x, width, f"up{level}"))
            x = self._blocks(x, level)
        images = layers.Identity(dtype="float32")(_conv(x, s.channels, "to_image"))
        return keras.Model([z, labels] if s.conditional else z, images, name="generator")

    def discriminator(self) -> keras.Model:
        s, widths = self.settings, self._widths
        images, labels = keras.Input(self.data_spec.shape, name="images"), keras.Input([], dtype="int32", name="labels")
        x = _conv(images, widths[-1], "from_image")
        for level in reversed(range(1, len(widths))):
            x = nn.BlurDownsample()(self._blocks(x, level))
            x = x if x.shape[-1] == widths[level - 1] else _conv(x, widths[level - 1], f"down{level}")
        x = self._blocks(x, 0)
        basis = nn.Constant(x.shape[1:], stddev=math.prod(x.shape[1:3]) ** -0.5, name="basis")(x)
        x = ops.sum(x * basis, axis=(1, 2))  # a depthwise convolution as large as the feature maps
        if not s.conditional:
            return keras.Model(images, _dense(x, 1, "logit", dtype="float32"), name="discriminator")
        wanted = _dense(nn.one_hot(labels, self.classes), widths[0], "embedding", widths[0] ** -0.5, dtype="float32")
        logit = ops.sum(_dense(x, widths[0], "logit", dtype="float32") * wanted, axis=1, keepdims=True)
        return keras.Model([images, labels], logit, name="discriminator")

    def generate(self, z: Any, labels: Any) -> Any:
        return ops.clip(super().generate(z, labels), -1, 1)

    @property
    def _widths(self) -> list[int]:
        """The channels at each resolution, from 4 pixels up."""
        s = self.settings
        return [max(1, min(s.most_width, s.base >> level)) for level in range(2, min(s.height_and_width).bit_length())]

    def _blocks(self, x: Any, level: int) -> Any:
        """Inverted bottlenecks, with Fixup's initialisation in place of normalisation."""
        width, gain = x.shape[-1], math.sqrt(2 / 1.04) * (self.settings.blocks * len(self._widths)) ** -0.25
        groups = 2 * width // math.gcd(2 * width, _GROUP_WIDTH)
        for name in (f"level{level}_block{index}" for index in range(self.settings.blocks)):
            y = ops.leaky_relu(_conv(x, 2 * width, f"{name}_widen", gain, bias=True), 0.2)
            y = ops.leaky_relu(_conv(y, 2 * width, f"{name}_mix", gain, 3, groups, bias=True), 0.2)
            x = x + _conv(y, width, f"{name}_narrow", gain=0)
        return x


def _conv(x: Any, filters: int, name: str, gain: float = 1, size: int = 1, groups: int = 1, bias: bool = False) -> Any:
    stddev = gain / math.sqrt(size**2 * x.shape[-1] / groups)
    return nn.Conv(filters, size, groups=groups, bias=bias, stddev=stddev, name=name)(x)


def _dense(x: Any, units: int, name: str, gain: float = 1, **options: Any) -> Any:
    return nn.Dense(units, bias=False, stddev=gain / math.sqrt(x.shape[-1]), name=name, **options)(x)
