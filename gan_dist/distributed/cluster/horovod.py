"""Collectives by Horovod, over MPI, Gloo or NCCL."""

from typing import TypeVar

import horovod.tensorflow as hvd
import tensorflow as tf

from gan_dist.distributed.cluster.base import Cluster

T = TypeVar("T")


class HorovodCluster(Cluster):
    def __init__(self) -> None:
        hvd.init()
        self.rank, self.size = hvd.rank(), hvd.size()
        self.needs_own_gpu = self.accelerated and bool(hvd.nccl_built())
        self.overlaps = self.size > 1 and self.accelerated  # on CPUs, the all-reduce competes for the cores
        controller = "MPI" if hvd.mpi_enabled() else "Gloo"
        self.name = f"Horovod ({controller} and NCCL)" if self.needs_own_gpu else f"Horovod ({controller})"

    def allreduce(self, tensor: tf.Tensor) -> tf.Tensor:
        if self.size == 1:
            return tensor
        # hvd.allreduce makes this same call, after eager operations that only averaging needs.
        return hvd.mpi_ops._allreduce(tensor, _name("sum", tensor), hvd.Sum)

    def broadcast_tensor(self, tensor: tf.Tensor, root: int = 0) -> tf.Tensor:
        return hvd.broadcast(tensor, root, name=_name("broadcast", tensor))

    def gather(self, value: T) -> list[T]:
        with tf.device("CPU"):
            return hvd.allgather_object(value)


def _name(kind: str, tensor: tf.Tensor) -> str:
    """Horovod skips its negotiation for a name that it has seen with the same shape."""
    return f"{kind}_{tensor.dtype.name}_{tensor.shape.num_elements()}"
