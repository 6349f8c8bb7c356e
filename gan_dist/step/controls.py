"""The numbers that change from step to step: random keys, progress, learning rates and votes.

A copy to a GPU waits for the work that is queued there. So a thread sends these some steps early, as the feed does the
batches, and the call of a step takes only tensors that are already on the device.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gan_dist import hashing
from gan_dist.distributed.agreement import VOTES, Vote, to_counts
from gan_dist.protocol.model import Phase
from gan_dist.protocol.schedules import EMA
from gan_dist.step import ema
from gan_dist.step.program import UNCHANGED, to_words
from gan_dist.step.state import TrainState

STEPS_AHEAD = 2


class _Step(NamedTuple):
    step: int
    own_step: int
    rates: dict[str, float]
    scheduled: dict[str, float]
    arguments: Callable[[], tuple[Any, ...]]


class Controls:
    """The last three arguments of `Program.step`, for the steps of one stage."""

    def __init__(
        self,
        state: TrainState,
        phases: Sequence[Phase],
        first: int,
        on_tpu: bool,
        send: Callable[[np.ndarray], Any],
        ahead: int,
    ) -> None:
        """`first` is this rank's first position in the batch, and `ahead` how many steps early to `send`."""
        self._state, self._phases, self._first, self._on_tpu = state, phases, first, on_tpu
        self._send, self._ahead, self._sender = send, ahead, ThreadPoolExecutor(1, "controls")
        self._votes = functools.cache(lambda vote: send(np.array(to_counts(vote), np.float32)))
        self._coming, self._rates = deque[_Step](), dict[str, float]()
        self.scheduled: dict[str, float] = {}
        """The values that the model's schedules gave for the last step."""

    def take(self, vote: Vote, count: int) -> tuple[Any, ...]:
        """For the state's next step. `count` is this worker's own step number."""
        state, coming = self._state, self._coming
        if not coming or coming[0][:2] != (state.step, count):
            coming.clear()
            coming.append(self._prepare(state.step, count, self._rates))
        while len(coming) <= self._ahead and self._is_in_stage((last := coming[-1]).step + 1):
            coming.append(self._prepare(last.step + 1, last.own_step + 1, last.rates))
        _, _, self._rates, self.scheduled, arguments = coming.popleft()
        return *arguments(), self._votes(vote)

    def specs(self, count: int) -> list[tf.TensorSpec]:
        """The shapes and types of what `take` gives for this step."""
        state = self._state
        words = to_words([0] * (1 + sum(phase.repeat for phase in self._phases if phase.is_due(count))), self._on_tpu)
        numbers = 2 + len(state.first_learning_rates) + len(state.schedules.variables)
        return [tf.TensorSpec(words.shape, words.dtype), tf.TensorSpec([numbers]), tf.TensorSpec([len(VOTES)])]

    def _is_in_stage(self, step: int) -> bool:
        state = self._state
        return step < state.settings.steps and state.model.stage(state.schedule.progress(step)) == state.stage

    def _prepare(self, step: int, count: int, before: dict[str, float]) -> _Step:
        state, s = self._state, self._state.settings
        position = state.schedule.position(step)
        scheduled = state.schedules.checked(state.model.scheduled_values(position, step * s.batch_size))
        factor = state.model.rate(position)
        rates = {
            name: factor * scheduled.get(f"{name}/learning_rate", first)
            for name, first in state.first_learning_rates.items()
        }
        numbers = [
            state.schedule.progress(step),
            1 - ema.decay(s, count + 1, scheduled.get(EMA)),
            *(UNCHANGED if rate == before.get(name) else rate for name, rate in rates.items()),
            *(scheduled[name] for name in state.schedules.variables),
        ]
        keys = [
            hashing.key(hashing.Purpose.PHASE, s.seed, count, index, repetition)
            for index, phase in enumerate(self._phases)
            for repetition in range(phase.repeat * phase.is_due(count))
        ]

        def sent() -> tuple[Any, ...]:
            return self._send(to_words([self._first, *keys], self._on_tpu)), self._send(np.array(numbers, np.float32))

        return _Step(step, count, rates, scheduled, self._sender.submit(sent).result if self._ahead else sent)
