"""The moving average of the generators' weights."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from gan_dist.protocol.variables import live_name
from gan_dist.runtime.compiling import Compiled
from gan_dist.settings.training import Settings
from gan_dist.step.state import TrainState

WARM_UP = 0.05
"""Early on, the half-life is at most this part of the images seen, so the first weights are soon forgotten."""


def decay(settings: Settings, step: int) -> float:
    """The weight that the average keeps in the update that ends `step`, counted from 1."""
    batch = settings.batch_size
    if settings.ema_decay is not None:
        settled = settings.ema_decay
    else:
        settled = 0.5 ** (batch / settings.ema_half_life) if settings.ema_half_life else 0.0
    return min(settled, 0.5 ** (1 / (WARM_UP * step)))


def updater(state: TrainState, xla: bool) -> Callable[[float], None]:
    """A function that moves the averages, given the decay."""

    def move(rate: tf.Tensor) -> None:
        for name, average in state.averages.items():
            average.value.assign_add(rate * (tf.convert_to_tensor(state.weights[live_name(name)]) - average.value))

    compiled = Compiled(move, xla)
    return lambda decay: compiled(np.float32(1 - decay))
