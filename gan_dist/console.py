"""Messages and progress, from rank 0 alone, readable on a terminal, under a launcher and in a log file."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

from gan_dist.cluster.launcher import detect

LINE_SECONDS = 10.0
Report = Callable[[int, str], None]


def say(message: str) -> None:
    if detect().rank == 0:
        print(printable(message), flush=True)


def warn(message: str) -> None:
    if detect().rank == 0:
        print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """File names need not be valid in the terminal's encoding."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


@contextlib.contextmanager
def progress(title: str, total: int, start: int = 0) -> Iterator[Report]:
    """Yield a function that takes how much is done, and a note to show beside it."""
    launch = detect()
    # Launchers hand their ranks a terminal, and then tag and buffer its lines.
    if launch.name is None and sys.stdout.isatty():
        from rich import progress as rich

        columns = (title, rich.BarColumn(), rich.MofNCompleteColumn(), rich.TimeRemainingColumn(), "{task.description}")
        with rich.Progress(*columns, refresh_per_second=2) as bar:
            task = bar.add_task("", total=total, completed=start)
            yield lambda done, note: bar.update(task, completed=done, description=note)
    else:
        yield _Lines(title, total).report


class _Lines:
    """A bar that is printed anew now and then, with no control characters."""

    def __init__(self, title: str, total: int) -> None:
        self.title, self.total = title, total
        self.first: tuple[float, int] | None = None
        self.due = time.monotonic() + 2

    def report(self, done: int, note: str) -> None:
        now = time.monotonic()
        if self.first is None and done < self.total:
            self.first = (now, done)  # the pace is taken from here on, since the first unit includes warming up
            self.due = now + 2
            return
        if now < self.due and done < self.total:
            return
        began, then = self.first or (now, done)
        left = (now - began) / max(1, done - then) * (self.total - done)
        self.due = now + LINE_SECONDS
        filled = 20 * done // max(1, self.total)
        bar = "#" * filled + "-" * (20 - filled)
        say(f"{self.title} [{bar}] {done}/{self.total}  {duration(left)} left  {note}".rstrip())
