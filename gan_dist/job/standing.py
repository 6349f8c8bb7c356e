"""How often a run is scored, and how long it has gone without a new best. All ranks hold the same."""

from dataclasses import dataclass
from typing import Any, Literal

from gan_dist.run_storage.checkpoint import Record
from gan_dist.settings.layers import storable
from gan_dist.settings.training import Settings

_TIMED_STEPS = 32
_SHARE = 0.1
_DEFINE_BEST = ("best_by", "features", "eval_count")


@dataclass
class Standing:
    eval_every: int | Literal["auto"] = 0
    patience: int = 0
    scores_since_best: int = 0

    @classmethod
    def of(cls, settings: Settings, resumed: Record | None) -> "Standing":
        standing, now = cls(settings.eval_every, settings.patience), storable(settings)
        if resumed and all(resumed.settings.get(name) == now[name] for name in _DEFINE_BEST):
            standing.scores_since_best = resumed.scores_since_best
        return standing

    @property
    def interval(self) -> int:
        """Until the interval is chosen, a score comes soon, to be timed."""
        return _TIMED_STEPS if self.eval_every == "auto" else self.eval_every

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
        elif self.eval_every != "auto" and step % self.eval_every == 0:
            self.scores_since_best += 1

    def has_missed(self, resumed: Record) -> bool:
        """Whether the earlier job was stopped between saving this checkpoint and scoring it."""
        every = self.eval_every
        was_due = every != "auto" and resumed.settings.get("eval_every") == every > 0 and resumed.step % every == 0
        return was_due and resumed.step > 0 and not resumed.score

    def stored(self, settings: Settings) -> dict[str, Any]:
        return storable(settings) | {"eval_every": self.eval_every}
