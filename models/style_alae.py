"""StyleALAE (Pidhorskyi, Adjeroh and Doretto, 2020): a style generator and an encoder that meet in the latent space.

F (`mapping`) maps z to w, G (`generator`) maps w to an image, E (`encoder`) maps an image back to w, and the
discriminator D classifies w as real or fake.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
from keras import layers, ops

import gan_dist
from gan_dist import Adversary, Batch, Model, Optimizer, Phase, nn, setting
from gan_dist.models._sizes import doubles_from_four


@dataclass(frozen=True, kw_only=True)
class Settings(gan_dist.Settings):
    design: Literal["official", "separate"] = setting("official", inherit="always")
    """official: the authors' two optimizers, which the latent loss shares, their blur, and their rates.
    separate: the latent loss has an optimizer of its own, and nothing is blurred. Short runs get a woven texture."""
    latent_size: int = setting(64, least=1, most=65536, inherit="always")
    """The length of z and of w."""
    width: int = setting(16, least=1, most=65536, inherit="always")
    """Channels at the finest level. They double at each coarser one, up to --most-width."""
    most_width: int = setting(64, least=1, most=65536, inherit="always")
    """The most channels at any level."""
    mapping_layers: int = setting(3, least=1, most=100, inherit="always")
    """Dense layers in F."""
    d_layers: int = setting(3, least=1, most=100, inherit="always")
    """Dense layers in D."""
    lr: float = setting(0.002, least=0, most=1e30)
    """The learning rate of all optimizers."""
    r1: float = setting(10.0, least=0, most=1e30)
    """Gamma of the R1 penalty."""
    style_mixing: float = setting(0.9, least=0, most=1)
    """The probability of style mixing."""


@dataclass(frozen=True)
class Scales:
    """Keywords for each kind of layer, which set its initial scale and its learning-rate multiplier."""

    g_styles: dict[str, Any]
    e_styles: dict[str, Any]
    colours: dict[str, Any]
    noise: dict[str, Any]


SCALES = {
    "official": Scales(
        dict(equalized=1.0, gain=1.0), dict(equalized=1.0), dict(equalized=1.0, gain=0.03), dict(gain=0.05)
    ),
    "separate": Scales(dict(equalized=0.5), dict(equalized=0.5), dict(equalized=0.25), {}),
}


class Levels(keras.Layer):
    """A progressively grown network: named parts, of which each stage of training uses some."""

    def __init__(self, parts: Sequence[keras.Layer], name: str) -> None:
        super().__init__(name=name)
        self.parts = {part.name: part for part in parts}
        self.built = True


class StyleALAE(Model):
    settings: Settings
    Settings = Settings
    abilities = ("generate", "reconstruct", "style")
    averaged = ("mapping", "generator", "encoder")
    image_sizes = tuple(2**level for level in range(2, 11))
    presets = {
        "default": dict(steps=20_000, batch_size=16, lr=0.003, r1=0.5, style_mixing=0, ema_half_life=2000),
        "base": dict(
            image_size=4, latent_size=100, width=128, most_width=128, batch_size=128, steps=math.ceil(500_000 / 128)
        ),
    }

    @classmethod
    def takes_size(cls, height: int, width: int) -> bool:
        return doubles_from_four(height, width, cls.image_sizes)

    # Level 0 is 4x4 and is stage 0. Each further level fades in for one stage, and trains fully faded in for the next.

    @property
    def levels(self) -> int:
        return int(math.log2(min(self.settings.height_and_width))) - 1

    def stage(self, progress: float) -> int:
        """The stages are equally long, except that the last is twice as long as the others."""
        return min(int(progress * 2 * self.levels), 2 * self.levels - 2)

    def growth(self, stage: int, progress: Any) -> tuple[int, Any]:
        """The stage's level, and how far it has faded in, from 0 to 1, or None once it has fully faded in."""
        return (stage + 1) // 2, (progress * 2 * self.levels - stage if stage % 2 else None)

    def build(self) -> None:
        s = self.settings
        self.networks = {
            "mapping": self.mapping(),
            "generator": Levels([p for level in range(self.levels) for p in self.generator_level(level)], "generator"),
            "encoder": Levels([p for level in range(self.levels) for p in self.encoder_level(level)], "encoder"),
            "discriminator": self.discriminator(),
        }
        trained = dict(critic=["encoder", "discriminator"], artist=["mapping", "generator"])
        if s.design == "separate":
            trained["autoencoder"] = ["generator", "encoder"]
        self.optimizers = {
            name: Optimizer(keras.optimizers.Adam(s.lr, 0.0, 0.99), nets) for name, nets in trained.items()
        }

    def width(self, level: int) -> int:
        return min(self.settings.most_width, self.settings.width * 2 ** (self.levels - 1 - max(level, 0)))

    def maps(self, level: int, channels: int) -> list[int]:
        return [*(side >> (self.levels - 1 - level) for side in self.settings.height_and_width), channels]

    def mapping(self) -> keras.Model:
        s = self.settings
        z = keras.Input([s.latent_size])
        if s.design == "separate":
            return keras.Model(z, dense_stack(z, s.mapping_layers, s.latent_size, 0.01, activate), name="mapping")
        unit = z * ops.rsqrt(ops.mean(z * z, axis=1, keepdims=True) + 1e-8)
        return keras.Model(
            z, activate(dense_stack(unit, s.mapping_layers, s.latent_size, 0.1, activate)), name="mapping"
        )

    def discriminator(self) -> keras.Model:
        """In the official design D is linear, so E has to produce a w that separates real from fake."""
        s = self.settings
        w = keras.Input([s.latent_size])
        rate, between = (1.0, activate) if s.design == "separate" else (0.1, lambda x: x)
        return keras.Model(w, dense_stack(w, s.d_layers, 1, rate, between), name="discriminator")

    def blurred(self, x: Any) -> Any:
        """Blur with the filter [1, 2, 1], computed as two 2x2 average pools."""
        if self.settings.design == "separate":
            return x
        x = ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])
        return ops.average_pool(ops.average_pool(x, 2, 1), 2, 1)

    def generator_level(self, level: int) -> tuple[keras.Model, keras.Model]:
        s, side, width = self.settings, 4 * 2**level, self.width(level)
        scales = SCALES[s.design]
        w, below = (
            keras.Input([s.latent_size]),
            keras.Input(self.maps(level - 1, self.width(level - 1)), dtype=compute_type()),
        )
        x = nn.Upsample(name="up")(below) if level else nn.Constant(tuple(self.maps(0, width)), name="constant")(w)
        for name in "ab":
            if level or name == "b" or s.design == "separate":  # a convolution of the constant is a constant
                x = nn.Conv(width, 3, equalized=1.0, name=f"conv_{name}")(x)
            if level and name == "a":
                x = self.blurred(x)
            x = nn.Noise(**scales.noise, name=f"noise_{name}")(x)
            x = nn.InstanceNorm(affine=False, name=f"norm_{name}")(ops.leaky_relu(x, 0.2))
            x = nn.modulate(
                x, *(nn.Dense(width, **scales.g_styles, name=f"{role}_{name}")(w) for role in ("gain", "shift"))
            )
        maps = keras.Input(self.maps(level, width), dtype=compute_type())
        image = layers.Identity(dtype="float32", name="float32")(
            nn.Conv(s.channels, 1, **scales.colours, name="colours")(maps)
        )
        return keras.Model([below, w] if level else w, x, name=f"block{side}"), keras.Model(
            maps, image, name=f"to_image{side}"
        )

    def encoder_level(self, level: int) -> tuple[keras.Model, keras.Model]:
        s, side = self.settings, 4 * 2**level
        x = maps = keras.Input(self.maps(level, self.width(level)), dtype=compute_type())
        styles = []
        for name, width in (("a", self.width(level)), ("b", self.width(level - 1))):
            if name == "b" and level:
                x = layers.AveragePooling2D(2, name="down")(self.blurred(x))
            x = ops.cast(ops.leaky_relu(nn.Conv(width, 3, equalized=1.0, name=f"conv_{name}")(x), 0.2), "float32")
            mean = ops.mean(x, axis=(1, 2), keepdims=True)
            x = x - mean
            deviation = ops.sqrt(ops.mean(x * x, axis=(1, 2), keepdims=True) + 1e-5)
            moments = ops.concatenate([mean, deviation], axis=-1)[:, 0, 0]
            styles.append(
                nn.Dense(s.latent_size, **SCALES[s.design].e_styles, dtype="float32", name=f"style_{name}")(moments)
            )
            x = ops.cast(x * (1 / deviation), compute_type())
        image = keras.Input(self.maps(level, s.channels))
        features = ops.leaky_relu(nn.Conv(self.width(level), 1, equalized=1.0, name="features")(image), 0.2)
        return keras.Model(maps, [x, styles[0] + styles[1]], name=f"block{side}"), keras.Model(
            image, features, name=f"from_image{side}"
        )

    def draw(self, styles: Sequence[Any], level: int, fade: Any) -> Any:
        """Run G up to `level`, with a w for each level."""
        parts = self.networks["generator"].parts
        below, x = None, parts["block4"](styles[0])
        for index in range(1, level + 1):
            below, x = x, parts[f"block{4 * 2**index}"]([x, styles[index]])
        image = parts[f"to_image{4 * 2**level}"](x)
        return image if fade is None else blend(enlarge(parts[f"to_image{2 * 2**level}"](below), 2), image, fade)

    def encode(self, images: Any, level: int, fade: Any) -> Any:
        parts = self.networks["encoder"].parts
        x, w = parts[f"block{4 * 2**level}"](parts[f"from_image{4 * 2**level}"](images))
        if fade is not None:  # the new block's styles fade in with its feature maps
            x, w = blend(parts[f"from_image{2 * 2**level}"](shrink(images, 2)), x, fade), fade * w
        for index in reversed(range(level)):
            x, style = parts[f"block{4 * 2**index}"](x)
            w += style
        return w

    def at_level(self, images: Any, level: int, fade: Any) -> Any:
        """Real images at this level's resolution, with the same fade-in as the generated ones."""
        images = shrink(images, 2 ** (self.levels - 1 - level))
        return images if fade is None else blend(enlarge(shrink(images, 2), 2), images, fade)

    def phases(self, stage: int) -> Sequence[Phase]:
        is_shared = self.settings.design == "official"
        latent = {"latent": "artist", "latent_e": "critic"} if is_shared else {"latent": "autoencoder"}
        return [
            Phase(functools.partial(self._d_losses, stage), {"d": "critic"}),
            Phase(functools.partial(self._g_losses, stage), {"g": "artist"}),
            Phase(functools.partial(self.autoencoder_losses, stage), latent),
        ]

    @functools.cached_property
    def _adversary(self) -> Adversary:
        return Adversary(self, nn.Loss.named("gan"), regularisers=["r1"])

    def critic(self, images: Any, condition: tuple[int, Any]) -> Any:
        """The logits D(E(images)). `condition` is the level, and how far it has faded in."""
        return self.networks["discriminator"](self.encode(images, *condition))[:, 0]

    def d_loss(self, forward: nn.ForwardPass) -> dict[str, Any]:
        """The discriminator's adversarial loss. `_d_losses` adds R1."""
        return {"d": self._adversary.d_loss(forward)}

    def g_loss(self, forward: nn.ForwardPass) -> dict[str, Any]:
        return {"g": self._adversary.g_loss(forward)}

    def fakes(self, level: int, fade: Any) -> Any:
        w, other = self.networks["mapping"](self.latents()), self.networks["mapping"](self.latents())
        crossing = ops.where(
            nn.uniform([1]) < self.settings.style_mixing, 1 + nn.integers([1], max(level, 1)), level + 1
        )
        return self.draw([ops.where(index < crossing, w, other) for index in range(level + 1)], level, fade)

    def _forward(self, stage: int, batch: Batch) -> nn.ForwardPass:
        growth = self.growth(stage, batch.progress)
        return nn.ForwardPass(self.critic, self.at_level(batch.images, *growth), self.fakes(*growth), growth)

    def _d_losses(self, stage: int, batch: Batch) -> dict[str, Any]:
        return nn.summed("d", *self._adversary.d_terms(self._forward(stage, batch), self.d_loss))

    def _g_losses(self, stage: int, batch: Batch) -> dict[str, Any]:
        return nn.summed("g", self.g_loss(self._forward(stage, batch)))

    def autoencoder_losses(self, stage: int, batch: Batch) -> dict[str, Any]:
        growth = self.growth(stage, batch.progress)
        w = self.networks["mapping"](self.latents())
        errors = ops.stop_gradient(w) - self.encode(self.draw([w] * self.levels, *growth), *growth)
        loss = ops.mean(errors**2, axis=1)
        return {"latent": loss, "latent_e": loss} if self.settings.design == "official" else {"latent": loss}

    @property
    def grown(self) -> tuple[int, Any]:
        return self.growth(self.stage(self.progress), self.progress)

    def picture(self, w: Any) -> Any:
        return self._at_full_size([w] * self.levels)

    def _at_full_size(self, styles: Sequence[Any]) -> Any:
        """Generate at the level that training has reached, and enlarge to the full size."""
        level, fade = self.grown
        return ops.clip(enlarge(self.draw(styles, level, fade), 2 ** (self.levels - 1 - level)), -1, 1)

    def generate(self, z: Any, labels: Any) -> Any:
        return self.picture(self.networks["mapping"](z))

    def generate_truncated(self, z: Any, labels: Any, truncation: float) -> Any:
        return self.picture(self.to_styles(z, labels, truncation)[:, 0])

    def to_styles(self, z: Any, labels: Any, truncation: float) -> Any:
        w = (mapping := self.networks["mapping"])(z)
        if truncation != 1:
            w = blend(ops.mean(mapping(self.seeded_latents(range(1024))), axis=0), w, truncation)
        return ops.repeat(w[:, None], self.levels, axis=1)

    def from_styles(self, styles: Any) -> Any:
        return self._at_full_size(ops.unstack(styles, axis=1))

    def reconstruct(self, images: Any) -> Any:
        return self.picture(self.encode(self.at_level(images, *self.grown), *self.grown))

    def preview(self, reals: Sequence[Any]) -> Sequence[Any]:
        """Six rows of samples, then real images above their reconstructions."""
        return [*super().preview(reals)[:6], reals[0], self.reconstruct(reals[0])]


def activate(x: Any) -> Any:
    return ops.leaky_relu(x, 0.2)


def dense_stack(x: Any, depth: int, outputs: int, rate: float, between: Callable[[Any], Any]) -> Any:
    for index in range(depth - 1):
        x = between(nn.Dense(x.shape[-1], equalized=rate, dtype="float32", name=f"layer{index}")(x))
    return nn.Dense(outputs, equalized=rate, dtype="float32", name="last")(x)


def compute_type() -> str:
    return keras.config.dtype_policy().compute_dtype


def blend(old: Any, new: Any, fade: Any) -> Any:
    return old + (new - old) * (fade if isinstance(fade, float) else ops.cast(fade, old.dtype))


def enlarge(images: Any, factor: int) -> Any:
    return images if factor == 1 else ops.repeat(ops.repeat(images, factor, axis=1), factor, axis=2)


def shrink(images: Any, factor: int) -> Any:
    return images if factor == 1 else ops.average_pool(images, factor, factor)
