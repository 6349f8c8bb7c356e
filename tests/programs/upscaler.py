"""A small upscaler in the manner of ESRGAN, to show that the public names are enough for one."""

import functools
from dataclasses import dataclass

import keras
from keras import ops

import gan_dist
from gan_dist import Adversary, Optimizer, Phase, nn


@dataclass(frozen=True, kw_only=True)
class Settings(gan_dist.PairedSettings):
    vgg: str = ""


class Upscaler(gan_dist.Model):
    Settings = Settings
    domains, paired = {"a": None, "b": None}, True
    tiling = (1, 2)
    presets = {"default": dict(image_size=8, batch_size=4, group_size=1, channels=3, input_channels=3, steps=2)}

    @classmethod
    def shape_of(cls, settings, domain):
        side = settings.image_size // 2 if domain == "a" else settings.image_size
        return side, side, 3

    def build(self):
        images = keras.Input([None, None, 3])
        self.networks = {
            "generator": keras.Model(images, nn.UpConv(3, dtype="float32", name="up")(images)),
            "discriminator": keras.Model(images, nn.Conv(1, 3, dtype="float32", name="logits")(images)),
        }
        self.optimizers = {name: Optimizer(keras.optimizers.Adam(1e-2), [name]) for name in self.networks}

    @functools.cached_property
    def frozen_networks(self):
        return {"vgg": nn.VGGFeatures(self.settings.vgg, layers=[1], dtype="float32")}

    @functools.cached_property
    def adversary(self):
        return Adversary(self, nn.Loss.named("gan"))

    def phases(self, stage):
        return [
            Phase(lambda batch: self.pixel_loss(self.forward(batch)), {"l1": "generator"}, stop=1),
            Phase(self.losses, {"g": "generator", "d": "discriminator"}, start=1),
        ]

    def forward(self, batch):
        small, large = batch.domains
        return nn.ForwardPass(
            lambda images, _: self.networks["discriminator"](images), large, self.translate(small), None
        )

    def pixel_loss(self, forward):
        return {"l1": ops.mean(abs(forward.fakes - forward.reals), axis=(1, 2, 3))}

    def losses(self, batch):
        forward = self.forward(batch)
        made, real = (self.frozen_networks["vgg"](images)[0] for images in (forward.fakes, forward.reals))
        terms = {"g": self.adversary.g_loss(forward), "perceptual": abs(made - real), **self.pixel_loss(forward)}
        return nn.summed("g", terms) | nn.summed("d", *self.adversary.d_terms(forward))

    def translate(self, images, direction="a2b"):
        return self.networks["generator"](images)
