"""A minimal GAN in which one rank misbehaves, from some step on."""

import time
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

import gan_dist
from gan_dist.runtime.launcher import detect


@dataclass(frozen=True, kw_only=True)
class Settings(gan_dist.AdversarialSettings):
    fault: str = "none"
    culprit: int = 1
    fault_from: int = 3
    fault_steps: int = 10**6


class Faulty(gan_dist.AdversarialModel):
    Settings = Settings
    presets = {"default": dict(image_size=8, batch_size=8, group_size=2, latent_size=4, max_images=40)}
    calls, slept = 0, False

    def generator(self):
        layers = [gan_dist.nn.Dense(64), gan_dist.nn.BatchNorm(), keras.layers.Reshape([8, 8, 1])]
        return keras.Sequential([keras.Input([4]), *layers])

    def discriminator(self):
        return keras.Sequential([keras.Input([8, 8, 1]), keras.layers.Flatten(), gan_dist.nn.Dense(1)])

    def phases(self, stage):
        (phase,) = super().phases(stage)

        def losses(batch):
            if self.settings.fault == "slow-compile" and detect().rank == self.settings.culprit:
                time.sleep(8)
            factor = tf.reshape(tf.numpy_function(self.misbehave, [], tf.float32), [])
            found = phase.losses(batch)
            if self.settings.fault == "nan-gradient":  # the losses stay as they are
                spoil = tf.custom_gradient(lambda loss: (loss, lambda gradient: factor * gradient))
                return {name: spoil(loss) for name, loss in found.items()}
            return {name: factor * loss for name, loss in found.items()}

        return [gan_dist.Phase(losses, phase.trains)]

    def rate(self, progress):
        if self.is_due("raise") or self.is_due("all-raise"):
            raise RuntimeError("the test's own fault")
        if self.is_due("drift"):
            self.networks["generator"].weights[0].assign_add(1e-3 * np.ones((4, 64), np.float32))
        if self.is_due("round"):
            self.networks["generator"].weights[0].assign_add(1e-7 * np.ones((4, 64), np.float32))
        return 1.0

    def generate(self, z, labels):
        if self.settings.fault == "draw" and detect().rank == self.settings.culprit:
            raise RuntimeError("the test's own fault")
        if self.settings.fault == "slow-save" and not self.slept:  # for longer than mpirun would wait
            self.slept = True
            time.sleep(1)
        return super().generate(z, labels)

    def preview(self, reals):
        if self.settings.fault == "slow-compile":
            time.sleep(8)
        return super().preview(reals)

    def is_due(self, fault):
        s = self.settings
        mine = detect().rank == s.culprit or fault.startswith("all")
        return s.fault == fault and mine and s.fault_from <= self.calls < s.fault_from + s.fault_steps

    def misbehave(self):
        time.sleep(1000 if self.is_due("hang") else 0.02 if self.is_due("slow") else 0)
        factor = np.nan if self.is_due("nan") or self.is_due("nan-gradient") else np.inf if self.is_due("inf") else 1.0
        self.calls += 1
        return np.float32(factor)
