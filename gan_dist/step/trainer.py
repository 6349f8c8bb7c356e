"""The host's side of a step: find the phases that are due, call the step's graph, and later read its report."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gan_dist.data.loading.feed import Reals
from gan_dist.distributed.agreement import Vote
from gan_dist.distributed.sync import SyncScheme
from gan_dist.errors import Diverged, UsageError
from gan_dist.protocol.model import batch_numbers, batches_of, draws_of
from gan_dist.runtime import devices
from gan_dist.runtime.compiling import Compiled
from gan_dist.runtime.footprint import Footprint, footprint
from gan_dist.step.buckets import Layout
from gan_dist.step.controls import STEPS_AHEAD, Controls
from gan_dist.step.division import Pieces, Shares
from gan_dist.step.phase import CompiledPhase
from gan_dist.step.program import Program, to_words
from gan_dist.step.results import StepReport
from gan_dist.step.sharding import Sharding
from gan_dist.step.state import TrainState
from gan_dist.step.updates import update_for

MOST_SKIPS = 5
"""A run stops after this many steps in a row with an update that was not finite."""

Step = Callable[..., tuple[tf.Tensor, list[Layout]]]


@dataclass(frozen=True)
class _Stage:
    phases: list[CompiledPhase]
    pieces: Pieces
    controls: Controls
    steps: dict[tuple[bool, ...], Step] = field(default_factory=dict)
    """A function for each set of phases that are due together."""
    have_run: set[tuple[bool, ...]] = field(default_factory=set)

    def due(self, count: int) -> tuple[bool, ...]:
        return tuple(phase.declared.is_due(count) for phase in self.phases)


class Trainer:
    def __init__(self, state: TrainState, scheme: SyncScheme) -> None:
        """All ranks call this together, with the state that they start from."""
        self.state, self.scheme = state, scheme
        self.cluster = cluster = scheme.cluster
        self.settings = state.settings
        self.draws, self.batches = draws_of(state.model), batches_of(state.model)

        self._updates = {}
        for name, spec in state.model.optimizers.items():
            self._updates[name] = update_for(spec.optimizer, state.trained[name], state.slots[name], cluster)
            scheme.attach(name, list(state.trained[name].values()))
        self.sharding = Sharding.of(state, scheme)
        self._reader = ThreadPoolExecutor(1, "reports")
        self._unread = deque[tuple[int, list[Layout], Callable[[], np.ndarray]]]()
        self._skips = 0
        self.divide(self.settings.micro_batch)

    def divide(self, micro_batch: int | None) -> None:
        """Take at most this many samples in one pass. All ranks call this together."""
        self.shares = Shares.of(self.settings, self.scheme, micro_batch)
        self._stage: _Stage | None = None

    @property
    def scheduled(self) -> dict[str, float]:
        """The values that the model's schedules gave for the last step."""
        return self._stage.controls.scheduled if self._stage else {}

    def take_step(self, reals: Sequence[Reals], vote: Vote = Vote.NONE, count: int | None = None) -> None:
        """On a GPU this only starts the step. `count` is this worker's own step number, for async-sgd."""
        count = self.state.step if count is None else count
        controls, stage = self.controls(vote, count), self._current()
        try:
            vector, layouts = self._step(stage, count)(reals, *controls)
        except tf.errors.ResourceExhaustedError:
            raise UsageError(self._out_of_memory()) from None
        stage.have_run.add(stage.due(count))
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

    def program(self, count: int, stage: _Stage | None = None) -> Program:
        stage, averages = stage or self._current(), self.sharding.averages if self.sharding else self.state.averages
        return Program(self.state, list(itertools.compress(stage.phases, stage.due(count))), stage.pieces, averages)

    def controls(self, vote: Vote, count: int) -> tuple[tf.Tensor, ...]:
        """The last arguments of `Program.step`. This begins a new stage if one is due."""
        state = self.state
        if (number := state.model.stage(state.progress)) != state.stage:
            state.begin_stage(number)
            for flat in self.sharding.optimizers.values() if self.sharding else ():
                flat.reset()
            self._stage = None
        return self._current().controls.take(vote, count)

    def footprint(self) -> Footprint:
        """That of the largest step of the last stage, with the lazy phases due. Training reuses the trace."""
        model = self.state.model
        number = model.stage(self.state.schedule.progress(self.settings.steps - 1))
        stage = self._current() if number == self.state.stage else self._build(number)
        phases = [phase.declared for phase in stage.phases]
        cycle = math.lcm(*(phase.every for phase in phases))
        starts = {0, *(phase.start for phase in phases if phase.start < self.settings.steps)}
        counts = {stage.due(count): count for start in starts for count in (start, cycle * math.ceil(start / cycle))}
        rows = len(self.shares.rows)
        images = tuple(
            tf.TensorSpec([rows, *d.levels_shape], self._sent_as(d.coding.level_type)) for d in model.data_spec.domains
        )
        reals = [Reals(images, tf.TensorSpec([rows], self._sent_as(np.int64)))] * self.batches

        def of_step(count: int) -> Footprint:
            step = self._step(stage, count)
            assert isinstance(step, Compiled)
            return footprint(step.graph(reals, *stage.controls.specs(count)))

        return max((of_step(count) for due, count in counts.items() if any(due)), key=lambda found: found.peak)

    def to_device(self, reals: Reals) -> Reals:
        """Any thread may call this. The labels go as int64, since TensorFlow keeps int32 on the host."""
        images = (self._send(levels.astype(self._sent_as(levels.dtype), copy=False)) for levels in reals.images)
        return Reals(tuple(images), self._send(reals.labels.astype(self._sent_as(np.int64))))

    def _sent_as(self, dtype: Any) -> Any:
        return np.int32 if self.cluster.on_tpu else dtype

    def _send(self, array: np.ndarray) -> tf.Tensor:
        has_one_gpu = self.cluster.compiles_updates and devices.on_gpu()
        with tf.device("GPU:0") if has_one_gpu else contextlib.nullcontext():
            return tf.constant(array)

    def outside_steps(self, key: int) -> tuple[np.ndarray, ...]:
        """The arguments that all samples share in `CompiledPhase.losses`."""
        scale = self.state.loss_scale.value.numpy() if self.state.loss_scale else 1.0
        return *to_words([key], self.cluster.on_tpu), *np.array([self.state.progress, scale], np.float32)

    def phases(self) -> list[CompiledPhase]:
        return self._current().phases

    def is_warm(self, count: int) -> bool:
        """Whether this step has nothing to compile."""
        same_stage = self.state.model.stage(self.state.progress) == self.state.stage
        return same_stage and self._stage is not None and self._stage.due(count) in self._stage.have_run

    def _current(self) -> _Stage:
        self._stage = self._stage or self._build(self.state.stage)
        return self._stage

    def _build(self, number: int) -> _Stage:
        state, scheme, shares, phases = self.state, self.scheme, self.shares, self.state.model.phases(number)
        batches = batch_numbers(phases)
        steps = self.settings.steps  # under async-sgd, a fast worker's own count goes past that
        phases = [phase if phase.stop < steps else replace(phase, stop=math.inf) for phase in phases]
        turns = {0, *(int(phase.stop) for phase in phases if phase.stop < steps)}
        own = [turn for turn in turns if state.model.stage(state.schedule.progress(turn)) == number]
        is_covered = all(any(p.every == 1 and p.is_due(turn) for p in phases) for turn in own)
        if not is_covered or max(each.stop for each in batches) > self.batches:
            raise UsageError("Each stage needs a phase that runs every step, and no more repeats than the first has.")
        pieces = Pieces.of(self.settings, scheme, shares, phases)
        compiled = [
            CompiledPhase(phase, own, previous, state, scheme, self._updates, shares, pieces, self.sharding)
            for phase, own, previous in zip(phases, batches, [None, *phases], strict=False)
        ]
        ahead = STEPS_AHEAD if shares.lag and scheme.lockstep else 0
        return _Stage(
            compiled, pieces, Controls(state, phases, shares.rows.start, self.cluster.on_tpu, self._send, ahead)
        )

    def _step(self, stage: _Stage, count: int) -> Step:
        if (due := stage.due(count)) not in stage.steps:
            if not any(due):
                raise UsageError(f"The model has no phase that runs after {count} steps.")
            step = self.program(count, stage).step
            stage.steps[due] = step if self.settings.eager else Compiled(step, stage.pieces.whole_xla)
        return stage.steps[due]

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
