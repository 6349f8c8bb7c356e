"""A step's results for the host: one small vector, which is read once the device has computed it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from gan_dist.distributed.agreement import VOTES, Vote, from_counts
from gan_dist.step.buckets import Layout

PARTS = ("compute", "exchange", "apply")


class Outcome(NamedTuple):
    """The result of one update."""

    finite: bool
    losses: dict[str, float]
    noise: dict[str, tuple[float, float, float]]
    """By optimizer: the mean squared gradient norm of the batch's parts, that of the whole, and the number of parts."""
    votes: Vote

    @staticmethod
    def read(layout: Layout, values: Iterator[float]) -> "Outcome":
        finite = bool(next(values))
        norms = dict(zip(layout.variables, values, strict=False)) if layout.noise else {}
        losses = dict(zip(layout.losses, values, strict=False))
        parts = list(islice(values, layout.noise))
        noise = {name: (parts[index], norm, parts[-1]) for index, (name, norm) in enumerate(norms.items())}
        return Outcome(finite, losses, noise, from_counts(list(islice(values, len(VOTES)))))


@dataclass
class StepReport:
    outcomes: list[Outcome]
    loss_scale: float
    """The loss scale that the step used."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The time spent in each part of the step, with --profile."""

    @property
    def finite(self) -> bool:
        return all(outcome.finite for outcome in self.outcomes)

    @staticmethod
    def read(layouts: Sequence[Layout], vector: Sequence[float]) -> "StepReport":
        values = iter(vector)
        outcomes = [Outcome.read(layout, values) for layout in layouts]
        return StepReport(outcomes, next(values), dict(zip(PARTS, values, strict=False)))
