"""One rank's model, optimizers and data, and the step that moves them."""

import contextlib
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist import hashing
from gan_dist.cluster.base import Cluster
from gan_dist.data.dataset import Dataset
from gan_dist.data.feed import Feed, Reals
from gan_dist.data.sampler import shard
from gan_dist.errors import Failure, UsageError
from gan_dist.optimizers import PairAveragingOptimizer, SynchronousAveragingOptimizer, SynchronousSGDOptimizer
from gan_dist.optimizers.base import DistributedOptimizer
from gan_dist.optimizers.fused import fuse
from gan_dist.training import ema, state
from gan_dist.training.model import Model
from gan_dist.training.phase import CompiledPhase, Inputs, Outcome
from gan_dist.training.schedule import LossScale, Schedule
from gan_dist.training.wishes import Wish, from_votes, to_votes

DEFAULT_STEPS = 10_000
MOST_SKIPS = 5
"""A run stops after this many steps in a row with an update that was not finite."""


@dataclass
class StepReport:
    outcomes: list[Outcome] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def wishes(self) -> Wish:
        return from_votes(sum(outcome.wishes for outcome in self.outcomes))  # type: ignore[arg-type]

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - began


class Trainer:
    def __init__(self, model_class: type[Model], settings: Any, datasets: Sequence[Dataset], cluster: Cluster) -> None:
        """Of the `settings`, only the length may be left to work out."""
        self.cluster = cluster
        self.step = 0
        self.loss_scale = LossScale() if settings.precision == "float16" else None
        with cluster.scope():
            self.model = model = state.build_model(
                model_class, settings, len(datasets[0].summary.classes), settings.precision
            )
            self.average = ema.Average(model, cluster.compiles_updates)
            self.optimizer_state = {
                name: state.build_optimizer(spec.optimizer, state.trained_by(model, name), f"optimizer/{name}")
                for name, spec in model.optimizers.items()
            }
        self.stage = model.stage(0.0)
        self.draws = max(phase.repeat for phase in model.phases(self.stage))
        steps = _length(settings, max(map(len, datasets)) / (self.draws * settings.batch_size))
        self.settings = model.settings = dataclasses.replace(settings, steps=steps, epochs=None)
        self.schedule = Schedule(steps)
        self.weights = state.variables_of(model.networks, "network")
        self.group_state = state.variables_of(model.state, "state")
        for layer in state.spectral_layers(*model.networks.values()):
            layer.refresh(state.SETTLING_ROUNDS)
        self.optimizers = {name: self._wrap(spec.optimizer) for name, spec in model.optimizers.items()}
        self._fresh = {name: _compact(state.read(variables)) for name, variables in self.optimizer_state.items()}
        self._phases: list[CompiledPhase] = []
        self._warm: set[int] = set()
        self._rate: float | None = None
        self._skips = 0

        groups = settings.batch_size // settings.group_size
        self._shards = [
            shard(groups, cluster.workers, cluster.rank * cluster.replicas + i) for i in range(cluster.replicas)
        ]
        self.groups = range(self._shards[0].start, self._shards[-1].stop)
        rows = range(self.groups.start * settings.group_size, self.groups.stop * settings.group_size)
        self.feed = Feed(datasets, settings.seed, settings.batch_size, settings.channels, rows, self.draws)

    def _wrap(self, optimizer: keras.optimizers.Optimizer) -> DistributedOptimizer:
        if not self.cluster.compiles_updates:  # XLA fuses by itself
            fuse(optimizer)
        if self.settings.sync == "async-sgd":
            return PairAveragingOptimizer(optimizer, seed=self.settings.seed)
        wrapper = SynchronousAveragingOptimizer if self.settings.sync == "sma" else SynchronousSGDOptimizer
        return wrapper(optimizer, compress=self.settings.compress)

    @property
    def shared(self) -> state.Variables:
        """The variables that sync-sgd keeps equal on every rank."""
        slots = {name: v for variables in self.optimizer_state.values() for name, v in variables.items()}
        return self.weights | self.average.variables | slots

    @property
    def has_stages(self) -> bool:
        return self.model.stage(1.0) != self.model.stage(0.0)

    @property
    def chunk(self) -> int:
        s = self.settings
        most = s.group_size if s.bitwise else s.micro_batch or s.batch_size
        if s.noise_scale and self.cluster.workers == 1:  # it compares parts of the batch with the whole
            most = min(most, max(s.group_size, s.batch_size // 2))
        return most // s.group_size * s.group_size

    def phases(self) -> list[CompiledPhase]:
        if not self._phases:
            phases = self.model.phases(self.stage)
            if not any(phase.every == 1 for phase in phases) or max(phase.repeat for phase in phases) > self.draws:
                raise UsageError(
                    "Each stage needs a phase that runs every step, and no more repeats than the first has."
                )
            self._phases = [CompiledPhase(p, self.model, self.optimizers, self.cluster, self.chunk) for p in phases]
        return self._phases

    def is_warm(self, count: int) -> bool:
        """Whether this step has nothing to compile."""
        same_stage = self.model.stage(self.schedule.progress(self.step)) == self.stage
        return same_stage and bool(self._phases) and all(index in self._warm for index, _ in self._due(count))

    def take_step(self, reals: Sequence[Reals], wish: Wish = Wish.NONE, count: int | None = None) -> StepReport:
        """One pass through the phases. `count` numbers this worker's steps, where it keeps its own pace."""
        count = self.step if count is None else count
        self._follow_schedule()
        report = StepReport()
        for index, phase in self._due(count):
            for repetition in range(phase.phase.repeat):
                key = hashing.key(hashing.Purpose.PHASE, self.settings.seed, count, index, repetition)
                whole = self.inputs(reals[repetition], self.feed.rows.start, key, wish)
                try:
                    report.outcomes.append(self._run(phase, whole, report))
                except tf.errors.ResourceExhaustedError:
                    raise UsageError(self._out_of_memory()) from None
            self._warm.add(index)
        with report.timing("apply"):
            self.average.update(ema.decay(self.settings, count + 1))
        self._judge(report)
        self.step += 1
        return report

    def inputs(self, reals: Reals, first: int, key: int, wish: Wish = Wish.NONE) -> Inputs:
        progress, scale = self.schedule.progress(self.step), self.loss_scale.value if self.loss_scale else 1.0
        inputs = Inputs(
            *reals, np.int64(first), np.uint64(key), np.float32(progress), np.float32(scale), to_votes(wish)
        )
        return inputs.in_32_bits() if self.cluster.on_tpu else inputs

    def _due(self, count: int) -> list[tuple[int, CompiledPhase]]:
        return [(index, phase) for index, phase in enumerate(self.phases()) if count % phase.phase.every == 0]

    def _run(self, phase: CompiledPhase, whole: Inputs, report: StepReport) -> Outcome:
        size, start = self.settings.group_size, self.groups.start
        with report.timing("compute"):
            flat, rows = phase.gradients(
                [whole.part((s.start - start) * size, (s.stop - start) * size) for s in self._shards]
            )
        with report.timing("exchange"):
            exchanged = phase.exchange(flat, len(self.feed.rows) / self.settings.batch_size)
        with report.timing("apply"):
            return phase.apply(exchanged, rows, start)

    def _out_of_memory(self) -> str:
        group = self.settings.group_size
        held = min(self.chunk, group * max(map(len, self._shards)))
        if held > group:
            remedy = f"Pass --micro-batch {max(1, held // group // 2) * group}, which changes only the rounding."
        else:
            remedy = "--micro-batch cannot go below one group, so give a smaller --group-size too, or smaller networks."
        return f"The device ran out of memory with {held} samples at once. {remedy}"

    def _follow_schedule(self) -> None:
        stage = self.model.stage(self.schedule.progress(self.step))
        if stage != self.stage:
            self.stage, self._phases, self._warm, self._rate = stage, [], set(), None
            for name, variables in self.optimizer_state.items():
                state.assign(variables, self._fresh[name])
        rate = self.model.rate(self.schedule.position(self.step))
        if rate != self._rate:
            self._rate = rate
            for name, optimizer in self.optimizers.items():
                # An optimizer with a Keras schedule has no such variable, and follows that schedule.
                if (base := self._fresh[name].get(f"optimizer/{name}/learning_rate")) is not None:
                    optimizer.learning_rate = float(base) * rate

    def _judge(self, report: StepReport) -> None:
        finite = all(outcome.finite for outcome in report.outcomes)
        # In float16 an overflow is how the scale finds its level, and is no fault while the scale can still fall.
        searching = self.loss_scale is not None and self.loss_scale.value > 1
        searching &= all(math.isfinite(loss) for outcome in report.outcomes for loss in outcome.losses.values())
        if self.loss_scale:
            self.loss_scale.update(finite)
        self._skips = 0 if finite else self._skips + (not searching)
        if self._skips >= MOST_SKIPS:
            what = "not finite, or too large for --bitwise" if self.settings.bitwise else "not finite"
            failure = Failure(
                f"Training has diverged: {MOST_SKIPS} steps in a row, up to step {self.step + 1}, had "
                "a loss or gradient "
                f"that was {what}. They were skipped, and nothing of them is saved. "
                "Try a lower learning rate or --precision float32."
            )
            raise failure.agreed() if self.settings.sync == "sync-sgd" else failure


def _length(settings: Any, steps_an_epoch: float) -> int:
    if settings.steps is not None:
        return settings.steps
    return DEFAULT_STEPS if settings.epochs is None else math.ceil(round(settings.epochs * steps_an_epoch, 6))


def _compact(tensors: state.Tensors) -> state.Tensors:
    """Slots start as one repeated value, which takes no memory to remember."""
    return {
        name: np.broadcast_to(value.flat[0], value.shape) if value.size and (value == value.flat[0]).all() else value
        for name, value in tensors.items()
    }
