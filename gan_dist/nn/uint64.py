"""uint64 arithmetic on pairs of uint32, for TPUs, which have no 64-bit types."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import bitwise


@dataclass(frozen=True)
class Pair:
    low: Any
    high: Any

    @classmethod
    def of(cls, value: int) -> "Pair":
        return cls(*(tf.constant(half) for half in halves(value)))

    def __getitem__(self, index: Any) -> "Pair":
        return Pair(self.low[index], self.high[index])

    def __add__(self, other: "Pair") -> "Pair":
        low = self.low + other.low
        return Pair(low, self.high + other.high + tf.cast(low < self.low, tf.uint32))

    def __mul__(self, other: "Pair") -> "Pair":
        (a0, a1), (b0, b1) = _digits(self.low), _digits(other.low)
        first = _digits(a1 * b0 + _digits(a0 * b0)[1])
        carried = a1 * b1 + first[1] + _digits(a0 * b1 + first[0])[1]
        return Pair(self.low * other.low, carried + self.low * other.high + self.high * other.low)

    def fold(self, shift: int) -> "Pair":
        """x ^ x >> shift, for a shift below 32."""
        down, up = np.uint32(shift), np.uint32(32 - shift)
        low = bitwise.bitwise_or(bitwise.right_shift(self.low, down), bitwise.left_shift(self.high, up))
        high = bitwise.right_shift(self.high, down)
        return Pair(bitwise.bitwise_xor(self.low, low), bitwise.bitwise_xor(self.high, high))


def halves(value: int) -> np.ndarray:
    """uint32 [2], the low half first."""
    return np.array([value & 0xFFFFFFFF, value >> 32], np.uint32)


def _digits(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The two base-2^16 digits of a uint32, the low one first."""
    return bitwise.bitwise_and(x, np.uint32(0xFFFF)), bitwise.right_shift(x, np.uint32(16))
