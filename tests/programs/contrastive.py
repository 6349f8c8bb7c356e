"""A small one-way translator in the manner of CUT, to show that the public names are enough for one."""

import functools

import keras
from keras import ops

import gan_dist
from gan_dist import Adversary, Optimizer, Phase, nn

POSITIONS = 8


class Contrastive(gan_dist.Model):
    domains, directions = {"a": "sandal", "b": "sneaker"}, ("a2b",)
    tiling = (1, 2)
    presets = {"default": dict(image_size=8, batch_size=4, group_size=1, max_images=24, steps=2)}

    def build(self):
        images, features = keras.Input([None, None, self.settings.channels]), keras.Input([POSITIONS, 4])
        hidden = nn.Conv(4, 3, name="first")(images)
        output = nn.Conv(self.settings.channels, 3, dtype="float32", name="last")(ops.relu(hidden))
        self._encoder = keras.Model(images, hidden)
        self.networks = {
            "generator": keras.Model(images, output),
            "head": keras.Model(features, nn.Dense(4, dtype="float32", name="head")(features)),
            "discriminator": keras.Model(images, nn.Conv(1, 3, 2, dtype="float32", name="logits")(images)),
        }
        trained = {"g": ["generator", "head"], "d": ["discriminator"]}
        self.optimizers = {name: Optimizer(keras.optimizers.Adam(1e-2), own) for name, own in trained.items()}

    @functools.cached_property
    def adversary(self):
        return Adversary(self, nn.Loss.named("lsgan"))

    def phases(self, stage):
        return [Phase(self.d_losses, {"d": "d"}), Phase(self.g_losses, {"g": "g"})]

    def forward(self, batch):
        a, b = batch.domains
        return nn.ForwardPass(lambda images, _: self.networks["discriminator"](images), b, self.translate(a), None)

    def d_losses(self, batch):
        return nn.summed("d", *self.adversary.d_terms(self.forward(batch)))

    def g_losses(self, batch):
        forward, (height, width, _) = self.forward(batch), self.data_spec.shape
        places = nn.integers([POSITIONS, 1], height * width)

        def embedded(images):
            features = ops.reshape(self._encoder(images), [-1, height * width, 4])
            return ops.normalize(self.networks["head"](ops.take_along_axis(features, places, axis=1)))

        keys = ops.stop_gradient(embedded(batch.domains[0]))
        logits = ops.einsum("nqc,nkc->nqk", embedded(forward.fakes), keys) / 0.07
        nce = -ops.mean(ops.log_softmax(logits) * ops.eye(POSITIONS), axis=(1, 2)) * POSITIONS
        return nn.summed("g", {"g": self.adversary.g_loss(forward)}, {"nce": nce})

    def translate(self, images, direction="a2b"):
        return self.networks["generator"](images)
