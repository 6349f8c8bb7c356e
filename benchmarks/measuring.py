"""Run a command, and measure its time and the peak memory of all its processes."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil


class Measured(NamedTuple):
    seconds: float
    peak: int
    """In bytes, resident."""
    output: str
    problem: str
    """Why it failed, or nothing."""


def measure(
    command: Sequence[object], cap: float = float("inf"), env: Mapping[str, str] | None = None, timeout: float = 7200
) -> Measured:
    """The command is killed when it takes more than `cap` bytes."""
    began, peak, problem = time.monotonic(), 0, ""
    with tempfile.TemporaryFile("w+") as log:
        options = dict(env={**os.environ, **(env or {})}, start_new_session=True)
        job = psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
        try:
            while job.poll() is None and not problem:
                time.sleep(0.05)
                peak = max(peak, _resident(job))
                is_late = time.monotonic() - began > timeout
                problem = "it passed the cap on memory" if peak > cap else "it took too long" if is_late else ""
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
        status = job.wait()
        log.seek(0)
        return Measured(time.monotonic() - began, peak, log.read(), problem or (f"status {status}" if status else ""))


def _resident(job: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (job, *job.children(recursive=True)):
            total += process.memory_info().rss
    return total
