"""Random draws that depend on (seed, step, phase, call, position in the global batch) and on nothing else.

TensorFlow's stateless generators give other values under XLA, so this uses the integer hash of `gan_dist.hashing`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gan_dist import hashing
from gan_dist.nn import context
from gan_dist.nn.uint64 import Pair


def uniform(shape: Sequence[int] = (), low: float = 0.0, high: float = 1.0) -> tf.Tensor:
    """Inside a phase: uniform draws between `low` and `high`, float32 [samples, *shape], whatever the worker count."""
    count = math.prod(shape)
    halves = _halves(_words(-(-count // 2)))[:, :count]
    unit = (tf.cast(tf.bitwise.right_shift(halves, tf.constant(9, tf.uint32)), tf.float32) + 0.5) / 2.0**23
    return tf.reshape(unit * (high - low) + low, [_size(), *shape])


def normal(shape: Sequence[int] = (), limit: float | None = None) -> tf.Tensor:
    """Inside a phase: standard normal draws, float32 [samples, *shape], truncated at `limit` deviations if given."""
    return to_normal(uniform(shape), limit)


def integers(shape: Sequence[int], stop: int) -> tf.Tensor:
    """Inside a phase: uniform integers from 0 to `stop` - 1, int32 [samples, *shape]."""
    return tf.minimum(tf.cast(uniform(shape) * stop, tf.int32), stop - 1)


def choice(count: int, stop: int) -> tf.Tensor:
    """Inside a phase: `count` different integers from 0 to `stop` - 1, int32 [samples, count]."""
    return tf.math.top_k(uniform([stop]), count).indices


def to_normal(unit: tf.Tensor, limit: float | None) -> tf.Tensor:
    mass = 1.0 if limit is None else math.erf(limit / math.sqrt(2))
    return math.sqrt(2) * tf.math.erfinv((2 * unit - 1) * mass)


def random_bytes(rows: int, count: int) -> tf.Tensor:
    """Random values from 0 to 255, [rows, count]. If `rows` stacks several batches, each counts as one call."""
    if rows % _size():
        raise ValueError(f"a random layer got {rows} rows in a pass of {_size()} samples")
    calls = [_bytes(_words(-(-count // 8))) for _ in range(rows // _size())]
    return tf.reshape(tf.concat(calls, axis=0), [rows, -1])[:, :count]


def _size() -> int:
    return context.require("A random draw").size


def _words(count: int) -> Any:
    """The first `count` 64-bit words of each sample's random stream for this call. On a TPU, a `Pair` of uint32."""
    state = context.require("A random draw")
    state.calls += 1
    positions = state.first + np.arange(1, state.size + 1)
    if state.key.dtype == tf.uint32:
        key = Pair(state.key[0], state.key[1])
        positions, places = (Pair(tf.cast(x, tf.uint32), np.uint32(0)) for x in (positions, tf.range(1, count + 1)))
    else:
        key = state.key
        positions, places = (tf.cast(x, tf.uint64) for x in (positions, tf.range(1, count + 1, dtype=tf.int64)))
    golden = _like(key, hashing.GOLDEN)
    streams = _mix(_mix(key + _like(key, hashing.key(state.calls))) + positions * golden)
    return _mix(streams[:, None] + places * golden)


def _halves(words: Any) -> tf.Tensor:
    halves = tf.stack([words.low, words.high], axis=-1) if isinstance(words, Pair) else tf.bitcast(words, tf.uint32)
    return tf.reshape(halves, [_size(), -1])


def _bytes(words: Any) -> tf.Tensor:
    if not isinstance(words, Pair):
        return tf.bitcast(words, tf.uint8)
    shifted = tf.bitwise.right_shift(_halves(words)[..., None], np.arange(0, 32, 8, dtype=np.uint32))
    return tf.cast(tf.bitwise.bitwise_and(shifted, np.uint32(255)), tf.int32)


def _mix(state: Any) -> Any:
    for shift, factor in hashing.ROUNDS:
        state = _fold(state, shift) * _like(state, factor)
    return _fold(state, hashing.LAST_SHIFT)


def _fold(state: Any, shift: int) -> Any:
    if isinstance(state, Pair):
        return state.fold(shift)
    return tf.bitwise.bitwise_xor(state, tf.bitwise.right_shift(state, _like(state, shift)))


def _like(word: Any, value: int) -> Any:
    return Pair.of(value) if isinstance(word, Pair) else tf.constant(np.uint64(value))
