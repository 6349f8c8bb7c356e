"""A whole step as one graph: its phases in turn, and then the updates of the EMA and the loss scale."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gan_dist.data.loading.feed import Reals
from gan_dist.distributed.cluster.base import pack
from gan_dist.nn import uint64
from gan_dist.protocol.variables import Variables
from gan_dist.step import ema
from gan_dist.step.buckets import Inputs, Layout
from gan_dist.step.division import Pieces
from gan_dist.step.phase import CompiledPhase
from gan_dist.step.results import PARTS
from gan_dist.step.state import TrainState

UNCHANGED = -1.0
"""Passed in place of a learning rate to leave that rate as it is."""


def to_words(values: Sequence[int], on_tpu: bool) -> np.ndarray:
    """Encode integers below 2^64 in a type that the device supports: int64, or on a TPU two uint32."""
    return np.stack([uint64.halves(v) for v in values]) if on_tpu else np.array(values, np.uint64).view(np.int64)


class Program:
    def __init__(self, state: TrainState, phases: Sequence[CompiledPhase], pieces: Pieces, averages: Variables) -> None:
        """`averages` are the EMA variables that this rank updates."""
        self._state, self._phases, self._averages = state, phases, averages
        self._finish = pieces.piece(self._average_and_scale, True) if pieces.updates_xla else self._average_and_scale

    def step(
        self, reals: Sequence[Reals], words: tf.Tensor, numbers: tf.Tensor, votes: tf.Tensor
    ) -> tuple[tf.Tensor, list[Layout]]:
        """Returns the vector and the layouts that `StepReport.read` takes.

        `words` are the first sample's position in the global batch, and a random key for each update. `numbers` are the
        progress, 1 - the EMA's decay, the learning rates and the other scheduled values.
        """
        state, clock = self._state, _Clock(self._state.settings.profile)
        first, *keys = (words[index] for index in range(words.shape[0]))  # a GPU would unstack int64 on the host
        first = tf.cast(first[0], tf.int32) if first.shape.rank else first
        progress, average_rate, *values = tf.unstack(numbers)
        for variable, rate in zip(state.learning_rates.values(), values, strict=False):
            variable.assign(tf.where(rate == UNCHANGED, variable.value, rate))
        for variable, value in zip(
            state.schedules.variables.values(), values[len(state.learning_rates) :], strict=True
        ):
            variable.assign(value)
        scale = tf.convert_to_tensor(state.loss_scale.value if state.loss_scale else 1.0)

        updates = [(phase, reals[number]) for phase in self._phases for number in phase.batches]
        summaries, layouts, buckets = list[tf.Tensor](), [], list[tf.Tensor]()
        for (phase, batch), key in zip(updates, keys, strict=True):
            # A phase begins once the previous one has sent its last bucket, and awaits that update only where needed.
            inputs = Inputs(*batch, first, key, progress, scale, votes).after([*buckets[-1:], *clock.readings])
            buckets, contents = phase.gradients(inputs)
            clock.end("compute", buckets)
            totals, others = phase.exchange(buckets, contents.layout, summaries[-1:])
            clock.end("exchange", totals)
            summaries.append(phase.apply(totals, others, contents))
            clock.end("apply", summaries[-1:])
            layouts.append(contents.layout)
        self._finish(average_rate, summaries)
        return pack([*summaries, scale, *clock.seconds()]), layouts

    def _average_and_scale(self, average_rate: tf.Tensor, summaries: Sequence[tf.Tensor]) -> None:
        ema.move(self._state, self._averages, average_rate)
        if self._state.loss_scale:
            self._state.loss_scale.update(tf.reduce_all([summary[0] > 0 for summary in summaries]))


class _Clock:
    """Times the parts of a step from inside its graph."""

    def __init__(self, running: bool) -> None:
        self._last = tf.timestamp() if running else None
        self._seconds = dict.fromkeys(PARTS, 0.0)

    @property
    def readings(self) -> list[tf.Tensor]:
        """The last timestamp, if any. Work that has no dependency on it may run before it is taken."""
        return [] if self._last is None else [self._last]

    def end(self, part: str, results: Sequence[tf.Tensor]) -> None:
        if self._last is not None:
            heads = [result[:1] for result in results]
            with tf.device("CPU:0"), tf.control_dependencies([-head for head in heads]):  # waits for the GPU
                now = tf.timestamp()
            self._seconds[part] += tf.cast(now - self._last, tf.float32)
            self._last = now

    def seconds(self) -> list[tf.Tensor]:
        return [] if self._last is None else list(self._seconds.values())
