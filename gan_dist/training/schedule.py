"""How far a run is, and the loss scale of float16."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """Progress runs in a straight line from an anchor to 1 at the last step."""

    steps: int
    anchor_step: int = 0
    anchor_progress: float = 0.0
    reached: float = 0.0
    """Stages never fall back below this."""

    def position(self, step: int) -> float:
        """What the learning rates follow."""
        left = max(1, self.steps - self.anchor_step)
        return self.anchor_progress + (1 - self.anchor_progress) * (step - self.anchor_step) / left

    def progress(self, step: int) -> float:
        return max(self.reached, self.position(step))

    def continued(self, step: int, steps: int) -> "Schedule":
        """The schedule for a new length: what is left at `step` is stretched over the steps that are left.

        A finished run has nothing left, and a rate that has decayed to zero would never train again. There the
        rates are those of a run that had the new length all along.
        """
        if steps == self.steps:
            return self
        if step >= self.steps:
            return Schedule(steps, reached=self.progress(step))
        return Schedule(steps, step, self.position(step), self.reached)


@dataclass
class LossScale:
    """Halves at each overflow, and doubles after a long run without one."""

    value: float = 2.0**15
    streak: int = 0

    GROWTH_INTERVAL = 2000
    LARGEST = 2.0**24

    def update(self, finite: bool) -> None:
        self.streak = self.streak + 1 if finite else 0
        if not finite:
            self.value = max(1.0, self.value / 2)
        elif self.streak >= self.GROWTH_INTERVAL:
            self.value, self.streak = min(self.LARGEST, self.value * 2), 0
