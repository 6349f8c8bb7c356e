"""A convolution with same padding, computed as a product in the Fourier domain.

A 5x5 kernel on a 7x7 feature map takes 121 multiplications for each pair of channels this way, against 1,225 directly.
The transforms are small matrices, so the whole is four matrix products, which differentiate to any order. Unlike
Winograd's transforms, these are well conditioned, and accurate enough in bfloat16. With a stride, the polyphase
components of the larger feature map count as extra channels.
"""

import functools
import itertools

import numpy as np
import tensorflow as tf

from gan_dist.nn import context


def pays(fine_shape: tuple[int, ...], kernel_shape: tuple[int, ...], stride: int, padding: str) -> bool:
    """Whether this is faster. The transforms are costly on large feature maps, or with few samples or channels."""
    count, height, width, _ = fine_shape
    size, _, inputs, outputs = kernel_shape
    fits = padding == "SAME" and stride <= 2 and height == width and height % stride == 0
    return fits and 5 <= size <= height // stride <= 8 and count >= 32 and min(inputs, outputs) >= 64


def conv(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """`kernel` is [size, size, in, out]."""
    count, side = x.shape[0], x.shape[1] // stride
    fine, filters, coarse = _operands(kernel, side, stride)
    by_pixel = tf.transpose(tf.reshape(x, [count, side, stride, side, -1]), [1, 3, 0, 2, 4])
    spectra = tf.reshape(fine @ tf.reshape(by_pixel, [side**2, -1]), [fine.shape[0], count, -1])
    y = tf.matmul(coarse, tf.reshape(spectra @ filters, [fine.shape[0], -1]), transpose_a=True)
    return tf.reshape(tf.transpose(tf.reshape(y, [side**2, count, -1]), [1, 0, 2]), [count, side, side, -1])


def conv_transpose(y: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """The adjoint of `conv`: the same steps in reverse."""
    count, side = y.shape[:2]
    fine, filters, coarse = _operands(kernel, side, stride)
    by_pixel = tf.transpose(tf.reshape(y, [count, side**2, -1]), [1, 0, 2])
    spectra = tf.reshape(coarse @ tf.reshape(by_pixel, [side**2, -1]), [fine.shape[0], count, -1])
    products = tf.reshape(tf.matmul(spectra, filters, transpose_b=True), [fine.shape[0], -1])
    x = tf.reshape(tf.matmul(fine, products, transpose_a=True), [side, side, count, stride, -1])
    return tf.reshape(tf.transpose(x, [2, 0, 3, 1, 4]), [count, side * stride, side * stride, -1])


def _operands(kernel: tf.Tensor, side: int, stride: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    def transform() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        size, _, _, outputs = kernel.shape
        fine, of_kernel, coarse = (tf.constant(matrix, kernel.dtype) for matrix in _transforms(side, size, stride))
        return fine, tf.reshape(of_kernel @ tf.reshape(kernel, [size**2, -1]), [fine.shape[0], -1, outputs]), coarse

    return context.once(kernel, (side, stride), transform)


@functools.cache
def _transforms(side: int, size: int, stride: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Real matrices A, B and C such that y = C' ((A x) * (B k)), summed over polyphase components. B has a row each."""
    pixels = np.indices((side, side)).reshape(2, -1)
    shifts, phases = np.divmod(np.indices((size, size)).reshape(2, -1) - (size - stride) // 2, stride)
    in_phase = np.arange(stride**2)[:, None] == phases[0] * stride + phases[1]
    period = side + np.abs(shifts).max()  # so that the circular convolution wraps around only into the padding
    rows = []
    for frequency in itertools.product(range(period), repeat=2):
        mirror = tuple(-f % period for f in frequency)  # the mirrored frequency gives the complex conjugate
        x, k = (np.exp(-2j * np.pi * (np.array(frequency) @ places) / period) for places in (pixels, -shifts))
        if frequency == mirror:
            rows.append((x.real, k.real * in_phase, x.real))
        elif frequency < mirror:
            # One complex product as three real ones, along directions a third of a turn apart.
            for turn in np.exp(2j * np.pi * np.arange(3) / 3):
                rows.append(((turn * x).real, (turn * k).real * in_phase, 8 / 3 * (x / turn).real))
    fine, of_kernel, coarse = map(np.array, zip(*rows, strict=True))
    return fine, of_kernel.reshape(-1, size**2), coarse / period**2
