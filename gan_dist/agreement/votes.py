"""What one rank may ask of all. Votes travel with the gradients, so everybody hears them at the same step."""

import enum
import functools
from collections.abc import Sequence


class Vote(enum.Flag):
    NONE = 0
    SAVE = enum.auto()
    PAUSE = enum.auto()
    STOP = enum.auto()
    """A signal has come."""
    SAMPLE = enum.auto()


VOTES = (Vote.SAVE, Vote.PAUSE, Vote.STOP, Vote.SAMPLE)


@functools.cache
def to_counts(vote: Vote) -> tuple[float, ...]:
    return tuple(float(one in vote) for one in VOTES)


def from_counts(counts: Sequence[float]) -> Vote:
    """One rank's vote is enough."""
    if not any(counts):
        return Vote.NONE
    return Vote(sum(one.value for one, count in zip(VOTES, counts, strict=True) if count > 0))
