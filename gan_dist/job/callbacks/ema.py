"""Keep a copy of the model with the EMA weights, for the callbacks that generate images."""

import functools

from gan_dist.inference.averaged import AveragedCopy
from gan_dist.job.callbacks.base import LoopCallback, Moment
from gan_dist.job.prepare import Job
from gan_dist.protocol.model import Model


class EMA(LoopCallback):
    def __init__(self, job: Job) -> None:
        self._job = job

    @functools.cached_property
    def _copy(self) -> AveragedCopy:
        return AveragedCopy(self._job.model_class, self._job.settings, len(self._job.classes))

    @property
    def model(self) -> Model:
        return self._copy.model

    def on_measure(self, moment: Moment) -> None:
        if moment.due.needs_state:
            moment.tensors |= self._copy.follow(moment.tensors, self._job.state.progress_of_weights)
