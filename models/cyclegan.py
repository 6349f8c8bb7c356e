"""CycleGAN (Zhu, Park, Isola and Efros, 2017): two translators that undo each other, each with a discriminator."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import keras
from keras import layers, ops

from gan_dist import Adversary, Augmentation, AugmentSettings, Batch, Model, Optimizer, Phase, UsageError, nn, setting
from gan_dist.models import _cyclegan_designs, _official


@dataclass(frozen=True, kw_only=True)
class Settings(AugmentSettings):
    data_a: str | None = None
    """The images of domain A, in place of trainA in --data."""
    data_b: str | None = None
    """The images of domain B, in place of trainB in --data."""
    width: int = setting(None, least=1, most=65536, inherit="always")
    """Channels at the generators' finest level. Default: 64 at 256 pixels, down to 16."""
    blocks: int = setting(None, least=0, most=100, inherit="always")
    """Residual blocks in a generator. Default: 9 at 256 pixels, 6 at 128, and 3 below."""
    d_width: int = setting(None, least=1, most=65536, inherit="always")
    """Channels at the discriminators' finest level. Default: as --width."""
    d_depth: int = setting(None, least=1, most=12, inherit="always")
    """How many times the discriminators halve the image. Default: 3, and fewer below 128 pixels."""
    design: Literal["paper", "tensorlayer", "smooth", "residual", "official-resnet", "official-unet"] = setting(
        "paper", inherit="always"
    )
    """paper: reflection padding, plain instance norm. tensorlayer: zero padding, norm with scale and shift.
    smooth, in the default preset: as paper, without its checkerboard, and with a colour skip connection.
    residual: without the checkerboard, and a generator adds to its input.
    official-resnet, official-unet: the networks of pytorch-CycleGAN-and-pix2pix, tensor for tensor."""
    norm: Literal["instance", "batch", "none"] = setting("instance", inherit="always")
    """In the official designs: the normalisation of all networks."""
    dropout: float = setting(0.0, least=0, most=0.99, inherit="always")
    """In the official designs: the rate of the generators' dropout."""
    depth: int = setting(None, least=2, most=11, inherit="same-size")
    """In official-unet: how many times the U-Net halves the image. Default: as its sides allow, up to 8."""
    dropout_layers: int = setting(None, least=0, most=10)
    """In official-unet: how many of the coarsest up-convolutions have dropout. Default: --depth less 5, at least 1."""
    backbone: str | None = setting(None, adjustable=True, inherit="always")
    """The discriminators see this frozen ResNet's features: its name on Hugging Face, or its .safetensors file."""
    lr: float = setting(None, least=0, most=1e30)
    """The learning rate for half of the run, after which it falls to 0. Default: 2e-4, more below 256 pixels."""
    beta1: float = setting(0.5, least=0, most=0.999999)
    """Adam's beta1."""
    cycle_weight: float = setting(10.0, least=0, most=1e30)
    """The weight of the cycle-consistency loss."""
    identity_weight: float = setting(5.0, least=0, most=1e30)
    """The weight of the identity loss, which keeps a generator from changing images of its target domain."""
    pool_size: int = setting(50, least=0, most=100_000)
    """The size of each discriminator's pool of earlier generated images; 0 is no pool."""
    jitter: float = setting(286 / 256, least=1, most=4)
    """Images are enlarged by this factor, and then cropped at random."""


class CycleGAN(Model):
    settings: Settings
    Settings = Settings
    abilities = ("translate",)
    domains = {"a": "sneaker", "b": "ankle-boot"}
    averaged = ("a2b", "b2a")
    image_sizes = range(16, 2049, 4)
    presets = {
        "default": dict(design="smooth", steps=4000, batch_size=4, ema_half_life=400),
        "photos": dict(
            design="residual", backbone="timm/resnet18.a1_in1k", cycle_weight=3, identity_weight=0, pool_size=0
        )
        | dict(steps=4000, batch_size=4, ema_half_life=400),
        "paper": dict(
            image_size=256, channels=3, width=64, d_width=64, d_depth=3, lr=2e-4, epochs=200, batch_size=4, flip=True
        ),
        "tensorlayer": dict(image_size=256, channels=3, width=32, blocks=9, d_width=64, d_depth=3, design="tensorlayer")
        | dict(lr=2e-4, epochs=200, batch_size=4, flip=True, identity_weight=0, pool_size=0),
    }

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        return height in cls.image_sizes and width in cls.image_sizes

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        size = min(settings.height_and_width)
        width = settings.width or (64 if size >= 256 else 32 if size >= 128 else 16)
        s: Settings = settings.with_defaults(
            width=width,
            blocks=9 if size >= 256 else 6 if size >= 128 else 3,
            d_width=width,
            d_depth=3 if size >= 128 else 2,
            lr=2e-4 if size >= 256 else 5e-4 if size >= 128 else 1e-3,
        )
        design = _cyclegan_designs.DESIGNS[s.design]
        if size < (least := design.least_maps * 2**s.d_depth):
            raise UsageError(f"Discriminators of --d-depth {s.d_depth} need --image-size {least} or more, not {size}.")
        if design.is_unet:
            s = _official.with_depth(s)
        # With --init-from, the norm and the dropout may be inherited from the source run.
        if (s.norm != "instance" or s.dropout) and not (design.is_official or s.init_from):
            raise UsageError("--norm and --dropout need --design official-resnet or official-unet.")
        if s.backbone and any(side % 8 for side in s.height_and_width):
            raise UsageError(f"--backbone needs an --image-size whose sides are multiples of 8, not {s.image_size}.")
        if s.backbone and (file := Path(s.backbone).expanduser()).is_file():
            s = dataclasses.replace(s, backbone=str(file.absolute()))
        return s

    @classmethod
    def stored_size(cls, settings: Any) -> int:
        return round(min(settings.height_and_width) * settings.jitter)

    def build(self) -> None:
        s = self.settings
        self.networks = {name: self.generator(name) for name in ("a2b", "b2a")}
        self.networks |= {name: self.discriminator(name) for name in ("critic_a", "critic_b")}
        self.optimizers = {
            "generators": Optimizer(keras.optimizers.Adam(s.lr, s.beta1), ["a2b", "b2a"]),
            "discriminators": Optimizer(keras.optimizers.Adam(s.lr, s.beta1), ["critic_a", "critic_b"]),
        }
        if s.pool_size:
            shape, groups = self.data_spec.shape, s.batch_size // s.group_size
            self.state = {f"pool_{domain}": nn.ImagePool(s.pool_size, groups, shape) for domain in "ab"}
        self._augmentations = {domain: Augmentation(self, f"ada_{domain}") for domain in "ab"}
        self._adversaries = {}
        for domain, augmentation in self._augmentations.items():
            augmentation.build()
            self._adversaries[domain] = Adversary(self, nn.Loss.named("lsgan"), augmentation)

    @property
    def _design(self) -> _cyclegan_designs.Design:
        return _cyclegan_designs.DESIGNS[self.settings.design]

    def generator(self, name: str) -> keras.Model:
        images = keras.Input([None, None, self.settings.channels], name="images")
        return keras.Model(images, self._design.generator(self.settings, images), name=name)

    def discriminator(self, name: str) -> keras.Model:
        """A PatchGAN: a logit for each patch of the image."""
        if self.settings.backbone:
            return self._head(name)
        images = keras.Input(self.data_spec.shape, name="images")
        logits = self._design.discriminator(self.settings, images)
        return keras.Model(images, layers.Identity(dtype="float32", name="float32")(logits), name=name)

    def _head(self, name: str) -> keras.Model:
        """A PatchGAN on the backbone's feature maps, which are a quarter of the image's size."""
        shape = [*(side // 4 for side in self.settings.height_and_width), 64]
        x = maps = keras.Input(shape, dtype=keras.config.dtype_policy().compute_dtype, name="features")
        for level, stride in enumerate((2, 1)):
            x = ops.leaky_relu(nn.Conv(64, 3, stride, spectral_norm=True, name=f"judge{level}")(x), 0.2)
        x = nn.Conv(1, 1, spectral_norm=True, name="verdict")(x)
        return keras.Model(maps, layers.Identity(dtype="float32", name="float32")(x), name=name)

    @functools.cached_property
    def frozen_networks(self) -> dict[str, keras.Layer]:
        return {"backbone": nn.ProjectedFeatures(self.settings.backbone, stages=2)} if self.settings.backbone else {}

    def critic(self, images: Any, condition: str) -> Any:
        """Augment the images, and return the logits of the discriminator for the domain `condition`, a or b."""
        images = self._augmentations[condition](images)
        seen = self.frozen_networks["backbone"](images)[0] if self.settings.backbone else images
        return self.networks[f"critic_{condition}"](seen)

    def d_loss(self, forward: nn.ForwardPass) -> dict[str, Any]:
        """The least-squares loss of one domain's discriminator. The fakes come from the image pool."""
        return {"d": self._design.d_weight * self._adversaries[forward.condition].d_loss(forward)}

    def g_loss(self, forward: nn.ForwardPass) -> dict[str, Any]:
        """The adversarial loss of the generator into one domain. `losses` adds the cycle and identity losses."""
        return {"g": self._adversaries[forward.condition].g_loss(forward)}

    def discriminator_networks(self) -> Sequence[keras.Layer]:
        return [self.networks["critic_a"], self.networks["critic_b"]]

    def phases(self, stage: int) -> Sequence[Phase]:
        return [Phase(self.losses, {"g": "generators", "d": "discriminators"})]

    def losses(self, batch: Batch) -> dict[str, Any]:
        s, networks = self.settings, self.networks
        reals = {
            domain: nn.random_crop(images, s.height_and_width)
            for domain, images in zip("ab", batch.domains, strict=True)
        }
        g_terms, d_terms = [], []
        cycle = identity = 0.0
        for source, target in ("ab", "ba"):
            there, back = networks[f"{source}2{target}"], networks[f"{target}2{source}"]
            forward = nn.ForwardPass(self.critic, reals[target], there(reals[source]), target)
            g_terms.append(self.g_loss(forward))
            cycle += _mean(abs(back(forward.fakes) - reals[source]))
            if s.identity_weight:
                identity += _mean(abs(there(reals[target]) - reals[target]))
            if s.pool_size:
                pooled = self.state[f"pool_{target}"].swap(forward.fakes)
                forward = nn.ForwardPass(self.critic, reals[target], pooled, target)
            d_terms += self._adversaries[target].d_terms(forward, self.d_loss)
        g_terms.append({"g": self.scheduled("cycle_weight") * cycle + self.scheduled("identity_weight") * identity})
        logged = {"cycle": cycle, "identity": identity} if s.identity_weight else {"cycle": cycle}
        return nn.summed("g", *g_terms) | nn.summed("d", *d_terms) | logged

    def rate(self, progress: float) -> float:
        return min(1.0, 2 * (1 - progress))

    def translate(self, images: Any, direction: str) -> Any:
        translated = self.networks[direction](images)
        return translated if self._design.is_bounded else ops.clip(translated, -1, 1)

    @property
    def tiling(self) -> tuple[int, int]:
        s = self.settings
        return (2**s.depth, 2 * 2**s.depth) if self._design.is_unet else (4, 16 + 8 * s.blocks)

    def preview(self, reals: Sequence[Any]) -> Sequence[Any]:
        """Input, translation and reconstruction: from A, and then from B."""
        rows = []
        for images, there, back in zip(reals, ("a2b", "b2a"), ("b2a", "a2b"), strict=True):
            fakes = self.translate(images, there)
            rows += [images, fakes, self.translate(fakes, back)]
        return rows


def _mean(values: Any) -> Any:
    """The mean over each sample's pixels and channels."""
    return ops.mean(values, axis=(1, 2, 3))
