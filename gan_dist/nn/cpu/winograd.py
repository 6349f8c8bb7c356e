"""A convolution of stride 1 and its two gradients, by Winograd's minimal filtering (Lavin and Gray, 2016).

A tile of 4x4 outputs of a 3x3 kernel takes 36 multiplications for each pair of channels this way, against 144 directly.
Tiles of the input, tiles of the output and the kernel are each transformed to those 36 points, where any one of the
three is a product of the other two. The transforms amplify rounding errors about tenfold, so they are only for float32.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_TILE = 4
_POINTS = (0, 1, -1, 2, -0.5, -2)
_BLOCK_TILES, _MOST_BLOCKS = 512, 8
"""Tiles are taken in blocks, one after the other, so that their transforms take little memory."""
_PRODUCT, _OF_MAPS, _OF_KERNEL, _WORTH = 1.2, 115, 100, 0.85
"""In a direct convolution's multiply-adds: the cost of one of ours, and that of transforming to or from one value."""


class _Side(NamedTuple):
    """The input's or the output's tiles."""

    shape: tuple[int, ...]
    matrix: np.ndarray
    """[points, a tile's pixels]"""
    blocks: list[tf.Tensor]
    """The numbers of the pixels, as [a tile's pixels, tiles]. Padding has the number of one further pixel."""

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[:3])

    def rows(self, maps: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.reshape(maps, [self.pixels, -1]), tf.zeros([1, self.shape[3]])], axis=0)

    def transformed(self, rows: tf.Tensor, block: tf.Tensor) -> tf.Tensor:
        """[points, tiles, channels]"""
        return _mixed(self.matrix, tf.gather(rows, block))


@dataclass(frozen=True)
class Winograd:
    x_shape: tuple[int, ...]
    y_shape: tuple[int, ...]
    size: int
    margins: tuple[int, int]
    """The zeros above and to the left of x."""

    @property
    def pays(self) -> bool:
        if self.size not in (3, 4):
            return False
        tiles, inputs, outputs = self.x_shape[0] * math.prod(self._tiles), self.x_shape[3], self.y_shape[3]
        each = inputs * outputs * (_PRODUCT * tiles + _OF_KERNEL) + _OF_MAPS * tiles * (inputs + outputs)
        direct = (math.prod(self.y_shape[:3]) + _OF_KERNEL) * self.size**2 * inputs * outputs
        return (_TILE + self.size - 1) ** 2 * each < _WORTH * direct

    def forward(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return self._through(x, kernel, is_transposed=False)

    def transposed(self, y: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return self._through(y, kernel, is_transposed=True)

    def kernel_gradient(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        (of_x, of_y), parts = self._sides, list[tf.Tensor]()
        with tf.control_dependencies([x, y]):  # or else the forward pass's transform of x would be kept for this
            x, y = of_x.rows(x), of_y.rows(y)
        for own, other in zip(of_x.blocks, of_y.blocks, strict=True):
            with tf.control_dependencies(parts[-1:]):
                products = tf.matmul(of_x.transformed(x, own), of_y.transformed(y, other), transpose_a=True)
            parts.append(_mixed(_matrices(self.size)[1].T, products))
        return tf.reshape(tf.add_n(parts), [self.size, self.size, *parts[0].shape[1:]])

    def _through(self, maps: tf.Tensor, kernel: tf.Tensor, is_transposed: bool) -> tf.Tensor:
        source, target = self._sides[::-1] if is_transposed else self._sides
        with tf.control_dependencies([maps]):  # or else all of these would be made at the start of a step
            filters = _mixed(_matrices(self.size)[1], tf.reshape(kernel, [-1, *kernel.shape[2:]]))
        rows = source.rows(maps)
        total = tf.fill([target.pixels + 1, target.shape[3]], rows[-1, 0])  # a constant would stay in memory for good
        for own, other in zip(source.blocks, target.blocks, strict=True):
            with tf.control_dependencies([total]):
                products = tf.matmul(source.transformed(rows, own), filters, transpose_b=is_transposed)
            total = tf.tensor_scatter_nd_add(total, other[..., None], _mixed(target.matrix.T, products))
        return tf.reshape(total[:-1], target.shape)

    @property
    def _tiles(self) -> tuple[int, ...]:
        return tuple(math.ceil(side / _TILE) for side in self.y_shape[1:3])

    @property
    def _sides(self) -> tuple[_Side, _Side]:
        of_x, _, of_y = _matrices(self.size)
        inputs = _blocks(self.x_shape[:3], self._tiles, _TILE + self.size - 1, self.margins)
        outputs = _blocks(self.y_shape[:3], self._tiles, _TILE, (0, 0))
        return _Side(self.x_shape, of_x, inputs), _Side(self.y_shape, of_y, outputs)


@functools.lru_cache(64)
def _blocks(shape: tuple[int, ...], tiles: tuple[int, ...], span: int, margins: tuple[int, int]) -> list[tf.Tensor]:
    """Outside any graph, since TensorFlow holds many copies of a graph's constants."""
    after = [_TILE * (count - 1) + span - side - at for count, side, at in zip(tiles, shape[1:], margins, strict=True)]
    numbers = np.arange(pixels := math.prod(shape), dtype=np.int32).reshape(shape)
    numbers = np.pad(numbers, [(0, 0), *zip(margins, after, strict=True)], constant_values=pixels)
    windows = np.lib.stride_tricks.sliding_window_view(numbers, (span, span), (1, 2))[:, ::_TILE, ::_TILE]
    columns = windows.reshape(-1, span**2).T
    count = min(_MOST_BLOCKS, math.ceil(columns.shape[1] / _BLOCK_TILES))
    with tf.init_scope():
        return [tf.constant(block) for block in np.array_split(columns, count, axis=1)]


def _mixed(matrix: np.ndarray, values: tf.Tensor) -> tf.Tensor:
    """The product with the first axis. With an axis for the batch, oneDNN takes a faster kernel."""
    flat = tf.matmul(tf.constant(matrix[None]), tf.reshape(values, [1, values.shape[0], -1]))
    return tf.reshape(flat, [len(matrix), *values.shape[1:]])


@functools.cache
def _matrices(size: int) -> list[np.ndarray]:
    """B, G and A, such that y = A' ((B x) * (G k)). G and A evaluate polynomials at the points and at infinity."""
    span = _TILE + size - 1

    def evaluating(length: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: span - 1], length, increasing=True), np.eye(length)[-1]])

    found = np.linalg.inv(evaluating(span)).T, evaluating(size), evaluating(_TILE)
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in found]
