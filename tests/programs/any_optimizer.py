"""A tiny autoencoder, trained by the optimizer that --optimizer names."""

import dataclasses

import keras
import tensorflow as tf
from keras import optimizers

import gan_dist
from gan_dist import nn

_PLAIN = "Adadelta Adafactor Adagrad Adam Adamax AdamW Ftrl Lamb Lion Muon Nadam RMSprop ScheduleFreeAdamW SGD"
OPTIMIZERS = {name: lambda name=name: getattr(optimizers, name)(0.01) for name in _PLAIN.split()} | {
    "momentum": lambda: optimizers.SGD(0.01, momentum=0.9, nesterov=True, weight_decay=0.1, clipnorm=0.01),
    "centered": lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "amsgrad": lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.01, 6), amsgrad=True),
    "accumulating": lambda: optimizers.Adam(0.01, gradient_accumulation_steps=2),
    "ema": lambda: optimizers.Adam(0.01, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "LossScale": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.01, momentum=0.5)),
    "Multi": lambda: optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.SGD(0.01, momentum=0.5), {".*bias": optimizers.Adam(0.01)})
    ),
}


class AnyOptimizer(gan_dist.Model):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Settings(gan_dist.Settings):
        optimizer: str = "SGD"

    presets = {"default": dict(image_size=4, batch_size=6, group_size=2, max_images=20)}
    averaged, latent_size = ("net",), 0

    def build(self):
        self.layers = [nn.Conv(3, 3, name="a"), nn.Dense(5, name="b"), nn.Dense(1, name="c")]
        self.networks = {"net": keras.Sequential([keras.Input([4, 4, 1]), *self.layers])}
        self.optimizers = {"net": gan_dist.Optimizer(OPTIMIZERS[self.settings.optimizer](), ["net"])}

    def errors(self, images):
        return tf.reduce_mean((self.networks["net"](images) - images) ** 2, axis=(1, 2, 3))

    def phases(self, stage):
        return [gan_dist.Phase(lambda batch: {"l2": self.errors(batch.images)}, {"l2": "net"})]

    def step_by_hand(self, pixels):
        optimizer, weights = self.optimizers["net"].optimizer, self.networks["net"].trainable_weights
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean(self.errors(tf.constant(pixels / 127.5 - 1, tf.float32))))
        optimizer.apply(tape.gradient(loss, weights), weights)
