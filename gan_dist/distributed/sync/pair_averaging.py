"""async-sgd: each worker averages its weights with those that a random peer last published. No worker waits."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import tensorflow as tf

from gan_dist import hashing
from gan_dist.distributed.cluster import join
from gan_dist.distributed.cluster.base import Cluster, pack, sizes, unpack
from gan_dist.distributed.sync.scheme import Exchanged, SyncScheme, Updates, flat_weights
from gan_dist.errors import UsageError
from gan_dist.settings.training import Settings

if TYPE_CHECKING:
    from gan_dist.distributed.cluster.windows import Store


class PairAveraging(SyncScheme):
    name = "async-sgd"
    pull = 0.5

    def __init__(self, cluster: Cluster, seed: int = 0) -> None:
        super().__init__(cluster)
        if cluster.size > 1:
            join.require_mpi(self.name)
        self._seed, self._draws = seed, Counter[str]()
        self._stores: dict[str, Store] = {}

    @classmethod
    def of(cls, cluster: Cluster, settings: Settings) -> Self:
        return cls(cluster, settings.seed)

    @classmethod
    def check(cls, settings: Settings, processes: int, replicas: int) -> None:
        super().check(settings, processes, replicas)
        if settings.compress != "none":
            raise UsageError(f"--compress shrinks an all-reduce, and {cls.name} has none. Leave it out.")
        if processes > 1:
            join.require_mpi(cls.name)

    @property
    def lockstep(self) -> bool:
        return self.cluster.size == 1

    def attach(self, optimizer: str, variables: Sequence[Any]) -> None:
        super().attach(optimizer, variables)
        if self.cluster.size > 1:
            from gan_dist.distributed.cluster.windows import Store

            self._stores[optimizer] = Store(flat_weights(variables).numpy())

    def exchange(self, updates: Updates, flat: tf.Tensor, extras: int, share: Any) -> Exchanged:
        if not (self._stores and updates):
            return Exchanged(flat / share)
        return Exchanged(flat / share, tf.concat([self._peer_weights(*update) for update in updates.items()], axis=0))

    def publish(self, optimizer: str) -> None:
        if self._stores:
            weights = flat_weights(self._trained[optimizer])
            tf.numpy_function(self._stores[optimizer].publish, [weights], [], stateful=True)

    def distance(self) -> float:
        squares: dict[int, float] = {}
        for optimizer, store in self._stores.items():
            variables = self._trained[optimizer]
            variance = np.var([store.read(rank) for rank in range(self.cluster.size)], axis=0)
            parts = np.split(variance, np.cumsum(sizes(variables))[:-1])
            squares |= {id(v): part.sum() for v, part in zip(variables, parts, strict=True)}  # optimizers may overlap
        return float(np.sqrt(sum(squares.values())))

    def _peer_weights(self, optimizer: str, variables: Sequence[Any]) -> tf.Tensor:
        flat = tf.numpy_function(functools.partial(self._read_peer, optimizer), [], tf.float32, stateful=True)
        published = self._trained[optimizer]
        if list(map(id, variables)) == list(map(id, published)):
            return flat
        by_identity = dict(zip(map(id, published), unpack(flat, published), strict=True))
        return pack(by_identity[id(variable)] for variable in variables)

    def _read_peer(self, optimizer: str) -> np.ndarray:
        rank, size = self.cluster.rank, self.cluster.size
        self._draws[optimizer] += 1
        distance = 1 + hashing.key(hashing.Purpose.PEER, self._seed, rank, self._draws[optimizer]) % (size - 1)
        return self._stores[optimizer].read((rank + distance) % size)
