"""The step: each phase in turn on this rank's groups, and then the average."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from gan_dist import hashing
from gan_dist.agreement.votes import Vote, from_counts, to_counts
from gan_dist.data.feed import Reals
from gan_dist.data.sampler import shard
from gan_dist.errors import Failure, UsageError
from gan_dist.protocol.model import draws_of
from gan_dist.step import ema
from gan_dist.step.message import Inputs
from gan_dist.step.phase import CompiledPhase, Outcome
from gan_dist.step.state import TrainState
from gan_dist.step.updates import update_for
from gan_dist.sync import SyncScheme

MOST_SKIPS = 5
"""A run stops after this many steps in a row with an update that was not finite."""


@dataclass
class StepReport:
    outcomes: list[Outcome] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def votes(self) -> Vote:
        return from_counts(sum(outcome.votes for outcome in self.outcomes))  # type: ignore[arg-type]

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - began


class Trainer:
    def __init__(self, state: TrainState, scheme: SyncScheme) -> None:
        """All ranks call this together, with the state that they start from."""
        self.state, self.scheme = state, scheme
        self.cluster = cluster = scheme.cluster
        self.settings = s = state.settings
        self.draws = draws_of(state.model)
        """How many batches of real images a step takes."""
        replicas = range(cluster.rank * cluster.replicas, (cluster.rank + 1) * cluster.replicas)
        self._shards = [shard(s.batch_size // s.group_size, cluster.workers, replica) for replica in replicas]
        self.groups = range(self._shards[0].start, self._shards[-1].stop)
        self.rows = range(self.groups.start * s.group_size, self.groups.stop * s.group_size)
        """This process's positions in the global batch."""

        self._updates = {}
        for name, spec in state.model.optimizers.items():
            self._updates[name] = update_for(spec.optimizer, state.trained[name], state.slots[name], cluster)
            scheme.attach(name, list(state.trained[name].values()))
        self._average = ema.updater(state, cluster.compiles_updates)
        self._phases: list[CompiledPhase] = []
        self._warm: set[int] = set()
        self._rate: float | None = None
        self._skips = 0

    def take_step(self, reals: Sequence[Reals], vote: Vote = Vote.NONE, count: int | None = None) -> StepReport:
        """`count` numbers this worker's steps, where it keeps its own pace."""
        count = self.state.step if count is None else count
        self._follow_schedule()
        report = StepReport()
        for index, phase in self._due(count):
            for repetition in range(phase.repeat):
                key = hashing.key(hashing.Purpose.PHASE, self.settings.seed, count, index, repetition)
                whole = self.inputs(reals[repetition], self.rows.start, key, vote)
                try:
                    report.outcomes.append(self._run(phase, whole, report))
                except tf.errors.ResourceExhaustedError:
                    raise UsageError(self._out_of_memory()) from None
            self._warm.add(index)
        with report.timing("apply"):
            self._average(ema.decay(self.settings, count + 1))
        self._judge(report)
        self.state.step += 1
        return report

    def _run(self, phase: CompiledPhase, whole: Inputs, report: StepReport) -> Outcome:
        size, start = self.settings.group_size, self.groups.start
        with report.timing("compute"):
            parts = [whole.part((s.start - start) * size, (s.stop - start) * size) for s in self._shards]
            flat, contents = phase.gradients(parts)
        with report.timing("exchange"):
            exchanged = phase.exchange(flat, contents.layout, len(self.rows) / self.settings.batch_size)
        with report.timing("apply"):
            return phase.apply(exchanged, contents, start)

    def inputs(self, reals: Reals, first: int, key: int, vote: Vote = Vote.NONE) -> Inputs:
        progress, scale = self.state.progress, self.state.loss_scale.value if self.state.loss_scale else 1.0
        inputs = Inputs(
            *reals, np.int64(first), np.uint64(key), np.float32(progress), np.float32(scale), to_counts(vote)
        )
        return inputs.in_32_bits() if self.cluster.on_tpu else inputs

    @property
    def chunk(self) -> int:
        """The most samples that pass through the networks at once."""
        s = self.settings
        most = s.group_size if s.bitwise else s.micro_batch or s.batch_size
        if s.noise_scale and self.cluster.workers == 1:  # it compares parts of the batch with the whole
            most = min(most, max(s.group_size, s.batch_size // 2))
        return most // s.group_size * s.group_size

    def phases(self) -> list[CompiledPhase]:
        if not self._phases:
            phases = self.state.model.phases(self.state.stage)
            if not any(phase.every == 1 for phase in phases) or max(phase.repeat for phase in phases) > self.draws:
                raise UsageError(
                    "Each stage needs a phase that runs every step, and no more repeats than the first has."
                )
            self._phases = [CompiledPhase(p, self.state, self.scheme, self._updates, self.chunk) for p in phases]
        return self._phases

    def is_warm(self, count: int) -> bool:
        """Whether this step has nothing to compile."""
        same_stage = self.state.model.stage(self.state.progress) == self.state.stage
        return same_stage and bool(self._phases) and all(index in self._warm for index, _ in self._due(count))

    def _due(self, count: int) -> list[tuple[int, CompiledPhase]]:
        return [(index, phase) for index, phase in enumerate(self.phases()) if count % phase.every == 0]

    def _follow_schedule(self) -> None:
        state = self.state
        if (stage := state.model.stage(state.progress)) != state.stage:
            state.begin_stage(stage)
            self._phases, self._warm, self._rate = [], set(), None
        if (rate := state.model.rate(state.schedule.position(state.step))) != self._rate:
            state.scale_learning_rates(rate)
            self._rate = rate

    def _judge(self, report: StepReport) -> None:
        finite, scale = all(outcome.finite for outcome in report.outcomes), self.state.loss_scale
        # In float16 an overflow is how the scale finds its level, and is no fault while the scale can still fall.
        searching = scale is not None and scale.value > 1
        searching &= all(math.isfinite(loss) for outcome in report.outcomes for loss in outcome.losses.values())
        if scale:
            scale.update(finite)
        self._skips = 0 if finite else self._skips + (not searching)
        if self._skips >= MOST_SKIPS:
            what = "not finite, or too large for --bitwise" if self.settings.bitwise else "not finite"
            failure = Failure(
                f"Training has diverged: {MOST_SKIPS} steps in a row, up to step {self.state.step + 1}, had a loss or "
                f"gradient that was {what}. They were skipped, and nothing of them is saved. "
                "Try a lower learning rate or --precision float32."
            )
            raise failure.agreed() if self.scheme.identical else failure

    def _out_of_memory(self) -> str:
        group = self.settings.group_size
        held = min(self.chunk, group * max(map(len, self._shards)))
        if held > group:
            remedy = f"Pass --micro-batch {max(1, held // group // 2) * group}, which changes only the rounding."
        else:
            remedy = "--micro-batch cannot go below one group, so give a smaller --group-size too, or smaller networks."
        return f"The device ran out of memory with {held} samples at once. {remedy}"
