"""From the steps' reports to a line of the log."""

import statistics
import time
from collections import defaultdict
from typing import Any

from gan_dist.training.trainer import StepReport

_NOISE_DECAY = 0.99


class Meter:
    def __init__(self, settings: Any, images_per_step: int, step: int, seconds: float) -> None:
        self._settings, self._images_per_step = settings, images_per_step
        self._origin = time.monotonic() - seconds
        self._last = (step, seconds)
        self._values: dict[str, list[float]] = defaultdict(list)
        self._noise: dict[str, tuple[float, float]] = {}
        self._skipped = self.repairs = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def add(self, report: StepReport) -> None:
        for outcome in report.outcomes:
            self._skipped += not outcome.finite
            if outcome.finite:
                for name, value in outcome.losses.items():
                    self._values[f"loss/{name}"].append(value)
                for name, measures in outcome.noise.items():
                    self._add_noise(name, *map(float, measures))
        if self._settings.profile:
            for part, seconds in report.seconds.items():
                self._values[f"profile/{part}"].append(seconds)

    def _add_noise(self, name: str, of_parts: float, of_whole: float, parts: float) -> None:
        """McCandlish et al., 2018. With unequal parts, weighted by size, their mean size takes the place of b."""
        batch = self._settings.batch_size
        part = batch / parts
        trace = (of_parts - of_whole) / (1 / part - 1 / batch)
        squared = (batch * of_whole - part * of_parts) / (batch - part)
        old_trace, old_squared = self._noise.get(name, (0.0, 0.0))  # only their ratio is used, so no bias to correct
        self._noise[name] = (_NOISE_DECAY * old_trace + trace, _NOISE_DECAY * old_squared + squared)

    def line(self, step: int) -> dict[str, float]:
        """Means over the steps since the line before."""
        seconds, (last_step, last_seconds) = self.seconds, self._last
        line = {
            "step": step,
            "images": step * self._images_per_step,
            "seconds": round(seconds, 3),
            "images_per_second": round((step - last_step) * self._images_per_step / (seconds - last_seconds), 3),
            **{name: statistics.fmean(values) for name, values in self._values.items()},
            **{f"noise_scale/{name}": trace / squared for name, (trace, squared) in self._noise.items() if squared},
            **({"skipped_updates": self._skipped} if self._skipped else {}),
            **({"drift_repairs": self.repairs} if self.repairs else {}),
        }
        self._last, self._skipped, self.repairs = (step, seconds), 0, 0
        self._values.clear()
        return line
