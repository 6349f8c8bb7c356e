"""A small autoencoder in the manner of VQGAN, to show that the public names are enough for one."""

import functools
from dataclasses import dataclass

import keras
from keras import ops

import gan_dist
from gan_dist import Adversary, Optimizer, Phase, nn


@dataclass(frozen=True, kw_only=True)
class Settings(gan_dist.Settings):
    d_start: int = 2
    r1: float = 0.1


class Autoencoder(gan_dist.Model):
    Settings = Settings
    abilities, averaged = ("reconstruct",), ("autoencoder",)
    presets = {"default": dict(image_size=8, batch_size=12, group_size=2, max_images=24, steps=5)}

    def build(self):
        images = keras.Input(self.data_spec.shape)
        self._last = nn.Conv(self.settings.channels, 3, dtype="float32", name="last")
        hidden = ops.relu(nn.BatchNorm(name="norm")(nn.Conv(4, 3, name="first")(images)))
        logits = nn.Conv(1, 3, dtype="float32", name="logits")(ops.relu(nn.Conv(4, 3, 2, name="down")(images)))
        self.networks = {
            "autoencoder": keras.Model(images, self._last(hidden)),
            "discriminator": keras.Model(images, logits),
        }
        self.optimizers = {name: Optimizer(keras.optimizers.Adam(1e-2), [name]) for name in self.networks}
        self.state = {name: nn.GradientNorm(self._last.kernel.shape) for name in ("l1", "adversarial")}

    @functools.cached_property
    def adversary(self):
        return Adversary(self, nn.Loss.named("hinge"), regularisers=["r1"])

    def phases(self, stage):
        late = self.settings.d_start
        return [
            Phase(self.l1_alone, {"l1": "autoencoder"}, stop=late),
            Phase(self.measure, {}, start=late),
            Phase(self.g_losses, {"g": "autoencoder"}, start=late),
            Phase(self.d_losses, {"d": "discriminator"}, start=late),
        ]

    def forward(self, batch):
        def critic(images, condition):
            return self.networks["discriminator"](images)

        return nn.ForwardPass(critic, batch.images, self.reconstruct(batch.images), None)

    def terms(self, batch):
        forward = self.forward(batch)
        terms = {"l1": abs(forward.fakes - forward.reals), "adversarial": self.adversary.g_loss(forward)}
        return {name: ops.mean(values, axis=(1, 2, 3)) for name, values in terms.items()}

    def l1_alone(self, batch):
        return {"l1": ops.mean(abs(self.reconstruct(batch.images) - batch.images), axis=(1, 2, 3))}

    def measure(self, batch):
        for name, losses in self.terms(batch).items():
            self.state[name].measure(losses, self._last.kernel)
        return {}

    def g_losses(self, batch):
        l1, adversarial = self.terms(batch).values()
        weight = self.state["l1"].norm() / (self.state["adversarial"].norm() + 1e-4)
        return {"g": l1 + weight * adversarial, "l1": l1, nn.Metric("weight"): weight * ops.ones_like(l1)}

    def d_losses(self, batch):
        return nn.summed("d", *self.adversary.d_terms(self.forward(batch)))

    def reconstruct(self, images):
        return self.networks["autoencoder"](images)
