"""sma: each worker applies its own gradient, after a move towards the mean of all the workers' weights."""

from typing import Any

import numpy as np
import tensorflow as tf

from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.sync.scheme import Exchanged, SyncScheme, Updates, flat_weights


class SynchronousAveraging(SyncScheme):
    name = "sma"

    def __init__(self, cluster: Cluster, compress: str = "none", alpha: float = 0.1) -> None:
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1, not {alpha!r}")
        super().__init__(cluster, compress)
        self.pull = alpha

    def exchange(self, updates: Updates, flat: tf.Tensor, extras: int, share: Any) -> Exchanged:
        if not updates:
            return Exchanged(self._sum(flat, extras))
        gradients, tail = tf.split(flat, [-1, extras])
        weights = flat_weights([v for variables in updates.values() for v in variables]) / self.cluster.size
        # Zero, or NaN if a gradient is not finite. Added to every rank's gradient, it makes all ranks skip the update.
        taint = 0 * tf.reduce_sum(gradients, keepdims=True)
        summed = self._sum(tf.concat([weights, taint, tail], axis=0), 1 + extras)
        mean, taint, total = tf.split(summed, [-1, 1, extras])
        return Exchanged(tf.concat([gradients / share + taint, total], axis=0), mean)

    def distance(self) -> float:
        unique = {id(v): v for variables in self._trained.values() for v in variables}  # optimizers may overlap
        own, cluster = flat_weights(list(unique.values())), self.cluster
        squared = tf.reduce_sum(tf.square(own - cluster.allreduce(own) / cluster.size))
        return float(np.sqrt(np.mean(cluster.gather(float(squared)))))
