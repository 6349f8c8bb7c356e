"""What one rank may ask of all. Votes travel with the gradients, so everybody hears them at the same step."""

import enum

import numpy as np


class Vote(enum.Flag):
    NONE = 0
    SAVE = enum.auto()
    PAUSE = enum.auto()
    STOP = enum.auto()
    """A signal has come."""


VOTES = (Vote.SAVE, Vote.PAUSE, Vote.STOP)


def to_counts(vote: Vote) -> np.ndarray:
    return np.array([one in vote for one in VOTES], np.float32)


def from_counts(counts: np.ndarray) -> Vote:
    """One rank's vote is enough."""
    return Vote(sum(one.value for one, count in zip(VOTES, counts, strict=True) if count > 0))
