"""A vote is one rank's request to all. Votes are all-reduced with the gradients, so all ranks act at the same step."""

import enum
import functools
from collections.abc import Sequence


class Vote(enum.Flag):
    NONE = 0
    SAVE = enum.auto()
    PAUSE = enum.auto()
    STOP = enum.auto()
    """A signal such as SIGTERM has arrived, or the data for a coming step cannot be read."""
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
