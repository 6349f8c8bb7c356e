"""Upsample and downsample planes [channels, samples, height, width] by 2 with the wavelet sym6, as ADA does."""

import functools

import numpy as np
import tensorflow as tf

_SYM6 = np.array([
    0.015404109327027373, 0.0034907120842174702, -0.11799011114819057, -0.048311742585633, 0.4910559419267466,
    0.787641141030194, 0.3379294217276218, -0.07263752278646252, -0.021060292512300564, 0.04472490177066578,
    0.0017677118642428036, -0.007800708325034148,
])  # fmt: skip
"""The wavelet's low-pass filter. It is orthogonal, so `halved` undoes `doubled`."""
LEAN = np.average(np.arange(12) - 5.5, weights=_SYM6)
"""The offset of the filter's centre of mass from its middle. The filter is not quite symmetric."""
_MARGIN = 5
"""How far the doubled image reaches beyond each edge."""
_BLOCK, _LONGEST_DENSE = 32, 128
"""An axis above `_LONGEST_DENSE` is filtered in blocks, since one dense product costs the cube of the side."""


def doubled(planes: tf.Tensor) -> tf.Tensor:
    """Upsample by 2, mirroring at the edges. A side of n becomes 2 (n + 5)."""
    for axis in (3, 2):
        if (side := planes.shape[axis]) <= _LONGEST_DENSE:
            planes = _times(_dense_doubling(side), planes, axis)
        else:
            ends = [_part(planes, axis, start, start + _MARGIN) for start in (1, side - 1 - _MARGIN)]
            mirrored = tf.concat([tf.reverse(ends[0], [axis]), planes, tf.reverse(ends[1], [axis])], axis)
            taps = _taps(_BLOCK)[: 2 * _BLOCK, : _BLOCK + _MARGIN]
            planes = _in_blocks(taps, mirrored, axis, _BLOCK, 2 * (side + _MARGIN))
    return planes


def halved(planes: tf.Tensor) -> tf.Tensor:
    """The inverse of `doubled`."""
    for axis in (3, 2):
        side = planes.shape[axis] // 2 - _MARGIN
        if side <= _LONGEST_DENSE:
            planes = _times(_taps(side)[:, _MARGIN:-_MARGIN].T, planes, axis)
        else:
            planes = _in_blocks(_taps(_BLOCK)[:, _MARGIN:-_MARGIN].T, planes, axis, 2 * _BLOCK, side)
    return planes


@functools.cache
def _taps(side: int) -> np.ndarray:
    """The matrix that upsamples an axis of length `side`, with its margins."""
    offsets = np.arange(-_MARGIN, 2 * side + _MARGIN)[:, None] + _MARGIN - 2 * np.arange(-_MARGIN, side + _MARGIN)
    return np.where((offsets >= 0) & (offsets < len(_SYM6)), _SYM6[offsets % len(_SYM6)], 0)


def _dense_doubling(side: int) -> np.ndarray:
    return _taps(side) @ np.eye(side)[np.pad(np.arange(side), _MARGIN, "reflect")]


def _times(matrix: np.ndarray, planes: tf.Tensor, axis: int) -> tf.Tensor:
    if axis == 3:
        return tf.einsum("cnhj,ij->cnhi", planes, matrix.astype(np.float32))
    return tf.einsum("ij,cnjw->cniw", matrix.astype(np.float32), planes)


def _in_blocks(matrix: np.ndarray, planes: tf.Tensor, axis: int, stride: int, length: int) -> tf.Tensor:
    """Multiply each block of `stride` values, with the start of the next, by `matrix`. Keep `length` results."""
    count, shape = -(-length // len(matrix)), planes.shape.as_list()
    margins = [[0, (count + 1) * stride - side if own == axis else 0] for own, side in enumerate(shape)]
    blocks = tf.reshape(tf.pad(planes, margins), [-1, count + 1, stride, *shape[axis + 1 :]])
    following = _part(_part(blocks, 1, 1, count + 1), 2, 0, matrix.shape[1] - stride)
    windows = tf.concat([_part(blocks, 1, 0, count), following], axis=2)
    found = _times(matrix, windows[None] if axis == 3 else windows, axis)
    return _part(tf.reshape(found, [*shape[:axis], -1, *shape[axis + 1 :]]), axis, 0, length)


def _part(x: tf.Tensor, axis: int, start: int, stop: int) -> tf.Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop))]  # under XLA, tf.slice has no second derivative
