"""A run's progress from 0 to 1, which drives its learning rates and stages."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """Progress runs in a straight line from an anchor to 1 at the last step."""

    steps: int
    anchor_step: int = 0
    anchor_progress: float = 0.0
    reached: float = 0.0
    """A floor on `progress`, so that a run never returns to an earlier stage."""

    def position(self, step: int) -> float:
        """The progress without the floor of `reached`. The learning rates follow this."""
        left = max(1, self.steps - self.anchor_step)
        return self.anchor_progress + (1 - self.anchor_progress) * (step - self.anchor_step) / left

    def progress(self, step: int) -> float:
        return max(self.reached, self.position(step))

    def continued(self, step: int, steps: int) -> "Schedule":
        """The schedule for a new length: the progress that remains at `step` is spread over the remaining steps.

        A finished run has no progress left, and a learning rate that has decayed to zero would never train again. So it
        gets the learning rates of a run that had the new length all along.
        """
        if steps == self.steps:
            return self
        if step >= self.steps:
            return Schedule(steps, reached=self.progress(step))
        return Schedule(steps, step, self.position(step), self.reached)
