"""A plain Keras GAN, made distributed by the five numbered lines: horovodrun -np 2 python examples/keras_gan.py"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from gan_dist import callbacks, current_cluster_size, current_rank, optimizers  # 1

rank, size = current_rank(), current_cluster_size()  # 2


class GAN(keras.Model):
    """It learns points on a ring."""

    def __init__(self) -> None:
        super().__init__()
        self.generator, self.discriminator = (
            keras.Sequential([keras.Input([n]), *(layers.Dense(64, "leaky_relu") for _ in range(2)), layers.Dense(m)])
            for n, m in ((8, 2), (2, 1))
        )
        self.trackers = [keras.metrics.Mean(name=name) for name in ("g", "d")]

    def compile(self, *optimizers: keras.optimizers.Optimizer) -> None:
        super().compile()
        self.g_optimizer, self.d_optimizer = optimizers

    def train_step(self, reals: tf.Tensor) -> dict[str, Any]:
        with tf.GradientTape(persistent=True) as tape:
            fakes = self.generator(tf.random.normal([tf.shape(reals)[0], 8]))
            real, fake = self.discriminator(reals), self.discriminator(fakes)
            losses = [tf.reduce_mean(x) for x in (tf.nn.softplus(-fake), tf.nn.softplus(-real) + tf.nn.softplus(fake))]
        players = (self.generator, self.g_optimizer), (self.discriminator, self.d_optimizer)
        for loss, tracker, (network, optimizer) in zip(losses, self.trackers, players, strict=True):
            optimizer.apply(tape.gradient(loss, network.trainable_weights), network.trainable_weights)
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}


angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 38_400).astype("float32")
points = np.stack([np.cos(angles), np.sin(angles)], axis=1)
points = points[rank : len(points) // size * size : size]  # 3: a share each, all equally long

gan = GAN()
gan.compile(*(optimizers.SynchronousSGDOptimizer(keras.optimizers.Adam(rate, 0.5)) for rate in (5e-4, 2e-3)))  # 4
together = [callbacks.BroadcastGlobalVariablesCallback(0), callbacks.MetricAverageCallback()]  # 5
gan.fit(points, batch_size=64, epochs=5, callbacks=together, verbose=2)

radii = np.linalg.norm(gan.generator(np.random.default_rng(1).normal(size=(1000, 8))), axis=1)
print(f"radius {radii.mean():.6f}, give or take {radii.std():.2f}")
