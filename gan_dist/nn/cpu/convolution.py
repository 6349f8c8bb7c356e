"""A convolution and its two gradients, each in the form that a CPU runs fastest.

The three are bilinear and are one another's derivatives, so they differentiate to any order.
Shapes are static. x is [n, h, w, in], y is [n, h', w', out], and the kernel is [size, size, in, out].
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gan_dist.nn.cpu.winograd import Winograd
from gan_dist.runtime.hardware import has_only_avx2

THIN = 4
"""oneDNN fills 16 SIMD lanes with output channels, so it wastes most lanes on this many channels or fewer."""
LEAST_WORK = 400_000
"""With fewer multiply-adds, the forms for thin convolutions save next to nothing, and take longer to trace."""
_MOST_CONSTANT = 256 * 256 * 9


def is_slow_alone(count: int | None) -> bool:
    """Whether a 2-D convolution may fall back on oneDNN's reference code, which is hundreds of times slower.

    For a batch of one, TensorFlow passes the kernel in a layout that only that code accepts on AVX2. `count` is the
    batch size, or None if it is not known.
    """
    return count in (1, None) and has_only_avx2()


def conv2d(x: tf.Tensor, kernel: tf.Tensor, stride: int, padding: str) -> tf.Tensor:
    """`tf.nn.conv2d`, computed as a 3-D convolution of depth 1 where `is_slow_alone`."""
    if x.dtype == tf.float32 and is_slow_alone(x.shape[0]):
        x, kernel = tf.expand_dims(x, 1), tf.expand_dims(kernel, 0)
        return tf.squeeze(tf.nn.conv3d(x, kernel, [1, 1, stride, stride, 1], padding), 1)
    return tf.nn.conv2d(x, kernel, stride, padding)


class FrozenConv:
    """A convolution with stride 1, same padding and a constant kernel of odd size.

    Its gradient is a forward convolution too, since only for those does oneDNN cache a constant kernel's layout.
    """

    def __init__(self, kernel: np.ndarray) -> None:
        self._kernel, self._outside = kernel, dict[tf.DType, tf.Tensor]()

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return tf.custom_gradient(lambda x: (conv2d(x, self._constant(x.dtype), 1, "SAME"), self._adjoint))(x)

    @functools.cached_property
    def _adjoint(self) -> Callable[[tf.Tensor], tf.Tensor]:
        adjoint = FrozenConv(self._kernel[::-1, ::-1].transpose(0, 1, 3, 2))
        return lambda dy: adjoint(dy)

    def _constant(self, dtype: tf.DType) -> tf.Tensor:
        """TensorFlow holds some fifteen copies of a graph's constants, so a large kernel stays outside the graph."""
        if self._kernel.size <= _MOST_CONSTANT:
            return tf.constant(self._kernel.astype(dtype.as_numpy_dtype))
        if dtype not in self._outside:
            with tf.init_scope():
                self._outside[dtype] = tf.constant(self._kernel.astype(dtype.as_numpy_dtype))
        return self._outside[dtype]


@dataclass(frozen=True)
class Convolution:
    x_shape: tuple[int, ...]
    kernel_shape: tuple[int, ...]
    stride: int
    padding: str
    dtype: tf.DType

    @property
    def has_fast_form(self) -> bool:
        if self._winograd:
            return True
        is_thin = min(self.kernel_shape[2:]) <= THIN and None not in self.x_shape and self._work >= LEAST_WORK
        return is_thin or self._small_and_wide or self._skips_pixels or is_slow_alone(self.x_shape[0])

    def forward(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return _bilinear(
            self._forward, x, kernel, lambda dy, x, k: (self.transposed(dy, k), self.kernel_gradient(x, dy))
        )

    def transposed(self, y: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return _bilinear(
            self._transposed, y, kernel, lambda dx, y, k: (self.forward(dx, k), self.kernel_gradient(dx, y))
        )

    def kernel_gradient(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return _bilinear(self._kernel_gradient, x, y, lambda dk, x, y: (self.transposed(y, dk), self.forward(x, dk)))

    @property
    def _size(self) -> int:
        return self.kernel_shape[0]

    @property
    def _y_sides(self) -> list[int]:
        lost = 1 if self.padding == "SAME" else self._size
        return [(side - lost) // self.stride + 1 for side in self.x_shape[1:3]]

    @property
    def _work(self) -> int:
        return math.prod([self.x_shape[0], *self._y_sides, *self.kernel_shape])

    @property
    def _margins(self) -> list[tuple[int, int]]:
        totals = [
            max(0, (y - 1) * self.stride + self._size - x)
            for x, y in zip(self.x_shape[1:3], self._y_sides, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]

    @functools.cached_property
    def _winograd(self) -> Winograd | None:
        if self.stride > 1 or None in self.x_shape or self.dtype != tf.float32:
            return None
        (top, _), (left, _) = self._margins
        found = Winograd(self.x_shape, (self.x_shape[0], *self._y_sides, self.kernel_shape[3]), self._size, (top, left))
        return found if found.pays else None

    @property
    def _small_and_wide(self) -> bool:
        """Whether oneDNN's kernel gradient is slower than a matrix product with the gathered patches."""
        return self.stride == 2 and self._y_sides[0] <= 8 and self.kernel_shape[3] >= 128

    @property
    def _skips_pixels(self) -> bool:
        """Whether this is a strided 1x1 convolution whose kernel gradient can overrun oneDNN's buffer on AVX2.

        That happens when the input channels are not a multiple of 8.
        """
        return self._size == 1 and self.stride > 1 and self.kernel_shape[2] % 8 > 0 and has_only_avx2()

    def _forward(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if self._winograd:
            return self._winograd.forward(x, kernel)
        if self.stride == 1 and self.kernel_shape[3] <= THIN:
            return _thin(_pad(x, self._margins), kernel)
        return conv2d(x, kernel, self.stride, self.padding)

    def _transposed(self, y: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if self._winograd:
            return self._winograd.transposed(y, kernel)
        size, margins = self._size, self._margins
        if self.kernel_shape[2] <= THIN and self.stride == 1:
            return _thin(_pad(y, [(size - 1 - a, size - 1 - b) for a, b in margins]), _flip(kernel))
        even = [2 * side for side in self._y_sides] == list(self.x_shape[1:3]) and margins[0] == margins[1]
        if self.kernel_shape[2] <= THIN and self.stride == 2 and even:
            # The sub-pixel form: pixel 2m + r of x takes pixel m + d of y through tap r + margin - 2d.
            margin = margins[0][0]
            offsets = np.arange(-((size - 1 - margin) // 2), (margin + 1) // 2 + 1)
            quads = _four_kernels(tf.transpose(kernel, [0, 1, 3, 2]), np.arange(2) + margin - 2 * offsets[:, None])
            return depth_to_space(conv2d(_pad(y, [(-offsets[0], offsets[-1])] * 2), quads, 1, "VALID"))
        return tf.nn.conv2d_transpose(y, kernel, self.x_shape, self.stride, self.padding)

    def _kernel_gradient(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        if self._winograd:
            return self._winograd.kernel_gradient(x, y)
        size, _, inputs, outputs = self.kernel_shape
        if self._skips_pixels:
            return _plain_kernel_gradient(x[:, :: self.stride, :: self.stride], y, self.kernel_shape, 1, "VALID")
        if self._small_and_wide:
            x = _pad(x, self._margins)
            places = np.arange(x.shape[:3].num_elements(), dtype=np.int32).reshape(x.shape[:3])
            windows = np.lib.stride_tricks.sliding_window_view(places, (size, size), (1, 2))[:, ::2, ::2]
            patches = tf.reshape(tf.gather(tf.reshape(x, [-1, inputs]), windows.ravel()), [-1, size * size * inputs])
            return tf.reshape(tf.matmul(patches, tf.reshape(y, [-1, outputs]), transpose_a=True), self.kernel_shape)
        if self.stride == 1 and outputs <= THIN < inputs:  # swap x and y, so the many channels fill the SIMD lanes
            y = _pad(y, [(size - 1 - a, size - 1 - b) for a, b in self._margins])
            return _flip(_plain_kernel_gradient(y, x, (size, size, outputs, inputs), 1, "VALID"))
        return _plain_kernel_gradient(x, y, self.kernel_shape, self.stride, self.padding)


def _bilinear(
    product: Callable[..., tf.Tensor], a: tf.Tensor, b: tf.Tensor, gradients: Callable[..., tuple[tf.Tensor, tf.Tensor]]
) -> tf.Tensor:
    return tf.custom_gradient(lambda p, q: (product(p, q), lambda upstream: gradients(upstream, a, b)))(a, b)


def _plain_kernel_gradient(x: tf.Tensor, y: tf.Tensor, shape: tuple[int, ...], stride: int, padding: str) -> tf.Tensor:
    strides = [1, stride, stride, 1]
    return tf.raw_ops.Conv2DBackpropFilter(
        input=x, filter_sizes=shape, out_backprop=y, strides=strides, padding=padding
    )


def _thin(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """An unpadded convolution of stride 1 to few channels, computing 2x2 output pixels at a time."""
    size = kernel.shape[0]
    if size < 3 or any((side - size + 1) % 2 for side in x.shape[1:3]):
        return conv2d(x, kernel, 1, "VALID")
    return depth_to_space(conv2d(x, _four_kernels(kernel, np.arange(size + 1)[:, None] - np.arange(2)), 2, "VALID"))


def _four_kernels(kernel: tf.Tensor, taps: np.ndarray) -> tf.Tensor:
    """One kernel that outputs a 2x2 block of pixels. Along each axis, its tap t for pixel r is taps[t, r]."""
    size, _, inputs, outputs = kernel.shape
    taps = np.where((taps >= 0) & (taps < size), taps, size)  # a tap that does not exist reads the zeros
    places = taps[:, None, :, None] * (size + 1) + taps[None, :, None, :]
    chosen = tf.gather(tf.reshape(tf.pad(kernel, [[0, 1], [0, 1], [0, 0], [0, 0]]), [-1, inputs, outputs]), places)
    return tf.reshape(tf.transpose(chosen, [0, 1, 4, 2, 3, 5]), [len(taps), len(taps), inputs, 4 * outputs])


def depth_to_space(blocks: tf.Tensor, factor: int = 2) -> tf.Tensor:
    """TensorFlow's own copies one value at a time."""
    count, height, width, depth = (side or tf.shape(blocks)[axis] for axis, side in enumerate(blocks.shape))
    rows = tf.transpose(tf.reshape(blocks, [count * height, width, factor, depth // factor]), [0, 2, 1, 3])
    return tf.reshape(rows, [count, factor * height, factor * width, depth // factor**2])


def _flip(kernel: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])


def _pad(x: tf.Tensor, margins: list[tuple[int, int]]) -> tf.Tensor:
    return tf.pad(x, [(0, 0), *margins, (0, 0)]) if np.any(margins) else x
