"""sma and async-sgd: each worker applies its own gradient, after a move towards the others' weights."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import keras
import numpy as np
import tensorflow as tf

from gan_dist import hashing
from gan_dist.cluster import join
from gan_dist.cluster.base import pack, unpack
from gan_dist.optimizers.base import DistributedOptimizer, Exchanged, Updates

if TYPE_CHECKING:
    from gan_dist.cluster.windows import Store


def _weights(variables: Sequence[Any]) -> tf.Tensor:
    return pack(tf.cast(variable, tf.float32) for variable in variables)


class SynchronousAveragingOptimizer(DistributedOptimizer):
    """Every worker moves `alpha` of the way to the mean of all the workers' weights."""

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        *,
        alpha: float = 0.1,
        compress: Literal["none", "float16"] = "none",
    ) -> None:
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1, not {alpha!r}")
        super().__init__(optimizer, compress=compress)
        self._mix = alpha

    def _exchange(self, updates: Updates, flat: tf.Tensor, extras: int, share: Any) -> Exchanged:
        gradients, tail = tf.split(flat, [-1, extras])
        weights = _weights([variable for _, variables in updates for variable in variables]) / self._cluster.size
        mean, total = tf.split(self._sum(tf.concat([weights, tail], axis=0), extras), [-1, extras])
        return Exchanged(tf.concat([gradients / share, total], axis=0), mean)

    def apply_gradients(self, grads_and_vars: Any, *, samples: Any = None) -> None:
        super().apply_gradients(grads_and_vars, samples=1 / self._cluster.size)  # the gradient stays this rank's own


class PairAveragingOptimizer(DistributedOptimizer):
    """Every worker averages its weights with those that a random other last published. Nobody waits."""

    _mix = 0.5

    def __init__(self, optimizer: keras.optimizers.Optimizer, *, seed: int = 0) -> None:
        super().__init__(optimizer)
        if self._cluster.size > 1:
            join.require_mpi("async-sgd")
        self._seed, self._draws = seed, 0
        self._store: Store | None = None
        self._published: list[Any] = []

    def build(self, variables: Sequence[Any]) -> None:
        super().build(variables)
        if self._store is None and self._cluster.size > 1:
            from gan_dist.cluster.windows import Store

            self._published = list(self.optimizer._trainable_variables)
            self._store = Store(_weights(self._published).numpy())

    def _exchange(self, updates: Updates, flat: tf.Tensor, extras: int, share: Any) -> Exchanged:
        if self._store is None:
            return Exchanged(flat / share)
        others = [optimizer._peer_weights(variables) for optimizer, variables in updates]  # type: ignore[attr-defined]
        return Exchanged(flat / share, tf.concat(others, axis=0))

    def _peer_weights(self, variables: Sequence[Any]) -> tf.Tensor:
        flat = tf.numpy_function(self._read_peer, [], tf.float32, stateful=True)
        if len(variables) == len(self._published) and all(
            a is b for a, b in zip(variables, self._published, strict=True)
        ):
            return flat
        by_identity = dict(zip(map(id, self._published), unpack(flat, self._published), strict=True))
        return pack(by_identity[id(variable)] for variable in variables)

    def _read_peer(self) -> np.ndarray:
        assert self._store
        rank, size = self._cluster.rank, self._cluster.size
        self._draws += 1
        distance = 1 + hashing.key(hashing.Purpose.PEER, self._seed, rank, self._draws) % (size - 1)
        return self._store.read((rank + distance) % size)

    def _publish(self) -> None:
        if self._store:
            tf.numpy_function(self._store.publish, [_weights(self._published)], [], stateful=True)

    def _all_published(self) -> list[np.ndarray]:
        return [self._store.read(rank) for rank in range(self._cluster.size)] if self._store else []
