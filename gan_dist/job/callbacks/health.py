"""Warn when training has failed, for example by mode collapse, and keep a checkpoint from before."""

import functools
from concurrent.futures import Future

from gan_dist import console
from gan_dist.inference.compiled import CompiledModel
from gan_dist.inference.health import diagnose
from gan_dist.job.background import Tasks
from gan_dist.job.callbacks.base import LoopCallback, StepContext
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
        self._checks: dict[int, Future[None]] = {}
        self._passed_at = job.resumed.step if job.resumed else 0
        self._kept: int | None = None
        """The checkpoint that stays because of the present streak of failed checks."""
        self._is_provisional = False
        """Whether it goes again if the streak ends before it was warned of."""

    def on_log(self, step: int, values: dict[str, float]) -> None:
        self._log = [*self._log[-1000:], values]

    def on_state(self, moment: StepContext) -> None:
        if moment.due.sample and moment.step:
            self._tasks.wait(unfinished=1)
            check = self._ema.later(moment, functools.partial(self._check, moment.step, self._log))
            self._checks = {step: each for step, each in self._checks.items() if not each.done()}
            self._checks[moment.step] = self._tasks.submit(check)

    def has_checked(self, step: int) -> bool:
        """Whether the checks up to this step have ended. Until then, one of them may need an older checkpoint."""
        return all(check.done() for checked, check in self._checks.items() if checked <= step)

    def on_finish(self) -> None:
        self._tasks.wait()

    def _check(self, step: int, log: list[dict[str, float]], model: CompiledModel) -> None:
        self._faults = diagnose(model, self._job.datasets, log)
        self._streak = self._streak + 1 if self._faults else 0
        if self._faults:
            self._keep_a_checkpoint(step)
        else:
            self._note_recovery(step)
        if self._streak == _PATIENCE and step < self._job.settings.steps:
            self._warn(f"At step {step}: ")

    def _keep_a_checkpoint(self, failed_at: int) -> None:
        """The last one that is known to be from before the fault, or else the oldest that is left."""
        folder = self._job.folder
        steps, kept = [step for step in folder.checkpoints() if step <= failed_at], folder.healthy()
        self._kept = next((step for step, failing in kept.items() if failing), None)  # perhaps by an earlier job
        if self._kept is None and steps:
            self._kept = max((step for step in steps if step <= self._passed_at), default=steps[0])
            self._is_provisional = self._kept not in kept
            folder.set_healthy(kept | {self._kept: True})
        self._is_provisional &= self._streak < _PATIENCE

    def _note_recovery(self, step: int) -> None:
        if any((kept := self._job.folder.healthy()).values()):
            self._job.folder.set_healthy({each: False for each in kept if not (kept[each] and self._is_provisional)})
        self._passed_at, self._kept, self._is_provisional = step, None, False

    def on_end(self) -> None:
        self._warn("")

    def _warn(self, prefix: str) -> None:
        for fault in self._faults:
            console.warn(prefix + fault)
        if self._faults and self._kept is not None:
            console.say(f"The checkpoint of step {self._kept} is kept, to go back to.")
