"""Report progress to the callbacks of the program that started this run, and let them measure the EMA networks."""

import math
from pathlib import Path

from gan_dist.job.callbacks.base import LoopCallback, StepContext
from gan_dist.job.callbacks.checkpoints import record_of
from gan_dist.job.prepare import Job
from gan_dist.job.user_callbacks import UserCallbacks
from gan_dist.run_storage.checkpoint import Checkpoint


class UserEvents(LoopCallback):
    dispensable = "telling the callbacks"

    def __init__(self, job: Job, user_callbacks: UserCallbacks) -> None:
        self._job, self._callbacks = job, user_callbacks

    def on_start(self) -> None:
        self._callbacks.tell({"steps": self._job.settings.steps, "minutes": self._job.settings.minutes})

    def on_log(self, step: int, values: dict[str, float]) -> None:
        self._callbacks.tell({"step": step, "values": {name: x for name, x in values.items() if math.isfinite(x)}})

    def show(self, step: int, sample: Path) -> None:
        self._callbacks.tell({"step": step, "sample": str(sample.absolute())})


class UserMeasures(LoopCallback):
    dispensable = "handing the networks to the callbacks"

    def __init__(self, job: Job, user_callbacks: UserCallbacks) -> None:
        self._job, self._callbacks = job, user_callbacks

    def on_measure(self, moment: StepContext) -> None:
        if moment.due.sample and self._callbacks.measures:
            if moment.saving and moment.saving.exception():  # which waits, so that the checkpoint comes first
                return
            job, tensors = self._job, moment.average.tensors()
            checkpoint = Checkpoint(job.folder.checkpoint_path(moment.step), record_of(job, moment.step), tensors, "")
            if values := self._callbacks.measure(checkpoint):
                moment.values |= values
                moment.due = moment.due._replace(log=True)
