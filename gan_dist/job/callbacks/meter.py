"""Aggregate the steps' reports into a line of the log."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from gan_dist.job.callbacks.base import LoopCallback, StepContext
from gan_dist.job.prepare import Job
from gan_dist.nn import Metric
from gan_dist.step.results import StepReport

_NOISE_DECAY = 0.99


class Meter(LoopCallback):
    def __init__(self, job: Job) -> None:
        self._settings, self._images_per_step = job.settings, job.trainer.draws * job.settings.batch_size
        self._last = (job.state.step, job.resumed.seconds if job.resumed else 0.0)
        self._values: dict[str, list[float]] = defaultdict(list)
        self._noise: dict[str, tuple[float, float]] = {}
        self._counts, self._trainer = Counter[str](), job.trainer

    def on_start(self) -> None:
        self._origin = time.monotonic() - self._last[1]

    def on_measure(self, moment: StepContext) -> None:
        self._counts["drift_repairs"] += moment.drift is not None and moment.drift.is_rounding
        if moment.due.log:
            moment.values = self.line(moment.step) | moment.values

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def on_step(self, step: int, reports: Sequence[StepReport]) -> None:
        for report in reports:
            self._add(report)

    def _add(self, report: StepReport) -> None:
        for outcome in report.outcomes:
            self._counts["skipped_updates"] += not outcome.finite
            if outcome.finite:
                for name, value in outcome.losses.items():
                    self._values[name if isinstance(name, Metric) else f"loss/{name}"].append(value)
                for name, measures in outcome.noise.items():
                    self._add_noise(name, *map(float, measures))
        if self._settings.profile:
            for part, seconds in report.seconds.items():
                self._values[f"profile/{part}"].append(seconds)

    def _add_noise(self, name: str, of_parts: float, of_whole: float, parts: float) -> None:
        """The gradient noise scale (McCandlish et al., 2018). For unequal parts, weighted by size, b is their mean."""
        batch = self._settings.batch_size
        part = batch / parts
        trace = (of_parts - of_whole) / (1 / part - 1 / batch)
        squared = (batch * of_whole - part * of_parts) / (batch - part)
        old_trace, old_squared = self._noise.get(name, (0.0, 0.0))  # only the ratio is used: no bias correction
        self._noise[name] = (_NOISE_DECAY * old_trace + trace, _NOISE_DECAY * old_squared + squared)

    def line(self, step: int) -> dict[str, float]:
        """A line of the log, with means over the steps since the previous line."""
        seconds, (last_step, last_seconds) = self.seconds, self._last
        line = {
            "step": step,
            "images": step * self._images_per_step,
            "seconds": round(seconds, 3),
            "images_per_second": round((step - last_step) * self._images_per_step / (seconds - last_seconds), 3),
            **{name: statistics.fmean(values) for name, values in self._values.items()},
            **{f"schedule/{name}": value for name, value in self._trainer.scheduled.items()},
            **{f"noise_scale/{name}": trace / squared for name, (trace, squared) in self._noise.items() if squared},
            **{name: count for name, count in self._counts.items() if count},
        }
        self._last = (step, seconds)
        self._counts.clear()
        self._values.clear()
        return line
