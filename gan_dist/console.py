"""Messages and progress, from rank 0 alone, readable on a terminal, under a launcher and in a log file."""

import contextlib
import contextvars
import datetime
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TextIO

from gan_dist.errors import Failure
from gan_dist.runtime.launcher import detect

_FIRST_LINE_SECONDS, _LINE_SECONDS = 2.0, 10.0
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
Report = Callable[[int, str], None]
_bar_is_up = contextvars.ContextVar("bar", default=False)


def say(message: str) -> None:
    _print(message, sys.stdout)


def warn(message: str) -> None:
    _print(f"warning: {message}", sys.stderr)


def warn_of(what: str, error: Exception) -> None:
    """For a failure that training can go on after."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    cause = str(error) if isinstance(error, Failure) else f"{error!r} at {place.filename}:{place.lineno}"
    warn(f"Training is not affected, but {what} failed: {cause}")


def _print(message: str, stream: TextIO) -> None:
    if detect().rank == 0:
        with contextlib.suppress(OSError):  # a reader that has gone away must not cost the run its checkpoint
            print(printable(message), file=stream, flush=True)


def printable(text: str) -> str:
    """File names need not be valid in the terminal's encoding, and may hold codes that it would obey."""
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextlib.contextmanager
def progress(title: str, total: int, start: int = 0, brief: bool = False) -> Iterator[Report]:
    """Yield a function that takes how much is done, and a note to show beside it. `brief` work leaves no trace."""
    # Launchers hand their ranks a terminal, and then tag and buffer its lines.
    if detect().name or not sys.stdout.isatty() or _bar_is_up.get():
        yield _Lines(title, total, brief).report
        return
    from rich import progress as rich

    columns = (title, rich.BarColumn(), rich.MofNCompleteColumn(), rich.TimeRemainingColumn(), "{task.description}")
    token = _bar_is_up.set(True)
    try:
        with rich.Progress(*columns, refresh_per_second=2, transient=brief) as bar:
            task = bar.add_task("", total=total, completed=start)
            yield lambda done, note: bar.update(task, completed=done, description=note)
    finally:
        _bar_is_up.reset(token)


class _Lines:
    """A bar that is printed anew now and then, with no control characters."""

    def __init__(self, title: str, total: int, brief: bool) -> None:
        self.title, self.total, self.brief = title, total, brief
        self.first: tuple[float, int] | None = None
        self.due = 0.0

    def report(self, done: int, note: str) -> None:
        now = time.monotonic()
        if self.first is None:  # the pace is taken from here on, since the first unit includes warming up
            self.first, self.due = (now, done), now + _FIRST_LINE_SECONDS
        if now < self.due and (done < self.total or self.brief):
            return
        began, then = self.first
        left = datetime.timedelta(seconds=round((now - began) / max(1, done - then) * (self.total - done)))
        self.due = now + _LINE_SECONDS
        filled = 20 * done // max(1, self.total)
        say(f"{self.title} [{'#' * filled}{'-' * (20 - filled)}] {done}/{self.total}  {left} left  {note}".rstrip())
