"""The EMA networks, for the callbacks that save them or draw with them, and the thread that draws."""

from collections.abc import Callable
from typing import TypeVar

from gan_dist.inference.averaged import Averages
from gan_dist.inference.compiled import CompiledModel
from gan_dist.job.background import Worker
from gan_dist.job.callbacks.base import LoopCallback, StepContext
from gan_dist.job.prepare import Job

T = TypeVar("T")


class EMA(LoopCallback):
    def __init__(self, job: Job) -> None:
        self._job, self.averages, self.painter = job, Averages(job.state.model), Worker("samples")

    def on_snapshot(self, moment: StepContext) -> None:
        if self._job.cluster.is_chief or moment.due.score:
            moment.average = self.averages.of(moment.tensors, self._job.state.progress_of_weights)
        if moment.due.score:  # all ranks stop for a score anyway, so they share this work too
            moment.average.tensors(self._job.cluster)

    def later(self, moment: StepContext, draw: Callable[[CompiledModel], T]) -> Callable[[], T | None]:
        """A task for `painter`. It begins once this step's checkpoint is safe, and does not keep the snapshot alive."""
        saving, average = moment.saving, moment.average
        return lambda: None if saving and saving.exception() else draw(self.averages.show(average))

    def close(self) -> None:
        self.painter.close(cancel=True)
