"""sync-sgd: every worker applies the sample-weighted mean of all the workers' gradients."""

from typing import Any

import tensorflow as tf

from gan_dist.distributed.sync.scheme import Exchanged, SyncScheme, Updates


class SynchronousSGD(SyncScheme):
    name = "sync-sgd"
    identical = True

    def exchange(self, updates: Updates, flat: tf.Tensor, extras: int, share: Any) -> Exchanged:
        return Exchanged(self._sum(flat, extras))
