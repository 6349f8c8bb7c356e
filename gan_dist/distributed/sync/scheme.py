"""A synchronisation scheme: `exchange` communicates, then `move` changes weights locally, so XLA can compile it."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import tensorflow as tf

from gan_dist.distributed.cluster.base import Cluster, pack, unpack
from gan_dist.distributed.cluster.compression import allreduce_float16
from gan_dist.errors import UsageError
from gan_dist.settings.training import Settings

Updates = Mapping[str, Sequence[Any]]
"""By optimizer, the variables that it is about to update."""


class Exchanged(NamedTuple):
    flat: tf.Tensor
    """The gradients to apply, then the extras (such as losses and layer statistics), each as a mean over samples."""
    others: tf.Tensor | None = None
    """The weights to move towards before the update: the mean of all workers', or one peer's."""


class SyncScheme(abc.ABC):
    name: ClassVar[str]
    identical: ClassVar[bool] = False
    """Whether all ranks apply the same update, and so keep the same state."""
    pull = 0.0
    """The fraction of the way that a worker moves its weights towards `Exchanged.others`."""

    def __init__(self, cluster: Cluster, compress: str = "none") -> None:
        if compress not in ("none", "float16"):
            raise ValueError(f"compress must be 'none' or 'float16', not {compress!r}")
        self.cluster, self._compress = cluster, compress
        self._trained: dict[str, list[Any]] = {}

    @classmethod
    def of(cls, cluster: Cluster, settings: Settings) -> Self:
        return cls(cluster, settings.compress)

    @classmethod
    def check(cls, settings: Settings, processes: int, replicas: int) -> None:
        """Refuse what this scheme cannot do."""
        if replicas > 1 and not cls.identical:
            raise UsageError(f"The devices of one process share their weights, so {cls.name} needs a process a device.")
        if settings.noise_scale and not cls.identical:
            raise UsageError("--noise-scale compares parts of a batch with the whole. It needs sync-sgd.")

    @property
    def lockstep(self) -> bool:
        """Whether every exchange waits for all ranks."""
        return True

    def attach(self, optimizer: str, variables: Sequence[Any]) -> None:
        """Register all of an optimizer's variables. The ranks call this together, before its first exchange."""
        self._trained[optimizer] = list(variables)

    @abc.abstractmethod
    def exchange(self, updates: Updates, flat: tf.Tensor, extras: int, share: Any) -> Exchanged:
        """`flat` is the gradients of `updates`, then `extras` more values, all times this rank's batch `share`."""

    def move(self, variables: Sequence[Any], others: tf.Tensor | None) -> None:
        """Before an update, move the variables towards `others`, which is their part of `Exchanged.others`."""
        if others is not None:
            for variable, other in zip(variables, unpack(others, variables), strict=True):
                variable.assign_add(self.pull * (tf.cast(other, variable.dtype) - variable))

    def publish(self, optimizer: str) -> None:  # noqa: B027
        """Called after an update, so that a scheme can make the new weights available to other ranks."""

    def distance(self) -> float | None:
        """The root mean square, over ranks, of the distance from a replica's weights to the mean of all.

        None if the weights cannot differ. In lockstep all ranks call this together, and otherwise rank 0 alone.
        """
        return None

    def _sum(self, flat: tf.Tensor, extras: int) -> tf.Tensor:
        if self._compress == "float16" and self.cluster.size > 1:
            return allreduce_float16(self.cluster, flat, extras)
        return self.cluster.allreduce(flat)


def flat_weights(variables: Sequence[Any]) -> tf.Tensor:
    return pack(tf.cast(variable, tf.float32) for variable in variables)
