"""The moving average of the generators' weights."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist.training import state
from gan_dist.training.compiling import compiled
from gan_dist.training.model import Model

WARM_UP = 0.05
"""Early on, the half-life is at most this part of the images seen, so the first weights are soon forgotten."""


def decay(settings: Any, step: int) -> float:
    """The weight that the average keeps in the update that ends `step`, counted from 1."""
    batch = settings.batch_size
    if settings.ema_decay is not None:
        settled = settings.ema_decay
    else:
        settled = 0.5 ** (batch / settings.ema_half_life) if settings.ema_half_life else 0.0
    return min(settled, 0.5 ** (1 / (WARM_UP * step)))


class Average:
    def __init__(self, model: Model, xla: bool) -> None:
        live = state.variables_of({name: model.networks[name] for name in model.averaged}, "ema")
        self._live = {name: variable for name, variable in live.items() if variable.trainable}
        self.variables = {name: keras.Variable(v.numpy(), trainable=False) for name, v in self._live.items()}
        self._compiled = compiled(self._move, xla)

    def update(self, decay: float) -> None:
        self._compiled(np.float32(1 - decay))

    def restart(self) -> None:
        state.assign(self.variables, state.read(self._live))

    def _move(self, rate: tf.Tensor) -> None:
        for name, average in self.variables.items():
            average.value.assign_add(rate * (tf.convert_to_tensor(self._live[name]) - average.value))
