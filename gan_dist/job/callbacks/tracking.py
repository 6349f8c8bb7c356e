"""Start the process that sends the run to a --track tracker, and warn when the tracker falls behind."""

import contextlib
import subprocess
import sys

from gan_dist import console
from gan_dist.errors import require
from gan_dist.files import writing
from gan_dist.job.callbacks.base import LoopCallback
from gan_dist.job.prepare import Job
from gan_dist.runtime.launcher import python
from gan_dist.tracking import follower
from gan_dist.tracking.base import Bookmark


class Tracking(LoopCallback):
    dispensable = "tracking"

    def __init__(self, job: Job, name: str) -> None:
        require(f"--track {name}", name, name, install=f"'gan_dist[{name}]'")
        self._job, self._name = job, name
        self._bookmark, self._log = (job.folder.tracking / f"{name}.{suffix}" for suffix in ("json", "log"))
        self._process: subprocess.Popen[bytes] | None = None
        self._has_warned = False

    def on_start(self) -> None:
        mark = Bookmark.read(self._bookmark) if self._job.resumed else Bookmark()
        mark.is_down = False
        mark.write(self._bookmark)
        command = [*python(), "-m", follower.__name__, self._name, str(self._job.folder.path)]
        with writing(self._log), self._log.open("wb") as log:
            # In a session of its own, so that it can send the last lines after Ctrl-C.
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )

    def on_log(self, step: int, values: dict[str, float]) -> None:
        if not self._has_warned and self._is_down():
            self._has_warned = True
            console.warn(f"{self._name} is not receiving the run, and training goes on. The cause is in {self._log}.")

    def close(self) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
                pipe.write(b"" if sys.exception() else follower.ENDED_WELL.encode())

    def on_end(self) -> None:
        assert self._process
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3 if self._is_down() else follower.LAST_SECONDS)
        if self._process.returncode != 0:
            console.warn(f"{self._name} has not got all of this run: see {self._log}. The same command sends the rest.")

    def _is_down(self) -> bool:
        assert self._process
        return self._process.poll() is not None or Bookmark.read(self._bookmark).is_down


def catch_up(job: Job) -> None:
    """Send the trackers whatever they lack, for a run that has no steps left to take."""
    trackers = [Tracking(job, name) for name in dict.fromkeys(job.settings.track)]
    for hook in (Tracking.on_start, Tracking.close, Tracking.on_end):
        for tracker in trackers:
            hook(tracker)
