"""Collectives by mpi4py alone."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from mpi4py import MPI

from gan_dist.distributed.cluster.base import Cluster

T = TypeVar("T")


def wait(request: MPI.Request) -> None:
    """Wait by sleeping. MPI's own wait spins, on a core that the rank being waited for may need."""
    began = time.monotonic()
    while not request.Test():
        time.sleep(min(0.002, (time.monotonic() - began) / 16))


def _add_halves(source: Any, target: Any, datatype: MPI.Datatype) -> None:
    total = np.frombuffer(target, np.float16)
    np.add(total, np.frombuffer(source, np.float16), out=total)


class MPICluster(Cluster):
    name = "MPI"

    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        self._half_sum = MPI.Op.Create(_add_halves, commute=True)  # MPI has no float16

    def allreduce(self, tensor: tf.Tensor) -> tf.Tensor:
        def reduce(values: np.ndarray, total: np.ndarray) -> None:
            if values.dtype == np.float16:
                self._world.Allreduce(values.view(np.uint16), total.view(np.uint16), self._half_sum)
            else:
                self._world.Allreduce(values, total)

        return self._collective(reduce, tensor)

    def broadcast_tensor(self, tensor: tf.Tensor, root: int = 0) -> tf.Tensor:
        def send(values: np.ndarray, received: np.ndarray) -> None:
            received[...] = values
            self._world.Bcast(received, root)

        return self._collective(send, tensor)

    def gather(self, value: T) -> list[T]:
        wait(self._world.Ibarrier())
        return self._world.allgather(value)

    def _collective(self, operation: Callable[[np.ndarray, np.ndarray], None], tensor: tf.Tensor) -> tf.Tensor:
        """Run `operation(values, result)` in NumPy. In a graph, such calls run in the order they were traced."""

        def call(values: np.ndarray) -> np.ndarray:
            result = np.empty(values.shape, values.dtype)
            wait(self._world.Ibarrier())
            operation(values.reshape(-1), result.reshape(-1))
            return result

        if tf.executing_eagerly():
            return tf.convert_to_tensor(call(np.asarray(memoryview(tensor)) if _viewable(tensor) else tensor.numpy()))
        return tf.ensure_shape(tf.numpy_function(call, [tensor], tensor.dtype, stateful=True), tensor.shape)


def _viewable(tensor: tf.Tensor) -> bool:
    """Whether NumPy can view the tensor's memory directly, which saves the copy that `numpy()` makes."""
    return "CPU" in tensor.device and tensor.dtype == tf.float32 and tensor.shape.rank > 0
