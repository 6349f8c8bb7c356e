"""The hooks that the loop calls."""

import functools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from gan_dist import console
from gan_dist.distributed.agreement import Drift, Vote
from gan_dist.inference.averaged import Average
from gan_dist.job.timetable import Due
from gan_dist.metrics.scorer import Score
from gan_dist.protocol.variables import Tensors
from gan_dist.step.results import StepReport


@dataclass
class StepContext:
    """A step at which a log line, samples, a score or a checkpoint is due."""

    step: int
    due: Due
    tensors: Tensors
    """The training state, gathered from all ranks. Empty unless `due.needs_state`, and whole if it may be saved."""
    drift: Drift | None
    values: dict[str, float] = field(default_factory=dict)
    """The values for this step's line of the log."""
    score: Score | None = None
    is_best: bool = False
    average: Average = field(init=False)
    """The EMA networks, set where `tensors` are: on rank 0, and for a score on all ranks."""
    saving: Future[None] | None = None
    """The writing of this step's checkpoint."""


class LoopCallback:
    """A constructor also runs in a dry run, so it only reads and checks. Nothing may be written before `on_start`.

    The hooks of a moment come in the order of this class.
    """

    dispensable = ""
    """Names the callback's task if the run can do without it. After `on_start`, its errors are then only warnings."""

    def plan(self) -> Sequence[tuple[str, str]]:
        """Lines for the plan, each with its title."""
        return ()

    def on_start(self) -> None:
        pass

    def on_step(self, step: int, reports: Sequence[StepReport]) -> None:
        """Called with the new step reports. On a GPU they lag by one step, except at a step where something is due."""

    def vote(self) -> Vote:
        return Vote.NONE

    def on_flush(self) -> None:
        """Called before a snapshot that may be saved, to finish writing the one before."""

    def on_snapshot(self, moment: StepContext) -> None:
        """Called with the whole training state, before any work that the run could do without."""

    def on_share(self, moment: StepContext) -> None:
        """Called on all ranks together, to add the values or the score that they work out between them."""

    def on_measure(self, moment: StepContext) -> None:
        """Called to add values to `moment`."""

    def on_log(self, step: int, values: dict[str, float]) -> None:
        """Called with each line of metrics.jsonl."""

    def on_state(self, moment: StepContext) -> None:
        """Called with the whole training state again."""

    def on_finish(self) -> None:
        """Called after the last moment, to wait for the work in the background."""

    def close(self) -> None:
        """Called after the loop, however it has ended."""

    def on_end(self) -> None:
        """Called after a loop that has finished or paused."""


class Callbacks:
    """Calls each callback in turn. Ranks other than 0 have only those that share work."""

    def __init__(self, callbacks: Sequence[LoopCallback]) -> None:
        self._all, self._told = callbacks, set[str]()
        self._stepping = [callback for callback in callbacks if type(callback).on_step is not LoopCallback.on_step]
        self._voting = [callback for callback in callbacks if type(callback).vote is not LoopCallback.vote]

    def plan(self) -> list[tuple[str, str]]:
        return [line for callback in self._all for line in callback.plan()]

    def on_start(self) -> None:
        for callback in self._all:
            callback.on_start()

    def on_step(self, step: int, reports: Sequence[StepReport]) -> None:
        self._each(lambda callback: callback.on_step(step, reports), self._stepping)

    def vote(self) -> Vote:
        return functools.reduce(operator.or_, (callback.vote() for callback in self._voting), Vote.NONE)

    def on_flush(self) -> None:
        self._each(lambda callback: callback.on_flush())

    def on_snapshot(self, moment: StepContext) -> None:
        self._each(lambda callback: callback.on_snapshot(moment))

    def on_share(self, moment: StepContext) -> None:
        self._each(lambda callback: callback.on_share(moment))

    def record(self, moment: StepContext) -> None:
        self._each(lambda callback: callback.on_measure(moment))
        if moment.due.log:
            self._each(lambda callback: callback.on_log(moment.step, moment.values))
        if moment.due.needs_state:
            self._each(lambda callback: callback.on_state(moment))

    def on_finish(self) -> None:
        self._each(lambda callback: callback.on_finish())

    def close(self) -> None:
        self._each(lambda callback: callback.close())

    def on_end(self) -> None:
        self._each(lambda callback: callback.on_end())

    def _each(self, call: Callable[[LoopCallback], None], among: Sequence[LoopCallback] | None = None) -> None:
        for callback in self._all if among is None else among:
            try:
                call(callback)
            except Exception as error:
                if not callback.dispensable:
                    raise
                if callback.dispensable not in self._told:
                    self._told.add(callback.dispensable)
                    console.warn_of(callback.dispensable, error)
