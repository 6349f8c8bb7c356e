"""The hooks that the loop calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gan_dist import console
from gan_dist.agreement.drift import Drift
from gan_dist.job.timetable import Due
from gan_dist.metrics.scorer import Score
from gan_dist.protocol.variables import Tensors
from gan_dist.step.results import StepReport


@dataclass
class Moment:
    """A step at which something is due."""

    step: int
    due: Due
    tensors: Tensors
    """The state of all ranks, if what is due needs it."""
    drift: Drift | None
    values: dict[str, float] = field(default_factory=dict)
    """For the log."""
    score: Score | None = None


class LoopCallback:
    """A constructor reads and checks, and so runs in a dry run too. `on_start` is the first that may write."""

    dispensable = ""
    """What it does, if the run can go on without that. Once training has begun, its failures are then warnings."""

    def on_start(self) -> None:
        pass

    def on_step(self, step: int, reports: Sequence[StepReport]) -> None:
        """With the reports that have come. On a GPU they are a step late, until something is due."""

    def on_measure(self, moment: Moment) -> None:
        """Add to the moment."""

    def on_log(self, step: int, values: dict[str, float]) -> None:
        """With a line of metrics.jsonl."""

    def on_state(self, moment: Moment) -> None:
        """With the whole state, once it is measured and logged."""

    def close(self) -> None:
        """After the loop, however it has ended."""

    def on_end(self) -> None:
        """After a loop that has finished or paused."""


class Callbacks:
    """Calls each in turn. Only the chief has any."""

    def __init__(self, callbacks: Sequence[LoopCallback]) -> None:
        self._all, self._told = callbacks, set[str]()
        self._stepping = [callback for callback in callbacks if type(callback).on_step is not LoopCallback.on_step]

    def on_start(self) -> None:
        for callback in self._all:
            callback.on_start()

    def on_step(self, step: int, reports: Sequence[StepReport]) -> None:
        self._each(lambda callback: callback.on_step(step, reports), self._stepping)

    def record(self, moment: Moment) -> None:
        self._each(lambda callback: callback.on_measure(moment))
        if moment.due.log:
            self._each(lambda callback: callback.on_log(moment.step, moment.values))
        if moment.due.needs_state:
            self._each(lambda callback: callback.on_state(moment))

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
