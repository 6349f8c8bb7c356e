"""The layers of latent diffusion's autoencoders."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist.nn import context, random
from gan_dist.nn.base import Layer, Shape

_DECAY, _DEAD_BELOW, _MOST_REVIVED = 0.95, 0.03, 64
"""A code's share of the vectors is averaged over steps. It is dead once that falls below this part of an even share."""


class Attention(Layer):
    """One head of attention over all positions. Call it on [queries, keys, values], each feature maps."""

    def call(self, maps: list[tf.Tensor]) -> tf.Tensor:
        channels = maps[0].shape[-1]
        q, k, v = (tf.reshape(x, [x.shape[0] or tf.shape(x)[0], -1, channels]) for x in maps)
        weights = tf.nn.softmax(tf.cast(tf.matmul(q * channels**-0.5, k, transpose_b=True), tf.float32))
        return tf.ensure_shape(tf.reshape(tf.cast(weights, v.dtype) @ v, tf.shape(maps[0])), maps[0].shape)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:  # type: ignore[override]
        return input_shape[0]


class Codebook(Layer):
    """The codes of a VQ-VAE (van den Oord et al., 2017). It maps float32 feature maps to their nearest codes.

    Gradients reach the codes, and not the input. In a phase it counts the codes' use over the global batch, and with
    `revive` moves those that have died onto vectors of that batch.
    """

    def __init__(self, count: int, length: int, *, revive: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.count, self._revived = count, min(count, _MOST_REVIVED) * revive
        self.learnt = self._weight("learnt", (count, length), keras.initializers.RandomUniform(-1 / count, 1 / count))
        self.moved = self._weight("moved", (count, length), "zeros", trainable=False)
        """What revivals have added to the codes. It is apart from them, since only their optimizer may change those."""
        self.shares = self._weight("shares", (count,), keras.initializers.Constant(1 / count), trainable=False)
        self.last_shares = self._weight("last_shares", (count,), keras.initializers.Constant(1 / count), False)
        self.built = True

    @property
    def codes(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.learnt) + tf.convert_to_tensor(self.moved)

    def nearest(self, x: tf.Tensor) -> tf.Tensor:
        """The number of each vector's code, as int32."""
        codes = self.codes
        nearness = tf.tensordot(x, codes, [[-1], [1]]) - tf.reduce_sum(codes**2, axis=1) / 2
        return tf.argmax(nearness, axis=-1, output_type=tf.int32)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        chosen = self.nearest(x)
        if state := context.current():
            rows = tf.reshape(chosen, [state.size, -1]) + self.count * tf.range(state.size)[:, None]
            shares = tf.math.unsorted_segment_sum(tf.fill(rows.shape, 1 / rows.shape[1]), rows, state.size * self.count)
            state.report(self, tf.concat([tf.reshape(shares, [state.size, -1]), self._offers(x, state)], axis=1))
        return tf.gather(self.codes, chosen)

    def statistics(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Of the last step's global batch: the part of the codes that it used, and their perplexity."""
        shares = tf.convert_to_tensor(self.last_shares)
        entropy = -tf.reduce_sum(tf.math.xlogy(shares, shares))
        return tf.reduce_mean(tf.cast(shares > 0, tf.float32)), tf.exp(entropy)

    def commit(self, means: tf.Tensor) -> None:
        shares, offers = means[: self.count], tf.reshape(means[self.count :], [-1, self.learnt.shape[1] + 1])
        places, has_offer = self._least_used(), offers[:, -1] > 0
        average = _DECAY * self.shares + (1 - _DECAY) * shares
        is_dead = has_offer & (tf.gather(average, places) < _DEAD_BELOW / self.count)
        steps = tf.where(is_dead[:, None], tf.math.divide_no_nan(offers[:, :-1], offers[:, -1:]), 0)
        self.moved.assign(tf.tensor_scatter_nd_add(self.moved, places[:, None], steps))
        self.shares.assign(tf.tensor_scatter_nd_max(average, places[:, None], tf.where(is_dead, 1 / self.count, 0.0)))
        self.last_shares.assign(shares)

    def _least_used(self) -> tf.Tensor:
        return tf.math.top_k(-self.shares, self._revived).indices

    def _offers(self, x: tf.Tensor, state: context.Pass) -> tf.Tensor:
        """Sample i offers the i-th least used code one of its vectors: the way there, and a 1 to divide the mean by."""
        vectors = tf.reshape(x, [state.size, -1, x.shape[-1]])
        drawn = tf.gather(vectors, random.integers([], math.prod(x.shape[1:-1])), batch_dims=1)
        ways = tf.pad(
            drawn[:, None] - tf.gather(self.codes, self._least_used()), [[0, 0], [0, 0], [0, 1]], constant_values=1
        )
        samples = tf.cast(state.first, tf.int32) + np.arange(state.size, dtype=np.int32)
        return tf.reshape(ways * tf.one_hot(samples, self._revived)[..., None], [state.size, -1])
