"""What one rank may want of all: they travel with the gradients, so everybody hears them at the same step."""

import enum

import numpy as np


class Wish(enum.Flag):
    NONE = 0
    SAVE = enum.auto()
    PAUSE = enum.auto()
    STOP = enum.auto()
    """A signal has come."""


WISHES = (Wish.SAVE, Wish.PAUSE, Wish.STOP)


def to_votes(wish: Wish) -> np.ndarray:
    return np.array([one in wish for one in WISHES], np.float32)


def from_votes(votes: np.ndarray) -> Wish:
    return Wish(sum(one.value for one, count in zip(WISHES, votes, strict=True) if count > 0))
