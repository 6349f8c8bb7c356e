"""Memory that all ranks of one host map, and a barrier at which they sleep.

Both are file descriptors that the ranks open through /proc. So they need no MPI and no room in /dev/shm, and they
end with the processes.
"""

import contextlib
import mmap
import os
import secrets
import socket
import weakref

import numpy as np
import tensorflow as tf

from gan_dist.cluster.base import Cluster
from gan_dist.runtime.launcher import detect

ALIGNMENT = 64
"""Of a tensor's memory, in bytes."""
LEAST_ELEMENTS = 256
"""Of a tensor over shared memory. A graph would take a smaller one for a constant."""


class Host:
    def __init__(self, rank: int, memory: mmap.mmap, pipes: list[int]) -> None:
        self.rank, self.size, self._memory, self._pipes, self._used = rank, len(pipes), memory, pipes, 0
        weakref.finalize(self, _close, pipes)

    @staticmethod
    def of(cluster: Cluster, size: int) -> "Host | None":
        """All ranks call this together. None unless they can share memory. Only the bytes that are used take room."""
        can_share = detect().local_size == cluster.size and hasattr(os, "memfd_create")
        if set(cluster.gather((socket.gethostname(), can_share))) != {(socket.gethostname(), True)}:
            return None
        own, opened, memory = [*os.pipe(), os.memfd_create(f"gan_dist-{secrets.token_hex(8)}")], [], None
        try:
            os.ftruncate(own[2], size)
            offers = cluster.gather((_offer(own[0]), _offer(own[2])))
            with contextlib.suppress(OSError):  # ranks in containers of their own do not see each other's processes
                for pipe, _ in offers:
                    opened.append(_open(*pipe))
                own.append(_open(*offers[0][1]))
                memory = mmap.mmap(own[-1], size)
            if all(cluster.gather(memory is not None)) and memory:
                return Host(cluster.rank, memory, opened)
            _close(opened)
            return None
        finally:
            _close(own)

    def allocate(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """The same memory on every rank that makes the same calls."""
        array: np.ndarray = np.ndarray(shape, dtype, self._memory, self._used)
        self._used += array.nbytes + -array.nbytes % ALIGNMENT
        return array

    def wait(self) -> None:
        """Until all ranks have come. Each tells all the others, and counts what it is told.

        A rank that is already at the next barrier may be counted for a slower one. It has seen that one arrive.
        """
        for rank, pipe in enumerate(self._pipes):
            if rank != self.rank:
                os.write(pipe, b".")
        missing = self.size - 1
        while missing:
            missing -= len(os.read(self._pipes[self.rank], missing))

    def after_all(self, earlier: list[tf.Tensor]) -> tf.Tensor:
        """`wait` as an operation, which begins once these are done."""

        def wait() -> np.ndarray:
            self.wait()
            return np.array(True)

        with tf.control_dependencies(earlier):
            return tf.numpy_function(wait, [], tf.bool, stateful=True)


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """Over the same memory. `write` changes it, and an operation sees what is there when it runs."""
    assert array.size >= LEAST_ELEMENTS and not array.ctypes.data % ALIGNMENT
    with tf.init_scope():
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def write(target: tf.Tensor, start: int, rows: tf.Tensor) -> tf.Tensor:
    """Into the memory of `target`, from this row on."""
    return tf.raw_ops.InplaceUpdate(x=target, i=np.arange(start, start + rows.shape[0], dtype=np.int32), v=rows)


def _offer(descriptor: int) -> tuple[str, str]:
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    return path, os.readlink(path) if os.path.islink(path) else ""


def _open(path: str, name: str) -> int:
    """Only if it is what its owner has there."""
    if os.readlink(path) != name:
        raise FileNotFoundError(path)
    return os.open(path, os.O_RDWR)


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
