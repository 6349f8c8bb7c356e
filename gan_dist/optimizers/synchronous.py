"""sync-sgd."""

from typing import Any

import tensorflow as tf

from gan_dist.optimizers.base import DistributedOptimizer, Exchanged, Updates


class SynchronousSGDOptimizer(DistributedOptimizer):
    """Every worker applies the sample-weighted mean of all the workers' gradients."""

    def _exchange(self, updates: Updates, flat: tf.Tensor, extras: int, share: Any) -> Exchanged:
        return Exchanged(self._sum(flat, extras))
