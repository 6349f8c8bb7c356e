"""Values that change from step to step. Each is held in a variable, so a new value does not retrace the step."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from gan_dist.errors import UsageError

EMA = "ema_half_life"
_DECAYS = ("beta_1", "beta_2")


class Schedules:
    def __init__(self, first: Mapping[str, float], optimizers: Mapping[str, keras.optimizers.Optimizer]) -> None:
        """`first` is what `Model.scheduled_values` gives for the first step."""
        self._names = set(first)
        self._rates = [
            f"{name}/learning_rate"
            for name, optimizer in optimizers.items()
            if any(variable.name == "learning_rate" for variable in optimizer.variables)  # absent with a Keras schedule
        ]
        self._decays = {
            f"{name}/{role}": (optimizer, role)
            for name, optimizer in optimizers.items()
            for role in _DECAYS
            if hasattr(optimizer, role)
        }
        self.variables = {
            name: tf.Variable(value, trainable=False, dtype=tf.float32)
            for name, value in self.checked(first).items()
            if name not in (EMA, *self._rates)
        }
        """Omits learning rates, which use the optimizers' own variables, and the EMA, whose decay Python computes."""
        for name in self._decays.keys() & self._names:
            setattr(*self._decays[name], self.variables[name])
        self._unread = self.variables.keys() - self._decays.keys()

    def checked(self, values: Mapping[str, Any]) -> dict[str, float]:
        if not (values or self._names):
            return {}
        if other := self._names ^ set(values):
            raise UsageError(f"scheduled_values gives {min(other)} at some steps only. Give the same names at all.")
        found = {name: float(value) for name, value in values.items()}
        for name, value in found.items():
            least = 0 if name in (EMA, *self._rates, *self._decays) else -math.inf
            if not (math.isfinite(value) and least <= value < (1 if name in self._decays else math.inf)):
                raise UsageError(f"scheduled_values gives {value} for {name}, which is out of its range.")
        return found

    def read(self, name: str) -> tf.Tensor:
        self._unread.discard(name)
        return tf.convert_to_tensor(self.variables[name])

    def check_all_were_read(self) -> None:
        """Refuse a scheduled value that no loss reads. Call this after every phase has run."""
        if self._unread:
            raise UsageError(
                f"scheduled_values gives {min(self._unread)}, which nothing reads. Read it with self.scheduled in a "
                f"loss, or give one of {', '.join([*self._rates, *self._decays, EMA])}."
            )
