"""Time several training jobs in turn. All stay alive, and only one runs at a time, so a round takes seconds."""

import contextlib
import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_PATIENCE = 1800


class Launch(NamedTuple):
    command: Sequence[object]
    """It gets a new folder as its last argument, and logs `images` and `seconds` to metrics.jsonl there."""
    folder: Path | None = None
    """To start it in."""


class Ended(Exception):
    pass


class Job:
    def __init__(self, launch: Launch, out: Path) -> None:
        self._log, self._output = out / "metrics.jsonl", out.with_suffix(".log")
        with self._output.open("w") as file:
            command = [*map(str, launch.command), str(out)]
            self._process = psutil.Popen(command, cwd=launch.folder, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    def lines(self) -> list[dict[str, float]]:
        if self._process.poll() is not None:
            raise Ended(self._output.read_text()[-2000:])
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]] if self._log.exists() else []

    def signal(self, action: str) -> None:
        """suspend, resume or kill, for the launcher and all that it has started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(process, action)()


def take_turn(jobs: Sequence[Job], intervals: int) -> float:
    """The images a second of these jobs together, over so many whole intervals between lines of their logs."""
    firsts, deadline = [len(job.lines()) for job in jobs], time.monotonic() + _PATIENCE
    for job in jobs:
        job.signal("resume")
    while any(len(job.lines()) <= first + intervals for job, first in zip(jobs, firsts, strict=True)):
        if time.monotonic() > deadline:
            raise Ended("it has stopped logging")
        time.sleep(0.1)
    for job in jobs:
        job.signal("suspend")
    ends = [job.lines()[first : first + intervals + 1 : intervals] for job, first in zip(jobs, firsts, strict=True)]
    return sum((last["images"] - first["images"]) / (last["seconds"] - first["seconds"]) for first, last in ends)


@contextlib.contextmanager
def started(launches: Sequence[Launch], out: Path, intervals: int) -> Iterator[list[Job]]:
    """Compiled, warm and suspended."""
    out.mkdir()
    jobs = [Job(launch, out / str(number)) for number, launch in enumerate(launches)]
    try:
        take_turn(jobs, intervals)
        yield jobs
    finally:
        for job in jobs:
            job.signal("kill")
