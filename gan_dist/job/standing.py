"""How often a run is scored, and how long it has gone without a new best. All ranks hold the same."""

import bisect
from dataclasses import dataclass
from typing import Any, Literal

from gan_dist.run_storage.checkpoint import Record
from gan_dist.settings.layers import storable
from gan_dist.settings.training import Settings
from gan_dist.step.state import TrainState

_TIMED_STEPS = 32
_SHARE = 0.1
_DEFINE_BEST = ("best_by", "features", "eval_count")


@dataclass
class Standing:
    eval_every: int | Literal["auto"] = 0
    patience: int = 0
    grown: int = 0
    """The step at which the last stage begins. Until then a model may stall, and its steps are quicker."""
    scores_since_best: int = 0
    joined: int = 0
    """The step at which the last phase begins. A stall before it uses up no patience either."""

    @classmethod
    def of(cls, state: TrainState, resumed: Record | None) -> "Standing":
        s, stage, now = state.settings, state.model.stage, storable(state.settings)
        grown = bisect.bisect(
            range(s.steps), False, key=lambda step: stage(state.schedule.progress(step)) == stage(1.0)
        )
        starts = (
            [phase.start for phase in state.model.phases(stage(1.0)) if phase.start < s.steps] if s.patience else []
        )
        standing = cls(s.eval_every, s.patience, grown, joined=max(starts, default=0))
        if resumed and all(resumed.settings.get(name) == now[name] for name in _DEFINE_BEST):
            standing.scores_since_best = resumed.scores_since_best
        return standing

    def interval(self, step: int) -> int:
        """At this step, where 0 is never. Until it is chosen, a score comes soon, to be timed."""
        return _TIMED_STEPS * (step > self.grown) if self.eval_every == "auto" else self.eval_every

    def next_score(self, step: int) -> int | None:
        after = max(step, self.grown) if self.eval_every == "auto" else step
        return (after // every + 1) * every if (every := self.interval(after + 1)) else None

    @property
    def is_out_of_patience(self) -> bool:
        return 0 < self.patience <= self.scores_since_best

    def choose_interval(self, score_seconds: float, step_seconds: float) -> None:
        steps = score_seconds * (1 - _SHARE) / _SHARE / step_seconds
        self.eval_every = max(1, round(float(f"{steps:.2g}")))

    def count(self, step: int, is_best: bool) -> None:
        """Scores outside the interval, which are the timed one and a run's last, do not use up patience."""
        if is_best:
            self.scores_since_best = 0
        elif self.eval_every != "auto" and step % self.eval_every == 0 and step > max(self.grown, self.joined):
            self.scores_since_best += 1

    def has_missed(self, resumed: Record) -> bool:
        """Whether the earlier job was stopped between saving this checkpoint and scoring it."""
        every = self.eval_every
        was_due = every != "auto" and resumed.settings.get("eval_every") == every > 0 and resumed.step % every == 0
        return was_due and resumed.step > 0 and not resumed.score

    def stored(self, settings: Settings) -> dict[str, Any]:
        return storable(settings) | {"eval_every": self.eval_every}
