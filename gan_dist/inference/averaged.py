"""A float32 copy of the model in training, holding the EMA weights. Using it cannot disturb training."""

import numpy as np
import tensorflow as tf

from gan_dist import console, hashing, nn
from gan_dist.nn import context
from gan_dist.protocol.building import build_model
from gan_dist.protocol.model import Model, latents_for, seeded_labels
from gan_dist.protocol.variables import (
    Tensors,
    assign,
    averaged_networks,
    layers_of,
    live_name,
    read,
    settle_spectral_norms,
    shared_state,
    variables_of,
)
from gan_dist.settings.training import Resolved

_CALIBRATION_SAMPLES = 256
_PIXELS_AT_ONCE = 2**16


class AveragedCopy:
    def __init__(self, model_class: type[Model], settings: Resolved, classes: int) -> None:
        self.model = build_model(model_class, settings, classes)
        self._networks = averaged_networks(self.model)
        self._variables = variables_of(self._networks, "ema")

    def follow(self, tensors: Tensors, progress: float) -> Tensors:
        """Load the EMA weights from the training state. Returns them, with batch-norm statistics measured for them."""
        self.model.progress = progress
        assign(self._variables, {name: tensors.get(name, tensors[live_name(name)]) for name in self._variables})
        assign(shared_state(self.model), tensors)
        settle_spectral_norms(self._networks)
        has_norms = any(isinstance(layer, nn.BatchNorm) for layer in layers_of(self._networks).values())
        if has_norms and "generate" in self.model.abilities:
            try:
                self._calibrate()
            except Exception as error:  # a failure in the model's `generate` must not prevent the checkpoint
                console.warn_of("measuring the average's statistics", error)
        return read(self._variables)

    def _calibrate(self) -> None:
        """Measure batch-norm statistics for the EMA on fixed latents. The stored ones fit the trained weights."""
        model, group = self.model, self.model.settings.group_size
        height, width, _ = model.data_spec.shape
        key = tf.constant(np.uint64(hashing.key(hashing.Purpose.CALIBRATION)))
        size = max(1, min(_CALIBRATION_SAMPLES, _PIXELS_AT_ONCE // (height * width)) // group) * group
        for done, first in enumerate(range(0, _CALIBRATION_SAMPLES, size)):
            seeds = range(first, first + size)
            with context.training(context.Pass(key, np.int64(first), size, group)) as report:
                model.generate(latents_for(model, seeds, hashing.Purpose.CALIBRATION), seeded_labels(model, seeds))
            for layer, statistics in report.mean_statistics():
                if isinstance(layer, nn.BatchNorm):
                    layer.commit(statistics, momentum=done / (done + 1))
