"""pix2pix (Isola, Zhu, Zhou and Efros, 2017): a U-Net that learns from pairs, by L1 and a conditional PatchGAN."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
from keras import layers, ops

from gan_dist import (
    Adversary,
    Augmentation,
    AugmentSettings,
    Batch,
    Model,
    Optimizer,
    PairedSettings,
    Phase,
    UsageError,
    nn,
    setting,
)
from gan_dist.models import _official


@dataclass(frozen=True, kw_only=True)
class Settings(PairedSettings, AugmentSettings):
    width: int = setting(None, least=1, most=65536, inherit="always")
    """Channels at the U-Net's finest level. Default: 64 from 256 pixels on, and 32 below."""
    depth: int = setting(None, least=2, most=11, inherit="same-size")
    """How many times the U-Net halves the image. Default: as its sides allow, up to 8, or 5 if it is small."""
    design: Literal["paper", "official-unet", "official-resnet"] = setting("paper", inherit="always")
    """paper: a U-Net whose batch norm always uses each image's own statistics.
    official-unet, official-resnet: the networks of pytorch-CycleGAN-and-pix2pix, tensor for tensor."""
    norm: Literal["instance", "batch", "none"] = setting("batch", inherit="always")
    """In the official designs: the normalisation of all networks."""
    blocks: int = setting(9, least=0, most=100, inherit="always")
    """In official-resnet: residual blocks in the generator."""
    d_width: int = setting(None, least=1, most=65536, inherit="always")
    """Channels at the discriminator's finest level. Default: as --width."""
    d_depth: int = setting(None, least=1, most=12, inherit="always")
    """How many times the discriminator halves the image. Default: 3, and fewer below 128 pixels."""
    lr: float = setting(None, least=0, most=1e30)
    """The learning rate for half of the run, after which it falls to 0. Default: 2e-4, more below 256 pixels."""
    beta1: float = setting(0.5, least=0, most=0.999999)
    """Adam's beta1."""
    l1_weight: float = setting(100.0, least=0, most=1e30)
    """The weight of the mean absolute error beside the adversarial loss."""
    dropout: float = setting(0.5, least=0, most=0.99, inherit="always")
    """The rate of dropout in the U-Net's decoder, or in a ResNet's blocks."""
    dropout_layers: int = setting(None, least=0, most=10)
    """How many of the U-Net's coarsest up-convolutions have dropout. Default: --depth less 5, and at least 1."""
    jitter: float = setting(1.0, least=1, most=4)
    """Pairs are enlarged by this factor, and then cropped at random."""


class Pix2Pix(Model):
    settings: Settings
    Settings = Settings
    abilities, directions = ("translate",), ("a2b",)
    domains = {"a": None, "b": None}
    paired = one_hot_input = True
    image_sizes = range(16, 2049, 8)
    presets = {
        "default": dict(steps=4000, batch_size=4, group_size=1, ema_half_life=400),
        "paper": dict(image_size=256, channels=3, input_channels=3, width=64, d_depth=3, lr=2e-4)
        | dict(epochs=200, batch_size=1, group_size=1, flip=True, jitter=286 / 256),
    }

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        return height in cls.image_sizes and width in cls.image_sizes

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        size, common = min(settings.height_and_width), math.gcd(*settings.height_and_width)
        halvings = (common & -common).bit_length() - 1
        width = settings.width or (64 if size >= 256 else 32)
        if settings.design == "official-unet":
            settings = _official.with_depth(settings)
        # With --init-from, the norm may be inherited from the source run.
        elif settings.design == "paper" and settings.norm != "batch" and not settings.init_from:
            raise UsageError("--norm needs --design official-unet or official-resnet.")
        s: Settings = settings.with_defaults(
            width=width,
            depth=min(halvings, 8 if size >= 256 or width >= 64 else 5),
            d_width=width,
            d_depth=3 if size >= 128 else 2,
            lr=2e-4 if size >= 256 else 1e-3,
        )
        if s.depth > halvings:
            raise UsageError(f"--image-size {s.image_size} can be halved {halvings} times. Give that --depth or less.")
        if size < (least := 3 * 2**s.d_depth):
            raise UsageError(f"A discriminator of --d-depth {s.d_depth} needs --image-size {least} or more.")
        return s.with_defaults(dropout_layers=max(1, s.depth - 5))

    @classmethod
    def stored_size(cls, settings: Any) -> int:
        return round(min(settings.height_and_width) * settings.jitter)

    @property
    def _input_channels(self) -> int:
        return self.shape_of(self.settings, "a")[2]

    def build(self) -> None:
        s = self.settings
        self.networks = {"generator": self.generator(), "discriminator": self.discriminator()}
        self.optimizers = {name: Optimizer(keras.optimizers.Adam(s.lr, s.beta1), [name]) for name in self.networks}
        self._augmentation = Augmentation(self)
        self._augmentation.build()
        self._adversary = Adversary(self, nn.Loss.named("gan"), self._augmentation)

    def generator(self) -> keras.Model:
        designs = {"paper": _unet, "official-unet": _official.unet, "official-resnet": _official.resnet}
        images = keras.Input([None, None, self._input_channels], name="images")
        return keras.Model(images, designs[self.settings.design](self.settings, images), name="generator")

    def discriminator(self) -> keras.Model:
        """A conditional PatchGAN: a logit for each patch of an input and an output, concatenated by channel."""
        s = self.settings
        pairs = keras.Input([*s.height_and_width, self._input_channels + s.channels], name="pairs")
        logits = (_patch_gan if s.design == "paper" else _official.patch_gan)(s, pairs)
        return keras.Model(pairs, layers.Identity(dtype="float32", name="float32")(logits), name="discriminator")

    def critic(self, images: Any, condition: Any) -> Any:
        """D's logits for outputs or targets, after augmentation. `condition` is the corresponding input images."""
        pairs = self._augmentation(ops.concatenate([condition, images], axis=-1), kept_channels=self._input_channels)
        return self.networks["discriminator"](pairs)

    def d_loss(self, forward: nn.ForwardPass) -> dict[str, Any]:
        return {"d": self._adversary.d_loss(forward) / 2}

    def g_loss(self, forward: nn.ForwardPass) -> dict[str, Any]:
        """The generator's adversarial loss. `losses` adds the L1 loss."""
        return {"g": self._adversary.g_loss(forward)}

    def phases(self, stage: int) -> Sequence[Phase]:
        return [Phase(self.losses, {"d": "discriminator", "g": "generator"})]

    def losses(self, batch: Batch) -> dict[str, Any]:
        pairs = nn.random_crop(ops.concatenate(batch.domains, axis=-1), self.settings.height_and_width)
        inputs, targets = pairs[..., : self._input_channels], pairs[..., self._input_channels :]
        forward = nn.ForwardPass(self.critic, targets, self.networks["generator"](inputs), inputs)
        l1 = ops.mean(abs(forward.fakes - targets), axis=(1, 2, 3))
        d = nn.summed("d", *self._adversary.d_terms(forward, self.d_loss))
        g = nn.summed("g", self.g_loss(forward), {"g": self.scheduled("l1_weight") * l1})
        return g | d | {"l1": l1}

    def rate(self, progress: float) -> float:
        return min(1.0, 2 * (1 - progress))

    def translate(self, images: Any, direction: str) -> Any:
        return self.networks["generator"](images)

    @property
    def tiling(self) -> tuple[int, int]:
        s = self.settings
        return (4, 16 + 8 * s.blocks) if s.design == "official-resnet" else (2**s.depth, 2 * 2**s.depth)


def _unet(s: Settings, x: Any) -> Any:
    skips = []
    for level in range(s.depth):
        x = nn.Conv(s.width * min(8, 2**level), 4, 2, bias=False, stddev=0.02, name=f"down{level}")(x)
        if 0 < level < s.depth - 1:
            x = nn.BatchNorm(running=False, name=f"down{level}_norm")(x)
        skips.append(x)
        x = ops.leaky_relu(x, 0.2)
    x = skips.pop()
    for level, skip in reversed(list(enumerate(skips))):
        x = nn.ConvTranspose(skip.shape[-1], 4, 2, bias=False, stddev=0.02, name=f"up{level}")(ops.relu(x))
        x = nn.BatchNorm(running=False, name=f"up{level}_norm")(x)
        if level in _official.dropout_levels(s):
            x = nn.Dropout(s.dropout, name=f"up{level}_dropout")(x)
        x = layers.Concatenate(name=f"up{level}_join")([x, skip])
    return _official.tanh(nn.ConvTranspose(s.channels, 4, 2, stddev=0.02, name="to_image")(ops.relu(x)))


def _patch_gan(s: Settings, x: Any) -> Any:
    for level in range(s.d_depth + 1):
        stride = 2 if level < s.d_depth else 1
        padding: Any = "same" if stride == 2 else 1
        width = s.d_width * min(8, 2**level)
        x = nn.Conv(width, 4, stride, padding, bias=not level, stddev=0.02, name=f"down{level}")(x)
        x = ops.leaky_relu(nn.BatchNorm(name=f"down{level}_norm")(x) if level else x, 0.2)
    return nn.Conv(1, 4, padding=1, stddev=0.02, name="logits")(x)
