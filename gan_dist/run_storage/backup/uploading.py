"""Keep a backup up to date with its run folder, from a background thread."""

import contextlib
import math
import threading
import time

from gan_dist import console
from gan_dist.errors import Failure, UsageError
from gan_dist.remote.store import Down
from gan_dist.run_storage.backup.mirror import Displaced, Mirror

_LONGEST_PAUSE = 30.0
LAST_TRIES_SECONDS = 15.0
"""When a job ends, the upload to a store that is down is retried for this long."""


class Uploader:
    def __init__(self, mirror: Mirror) -> None:
        """Refuses a store that cannot be written."""
        self._mirror = mirror
        self._changed, self._asked, self._done = threading.Condition(), 0, 0
        self._give_up_at: float | None = None
        self._problem: Exception | None = None
        with contextlib.suppress(Down):
            mirror.claim()
        self._thread = threading.Thread(target=self._work, name="backup", daemon=True)
        self._thread.start()

    def nudge(self) -> None:
        """Tell the upload thread that the run folder has changed. Does not block."""
        with self._changed:
            self._asked += 1
            self._changed.notify()

    def finish(self, timeout: float | None) -> str | None:
        """Upload what is left. Returns why the backup is behind, if it is."""
        with self._changed:
            self._give_up_at = time.monotonic() + LAST_TRIES_SECONDS
            self.nudge()
        deadline = time.monotonic() + (timeout or math.inf)
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(1.0)
            if self._thread.is_alive() and self._hangs():
                return "it does not answer"
        if self._done == self._asked and not self._problem:
            return None
        return str(self._problem or f"the upload has not ended after {timeout:g} s, the --timeout")

    def _hangs(self) -> bool:
        """A long upload and a share that blocks for ever look alike, so ask the store something else."""

        def ask() -> None:
            with contextlib.suppress(Failure):
                self._mirror.check_place()

        (asking := threading.Thread(target=ask, daemon=True)).start()
        asking.join(LAST_TRIES_SECONDS)
        return asking.is_alive()

    def _work(self) -> None:
        pause = 0.0
        while True:
            with self._changed:
                if pause:
                    self._changed.wait(min(pause, 1.0) if self._give_up_at else pause)
                self._changed.wait_for(lambda: self._done < self._asked)
                wanted, give_up_at = self._asked, self._give_up_at
            try:
                self._mirror.update()
                self._problem = None
            except Exception as error:  # no error in an upload may stop training
                self._note(error)
            if isinstance(self._problem, Displaced):
                return
            # A refusal is not retried like an outage. The next checkpoint tries once more, as keys may be renewed.
            is_settled = not self._problem or isinstance(self._problem, UsageError)
            if give_up_at and (is_settled or time.monotonic() > give_up_at):
                self._done = self._asked
                return
            self._done, pause = (wanted, 0.0) if is_settled else (self._done, min(_LONGEST_PAUSE, 2 * pause or 1.0))

    def _note(self, error: Exception) -> None:
        if not (self._problem or self._give_up_at):
            outlook = "It has stopped" if isinstance(error, Displaced) else "It is tried again"
            cause = str(error).rstrip(".")
            console.warn(f"The backup at {self._mirror.url} is behind ({cause}). {outlook}, and training goes on.")
        self._problem = error
