"""How far a run is."""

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
