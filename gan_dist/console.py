"""Messages and progress, from rank 0 alone, readable on a terminal, under a launcher and in a log file."""

import contextlib
import contextvars
import datetime
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO, TextIO

from gan_dist.errors import Failure
from gan_dist.runtime.launcher import detect, launchers_terminal

_FIRST_LINE_SECONDS = 2.0
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
Report = Callable[[int, str], None]
_bar_is_up = contextvars.ContextVar("bar", default=False)
_live: "contextvars.ContextVar[_Live | None]" = contextvars.ContextVar("live", default=None)


def say(message: str) -> None:
    _print(message, sys.stdout)


def warn(message: str) -> None:
    _print(f"warning: {message}", sys.stderr)


def warn_of(what: str, error: Exception) -> None:
    """For a failure that training can go on after."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    cause = str(error) if isinstance(error, Failure) else f"{error!r} at {place.filename}:{place.lineno}"
    warn(f"Training is not affected, but {what} failed: {cause}")


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def rate_and_losses(line: Mapping[str, float]) -> str:
    """Of a line of the log."""
    losses = "".join(f"  {name.removeprefix('loss/')} {x:.3f}" for name, x in line.items() if name.startswith("loss/"))
    losses += f"  p {line['ada/p']:.2f}" if "ada/p" in line else ""
    return f"{line['images_per_second']:.{2 if line['images_per_second'] < 10 else 0}f} images/s{losses}"


def time_left(seconds: float, done: int, to_do: int) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(10**13, round(seconds / max(1, done) * to_do)))


def _print(message: str, stream: TextIO) -> None:
    if live := _live.get():  # through the launcher it would land in the middle of the bar
        live.write(f"{printable(message)}\n")
        return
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
    # Launchers hand their ranks a terminal, and then tag and buffer its lines. So rank 0 writes to the launcher's.
    if detect().name and detect().rank == 0 and not _live.get() and (terminal := launchers_terminal()):
        with terminal:
            live = _Live(title, total, brief, terminal)
            mark = _live.set(live)
            try:
                yield live.report
            finally:
                _live.reset(mark)
                live.write("" if brief else live.text + "\n" * bool(live.text))
        return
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

    interval = 10.0

    def __init__(self, title: str, total: int, brief: bool) -> None:
        self.title, self.total, self.brief = title, total, brief
        self.first: tuple[float, int] | None = None
        self.due = 0.0

    def report(self, done: int, note: str) -> None:
        now = time.monotonic()
        if self.first is None:  # the pace is taken from here on, since the first unit includes warming up
            self.first, self.due = (now, done), now + min(self.interval, _FIRST_LINE_SECONDS)
        if now < self.due and (done < self.total or self.brief):
            return
        began, then = self.first
        left = time_left(now - began, done - then, self.total - done)
        self.due = now + self.interval
        filled = 20 * done // max(1, self.total)
        self.show(
            f"{self.title} [{'#' * filled}{'-' * (20 - filled)}] {done}/{self.total}  {left} left  {note}".rstrip()
        )

    def show(self, text: str) -> None:
        say(text)


class _Live(_Lines):
    """The same on one line of a terminal."""

    interval = 0.25

    def __init__(self, title: str, total: int, brief: bool, terminal: BinaryIO) -> None:
        super().__init__(title, total, brief)
        self._terminal, self.text = terminal, ""

    def show(self, text: str) -> None:
        self.text = printable(text)
        with contextlib.suppress(OSError):
            self.write(self.text[: (os.get_terminal_size(self._terminal.fileno()).columns or 120) - 1])

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._terminal.write(f"\r\x1b[K{text}".encode())
