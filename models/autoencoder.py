"""The autoencoders of latent diffusion (Rombach et al., 2022), with a KL latent or VQGAN's (Esser et al., 2021)."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
from keras import layers, ops

import gan_dist
from gan_dist import Adversary, Batch, Model, Optimizer, Phase, UsageError, nn, setting


@dataclass(frozen=True, kw_only=True)
class Settings(gan_dist.Settings):
    latent: Literal["kl", "vq"] = setting("kl", inherit="always")
    """kl: a Gaussian for each place. vq: the nearest code of a codebook."""
    width: int = setting(None, least=1, most=65536, inherit="always")
    """Channels at the finest level. Default: 128, and 32 on CPUs."""
    multipliers: tuple[int, ...] = setting(None, least=1, most=64, inherit="always")
    """Each level's channels over --width. Each level but the first halves the image. Default: 1,2,4,4. On CPUs or
    below 128 pixels 1,2,2, and below 64 pixels 1,2."""
    blocks: int = setting(None, least=1, most=100, inherit="always")
    """Residual blocks at each level of the encoder. The decoder has one more. Default: 2, and 1 on CPUs."""
    norm_groups: int = setting(None, least=1, most=65536, inherit="always")
    """The groups of group norm. Default: 32, or a quarter of --width."""
    attention_levels: tuple[int, ...] = setting((), least=0, most=16, inherit="always")
    """The levels, from 0, at which attention follows each block."""
    middle_attention: bool = setting(True, inherit="always")
    """Attention between the two middle blocks."""
    latent_channels: int = setting(4, least=1, most=65536, inherit="always")
    """The latent's channels, or the length of a code."""
    inner_channels: int = setting(None, least=0, most=65536, inherit="always")
    """The channels beside the 1x1 convolutions at the latent, or 0 for no such layers. Default: --latent-channels."""
    codes: int = setting(512, least=2, most=2**20, inherit="always")
    """In vq: the size of the codebook."""
    revive: bool = True
    """In vq: move codes that are no longer used onto vectors of the batch."""
    freeze_encoder: bool = False
    """With --init-from: train only the decoder, so that existing latents and diffusion models stay valid."""
    scaling_factor: float | None = setting(None, least=0, most=1e30, adjustable=True, inherit="always")
    """What a diffusion model multiplies the source's latents by. An export keeps it while the encoder is unchanged."""
    shift_factor: float | None = setting(None, least=-1e30, most=1e30, adjustable=True, inherit="always")
    """What it subtracts from them first."""
    sample_size: int | None = setting(None, least=1, most=65536, adjustable=True, inherit="always")
    """The side of the tiles in diffusers, for an export. Default: the source's, or --image-size and at least 256."""
    pixel_loss: Literal["l1", "l2"] = "l1"
    """The mean absolute or squared error."""
    lpips_weight: float = setting(1.0, least=0, most=1e30)
    """The weight of LPIPS in the reconstruction loss. With 0, training needs no VGG."""
    backbone: str = "timm/vgg16.tv_in1k"
    """The VGG16 of that loss: a name on Hugging Face, or a file."""
    kl_weight: float = setting(1e-6, least=0, most=1e30)
    """The weight of an image's KL divergence, beside its reconstruction loss summed over all values."""
    gan_weight: float = setting(0.5, least=0, most=1e30)
    """The adversarial loss's gradient at the last layer, over that of the reconstruction loss, up to a limit."""
    d_start: int = setting(None, least=0, most=10**15, adjustable=True)
    """The steps before the discriminator joins. Default: half of --steps, and at most 50,000."""
    d_width: int = setting(None, least=1, most=65536, inherit="always")
    """Channels at the discriminator's finest level. Default: 64, and 32 on CPUs."""
    d_depth: int = setting(None, least=1, most=12, inherit="always")
    """How many times the discriminator halves the image. Default: 3, and 2 below 128 pixels."""
    lr: float = setting(None, least=0, most=1e30)
    """Default: 4.5e-6 times the batch size, as published. For a new network on CPUs 1e-3, and with --init-from 1e-5."""


def encoder(s: Settings) -> keras.Model:
    """Its output is the latent's mean and log-variance, or in vq the vectors to quantise."""
    images = keras.Input([None, None, s.channels], name="images")
    x = _conv(images, s.width, "conv_in")
    for level, multiplier in enumerate(s.multipliers):
        x = _level(s, x, s.width * multiplier, s.blocks, level)
        if level < len(s.multipliers) - 1:
            x = _conv(x, x.shape[-1], f"level{level}_down", stride=2)
    parts = 2 if s.latent == "kl" else 1
    x = _conv(_activated(s, _middle(s, x), "norm_out"), parts * (s.inner_channels or s.latent_channels), "conv_out")
    x = _conv(x, parts * s.latent_channels, "quant_conv", 1, dtype="float32") if s.inner_channels else x
    return keras.Model(images, layers.Identity(dtype="float32", name="float32")(x), name="encoder")


def decoder(s: Settings) -> keras.Model:
    x = latents = keras.Input([None, None, s.latent_channels], name="latents")
    x = _conv(x, s.inner_channels, "post_quant_conv", 1, dtype="float32") if s.inner_channels else x
    x = _middle(s, _conv(x, s.width * s.multipliers[-1], "conv_in"))
    for level, multiplier in reversed(list(enumerate(s.multipliers))):
        x = _level(s, x, s.width * multiplier, s.blocks + 1, level)
        if level:
            x = nn.UpConv(x.shape[-1], stddev=(27 * x.shape[-1]) ** -0.5, name=f"level{level}_up")(x)
    x = _conv(_activated(s, x, "norm_out"), s.channels, "conv_out")
    return keras.Model(latents, layers.Identity(dtype="float32", name="float32")(x), name="decoder")


def discriminator(s: Settings) -> keras.Model:
    """pix2pix's PatchGAN."""
    x = images = keras.Input([*s.height_and_width, s.channels], name="images")
    for level in range(s.d_depth + 1):
        stride, width = 2 if level < s.d_depth else 1, s.d_width * min(8, 2**level)
        x = nn.Conv(width, 4, stride, 1, bias=not level, stddev=0.02, name=f"down{level}")(x)
        x = ops.leaky_relu(nn.BatchNorm(name=f"down{level}_norm")(x) if level else x, 0.2)
    logits = layers.Identity(dtype="float32", name="float32")(nn.Conv(1, 4, padding=1, stddev=0.02, name="logits")(x))
    return keras.Model(images, logits, name="discriminator")


def _conv(x: Any, filters: int, name: str, size: int = 3, **options: Any) -> Any:
    """The kernel starts with PyTorch's variance."""
    return nn.Conv(filters, size, stddev=(3 * size**2 * x.shape[-1]) ** -0.5, name=name, **options)(x)


def _activated(s: Settings, x: Any, name: str) -> Any:
    return nn.GroupNorm(s.norm_groups, epsilon=1e-6, silu=True, name=name)(x)


def _block(s: Settings, x: Any, width: int, name: str) -> Any:
    y = _conv(_activated(s, x, f"{name}_norm1"), width, f"{name}_conv1")
    y = _conv(_activated(s, y, f"{name}_norm2"), width, f"{name}_conv2")
    return y + (x if x.shape[-1] == width else _conv(x, width, f"{name}_shortcut", 1))


def _attention(s: Settings, x: Any, name: str) -> Any:
    y = nn.GroupNorm(s.norm_groups, epsilon=1e-6, name=f"{name}_norm")(x)
    y = nn.Attention(name=name)([_conv(y, x.shape[-1], f"{name}_{role}", 1) for role in "qkv"])
    return x + _conv(y, x.shape[-1], f"{name}_out", 1)


def _level(s: Settings, x: Any, width: int, blocks: int, level: int) -> Any:
    for index in range(blocks):
        x = _block(s, x, width, f"level{level}_block{index}")
        x = _attention(s, x, f"level{level}_attention{index}") if level in s.attention_levels else x
    return x


def _middle(s: Settings, x: Any) -> Any:
    x = _block(s, x, x.shape[-1], "middle_block0")
    return _block(s, _attention(s, x, "middle_attention") if s.middle_attention else x, x.shape[-1], "middle_block1")


def _published(
    multipliers: tuple[int, ...], channels: int, attention: tuple[int, ...] = (), **more: Any
) -> dict[str, Any]:
    shape = dict(image_size=256, width=128, blocks=2, multipliers=multipliers, attention_levels=attention)
    return shape | dict(latent_channels=channels, d_width=64, steps=250_000, batch_size=96, group_size=4) | more


class Autoencoder(Model):
    settings: Settings
    Settings = Settings
    abilities = ("reconstruct", "encode")
    image_sizes = range(16, 2049, 8)
    presets = {
        "default": dict(steps=4000, batch_size=16, group_size=4, ema_half_life=2000, gan_weight=0.1),
        "kl-f4": _published((1, 2, 4), 3),
        "kl-f8": _published((1, 2, 4, 4), 4),
        "kl-f16": _published((1, 1, 2, 2, 4), 16, (4,)),
        "kl-f32": _published((1, 1, 2, 2, 4, 4), 64, (4, 5)),
        "vq-f4": _published((1, 2, 4), 3, latent="vq", codes=8192, gan_weight=0.75),
        "vq-f8": _published((1, 2, 2, 4), 4, (3,), latent="vq", codes=16384, gan_weight=0.6, d_depth=2),
        "vq-f16": _published((1, 1, 2, 2, 4), 8, (4,), latent="vq", codes=16384, gan_weight=0.75, d_depth=2),
    }

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        return height in cls.image_sizes and width in cls.image_sizes

    @classmethod
    def default_size(cls, settings: Any, side: int) -> int:
        unit = max(8, 2 ** (len(settings.multipliers or ()) - 1))
        return max(16, unit, min(side, 64 if settings.device == "cpu" else 256) // unit * unit)

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        is_small, size = settings.device == "cpu" and settings.preset == "default", min(settings.height_and_width)
        width = settings.width or (32 if is_small else 128)
        s: Settings = settings.with_defaults(
            width=width,
            multipliers=(1, 2) if size < 64 else (1, 2, 2) if is_small or size < 128 else (1, 2, 4, 4),
            blocks=1 if is_small else 2,
            norm_groups=math.gcd(32, width // 4 if width % 4 == 0 else 1),
            inner_channels=settings.latent_channels,
            d_width=(32 if is_small else 64) if settings.gan_weight else None,
            d_depth=(3 if size >= 128 else 2) if settings.gan_weight else None,
            d_start=None if settings.steps is None else min(settings.steps // 2, 50_000),
            best_by=("psnr" if settings.lpips == "none" else "lpips") if settings.eval_every else None,
            lr=1e-5 if settings.init_from else 1e-3 if is_small else 4.5e-6 * settings.batch_size,
        )
        if not s.freeze_encoder and s.init_from and s.scaling_factor:  # it will not fit the encoder that is trained
            s = dataclasses.replace(s, scaling_factor=None)
        if not s.multipliers or any(side % 2 ** (len(s.multipliers) - 1) for side in s.height_and_width):
            raise UsageError(f"--image-size {s.image_size} cannot be halved for each of --multipliers but the first.")
        if width % s.norm_groups:
            raise UsageError(f"--norm-groups {s.norm_groups} does not divide --width {width}.")
        if s.gan_weight and size < (least := 3 * 2**s.d_depth):
            raise UsageError(f"A discriminator of --d-depth {s.d_depth} needs --image-size {least} or more.")
        if s.freeze_encoder and not s.init_from:
            raise UsageError("--freeze-encoder keeps an encoder that has been trained. Give --init-from as well.")
        return s

    @property
    def averaged(self) -> Sequence[str]:  # type: ignore[override]
        return [name for name in self.networks if name != "discriminator"]

    @property
    def kept_networks(self) -> Sequence[str]:
        return [name for name in self.averaged if name != "decoder"] if self.settings.freeze_encoder else []

    def build(self) -> None:
        s = self.settings
        self.networks = {"encoder": encoder(s), "decoder": decoder(s)}
        if s.latent == "vq":
            revive = s.revive and not s.freeze_encoder
            self.networks["codebook"] = nn.Codebook(s.codes, s.latent_channels, revive=revive)
        trained = {"autoencoder": ["decoder"] if s.freeze_encoder else list(self.networks)}
        if s.gan_weight:
            self.networks["discriminator"], trained["discriminator"] = discriminator(s), ["discriminator"]
            self.state = {name: nn.GradientNorm(self._last_kernel.shape) for name in ("reconstruction", "adversarial")}
        self.optimizers = {
            name: Optimizer(keras.optimizers.Adam(s.lr, 0.5, 0.9, epsilon=1e-9), own) for name, own in trained.items()
        }

    @property
    def _last_kernel(self) -> keras.Variable:
        return self.networks["decoder"].get_layer("conv_out").kernel

    @functools.cached_property
    def frozen_networks(self) -> Mapping[str, keras.Layer]:
        return {"lpips": nn.LPIPS(self.settings.backbone)} if self.settings.lpips_weight else {}

    def phases(self, stage: int) -> Sequence[Phase]:
        """A step's adaptive weight is from the gradients of the step before, so that it needs no pass of its own."""
        s = self.settings
        if not s.gan_weight or s.d_start is None:
            return [Phase(self.first_losses, {"g": "autoencoder"})]
        return [
            *([Phase(self.first_losses, {"g": "autoencoder"}, stop=s.d_start)] if s.d_start else []),
            Phase(self.losses, {}, start=s.d_start, stop=s.d_start + 1),
            Phase(self.losses, {"g": "autoencoder", "d": "discriminator"}, start=s.d_start),
        ]

    def first_losses(self, batch: Batch) -> dict[str, Any]:
        return self._reconstructed(batch.images)[1]

    def losses(self, batch: Batch) -> dict[str, Any]:
        s, (made, found) = self.settings, self._reconstructed(batch.images)
        forward = nn.ForwardPass(lambda images, _: self.networks["discriminator"](images), batch.images, made, None)
        adversary = Adversary(self, nn.Loss.named("hinge"))
        found |= nn.summed("d", {"d": adversary.d_loss(forward) / 2})
        found["adversarial"] = _mean(adversary.g_loss(forward))
        for name, gradient in self.state.items():
            gradient.measure(found[name], self._last_kernel)
        values = math.prod(self.data_spec.shape) if s.latent == "kl" else 1  # the published limit is for a summed loss
        ratio = self.state["reconstruction"].norm() / (self.state["adversarial"].norm() + 1e-4)
        weight = self.scheduled("gan_weight") * ops.minimum(ratio, 1e4 / values) * ops.ones_like(found["g"])
        return found | {"g": found["g"] + weight * found["adversarial"], nn.Metric("adaptive_weight"): weight}

    def _reconstructed(self, images: Any) -> tuple[Any, dict[str, Any]]:
        """The images through a sampled or quantised latent, and all losses but the adversarial ones."""
        s, encoded = self.settings, self.networks["encoder"](images)
        if s.latent == "kl":
            mean, log_variance = _gaussian(encoded)
            latents = mean + ops.exp(log_variance / 2) * nn.normal(mean.shape[1:])
            found = {"kl": ops.sum(mean**2 + ops.exp(log_variance) - 1 - log_variance, axis=(1, 2, 3)) / 2}
            of_latent = self.scheduled("kl_weight") * found["kl"] / math.prod(self.data_spec.shape)
        else:
            codes, fixed = self.networks["codebook"](encoded), ops.stop_gradient
            latents = encoded + fixed(codes - encoded)
            of_latent = _mean((encoded - fixed(codes)) ** 2) + 0.25 * _mean((codes - fixed(encoded)) ** 2)
            used, perplexity = (x * ops.ones_like(of_latent) for x in self.networks["codebook"].statistics())
            found = {"codebook": of_latent, nn.Metric("codes/used"): used, nn.Metric("codes/perplexity"): perplexity}
        made = self.networks["decoder"](latents)
        errors = abs(made - images) if s.pixel_loss == "l1" else (made - images) ** 2
        found["reconstruction"] = found["pixel"] = _mean(errors)
        if s.lpips_weight:
            found["lpips"] = self.frozen_networks["lpips"](made, images)
            found["reconstruction"] += self.scheduled("lpips_weight") * found["lpips"]
        return made, {"g": found["reconstruction"] + of_latent} | found

    def encoded(self, images: Any) -> dict[str, Any]:
        outputs = self.networks["encoder"](images)
        if self.settings.latent == "vq":
            return {"codes": self.networks["codebook"].nearest(outputs)}
        return dict(zip(("latents", "log_variances"), _gaussian(outputs), strict=True))

    def latent_maps(self, images: Any) -> Any:
        """What the decoder takes outside training: the Gaussians' means, or the nearest codes."""
        outputs = self.networks["encoder"](images)
        return _gaussian(outputs)[0] if self.settings.latent == "kl" else self.networks["codebook"](outputs)

    def reconstruct(self, images: Any) -> Any:
        return self.networks["decoder"](self.latent_maps(images))

    @property
    def tiling(self) -> tuple[int, int]:
        """Attention sees the whole of a tile, so with it no overlap is exact, and a wide one would gain nothing."""
        s, factor = self.settings, 2 ** (len(self.settings.multipliers) - 1)
        has_attention = s.middle_attention or s.attention_levels
        return factor, factor * (8 if has_attention else 8 * s.blocks + 18)


def _gaussian(outputs: Any) -> tuple[Any, Any]:
    mean, log_variance = ops.split(outputs, 2, axis=-1)
    return mean, ops.clip(log_variance, -30, 20)


def _mean(values: Any) -> Any:
    return ops.mean(values, axis=(1, 2, 3))
