"""MPI's one-sided windows: memory that other ranks read and add to without its owner taking part."""

import atexit
import functools
import threading

import numpy as np
from mpi4py import MPI

_PROGRESS_SECONDS = 0.001
_windows: list[MPI.Win] = []


@functools.cache
def _world() -> MPI.Intracomm:
    world = MPI.COMM_WORLD.Dup()
    finished = threading.Event()

    def make_progress() -> None:
        """Keep calling MPI: across hosts, a one-sided request is served only while its target is in an MPI call."""
        while not finished.wait(_PROGRESS_SECONDS):
            world.Iprobe()

    if world.Split_type(MPI.COMM_TYPE_SHARED).size < world.size:
        thread = threading.Thread(target=make_progress, name="mpi-progress", daemon=True)
        thread.start()
        atexit.register(thread.join)
        atexit.register(finished.set)  # the last to be registered runs first
    return world


def _allocate(count: int, dtype: type) -> tuple[MPI.Win, np.ndarray]:
    """A zeroed window, open to every rank from now on. All ranks call this together."""
    width = np.dtype(dtype).itemsize
    window = MPI.Win.Allocate(count * width, width, comm=_world())
    memory: np.ndarray = np.asarray(window.tomemory()).view(dtype)
    memory[:] = 0
    window.Lock_all(MPI.MODE_NOCHECK)
    window.Sync()
    _world().Barrier()
    _windows.append(window)
    return window, memory


class Counters:
    """A few integers on each rank."""

    def __init__(self, count: int) -> None:
        self._window, _ = _allocate(count, np.int64)

    def add(self, rank: int, index: int, amount: int) -> int:
        """Add atomically, and return the previous value."""
        before = np.zeros(1, np.int64)
        self._window.Fetch_and_op(np.array([amount], np.int64), before, rank, index, MPI.SUM)
        self._window.Flush(rank)
        return int(before[0])


class Store:
    """Each rank's last published vector. No rank waits, and none reads a vector that is being written.

    The vector is double-buffered in two slots. One 64-bit word holds the current slot's index and each slot's reader
    count. A reader increments both counts in the same atomic addition that tells it which slot is current. The writer
    fills the spare slot, if that has no readers, and then marks it as current.
    """

    _CURRENT = 1
    _READER = (1 << 8, 1 << 32)
    _MOST_READERS = 1 << 24

    def __init__(self, initial: np.ndarray) -> None:
        self._rank, self._length = _world().rank, len(initial)
        self._word = Counters(1)
        self._window, memory = _allocate(2 * self._length, np.float32)
        self._slots = memory.reshape(2, self._length)
        self.publish(initial)
        _world().Barrier()

    def publish(self, values: np.ndarray) -> None:
        """Does nothing while a rank is still reading the spare slot. The next call publishes newer values anyway."""
        word = self._word.add(self._rank, 0, 0)
        spare = 1 - (word & self._CURRENT)
        if word // self._READER[spare] % self._MOST_READERS == 0:
            self._slots[spare] = values
            self._window.Sync()
            self._word.add(self._rank, 0, self._CURRENT if spare else -self._CURRENT)

    def read(self, rank: int) -> np.ndarray:
        slot = self._word.add(rank, 0, sum(self._READER)) & self._CURRENT
        self._word.add(rank, 0, -self._READER[1 - slot])
        values = np.empty(self._length, np.float32)
        self._window.Get(values, rank, (slot * self._length, self._length, MPI.FLOAT))
        self._window.Flush(rank)
        self._word.add(rank, 0, -self._READER[slot])
        return values
