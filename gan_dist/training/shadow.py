"""A float32 copy of the model that holds the averaged weights. Using it cannot disturb training."""

from typing import Any

import numpy as np
import tensorflow as tf

from gan_dist import hashing, nn
from gan_dist.nn import context
from gan_dist.nn.naming import sublayers
from gan_dist.training import state
from gan_dist.training.model import Model, latents_for, seeded_labels
from gan_dist.training.state import Tensors

_CALIBRATION_SAMPLES = 256
_PIXELS_AT_ONCE = 2**16


class Shadow:
    def __init__(self, model_class: type[Model], settings: Any, classes: int) -> None:
        self.model = state.build_model(model_class, settings, classes)
        self._networks = {name: self.model.networks[name] for name in self.model.averaged}
        self.variables = state.variables_of(self._networks, "ema")

    def follow(self, tensors: Tensors, progress: float) -> Tensors:
        """Take the averaged weights out of a trainer's state. Returns them with statistics of their own."""
        self.model.progress = progress
        live = {name: tensors.get(name, tensors["network" + name.removeprefix("ema")]) for name in self.variables}
        state.assign(self.variables, live)
        for layer in state.spectral_layers(*self._networks.values()):
            layer.refresh(state.SETTLING_ROUNDS)
        layers = [layer for network in self._networks.values() for _, layer in sublayers(network)]
        if self.model.latent_size and any(isinstance(layer, nn.BatchNorm) for layer in layers):
            self._calibrate()
        return state.read(self.variables)

    def _calibrate(self) -> None:
        """The running statistics describe the live weights, so measure these on fixed latents."""
        model, group = self.model, self.model.settings.group_size
        key = tf.constant(np.uint64(hashing.key(hashing.Purpose.CALIBRATION)))
        size = max(1, min(_CALIBRATION_SAMPLES, _PIXELS_AT_ONCE // model.settings.image_size**2) // group) * group
        for done, first in enumerate(range(0, _CALIBRATION_SAMPLES, size)):
            seeds = range(first, first + size)
            with context.training(context.Pass(key, np.int64(first), size, group)) as report:
                model.generate(latents_for(model, seeds, hashing.Purpose.CALIBRATION), seeded_labels(model, seeds))
            for layer, statistics in report.mean_statistics():
                layer.commit(statistics, momentum=done / (done + 1))
