"""Super-resolution and restoration, as in ESRGAN (Wang et al., 2018) and Real-ESRGAN (Wang et al., 2021).

The generator first learns from the pixel loss alone. A perceptual loss and a discriminator then join it.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from gan_dist import Adversary, Batch, Model, Optimizer, Phase, RestorationSettings, UsageError, nn, setting
from gan_dist.models import _upscaler_networks as networks


@dataclass(frozen=True, kw_only=True)
class Settings(RestorationSettings):
    design: Literal["compact", "span", "rrdb"] = setting(None, inherit="always")
    """The generator: Real-ESRGAN's SRVGGNetCompact, SPAN, or ESRGAN's RRDBNet, which lacks --scale 3.
    Default: compact, and rrdb in the published presets."""
    width: int = setting(None, least=1, most=4096, inherit="always")
    """The generator's channels. Default: 64, and 48 in span. On CPUs, compact has 32, unless --degrade is real."""
    blocks: int = setting(None, least=1, most=100, inherit="always")
    """The inner convolutions of compact, or the blocks of rrdb. Default: 16 and 23. On CPUs, compact has 8."""
    unshuffle: Literal[1, 2, 4] = setting(None, inherit="always")
    """In rrdb: fold the input into channels by this factor first. Default: 2 at --scale 2, and 4 at --scale 1."""
    span_norm: bool = setting(False, inherit="always")
    """In span: subtract a mean colour from the input and multiply it by 255, as the original does."""
    d_width: int = setting(None, least=1, most=1024, inherit="always")
    """Channels at the discriminator's finest level. Default: 64, and 16 on CPUs."""
    pixel_steps: int = setting(None, least=0, most=10**15, adjustable=True)
    """The first steps, which have only the pixel loss. Default: 5/7 of --steps, and in the default preset on CPUs
    30/31. With --init-from, a tenth."""
    lr: float = setting(None, least=0, most=1e30)
    """The learning rate of the pixel stage. Default: 2e-4, and more for a new compact or span."""
    muon: bool = setting(None)
    """In the pixel stage, train by `nn.Muon` and not by Adam. Default: for a new compact on CPUs."""
    lr_periods: int = setting(1, least=0, most=10**6)
    """In the pixel stage, the rate falls to zero along a cosine this many times. With 0 it stays."""
    warm_up: int = setting(100, least=0, most=10**15)
    """The steps over which the rate rises at first."""
    lr_gan: float = setting(None, least=0, most=1e30)
    """The learning rate of both networks in the adversarial stage. Default: 1e-4, and 3e-4 for a new run on CPUs."""
    halve_at: tuple[int, ...] = setting((), least=0, most=10**15)
    """Halve that rate after each of these numbers of steps in the adversarial stage."""
    luma_share: float = setting(None, least=0, most=1)
    """In the pixel stage: the share of the loss that is on luma alone, where the eye sees detail. Default: 0.8, and 0
    in the published presets."""
    pixel_weight: float = setting(1.0, least=0, most=1e30)
    """In the adversarial stage: the weight of the mean absolute error, on values from 0 to 1."""
    perceptual_weight: float = setting(1.0, least=0, most=1e30)
    """The weight of the perceptual loss. With 0, no VGG is needed."""
    perceptual_blocks: tuple[float, ...] = setting((0.1, 0.1, 1.0, 1.0, 1.0), least=0, most=1e30)
    """The weight of each of the VGG's five blocks in the perceptual loss."""
    backbone: str = "timm/vgg16.tv_in1k"
    """The VGG of the perceptual loss: a name on Hugging Face, or a file such as torchvision's vgg19-dcbb9e9d.pth."""
    gan_weight: float = setting(0.1, least=0, most=1e30)
    """The weight of the adversarial loss. With 0 there is no discriminator."""
    relativistic: bool = False
    """Use ESRGAN's relativistic average loss, with the means taken over a group."""
    rotate: bool = True
    """Turn each pair by a random multiple of 90 degrees."""

    @property
    def has_second_stage(self) -> bool:
        return bool(self.perceptual_weight or self.gan_weight) and (self.pixel_steps or 0) < (self.steps or 0)


def _relativistic(wanted_higher: Any, wanted_lower: Any, keep: Any) -> Any:
    """Each logit is compared with the other side's mean. `keep` says whether gradients pass through the means."""
    higher, lower = (keep(nn.group_mean(ops.mean(x, axis=1, keepdims=True))) for x in (wanted_higher, wanted_lower))
    return (ops.softplus(lower - wanted_higher) + ops.softplus(wanted_lower - higher)) / 2


_LUMA = np.array([[0.299], [0.587], [0.114]])
_RELATIVISTIC = nn.Loss(
    d=lambda real, fake: _relativistic(real, fake, ops.stop_gradient),
    g=lambda real, fake: _relativistic(fake, real, lambda mean: mean),
    boundary=None,
)
_PUBLISHED: dict[str, Any] = dict(steps=1_400_000, d_width=64)
_PUBLISHED |= dict(lr=2e-4, lr_gan=1e-4, warm_up=0, flip=True, ema_decay=0.999)


class Upscaler(Model):
    settings: Settings
    Settings = Settings
    abilities, directions = ("translate",), ("a2b",)
    domains = {"a": None, "b": None}
    paired = True
    image_sizes = range(16, 2049, 8)
    presets = {
        "default": dict(batch_size=16, group_size=1, flip=True, ema_decay=0.999, sample_every=1000, log_every=100),
        "real-esrgan": _PUBLISHED
        | dict(image_size=256, batch_size=48, group_size=1, degrade="real", sharpen=True, rotate=False, lr_periods=0),
        "esrgan": _PUBLISHED
        | dict(image_size=128, batch_size=16, group_size=4, lr_periods=4, halve_at=(50_000, 100_000, 200_000, 300_000))
        | dict(pixel_weight=0.01, perceptual_blocks=(0.0, 0.0, 0.0, 0.0, 1.0), gan_weight=0.005, relativistic=True),
    }

    @classmethod
    def default_size(cls, settings: Any, side: int) -> int:
        inputs = 24 if settings.device == "cpu" else 64
        unit = math.lcm(8, settings.factor)
        return max(16, unit, min(max(2, settings.factor) * inputs, 256, side) // unit * unit)

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        is_default = settings.preset == "default"
        s: Settings = settings.with_defaults(
            scale=settings.factor, design="compact" if is_default else "rrdb", input_channels=settings.channels
        )
        on_cpu, is_new = is_default and s.device == "cpu", not s.init_from
        is_small = on_cpu and s.design == "compact" and s.degrade != "real"
        s = s.with_defaults(
            width=32 if is_small else 48 if s.design == "span" else 64,
            blocks=23 if s.design == "rrdb" else 8 if on_cpu else 16,
            unshuffle=max(1, 4 // s.scale) if s.design == "rrdb" else 1,
            lr=2e-4 if s.design == "rrdb" or not is_new else 1.5e-3 if is_small else 1e-3,
            muon=on_cpu and is_new and s.design == "compact",
            luma_share=0.8 if is_default else 0.0,
            lr_gan=3e-4 if on_cpu and is_new else 1e-4,
            d_width=(16 if on_cpu else 64) if s.gan_weight else None,
            eval_count=16 if s.device == "cpu" else 100,
        )
        if s.epochs is None:
            s = s.with_defaults(steps=(31_000 if is_new else 2000) if on_cpu else 280_000 if is_new else 50_000)
        if s.steps is not None:
            share = Fraction(1, 10) if not is_new else Fraction(30, 31) if on_cpu else Fraction(5, 7)
            s = s.with_defaults(pixel_steps=math.ceil(s.steps * share))
        if s.eval_every and s.steps is not None:
            s = s.with_defaults(best_by="lpips" if s.has_second_stage and s.lpips != "none" else "psnr_y")
        _check(s)
        return s

    def build(self) -> None:
        s = self.settings
        self.networks = {"generator": self.generator()} | (
            {"discriminator": self.discriminator()} if s.gan_weight else {}
        )
        self.optimizers = {
            name: Optimizer(keras.optimizers.Adam(s.lr, 0.9, 0.99, epsilon=1e-9), [name]) for name in self.networks
        }
        if s.muon:
            self.optimizers["pixel_stage"] = Optimizer(nn.Muon(s.lr), ["generator"])

    def generator(self) -> keras.Model:
        images = keras.Input([None, None, self.settings.channels], name="images")
        made = getattr(networks, self.settings.design)(self.settings, images / 2 + 0.5)
        return keras.Model(images, layers.Identity(dtype="float32", name="float32")(made) * 2 - 1, name="generator")

    def discriminator(self) -> keras.Model:
        images = keras.Input([*self.settings.height_and_width, self.settings.channels], name="images")
        logits = networks.unet(self.settings.d_width, images / 2 + 0.5)
        return keras.Model(images, layers.Identity(dtype="float32", name="float32")(logits), name="discriminator")

    @functools.cached_property
    def frozen_networks(self) -> Mapping[str, keras.Layer]:
        s = self.settings
        is_needed = s.has_second_stage and s.perceptual_weight
        return {"perceptual": nn.PerceptualLoss(s.backbone, s.perceptual_blocks)} if is_needed else {}

    def phases(self, stage: int) -> Sequence[Phase]:
        s = self.settings
        first = Phase(self.pixel_losses, {"l1": "pixel_stage" if s.muon else "generator"})
        if not s.has_second_stage:
            return [first]
        trains = {"g": "generator"} | ({"d": "discriminator"} if s.gan_weight else {})
        second = Phase(self.losses, trains, start=s.pixel_steps)
        return [replace(first, stop=s.pixel_steps), second] if s.pixel_steps else [second]

    def pixel_losses(self, batch: Batch) -> dict[str, Any]:
        forward, targets = self._forward(batch)
        share, errors = self.settings.luma_share * (self.settings.channels == 3), forward.fakes - targets
        if share:  # the fourth channel is luma
            errors = ops.matmul(
                errors, np.hstack([4 / 3 * (1 - share) * np.eye(3), 4 * share * _LUMA], dtype=np.float32)
            )
        return {"l1": _l1(errors)}

    def losses(self, batch: Batch) -> dict[str, Any]:
        s, (forward, targets) = self.settings, self._forward(batch)
        found = {"l1": _l1(forward.fakes - targets)}
        terms = [{"g": self.scheduled("pixel_weight") * found["l1"]}]
        if s.perceptual_weight:
            found["perceptual"] = self.frozen_networks["perceptual"](forward.fakes, targets)
            terms.append({"g": self.scheduled("perceptual_weight") * found["perceptual"]})
        if s.gan_weight:
            adversary = Adversary(self, _RELATIVISTIC if s.relativistic else nn.Loss.named("gan"), reuses_weights=True)
            found |= nn.summed("d", *adversary.d_terms(forward))
            found |= nn.summed("adversarial", {"adversarial": adversary.g_loss(forward)})
            terms.append({"g": self.scheduled("gan_weight") * found["adversarial"]})
        return nn.summed("g", *terms) | found

    def _forward(self, batch: Batch) -> tuple[nn.ForwardPass, Any]:
        """Also returns the targets of the other losses. The discriminator's real images are never sharpened."""
        inputs, reals = nn.random_rotation(batch.domains) if self.settings.rotate else batch.domains
        forward = nn.ForwardPass(self.critic, reals, self.networks["generator"](inputs), None)
        return forward, nn.sharpen(reals) if self.settings.sharpen else reals

    def critic(self, images: Any, condition: Any) -> Any:
        """The discriminator's logits, as [samples, pixels]."""
        return ops.reshape(self.networks["discriminator"](images), [images.shape[0], -1])

    def scheduled_values(self, progress: float, images: int) -> Mapping[str, float]:
        s, step = self.settings, images // self.settings.batch_size
        if s.pixel_steps is None:
            return {}
        if s.has_second_stage and step >= s.pixel_steps:
            rate = s.lr_gan / 2 ** sum(step - s.pixel_steps >= at for at in s.halve_at)
        else:
            length = s.pixel_steps if s.has_second_stage else s.steps or 1
            rate = s.lr * (1 + math.cos(math.pi * (step * s.lr_periods % length) / length)) / 2
        return {f"{name}/learning_rate": rate * min(1, (step + 1) / max(1, s.warm_up)) for name in self.optimizers}

    def translate(self, images: Any, direction: str) -> Any:
        return self.networks["generator"](images)

    @property
    def tiling(self) -> tuple[int, int]:
        """RRDB's whole receptive field has a radius of 350, of which all but the middle counts for next to nothing."""
        s = self.settings
        return s.unshuffle, {"compact": s.blocks + 2, "span": 21, "rrdb": 48 * s.unshuffle}[s.design]

    def preview(self, reals: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """A row for each image: the input, its bicubic enlargement, the result and the target."""
        inputs, targets = reals
        plain = [tf.image.resize(inputs, targets.shape[1:3], method) for method in ("nearest", "bicubic")]
        return tf.unstack(tf.stack([*plain, self.translate(inputs, "a2b"), targets], axis=1))


def _l1(errors: Any) -> Any:
    """On values from 0 to 1."""
    return ops.mean(abs(errors), axis=(1, 2, 3)) / 2


def _check(s: Settings) -> None:
    if s.channels == 4:
        raise UsageError("An upscaler learns from grey or colour, and `translate` keeps alpha. Leave out --channels 4.")
    if s.input_channels != s.channels:
        raise UsageError("An upscaler's inputs have the channels of its targets. Leave out --input-channels.")
    if s.design == "rrdb" and s.scale == 3:
        raise UsageError("--design rrdb has the scales 1, 2, 4 and 8. For --scale 3, take compact or span.")
    if s.design != "rrdb" and s.unshuffle > 1:
        raise UsageError("Only --design rrdb can unshuffle. Give --unshuffle 1.")
    if s.height_and_width[0] % (unit := s.scale * s.unshuffle):
        raise UsageError(f"--image-size must be a multiple of {unit}, which is --scale times --unshuffle.")
    if s.span_norm and s.channels != 3:
        raise UsageError("--span-norm needs --channels 3.")
    if len(s.perceptual_blocks) != 5 or not any(s.perceptual_blocks):
        raise UsageError("--perceptual-blocks takes five weights, as in 0.1,0.1,1,1,1.")
