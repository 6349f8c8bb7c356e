"""Warn when training has failed, for example by mode collapse."""

import functools

from gan_dist import console
from gan_dist.inference.compiled import CompiledModel
from gan_dist.inference.health import diagnose
from gan_dist.job.background import Tasks
from gan_dist.job.callbacks.base import LoopCallback, Moment
from gan_dist.job.callbacks.ema import EMA
from gan_dist.job.prepare import Job

_PATIENCE = 3
"""Early samples may look collapsed for a while, so in mid-run warn only after this many failed checks in a row."""


class Health(LoopCallback):
    dispensable = "checking the samples"

    def __init__(self, job: Job, ema: EMA) -> None:
        self._job, self._ema, self._tasks = job, ema, Tasks[None](ema.painter)
        self._log: list[dict[str, float]] = []
        self._faults: list[str] = []
        self._streak = 0

    def on_log(self, step: int, values: dict[str, float]) -> None:
        self._log = [*self._log[-1000:], values]

    def on_state(self, moment: Moment) -> None:
        if moment.due.sample and moment.step:
            self._tasks.wait(unfinished=1)
            self._tasks.submit(self._ema.later(moment, functools.partial(self._check, moment.step, self._log)))

    def on_finish(self) -> None:
        self._tasks.wait()

    def _check(self, step: int, log: list[dict[str, float]], model: CompiledModel) -> None:
        self._faults = diagnose(model, self._job.datasets, log)
        self._streak = self._streak + 1 if self._faults else 0
        if self._streak == _PATIENCE and step < self._job.settings.steps:
            self._warn(f"At step {step}: ")

    def on_end(self) -> None:
        self._warn("")

    def _warn(self, prefix: str) -> None:
        for fault in self._faults:
            console.warn(prefix + fault)
