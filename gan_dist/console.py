"""Messages and progress, from rank 0 alone, readable on a terminal, under a launcher and in a log file."""

import collections
import contextlib
import contextvars
import datetime
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import BinaryIO, TextIO, TypeVar

from gan_dist import urls
from gan_dist.errors import FULL, Failure, cause_of
from gan_dist.runtime.launcher import detect, launchers_terminal

_FIRST_LINE_SECONDS = 2.0
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
T = TypeVar("T")
Report = Callable[[int, str], None]
_bar_is_up = contextvars.ContextVar("bar", default=False)
_live: "contextvars.ContextVar[_Live | None]" = contextvars.ContextVar("live", default=None)
_lost: list[OSError] = []


def say(message: str) -> None:
    _print(message, sys.stdout)


def warn(message: str) -> None:
    _print(f"warning: {message}", sys.stderr)


warn_once = functools.cache(warn)


def warn_of(what: str, error: Exception) -> None:
    """Warn of a failure that does not stop training."""
    warn(f"Training is not affected, but {what} failed: {cause_of(error)}")


@contextlib.contextmanager
def delivering() -> Iterator[None]:
    """Fail at the end, if the disk had no room for what was said."""
    _lost.clear()
    yield
    if _lost:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        raise Failure(f"Cannot write the output: {_lost[0].strerror}.")


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def rate_and_losses(line: Mapping[str, float]) -> str:
    """The speed, the losses and ADA's p from one line of the metrics log, as text."""
    losses = "".join(f"  {name.removeprefix('loss/')} {x:.3f}" for name, x in line.items() if name.startswith("loss/"))
    losses += f"  p {line['ada/p']:.2f}" if "ada/p" in line else ""
    return f"{line['images_per_second']:.{2 if line['images_per_second'] < 10 else 0}f} images/s{losses}"


class Pace:
    """Estimates the time left to reach `total`, or until `minutes` from now if that is sooner."""

    def __init__(self, total: int, minutes: float | None = None) -> None:
        self.total = total
        self._end = time.monotonic() + (10**13 if minutes is None else min(10**13, 60 * minutes))
        self._marks = collections.deque[tuple[float, int]](maxlen=3)
        """The time and the units done, about once a minute."""

    def left(self, done: int) -> str:
        """The time left, as text, at the speed of the last few minutes: a run that grows gets slower.

        The time before the first call does not count, since the first unit includes warm-up.
        """
        now = time.monotonic()
        if not self._marks or (now >= self._marks[-1][0] + 60 and done > self._marks[-1][1]):
            self._marks.append((now, done))
        began, then = self._marks[0]
        if then == done < self.total:
            return "-:--:-- left"
        seconds = min((now - began) / max(1, done - then) * (self.total - done), max(0, self._end - now))
        return f"{datetime.timedelta(seconds=round(seconds))} left"


def _print(message: str, stream: TextIO) -> None:
    if live := _live.get():  # printed through the launcher, the message would land in the middle of the bar
        live.write(f"{printable(message)}\n")
        return
    if detect().rank == 0:
        try:
            print(printable(message), file=stream, flush=True)
        except OSError as error:  # that must not stop a run before it saves its checkpoint
            if stream is not sys.stderr and error.errno in FULL:
                _lost.append(error)


def printable(text: str) -> str:
    """Escape terminal control codes, and characters that the terminal cannot encode. File names may hold both.

    URLs lose their secrets.
    """
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], urls.scrubbed(text))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextlib.contextmanager
def progress(
    title: str, total: int, start: int = 0, brief: bool = False, minutes: float | None = None
) -> Iterator[Report]:
    """Show a progress bar, and yield `report(done, note)` to update it. A `brief` bar disappears at the end.

    Without a `title`, nothing is shown.
    """
    if not title:
        yield lambda done, note: None
        return
    pace = Pace(total, minutes)
    # Launchers give ranks a pseudo-terminal whose lines they tag and buffer, so rank 0 uses the launcher's terminal.
    if detect().name and detect().rank == 0 and not _live.get() and (terminal := launchers_terminal()):
        with terminal:
            live = _Live(title, pace, brief, terminal)
            mark = _live.set(live)
            try:
                yield live.report
            finally:
                _live.reset(mark)
                live.write(f"{live.text}\n" if live.text and not brief else "")
        return
    if detect().name or not sys.stdout.isatty() or _bar_is_up.get():
        yield _Lines(title, pace, brief).report
        return
    from rich import progress as rich

    columns = (title, rich.BarColumn(), rich.MofNCompleteColumn(), "{task.description}")
    token = _bar_is_up.set(True)
    try:
        with rich.Progress(*columns, refresh_per_second=2, transient=brief) as bar:
            task = bar.add_task("", total=total, completed=start)
            yield lambda done, note: bar.update(task, completed=done, description=f"{pace.left(done)}  {note}")
    finally:
        _bar_is_up.reset(token)


def counted(title: str, items: Iterable[T], total: int) -> Iterator[T]:
    """Iterate over the items with a progress bar that disappears at the end."""
    with progress(title, total, brief=True) as report:
        for done, item in enumerate(items, start=1):
            yield item
            report(done, "")


class _Lines:
    """A progress bar that is printed as a new line every `interval` seconds, with no control characters."""

    interval = 10.0

    def __init__(self, title: str, pace: Pace, brief: bool) -> None:
        self.title, self.pace, self.brief = title, pace, brief
        self.due: float | None = None

    def report(self, done: int, note: str) -> None:
        now, total = time.monotonic(), self.pace.total
        if self.due is None:
            self.due = now + min(self.interval, _FIRST_LINE_SECONDS)
            self.pace.left(done)
        if now < self.due and (done < total or self.brief):
            return
        self.due = now + self.interval
        bar = "#" * (20 * done // max(1, total))
        self.show(f"{self.title} [{bar:-<20}] {done}/{total}  {self.pace.left(done)}  {note}".rstrip())

    def show(self, text: str) -> None:
        say(text)


class _Live(_Lines):
    """A progress bar that is redrawn in place, on one line of a terminal."""

    interval = 0.25

    def __init__(self, title: str, pace: Pace, brief: bool, terminal: BinaryIO) -> None:
        super().__init__(title, pace, brief)
        self._terminal, self.text = terminal, ""

    def show(self, text: str) -> None:
        self.text = printable(text)
        with contextlib.suppress(OSError):
            self.write(self.text[: (os.get_terminal_size(self._terminal.fileno()).columns or 120) - 1])

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._terminal.write(f"\r\x1b[K{text}".encode())
