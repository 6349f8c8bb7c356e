"""Shared memory for the ranks of one host, and a barrier that sleeps instead of spinning.

Both are file descriptors that the ranks open through /proc. So they need no MPI and no room in /dev/shm, and they are
freed when the processes end.
"""

import contextlib
import mmap
import os
import secrets
import socket
import weakref

import numpy as np
import tensorflow as tf

from gan_dist.distributed.cluster.base import Cluster
from gan_dist.runtime.launcher import detect

ALIGNMENT = 64
"""The alignment of a tensor's memory, in bytes."""
LEAST_ELEMENTS = 256
"""The minimum size of a tensor over shared memory. A graph would treat a smaller one as a constant."""


class Host:
    def __init__(self, rank: int, memory: mmap.mmap, pipes: list[int]) -> None:
        self.rank, self.size, self._memory, self._pipes, self._used = rank, len(pipes), memory, pipes, 0
        weakref.finalize(self, _close, pipes)

    @staticmethod
    def of(cluster: Cluster, size: int) -> "Host | None":
        """All ranks call this together. None unless they can share memory. Of `size`, only the bytes used take RAM."""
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
        """Ranks that make the same sequence of calls get arrays over the same memory."""
        array: np.ndarray = np.ndarray(shape, dtype, self._memory, self._used)
        self._used += array.nbytes + -array.nbytes % ALIGNMENT
        return array

    def wait(self) -> None:
        """A barrier: write a byte to every other rank's pipe, and read as many bytes from this rank's own.

        A byte from a rank that is already at the next barrier may be counted in place of a slower rank's. That is safe,
        because the faster rank has seen the slower one arrive.
        """
        for rank, pipe in enumerate(self._pipes):
            if rank != self.rank:
                os.write(pipe, b".")
        missing = self.size - 1
        while missing:
            missing -= len(os.read(self._pipes[self.rank], missing))

    def after_all(self, earlier: list[tf.Tensor]) -> tf.Tensor:
        """`wait` as a graph operation, which begins once the `earlier` tensors are computed."""

        def wait() -> np.ndarray:
            self.wait()
            return np.array(True)

        with tf.control_dependencies(earlier):
            return tf.numpy_function(wait, [], tf.bool, stateful=True)


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """A tensor over the array's memory. `write` changes it, and an operation sees the contents at the time it runs."""
    assert array.size >= LEAST_ELEMENTS and not array.ctypes.data % ALIGNMENT
    with tf.init_scope():
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def write(target: tf.Tensor, start: int, rows: tf.Tensor) -> tf.Tensor:
    """Write `rows` into the memory of `target` in place, from row `start` on."""
    return tf.raw_ops.InplaceUpdate(x=target, i=np.arange(start, start + rows.shape[0], dtype=np.int32), v=rows)


def _offer(descriptor: int) -> tuple[str, str]:
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    return path, os.readlink(path) if os.path.islink(path) else ""


def _open(path: str, name: str) -> int:
    """Open another rank's descriptor, but only if `path` links to the same `name` here as it does for that rank."""
    if os.readlink(path) != name:
        raise FileNotFoundError(path)
    return os.open(path, os.O_RDWR)


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
