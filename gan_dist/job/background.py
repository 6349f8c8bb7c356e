"""Work that runs beside training, in a thread."""

import contextvars
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from gan_dist.runtime import devices

T = TypeVar("T")


def is_interrupted() -> bool:
    return isinstance(sys.exception(), KeyboardInterrupt)


class Worker:
    """One thread, which does its tasks in the order in which they came."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(1, name)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        def placed() -> T:
            with devices.placement():
                return task()

        return self._pool.submit(contextvars.copy_context().run, placed)

    def wait(self) -> None:
        self.submit(lambda: None).result()

    def close(self, cancel: bool = False) -> None:
        """Wait for the tasks. With `cancel`, only for the one that has begun, and after a second Ctrl-C for none."""
        self._pool.shutdown(wait=not is_interrupted(), cancel_futures=cancel or is_interrupted())


class Tasks(Generic[T]):
    """One owner's tasks on a worker, whose results and errors it takes back in the main thread."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._futures = worker, deque[Future[T]]()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        self._futures.append(future := self._worker.submit(task))
        return future

    @property
    def has_failed(self) -> bool:
        return any(future.done() and future.exception() for future in self._futures)

    def results(self, unfinished: float = math.inf) -> Iterator[T]:
        """The results so far, or the first error. It waits until at most `unfinished` tasks are left."""
        while self._futures and (self._futures[0].done() or len(self._futures) > unfinished):
            yield self._futures.popleft().result()

    def wait(self, unfinished: float = 0) -> None:
        """Like `results`, for tasks that have none."""
        deque(self.results(unfinished), maxlen=0)
