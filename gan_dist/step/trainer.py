"""The host's side of a step: find the phases that are due, call the step's graph, and later read its report."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from gan_dist import hashing
from gan_dist.agreement.votes import Vote, to_counts
from gan_dist.data.feed import Reals
from gan_dist.errors import Diverged, UsageError
from gan_dist.protocol.model import draws_of
from gan_dist.protocol.schedules import EMA
from gan_dist.runtime import devices
from gan_dist.runtime.compiling import Compiled
from gan_dist.step import ema
from gan_dist.step.division import Pieces, Shares
from gan_dist.step.message import Inputs, Layout
from gan_dist.step.phase import CompiledPhase
from gan_dist.step.program import UNCHANGED, Program, to_words
from gan_dist.step.results import StepReport
from gan_dist.step.sharding import Sharding
from gan_dist.step.state import TrainState
from gan_dist.step.updates import update_for
from gan_dist.sync import SyncScheme

MOST_SKIPS = 5
"""A run stops after this many steps in a row with an update that was not finite."""

Step = Callable[..., tuple[tf.Tensor, list[Layout]]]


class Trainer:
    def __init__(self, state: TrainState, scheme: SyncScheme) -> None:
        """All ranks call this together, with the state that they start from."""
        self.state, self.scheme = state, scheme
        self.cluster = cluster = scheme.cluster
        self.settings = state.settings
        self.draws = draws_of(state.model)
        """How many batches of real images a step takes."""
        self.shares = Shares.of(self.settings, scheme)

        self._updates = {}
        for name, spec in state.model.optimizers.items():
            self._updates[name] = update_for(spec.optimizer, state.trained[name], state.slots[name], cluster)
            scheme.attach(name, list(state.trained[name].values()))
        self.sharding = Sharding.of(state, scheme)
        self._phases: list[CompiledPhase] = []
        self._programs: dict[tuple[int, ...], Step] = {}
        self._reader = ThreadPoolExecutor(1, "reports")
        self._unread = deque[tuple[int, list[Layout], Callable[[], np.ndarray]]]()
        self._rates: dict[str, float] = {}
        self.scheduled: dict[str, float] = {}
        """The values that the model's schedules gave for the last step."""
        self._skips = 0

    def take_step(self, reals: Sequence[Reals], vote: Vote = Vote.NONE, count: int | None = None) -> None:
        """On a GPU this only starts the step. `count` is this worker's own step number, for async-sgd."""
        count = self.state.step if count is None else count
        controls, due = self.controls(vote, count), self._due(count)
        if due not in self._programs:
            step = self.program(count).step
            self._programs[due] = step if self.settings.eager else Compiled(step, self._pieces.whole_xla)
        try:
            vector, layouts = self._programs[due](reals, *controls)
        except tf.errors.ResourceExhaustedError:
            raise UsageError(self._out_of_memory()) from None
        self.state.step += 1
        # A copy from a GPU waits for all the work queued before it, so request it now, from another thread.
        read = self._reader.submit(vector.numpy).result if self.shares.lag else vector.numpy
        self._unread.append((self.state.step, layouts, read))

    def reports(self, wait: bool = False) -> list[StepReport]:
        """The reports of the steps since the last call. On a GPU the newest is still running, and needs `wait`."""
        reports = []
        while len(self._unread) > (0 if wait else self.shares.lag):
            step, layouts, read = self._unread.popleft()
            reports.append(StepReport.read(layouts, read().tolist()))
            self._judge(step, reports[-1])
        return reports

    def program(self, count: int) -> Program:
        phases = self.phases()
        averages = self.sharding.averages if self.sharding else self.state.averages
        return Program(self.state, [phases[index] for index in self._due(count)], self._pieces, averages)

    def controls(self, vote: Vote, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The `words` and `numbers` arguments of `Program.step`."""
        s, values, phases = self.settings, self._follow_schedule(), self.phases()
        keys = [
            hashing.key(hashing.Purpose.PHASE, s.seed, count, index, repetition)
            for index in self._due(count)
            for repetition in range(phases[index].repeat)
        ]
        decay = ema.decay(s, count + 1, self.scheduled.get(EMA))
        numbers = [self.state.progress, 1 - decay, *values, *to_counts(vote)]
        return to_words([self.shares.rows.start, *keys], self.cluster.on_tpu), np.array(numbers, np.float32)

    def to_device(self, reals: Reals) -> Reals:
        """Any thread may call this."""

        def send(array: np.ndarray) -> tf.Tensor:
            return tf.constant(array.astype(np.int32) if self.cluster.on_tpu else array)

        has_one_gpu = devices.on_gpu() and self.cluster.compiles_updates
        with tf.device("GPU:0") if has_one_gpu else contextlib.nullcontext():
            return Reals(tuple(map(send, reals.images)), send(reals.labels))

    def inputs(self, reals: Reals, key: int) -> Inputs:
        """The inputs for a pass over a whole batch, outside a training step."""
        on_tpu, scale = self.cluster.on_tpu, self.state.loss_scale.value.numpy() if self.state.loss_scale else 1.0
        numbers: Any = (np.array(x, np.float32) for x in (self.state.progress, scale, to_counts(Vote.NONE)))
        return Inputs(*self.to_device(reals), (np.int32 if on_tpu else np.int64)(0), *to_words([key], on_tpu), *numbers)

    def phases(self) -> list[CompiledPhase]:
        if not self._phases:
            phases = self.state.model.phases(self.state.stage)
            if not any(phase.every == 1 for phase in phases) or max(phase.repeat for phase in phases) > self.draws:
                raise UsageError(
                    "Each stage needs a phase that runs every step, and no more repeats than the first has."
                )
            self._pieces = Pieces.of(self.settings, self.scheme, self.shares, phases)
            self._phases = [
                CompiledPhase(
                    phase, previous, self.state, self.scheme, self._updates, self.shares, self._pieces, self.sharding
                )
                for phase, previous in zip(phases, [None, *phases], strict=False)
            ]
        return self._phases

    def is_warm(self, count: int) -> bool:
        """Whether this step has nothing to compile."""
        same_stage = self.state.model.stage(self.state.progress) == self.state.stage
        return same_stage and bool(self._phases) and self._due(count) in self._programs

    def _due(self, count: int) -> tuple[int, ...]:
        return tuple(index for index, phase in enumerate(self.phases()) if count % phase.every == 0)

    def _follow_schedule(self) -> list[float]:
        """Returns the learning rates, and then the values of the other scheduled variables."""
        state = self.state
        if (stage := state.model.stage(state.progress)) != state.stage:
            state.begin_stage(stage)
            for flat in self.sharding.optimizers.values() if self.sharding else ():
                flat.reset()
            self._phases, self._programs, self._rates = [], {}, {}
        position, images = state.schedule.position(state.step), state.step * self.settings.batch_size
        self.scheduled = state.schedules.checked(state.model.scheduled_values(position, images))
        before, factor = self._rates, state.model.rate(position)
        self._rates = {
            name: factor * self.scheduled.get(f"{name}/learning_rate", first)
            for name, first in state.first_learning_rates.items()
        }
        rates = [UNCHANGED if rate == before.get(name) else rate for name, rate in self._rates.items()]
        return [*rates, *(self.scheduled[name] for name in state.schedules.variables)]

    def _judge(self, step: int, report: StepReport) -> None:
        if report.finite:
            self._skips = 0
            return
        # Dynamic loss scaling overflows by design, so an overflow is not divergence while the scale can still fall.
        losses = [loss for outcome in report.outcomes for loss in outcome.losses.values()]
        self._skips += not (report.loss_scale > 1 and all(map(math.isfinite, losses)))
        if self._skips >= MOST_SKIPS:
            what = "not finite, or too large for --bitwise" if self.settings.bitwise else "not finite"
            failure = Diverged(
                f"Training has diverged: {MOST_SKIPS} steps in a row, up to step {step}, had a loss or "
                f"gradient that was {what}. Try a lower learning rate or --precision float32."
            )
            raise failure.agreed() if self.scheme.identical else failure

    def _out_of_memory(self) -> str:
        group = self.settings.group_size
        held = min(self.shares.chunk, max(map(len, self.shares.replicas)))
        if held > group:
            remedy = f"Pass --micro-batch {max(1, held // group // 2) * group}, which changes only the rounding."
        else:
            remedy = "--micro-batch cannot go below one group, so give a smaller --group-size too, or smaller networks."
        return f"The device ran out of memory with {held} samples at once. {remedy}"
