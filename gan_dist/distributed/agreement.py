"""What the ranks must agree on: when to save or stop, their inputs, and their copies of the state.

All ranks call the functions that take a cluster together.
"""

import enum
import functools
import hashlib
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gan_dist.data.dataset import Dataset, identity_of
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.errors import UsageError


class Vote(enum.Flag):
    """One rank's request to all. Votes are all-reduced with the gradients, so all ranks act at the same step."""

    NONE = 0
    SAVE = enum.auto()
    PAUSE = enum.auto()
    STOP = enum.auto()
    """A signal such as SIGTERM has arrived, or the data for a coming step cannot be read."""
    SAMPLE = enum.auto()


VOTES = (Vote.SAVE, Vote.PAUSE, Vote.STOP, Vote.SAMPLE)


@functools.cache
def to_counts(vote: Vote) -> tuple[float, ...]:
    return tuple(float(one in vote) for one in VOTES)


def from_counts(counts: Sequence[float]) -> Vote:
    """One rank's vote is enough."""
    if not any(counts):
        return Vote.NONE
    return Vote(sum(one.value for one, count in zip(VOTES, counts, strict=True) if count > 0))


def check_same(cluster: Cluster, own: str, what: str, remedy: str) -> None:
    views = defaultdict(list)
    for rank, view in enumerate(cluster.gather(own)):
        views[view].append(str(rank))
    if len(views) > 1:
        seen = "; ".join(f"rank {', '.join(ranks)}: {view}" for view, ranks in views.items())
        raise UsageError(f"The ranks see different {what} ({seen}). {remedy}").agreed()


def check_same_data(cluster: Cluster, datasets: Sequence[Dataset]) -> None:
    data = identity_of(datasets)
    is_streamed = any(cluster.gather(data.is_streamed))
    mark = hashlib.sha256(data.outline.encode()).hexdigest()[:16] if is_streamed else data.fingerprint
    own = f"{' and '.join(str(len(dataset)) for dataset in datasets)} images, fingerprint {mark}"
    check_same(cluster, own, "data", "Give every host the same files and Pillow.")


_ROUNDING = 1e-3


class Drift(NamedTuple):
    """The largest difference that was found between a rank's state and rank 0's."""

    size: float
    """As a fraction of the tensor's largest absolute value."""
    tensor: str
    rank: int

    @property
    def is_rounding(self) -> bool:
        """Whether the difference is small enough to come from different hardware, thread counts or autotuning."""
        return self.size <= _ROUNDING

    def __str__(self) -> str:
        return f"{self.tensor} on rank {self.rank} differed from rank 0's by {self.size:.1g} of its largest value"


def unlike(cluster: Cluster, tensors: Mapping[str, np.ndarray]) -> list[str]:
    everyone = cluster.gather({name: zlib.crc32(value.ravel().view(np.uint8).data) for name, value in tensors.items()})
    return [name for name in tensors if len({digests[name] for digests in everyone}) > 1]


def mean(cluster: Cluster, value: np.ndarray) -> np.ndarray:
    return (cluster.allreduce(tf.constant(value.ravel())) / cluster.size).numpy().reshape(value.shape)


def repair(cluster: Cluster, variables: Mapping[str, Any]) -> Drift:
    """Overwrite these variables with rank 0's values, and return the largest difference that any rank had."""
    before = {name: np.asarray(variable.numpy()) for name, variable in variables.items()}
    cluster.broadcast_variables(variables.values())
    own = [Drift(_difference(before[name], v.numpy()), name, cluster.rank) for name, v in variables.items()]
    return max(cluster.gather(max(own)))


def _difference(own: np.ndarray, chiefs: np.ndarray) -> float:
    if own.dtype.kind in "iub":  # integers and booleans have no rounding error
        return float((own != chiefs).any())
    return float(np.nan_to_num(np.abs(own - chiefs).max() / max(np.abs(chiefs).max(), 1e-12), nan=np.inf))
