"""State that belongs to a group of the batch, and so moves with it between workers."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist.nn import context, random


class GroupState(keras.layers.Layer):
    """State for each group of the batch: a float32 row of `shape`, zero at first. Keep it in `Model.state`."""

    def __init__(self, groups: int, shape: tuple[int, ...] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rows = self.add_weight(
            name="rows", shape=(groups, *shape), initializer="zeros", trainable=False, autocast=False
        )
        self.built = True

    def read(self) -> tf.Tensor:
        """Inside a phase: the rows of the groups in its batch, [groups, *shape]."""
        state = context.require("GroupState")
        if id(self) in state.rows:
            return state.rows[id(self)][1]
        return tf.gather(self.rows.value, _group_numbers(state))

    def write(self, rows: tf.Tensor) -> None:
        """Inside a phase: set new rows for its groups. They are stored when the phase's update is applied."""
        context.require("GroupState").rows[id(self)] = (self, tf.stop_gradient(rows))

    def commit(self, first: int, rows: tf.Tensor) -> None:
        self.rows.value.scatter_update(tf.IndexedSlices(rows, first + np.arange(rows.shape[0])))

    def regroup(self, stored: Mapping[str, np.ndarray]) -> None:
        """Load the state of a run that had fewer, larger groups. Each new group starts with its old group's row."""
        self.rows.assign(np.repeat(stored["rows"], self.rows.shape[0] // len(stored["rows"]), axis=0))


class ImagePool(keras.layers.Layer):
    """CycleGAN's pool of `capacity` earlier generated images, divided among the groups. Keep it in `Model.state`.

    Once a group's share is full, each new image is swapped for a stored one with probability one half.
    """

    def __init__(self, capacity: int, groups: int, shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._shares = np.diff(np.arange(groups + 1) * capacity // groups).astype(np.float32)
        self.images = GroupState(groups, (int(self._shares.max()), *shape), name="images")
        self.counts = GroupState(groups, name="counts")
        self.built = True

    def swap(self, images: tf.Tensor) -> tf.Tensor:
        """Inside a phase: offer new images to the pool, and return for each either that image or an older one."""
        state = context.require("ImagePool")
        stored, counts = self.images.read(), self.counts.read()
        shares = tf.gather(self._shares, _group_numbers(state))
        fresh = tf.reshape(tf.stop_gradient(images), [state.groups, state.group_size, *images.shape[1:]])
        draws = tf.reshape(random.uniform([2]), [state.groups, state.group_size, 2])
        results = []
        for member in range(state.group_size):
            image, filling = fresh[:, member], counts < shares
            swapping = ~filling & (shares > 0) & (draws[:, member, 0] < 0.5)
            slot = tf.cast(tf.where(filling, counts, draws[:, member, 1] * shares), tf.int32)
            results.append(tf.where(swapping[:, None, None, None], tf.gather(stored, slot, batch_dims=1), image))
            written = (filling | swapping)[:, None] & (tf.range(stored.shape[1]) == slot[:, None])
            stored = tf.where(written[:, :, None, None, None], image[:, None], stored)
            counts += tf.cast(filling, tf.float32)
        self.images.write(stored)
        self.counts.write(counts)
        return tf.reshape(tf.stack(results, axis=1), images.shape)

    def regroup(self, stored: Mapping[str, np.ndarray]) -> None:
        """Load the images of a run that had fewer, larger groups, and divide them among the new groups."""
        old = zip(stored["images/rows"], stored["counts/rows"].astype(int), strict=True)
        images = np.concatenate([row[:count] for row, count in old])
        parts = np.split(images, np.cumsum(self._shares.astype(int))[:-1])
        rows = np.zeros(self.images.rows.shape, np.float32)
        for row, part in zip(rows, parts, strict=True):
            row[: len(part)] = part
        self.images.rows.assign(rows)
        self.counts.rows.assign(np.array([len(part) for part in parts], np.float32))


def _group_numbers(state: context.Pass) -> tf.Tensor:
    return state.first // state.group_size + np.arange(state.groups)
