"""The exponential moving average (EMA) of the generators' weights."""

import tensorflow as tf

from gan_dist.protocol.variables import Variables, live_name
from gan_dist.settings.training import Settings
from gan_dist.step.state import TrainState

WARM_UP = 0.05
"""Early on, the half-life is at most this fraction of the images seen, so the initial weights are soon forgotten."""


def decay(settings: Settings, step: int, scheduled: float | None = None) -> float:
    """The EMA's decay for the update at the end of `step`, counted from 1.

    A `scheduled` half-life takes the place of the settings and of the warm-up. Fine-tuning has no warm-up, since its
    initial weights are worth keeping.
    """
    batch = settings.batch_size
    if scheduled is not None:
        return 0.5 ** (batch / scheduled) if scheduled else 0.0
    if settings.ema_decay is not None:
        settled = settings.ema_decay
    else:
        settled = 0.5 ** (batch / settings.ema_half_life) if settings.ema_half_life else 0.0
    return settled if settings.init_from else min(settled, 0.5 ** (1 / (WARM_UP * step)))


def move(state: TrainState, averages: Variables, rate: tf.Tensor) -> None:
    """Update the EMA of each weight in `averages`. `rate` is 1 - decay."""
    for name, average in averages.items():
        change = rate * (tf.convert_to_tensor(state.weights[live_name(name)]) - average.value)
        average.value.assign_add(change, read_value=False)
