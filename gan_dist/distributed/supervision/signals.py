"""Turn a signal into a vote to stop, which the ranks then agree on."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NoReturn

REQUEUE_STATUS = 75
"""EX_TEMPFAIL: the run was saved on a signal, and the same command resumes it."""
_HANG_UP, WARNING = ([getattr(signal, name)] if hasattr(signal, name) else [] for name in ("SIGHUP", "SIGUSR1"))
"""Windows has neither signal. SIGUSR1 is a scheduler's warning that time is nearly up."""
STOPPING = (signal.SIGTERM, signal.SIGINT, *_HANG_UP)
LISTENERS = "GAN_DIST_LISTENERS"
"""For --workers: a variable that names a folder, where each rank leaves its pid once it handles SIGUSR1."""
STOPPED = "stopped"
"""A file in that folder, which says that the ranks have saved on a signal."""


def announce() -> None:
    if folder := os.environ.get(LISTENERS):
        Path(folder, str(os.getpid())).touch()


def exit_after_saving() -> NoReturn:
    """Under --workers the parent exits with `REQUEUE_STATUS` for the ranks, since mpirun would report it as a crash."""
    if folder := os.environ.get(LISTENERS):
        Path(folder, STOPPED).touch()
        raise SystemExit(0)
    raise SystemExit(REQUEUE_STATUS)


@contextlib.contextmanager
def deferred(asked: threading.Event, *numbers: signal.Signals) -> Iterator[None]:
    """Within the block, these signals only set the event. A second Ctrl-C interrupts at once."""

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    under_nohup = [number for number in _HANG_UP if signal.getsignal(number) == signal.SIG_IGN]
    wanted = [number for number in numbers if in_main_thread and number not in under_nohup]
    previous = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
