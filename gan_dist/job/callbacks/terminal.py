"""Show progress and warnings in the terminal."""

import contextlib
from collections.abc import Sequence

from gan_dist import console
from gan_dist.job.callbacks.base import LoopCallback, StepContext
from gan_dist.job.prepare import Job
from gan_dist.run_storage.logs import describe_protocol
from gan_dist.step.results import StepReport


class Terminal(LoopCallback):
    dispensable = "showing the progress"

    def __init__(self, job: Job) -> None:
        self._job, self._bar = job, contextlib.ExitStack()
        self._note, self._told_of_drift = "", False
        self._show: console.Report = lambda done, note: None

    def on_start(self) -> None:
        if not console.in_notebook():  # a notebook has its own progress bar
            s = self._job.settings
            bar = console.progress("training", s.steps, self._job.state.step, minutes=s.minutes)
            self._show = self._bar.enter_context(bar)

    def on_step(self, step: int, reports: Sequence[StepReport]) -> None:
        if step < self._job.settings.steps:  # `on_log` shows the last step, with its final losses
            self._show(step, self._note)

    def on_log(self, step: int, values: dict[str, float]) -> None:
        self._note = console.rate_and_losses(values)
        if parts := _under("profile/", values):
            total = sum(parts.values())
            shares = (f"{name} {1000 * value:.1f} ms ({value / total:.0%})" for name, value in parts.items())
            console.say(f"step {step}: {', '.join(shares)}")
        if "skipped_updates" in values and not self._job.state.loss_scale:
            console.warn(f"By step {step}, {values['skipped_updates']} updates were not finite, and were skipped.")
        if step:
            self._show(step, self._note)

    def on_state(self, moment: StepContext) -> None:
        if moment.score and moment.due.score:
            scores = ", ".join(f"{name} {value:.4g}" for name, value in moment.score.named().items())
            console.say(f"step {moment.step}: {scores} ({describe_protocol(moment.score.protocol)})")
        if moment.drift and moment.drift.is_rounding and not self._told_of_drift:
            self._told_of_drift = True
            message = f"At step {moment.step}, {moment.drift}. That is rounding, and every rank took rank 0's state."
            if self._job.settings.bitwise:
                console.warn(f"{message} These machines do not give the same bits, so --bitwise does not hold.")
            else:
                console.say(f"{message} The log counts such repairs as drift_repairs.")

    def close(self) -> None:
        self._bar.close()


def _under(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
