"""Draws that depend on (seed, step, phase, call, position in the global batch) and on nothing else.

TensorFlow's stateless generators give other values under XLA, so this is the integer hash of `gan_dist.hashing`.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gan_dist import hashing
from gan_dist.nn import context


def uniform(shape: Sequence[int] = (), low: float = 0.0, high: float = 1.0) -> tf.Tensor:
    """float32 [samples, *shape], between `low` and `high`."""
    count = math.prod(shape)
    halves = tf.reshape(tf.bitcast(_words(-(-count // 2)), tf.uint32), [_size(), -1])[:, :count]
    unit = (tf.cast(tf.bitwise.right_shift(halves, tf.constant(9, tf.uint32)), tf.float32) + 0.5) / 2.0**23
    return tf.reshape(unit * (high - low) + low, [_size(), *shape])


def normal(shape: Sequence[int] = (), limit: float | None = None) -> tf.Tensor:
    """float32 [samples, *shape], standard normal, truncated at `limit` deviations."""
    return to_normal(uniform(shape), limit)


def integers(shape: Sequence[int], stop: int) -> tf.Tensor:
    """int32 [samples, *shape], from 0 to `stop` - 1."""
    return tf.minimum(tf.cast(uniform(shape) * stop, tf.int32), stop - 1)


def to_normal(unit: tf.Tensor, limit: float | None) -> tf.Tensor:
    mass = 1.0 if limit is None else math.erf(limit / math.sqrt(2))
    return math.sqrt(2) * tf.math.erfinv((2 * unit - 1) * mass)


def random_bytes(rows: int, count: int) -> tf.Tensor:
    """uint8 [rows, count]. Several batches stacked into `rows` count as so many calls."""
    if rows % _size():
        raise ValueError(f"a random layer got {rows} rows in a pass of {_size()} samples")
    words = tf.concat([_words(-(-count // 8)) for _ in range(rows // _size())], axis=0)
    return tf.reshape(tf.bitcast(words, tf.uint8), [rows, -1])[:, :count]


def _size() -> int:
    return context.require("A random draw").size


def _words(count: int) -> tf.Tensor:
    """uint64 [samples, count]: the start of each sample's own stream for this call."""
    state = context.require("A random draw")
    state.calls += 1
    call = _mix(state.key + _u64(hashing.key(state.calls)))
    positions = tf.cast(state.first + np.arange(1, state.size + 1), tf.uint64)
    streams = _mix(call + positions * _u64(hashing.GOLDEN))
    return _mix(streams[:, None] + tf.cast(tf.range(1, count + 1, dtype=tf.int64), tf.uint64) * _u64(hashing.GOLDEN))


def _mix(state: tf.Tensor) -> tf.Tensor:
    for shift, factor in hashing.ROUNDS:
        state = _fold(state, shift) * _u64(factor)
    return _fold(state, hashing.LAST_SHIFT)


def _fold(state: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(state, tf.bitwise.right_shift(state, _u64(shift)))


def _u64(value: int) -> tf.Tensor:
    return tf.constant(np.uint64(value))
