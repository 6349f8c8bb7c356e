"""Find the tensors that differ between ranks, and resynchronise them. All ranks call these functions together."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gan_dist.cluster.base import Cluster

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
