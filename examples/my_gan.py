"""A model of your own: horovodrun -np 2 python -m gan_dist.train --model examples/my_gan.py --hidden 128"""

from dataclasses import dataclass

import keras
from keras import layers, ops

import gan_dist
from gan_dist import Batch, Optimizer, Phase, nn


@dataclass(frozen=True, kw_only=True)
class Settings(gan_dist.Settings):
    hidden: int = 256
    """Units in the hidden layers."""


class MyGAN(gan_dist.Model):
    Settings = Settings
    presets = {"default": {"steps": 3000}}

    def build(self) -> None:
        s = self.settings
        shape = (s.image_size, s.image_size, s.channels)

        z = keras.Input([32])
        x = layers.ReLU()(nn.BatchNorm(name="norm")(layers.Dense(s.hidden, name="hidden")(z)))
        x = layers.Dense(s.image_size**2 * s.channels, activation="tanh", name="pixels")(x)
        generator = keras.Model(z, layers.Reshape(shape, dtype="float32")(x))

        images = keras.Input(shape)
        x = layers.Dense(s.hidden, activation="leaky_relu", name="hidden")(layers.Flatten()(images))
        discriminator = keras.Model(images, layers.Dense(1, dtype="float32", name="logit")(nn.Dropout(0.2)(x)))

        self.networks = {"generator": generator, "discriminator": discriminator}
        self.optimizers = {name: Optimizer(keras.optimizers.Adam(5e-4, 0.5), [name]) for name in self.networks}

    def phases(self, stage: int) -> list[Phase]:
        return [Phase(self.losses, trains={"d": "discriminator", "g": "generator"})]

    def losses(self, batch: Batch) -> dict[str, object]:
        """One value a sample. The trainer takes the mean over the global batch."""
        judge = self.networks["discriminator"]
        real, fake = judge(batch.images), judge(self.networks["generator"](self.latents()))
        return {"d": ops.softplus(-real) + ops.softplus(fake), "g": ops.softplus(-fake)}
