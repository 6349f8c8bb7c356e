"""StyleGAN2 (Karras, Laine, Aittala, Hellsten, Lehtinen and Aila, 2020), with the presets of its ADA paper.

The mapping network maps z to w. Each synthesis layer scales its input channels by its own affine transform of a w.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
from keras import layers, ops

from gan_dist import AdversarialModel, AdversarialSettings, Batch, Optimizer, Phase, UsageError, nn, setting
from gan_dist.models._sizes import doubles_from_four

_GAIN = math.sqrt(2)
"""The gain of every leaky ReLU. The layer before applies it, which is equivalent and saves a pass over the tensor."""


@dataclass(frozen=True, kw_only=True)
class Settings(AdversarialSettings):
    latent_size: int = setting(None, least=1, most=65536, inherit="always")
    """The length of z. Default: 512, or 64 on CPUs."""
    style_size: int | None = setting(None, least=1, most=65536, inherit="always")
    """The length of w. Default: that of z."""
    base: int = setting(None, least=1, most=2**20, inherit="always")
    """Maps of r pixels have base / r channels. Default: 16384, twice that from 512 pixels on, and less on CPUs."""
    most_width: int = setting(None, least=1, most=65536, inherit="always")
    """The most channels at any size. Default: 512, or 64 on CPUs."""
    mapping_layers: int = setting(2, least=1, most=100, inherit="always")
    """Layers of the mapping network, from z to w."""
    first_side: Literal[1, 2, 4] = setting(4, inherit="always")
    """The shorter side of the smallest feature maps. StyleGAN-Human's tall networks have 2."""
    d_skips: bool = setting(True, inherit="always")
    """Whether D's blocks are residual."""
    d_mapping_layers: int = setting(None, least=0, most=100, inherit="always")
    """Dense layers on D's class embedding. Default: as --mapping-layers."""
    class_gain: float = setting(1.0, least=0, most=1e6, inherit="always")
    """The RMS of G's class embedding, where z has 1. More gives surer classes, and less variety within each."""
    fit_cpu: bool = False
    """On CPUs, take the defaults for a run of minutes: narrow networks, higher learning rates and more R1."""
    clamp: float = setting(0.0, least=0, most=1e30, inherit="always")
    """Clip the output of each convolution to this size. 0 is 256 in float16, and otherwise never."""
    seeding: Literal["hash", "numpy"] = setting("hash", inherit="always")
    """How a seed gives z. numpy is the way of the official generate.py, which published weights bring with them."""
    r1: float = setting(None, least=0, most=1e30)
    """Gamma of the R1 penalty. Default: pixels / batch times 0.0002, or 0.005 on CPUs."""
    path_weight: float = setting(2.0, least=0, most=1e30)
    """The weight of path length regularisation."""
    path_every: int = setting(4, least=1, most=10**6)
    """Apply path length regularisation every N steps, at N times the weight."""
    style_mixing: float = setting(0.9, least=0, most=1)
    """The probability of style mixing."""
    conditional: bool = setting(None)
    """Draw by class. Default: whenever the data has labels."""


class StyleGAN2(AdversarialModel):
    settings: Settings
    Settings = Settings
    abilities = ("generate", "style")
    image_sizes = tuple(2**level for level in range(3, 11))
    _shared = dict(beta1=0.0, beta2=0.99, lazy_every=16, augment=("ada",), group_size=4)
    _published = _shared | dict(latent_size=512, most_width=512, updates="alternating", ada_images=500_000)
    _published |= dict(d_mapping_layers=8)
    presets = {
        "default": _shared
        | dict(steps=20_000, batch_size=16, path_every=16, ema_half_life=5000)
        | dict(class_gain=0.3, fit_cpu=True),
        "auto": _published | dict(steps=25_000_000 // 32, batch_size=32, ema_half_life=10_000),
        "paper256": _published
        | dict(image_size=256, channels=3, base=16384, mapping_layers=8, r1=1)
        | dict(steps=25_000_000 // 64, batch_size=64, group_size=8, ema_half_life=20_000),
        "cifar": _published
        | dict(image_size=32, channels=3, base=32768, r1=0.01, style_mixing=0, path_weight=0, d_skips=False)
        | dict(steps=100_000_000 // 64, batch_size=64, group_size=32, ema_half_life=500_000),
    }

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        return doubles_from_four(height, width, cls.image_sizes)

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        s: Settings = settings.with_defaults(conditional=classes > 1, d_mapping_layers=settings.mapping_layers)
        if s.conditional and classes < 2:
            raise UsageError("--conditional needs labels. Put each class in a subfolder.")
        size, gamma = min(s.height_and_width), 0.0002 * math.prod(s.height_and_width) / s.batch_size
        if s.fit_cpu and s.device == "cpu":  # in a short run, D outruns G unless R1 holds it back
            s = s.with_defaults(latent_size=64, most_width=64, base=max(512, 16 * size))
            if s.most_width <= 64 or not s.init_from:  # fine-tuning wide networks keeps the published learning rates
                s = s.with_defaults(lr_g=0.008, lr_d=0.008, r1=25 * gamma)
        rate = 0.002 if size >= 1024 else 0.0025
        s = s.with_defaults(latent_size=512, most_width=512, base=32768 if size >= 512 else 16384, lr_g=rate, lr_d=rate)
        return super().complete(s.with_defaults(r1=gamma), classes)

    @property
    def conditional(self) -> bool:
        return self.settings.conditional

    @property
    def sizes(self) -> list[int]:
        """The resolutions, which are named from 4 up: usually the shorter side of their feature maps."""
        top = min(self.settings.height_and_width) * 4 // self.settings.first_side
        return [2**level for level in range(2, top.bit_length())]

    @property
    def style_count(self) -> int:
        return 2 * len(self.sizes)

    @property
    def style_size(self) -> int:
        return self.settings.style_size or self.settings.latent_size

    def width(self, size: int) -> int:
        return max(1, min(self.settings.most_width, self.settings.base // size))

    def build(self) -> None:
        super().build()
        s = self.settings
        # The EMA of w. The extra last element is the EMA of 1, which corrects the bias from starting at 0.
        self.state["mean_style"] = nn.SharedState((self.style_size + 1,), decay=0.995)
        self.state["path_length"] = nn.SharedState(decay=0.99)
        lazy = {"generator": s.path_weight and s.path_every, "discriminator": s.lazy_every > 1 and s.lazy_every}
        for (name, every), rate in zip(lazy.items(), (s.lr_g, s.lr_d), strict=True):
            # Lazy regularisation adds one optimizer step every k, so the rate and betas are adjusted by k / (k + 1).
            c = every / (every + 1) if every else 1
            adam = keras.optimizers.Adam(rate * c, s.beta1**c, s.beta2**c, 1e-8, global_clipnorm=s.clip_norm or None)
            self.optimizers[name] = Optimizer(adam, [name])

    def activate(self, x: Any, gain: float = 1.0) -> Any:
        """Leaky ReLU, then the clamp. `gain` is a factor that the layer before applied, and scales the clamp too."""
        x, limit = ops.leaky_relu(x, 0.2), gain * self.settings.clamp or (256 if x.dtype == "float16" else 0)
        return ops.clip(x, -limit, limit) if limit else x

    def mapping(self, inputs: Sequence[Any], depth: int, size: int) -> Any:
        """A mapping network of `depth` layers. `inputs` are z, labels, or both."""
        parts = []
        for x in inputs:
            if len(x.shape) == 1:
                x = dense(nn.one_hot(x, self.classes), size, "embedding")
            parts.append(x * ops.rsqrt(ops.mean(x * x, axis=1, keepdims=True) + 1e-8))
        x = ops.concatenate([parts[0], self.settings.class_gain * parts[1]], axis=1) if len(parts) > 1 else parts[0]
        for index in range(depth):
            x = ops.leaky_relu(dense(x, size, f"layer{index}", _GAIN, rate=0.01), 0.2)
        return x

    def synthesis(self) -> keras.Model:
        s = self.settings
        styles = keras.Input([self.style_count, self.style_size], name="styles")
        ws = iter([styles[:, index] for index in range(self.style_count)])

        def modulated(x: Any, w: Any, filters: int, size: int, name: str, **options: Any) -> Any:
            return nn.ModulatedConv(filters, size, name=name, **options)(
                [x, 1 + dense(w, x.shape[-1], f"{name}_style")]
            )

        w, image = next(ws), None
        corner = [side * 4 // self.sizes[-1] for side in s.height_and_width]
        x = nn.Constant((*corner, self.width(4)), name="constant")(w)
        for size in self.sizes:
            for role in ["conv"] if size == 4 else ["up", "conv"]:
                x = modulated(x, w, self.width(size), 3, f"{role}{size}", up=role == "up", gain=_GAIN)
                x, w = self.activate(nn.Noise(gain=_GAIN, per_channel=False, name=f"{role}{size}_noise")(x)), next(ws)
            colours = modulated(x, w, s.channels, 1, f"colours{size}", demodulate=False)
            colours = ops.clip(colours, -s.clamp, s.clamp) if s.clamp else colours
            below: list[Any] = [] if image is None else [nn.BlurUpsample(dtype="float32", name=f"skip{size}")(image)]
            image = layers.Add(dtype="float32", name=f"image{size}")([colours, *below])
        return keras.Model(styles, image, name="synthesis")

    def generator(self) -> keras.Model:
        s = self.settings

        def inputs() -> list[Any]:
            z = keras.Input([s.latent_size], name="z")
            return [z, keras.Input([], dtype="int32", name="labels")] if s.conditional else [z]

        inner, outer = inputs(), inputs()
        w = self.mapping(inner, s.mapping_layers, self.style_size)
        self.to_w, self.to_image = keras.Model(inner, w, name="mapping"), self.synthesis()
        images = self.to_image(layers.RepeatVector(self.style_count, dtype="float32", name="each")(self.to_w(outer)))
        return keras.Model(outer if s.conditional else outer[0], images, name="generator")

    def discriminator(self) -> keras.Model:
        s = self.settings
        images, labels = keras.Input(self.data_spec.shape, name="images"), keras.Input([], dtype="int32", name="labels")
        top = self.sizes[-1]
        x = self.activate(nn.Conv(self.width(top), 1, equalized=1.0, gain=_GAIN, name=f"colours{top}")(images))
        for size in reversed(self.sizes[1:]):
            share, width = math.sqrt(0.5) if s.d_skips else 1, self.width(size // 2)
            y = self.activate(nn.Conv(self.width(size), 3, equalized=1.0, gain=_GAIN, name=f"conv{size}")(x))
            y = self.activate(nn.BlurConv(width, 3, equalized=1.0, gain=_GAIN * share, name=f"down{size}")(y), share)
            if s.d_skips:
                y = y + nn.BlurConv(width, 1, bias=False, equalized=1.0, gain=share, name=f"skip{size}")(x)
            x = y
        x = nn.MinibatchDeviation(name="deviation")(x)
        x = self.activate(nn.Conv(self.width(4), 3, equalized=1.0, gain=_GAIN, name="conv4")(x))
        x = ops.leaky_relu(dense(layers.Flatten(name="flatten")(x), self.width(4), "summary", _GAIN), 0.2)
        if not self.conditional:
            return keras.Model(images, dense(x, 1, "logit"), name="discriminator")
        inner = keras.Input([], dtype="int32")
        wanted = keras.Model(inner, self.mapping([inner], s.d_mapping_layers, self.width(4)), name="mapping")(labels)
        logit = ops.sum(dense(x, self.width(4), "logit") * wanted, axis=1, keepdims=True) / math.sqrt(self.width(4))
        return keras.Model([images, labels], logit, name="discriminator")

    def discriminator_networks(self) -> Sequence[keras.Layer]:
        """D's convolutions, block by block from the finest, which is the order in which --freeze-d counts them."""
        found = {layer.name: layer for layer in self.networks["discriminator"].layers}
        names = [f"{role}{size}" for size in reversed(self.sizes) for role in ("colours", "conv", "down", "skip")]
        ordered = keras.Layer(name="discriminator")
        ordered.parts = [found[name] for name in names if name in found]
        return [ordered]

    def seeded_latents(self, seeds: Sequence[int]) -> Any:
        if self.settings.seeding == "hash":
            return super().seeded_latents(seeds)
        streams = (np.random.RandomState(seed if seed < 2**32 else divmod(seed, 2**32)) for seed in seeds)
        return ops.convert_to_tensor(np.array([stream.randn(self.latent_size) for stream in streams], np.float32))

    def w_of(self, z: Any, labels: Any) -> Any:
        return self.to_w([z, labels] if self.conditional else [z])

    def mixed_styles(self, z: Any, labels: Any) -> tuple[Any, Any]:
        """The styles of all layers after style mixing, and the unmixed w of `z`."""
        w = self.w_of(z, labels)
        if not self.settings.style_mixing:
            return ops.repeat(w[:, None], self.style_count, axis=1), w
        mixes = nn.uniform([1, 1]) < self.settings.style_mixing
        is_second = ops.arange(self.style_count)[:, None] > nn.integers([1, 1], self.style_count - 1)
        return ops.where(mixes & is_second, self.w_of(self.latents(), labels)[:, None], w[:, None]), w

    def generate_for_training(self, z: Any, labels: Any) -> Any:
        styles, w = self.mixed_styles(z, labels)
        self.state["mean_style"].update(ops.pad(w, [[0, 0], [0, 1]], constant_values=1))
        return self.to_image(styles)

    def phases(self, stage: int) -> Sequence[Phase]:
        path = Phase(self.path_losses, {"path": "generator"}, every=self.settings.path_every)
        return [*super().phases(stage), path] if self.settings.path_weight else super().phases(stage)

    def path_losses(self, batch: Batch) -> dict[str, Any]:
        s, mean = self.settings, self.state["path_length"]
        probe = nn.normal(self.data_spec.shape) / math.sqrt(math.prod(s.height_and_width))
        styles = self.mixed_styles(self.latents(), batch.labels)[0]
        squared = nn.gradient_squared(lambda ws: ops.sum(self.to_image(ws) * probe, axis=(1, 2, 3)), styles)[1]
        lengths = ops.sqrt(squared / self.style_count + 1e-12)
        mean.update(lengths)
        return {"path": s.path_every * self.scheduled("path_weight") * (lengths - mean.read()) ** 2}

    def to_styles(self, z: Any, labels: Any, truncation: float) -> Any:
        held = self.state["mean_style"].read()
        mean = held[:-1] / ops.maximum(held[-1], 1e-8)
        return ops.repeat((mean + truncation * (self.w_of(z, labels) - mean))[:, None], self.style_count, axis=1)

    def from_styles(self, styles: Any) -> Any:
        return ops.clip(self.to_image(styles), -1, 1)

    def generate(self, z: Any, labels: Any) -> Any:
        return ops.clip(super().generate(z, labels), -1, 1)

    def generate_truncated(self, z: Any, labels: Any, truncation: float) -> Any:
        return self.from_styles(self.to_styles(z, labels, truncation))


def dense(x: Any, units: int, name: str, gain: float = 1.0, rate: float = 1.0) -> Any:
    return nn.Dense(units, equalized=rate, gain=gain, dtype="float32", name=name)(x)
