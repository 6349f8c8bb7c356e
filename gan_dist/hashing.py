"""Stateless random numbers: SplitMix64 in NumPy. `gan_dist.nn.random` is the same hash in TensorFlow.

These values are part of the stored format: a seed must generate the same image in every release.
"""

import enum

import numpy as np

GOLDEN = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
LAST_SHIFT = 31
_MASK = 2**64 - 1


class Purpose(enum.IntEnum):
    """Mixed into a key, so that each use of one seed gets an independent random stream."""

    ORDER = 1
    PHASE = 2
    LATENT = 3
    CALIBRATION = 4
    PEER = 5
    FEATURES = 6
    HELD_OUT = 7
    PROJECTION = 8
    CROP = 9
    REPLACEMENT = 10
    SEARCH = 11
    NOISE = 12
    PATCH = 13
    DEGRADATION = 14


def key(*numbers: int) -> int:
    """One 64-bit key from several numbers."""
    state = 0
    for number in numbers:
        state = ((state ^ number) + GOLDEN) & _MASK
        for shift, factor in ROUNDS:
            state = (state ^ state >> shift) * factor & _MASK
        state ^= state >> LAST_SHIFT
    return state


def words(stream: int, count: int) -> np.ndarray:
    """The first `count` 64-bit words of the stream with this key."""
    return _words_at(stream, np.arange(count, dtype=np.uint64))


def _words_at(stream: int, places: np.ndarray) -> np.ndarray:
    state = np.uint64(stream) + (places.astype(np.uint64, copy=False) + np.uint64(1)) * np.uint64(GOLDEN)
    for shift, factor in ROUNDS:
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return state ^ state >> np.uint64(LAST_SHIFT)


def uniform(stream: int, count: int) -> np.ndarray:
    """Values strictly between 0 and 1."""
    return uniform_at(stream, np.arange(count, dtype=np.uint64))


def uniform_at(stream: int, places: np.ndarray) -> np.ndarray:
    return ((_words_at(stream, places) >> np.uint64(12)) + 0.5) / 2.0**52


def permutation(stream: int, count: int) -> np.ndarray:
    return np.argsort(words(stream, count), kind="stable")
