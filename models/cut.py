"""CUT (Park, Efros, Zhang and Zhu, 2020): one translator, whose output keeps the patches of its input by contrast."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
from keras import layers, ops

from gan_dist import Adversary, Augmentation, AugmentSettings, Batch, Model, Optimizer, Phase, UsageError, nn, setting

_TEMPERATURE = 0.07


@dataclass(frozen=True, kw_only=True)
class Settings(AugmentSettings):
    data_a: str | None = None
    """The images to translate, in place of trainA in --data."""
    data_b: str | None = None
    """The images of the target domain, in place of trainB in --data."""
    design: Literal["paper", "colour-skip"] = setting("paper", inherit="always")
    """paper: the official networks. colour-skip, in the default preset: the generator also has a skip connection."""
    width: int = setting(None, least=1, most=65536, inherit="always")
    """Channels at the generator's finest level. Default: 64 at 256 pixels, down to 16."""
    blocks: int = setting(None, least=1, most=100, inherit="always")
    """Residual blocks in the generator. Default: 9 at 256 pixels, 6 at 128, and 3 below."""
    d_width: int = setting(None, least=1, most=65536, inherit="always")
    """Channels at the discriminator's finest level. Default: as --width."""
    d_depth: int = setting(None, least=1, most=12, inherit="always")
    """How many times the discriminator halves the image. Default: 3, and 2 below 128 pixels."""
    head_width: int = setting(None, least=1, most=65536, inherit="always")
    """The length of a patch's embedding. Default: four times --width."""
    positions: int = setting(None, least=2, most=65536)
    """The patches that are contrasted at each of five layers. Default: 256, and 64 below 128 pixels."""
    nce_weight: float = setting(1.0, least=0, most=1e30)
    """The weight of PatchNCE."""
    nce_identity: bool = True
    """Average PatchNCE with that of the target domain's images, which the generator should leave as they are."""
    flip_equivariance: bool = False
    """Mirror half of the generator's inputs, and their features back, as FastCUT does."""
    lr: float = setting(None, least=0, most=1e30)
    """The learning rate until --decay-from. Default: 2e-4, more below 256 pixels."""
    decay_from: float = setting(0.5, least=0, most=0.999)
    """The part of the run after which the rate falls to 0."""
    jitter: float = setting(286 / 256, least=1, most=4)
    """Images are enlarged by this factor, and then cropped at random."""


def generator(s: Settings) -> tuple[keras.Model, list[Any]]:
    """CycleGAN's ResNet with antialiased resampling. Also returns the five maps whose patches are contrasted."""
    images = keras.Input([None, None, s.channels], name="images")
    taps = [ops.pad(images, [[0, 0], [3, 3], [3, 3], [0, 0]], "reflect")]
    x = ops.relu(_norm(_conv(s, taps[0], s.width, 7, "valid", "first"), "first"))
    for level in (1, 2):
        taps.append(_conv(s, x, s.width * 2**level, 3, "same", f"down{level}"))
        x = nn.BlurPool(name=f"down{level}_pool")(ops.relu(_norm(taps[-1], f"down{level}")))
    blocks = []
    for name in (f"block{index}" for index in range(s.blocks)):
        y = ops.relu(_norm(_conv(s, x, 4 * s.width, 3, "reflect", f"{name}a"), f"{name}a"))
        blocks.append(x := x + _norm(_conv(s, y, 4 * s.width, 3, "reflect", f"{name}b"), f"{name}b"))
    for level in (1, 0):
        x = _conv(s, nn.BilinearUpsample(name=f"up{level}_double")(x), s.width * 2**level, 3, "same", f"up{level}")
        x = ops.relu(_norm(x, f"up{level}"))
    x = _conv(s, x, s.channels, 7, "reflect", "last")
    if s.design == "colour-skip":  # instance norm removes the image's mean colour and contrast
        x += nn.Conv(s.channels, 1, bias=False, stddev=0.02, name="colours")(images)
    made = layers.Activation("tanh", dtype="float32", name="tanh")(x)
    return keras.Model(images, made, name="generator"), [*taps, blocks[0], blocks[s.blocks // 2]]


def discriminator(s: Settings) -> keras.Model:
    """A PatchGAN with antialiased downsampling."""
    x = images = keras.Input([*s.height_and_width, s.channels], name="images")
    for level in range(s.d_depth + 1):
        x = _conv(s, x, s.d_width * min(8, 2**level), 4, 1, f"down{level}")
        x = ops.leaky_relu(_norm(x, f"down{level}") if level else x, 0.2)
        x = nn.BlurPool(name=f"down{level}_pool")(x) if level < s.d_depth else x
    logits = layers.Identity(dtype="float32", name="float32")(_conv(s, x, 1, 4, 1, "logits"))
    return keras.Model(images, logits, name="discriminator")


def heads(s: Settings, taps: Sequence[Any]) -> keras.Model:
    """For each tap, two layers that embed its patches."""
    patches, embedded = [keras.Input([None, tap.shape[-1]], dtype=tap.dtype) for tap in taps], []
    for index, x in enumerate(patches):
        x = ops.relu(_dense(s, x, f"head{index}a"))
        embedded.append(layers.Identity(dtype="float32", name=f"head{index}_float32")(_dense(s, x, f"head{index}b")))
    return keras.Model(patches, embedded, name="heads")


def _conv(s: Settings, x: Any, filters: int, size: int, padding: Any, name: str) -> Any:
    return nn.Conv(filters, size, padding=padding, stddev=_stddev(s, size**2 * (x.shape[-1] + filters)), name=name)(x)


def _dense(s: Settings, x: Any, name: str) -> Any:
    return nn.Dense(s.head_width, stddev=_stddev(s, x.shape[-1] + s.head_width), name=name)(x)


def _stddev(s: Settings, fans: int) -> float:
    """The paper has Xavier's with a gain of 0.02."""
    return 0.02 * (2 / fans) ** 0.5 if s.design == "paper" else 0.02


def _norm(x: Any, name: str) -> Any:
    return nn.InstanceNorm(affine=False, name=f"{name}_norm")(x)


_PAPER: dict[str, Any] = dict(image_size=256, channels=3, width=64, lr=2e-4, batch_size=1, flip=True, ema_half_life=0)
_FAST = dict(nce_weight=10, nce_identity=False, flip_equivariance=True, decay_from=0.75)


class CUT(Model):
    settings: Settings
    Settings = Settings
    abilities, directions = ("translate",), ("a2b",)
    domains = {"a": "sneaker", "b": "ankle-boot"}
    image_sizes = range(16, 2049, 4)
    presets = {
        "default": dict(design="colour-skip", steps=4000, batch_size=4, ema_half_life=400),
        "paper": _PAPER | dict(epochs=400),
        "fastcut": _PAPER | _FAST | dict(epochs=200),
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
            head_width=4 * width,
            positions=256 if size >= 128 else 64,
            lr=2e-4 if size >= 256 else 5e-4 if size >= 128 else 1e-3,
        )
        if size < (least := 4 * 2**s.d_depth):
            raise UsageError(f"A discriminator of --d-depth {s.d_depth} needs --image-size {least} or more.")
        return s

    @classmethod
    def stored_size(cls, settings: Any) -> int:
        return round(min(settings.height_and_width) * settings.jitter)

    def build(self) -> None:
        s = self.settings
        translator, taps = generator(s)
        self._with_taps = keras.Model(translator.input, [translator.output, *taps])
        self._taps = keras.Model(translator.input, taps)
        self.networks = {"generator": translator, "heads": heads(s, taps), "discriminator": discriminator(s)}
        trained = {"generator": ["generator", "heads"], "discriminator": ["discriminator"]}
        self.optimizers = {name: Optimizer(keras.optimizers.Adam(s.lr, 0.5), own) for name, own in trained.items()}
        self._augmentation = Augmentation(self)
        self._augmentation.build()
        self._adversary = Adversary(self, nn.Loss.named("lsgan"), self._augmentation)

    def critic(self, images: Any, condition: Any) -> Any:
        """The discriminator's logits for images of the target domain, after augmentation."""
        return self.networks["discriminator"](self._augmentation(images))

    def d_loss(self, forward: nn.ForwardPass) -> dict[str, Any]:
        return {"d": self._adversary.d_loss(forward) / 2}

    def g_loss(self, forward: nn.ForwardPass) -> dict[str, Any]:
        """The generator's adversarial loss. `losses` adds PatchNCE."""
        return {"g": self._adversary.g_loss(forward)}

    def phases(self, stage: int) -> Sequence[Phase]:
        return [Phase(self.losses, {"g": "generator", "d": "discriminator"})]

    def losses(self, batch: Batch) -> dict[str, Any]:
        s = self.settings
        a, b = (nn.random_crop(images, s.height_and_width) for images in batch.domains)
        made, nce = self._translated(a)
        logged = {"nce": nce} | ({"nce_identity": self._translated(b)[1]} if s.nce_identity else {})
        forward = nn.ForwardPass(self.critic, b, made, None)
        contrast = self.scheduled("nce_weight") * sum(logged.values()) / len(logged)
        g = nn.summed("g", self.g_loss(forward), {"g": contrast})
        return g | nn.summed("d", *self._adversary.d_terms(forward, self.d_loss)) | logged

    def _translated(self, images: Any) -> tuple[Any, Any]:
        """The translations, and PatchNCE between each and its source."""
        if not self.settings.flip_equivariance:
            made, *sources = self._with_taps(images)
            return made, self.patch_nce(sources, self._taps(made))
        is_mirrored = nn.uniform([1, 1, 1]) < 0.5

        def mirrored(x: Any) -> Any:
            return ops.where(is_mirrored, ops.flip(x, 2), x)

        made = self.networks["generator"](mirrored(images))
        return made, self.patch_nce(self._taps(images), list(map(mirrored, self._taps(made))))

    def patch_nce(self, sources: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Each patch of an output has to pick its own place among the same patches of its source."""
        areas = [x.shape[1] * x.shape[2] for x in sources]
        places = [nn.choice(min(self.settings.positions, area), area) for area in areas]

        def embedded(maps: Sequence[Any]) -> list[Any]:
            vectors = self.networks["heads"]([nn.at_places(x, own) for x, own in zip(maps, places, strict=True)])
            return [x / (ops.sqrt(ops.sum(x**2, axis=-1, keepdims=True) + 1e-24) + 1e-7) for x in vectors]

        total = 0.0
        for keys, queries in zip(map(ops.stop_gradient, embedded(sources)), embedded(outputs), strict=True):
            logits = ops.matmul(queries / _TEMPERATURE, ops.swapaxes(keys, 1, 2))
            total += ops.mean(ops.logsumexp(logits, axis=2) - ops.sum(queries * keys, axis=2) / _TEMPERATURE, axis=1)
        return total / len(sources)

    def rate(self, progress: float) -> float:
        return min(1.0, (1 - progress) / (1 - self.settings.decay_from))

    def translate(self, images: Any, direction: str) -> Any:
        return self.networks["generator"](images)

    @property
    def tiling(self) -> tuple[int, int]:
        return 4, 24 + 8 * self.settings.blocks
