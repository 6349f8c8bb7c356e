"""python -m gan_dist.tracking.follower TRACKER RUN: send what is new in the run folder, until standard input ends.

A tracker's library may hang, retry for minutes or crash, so training never calls it. The status is 0 if all was sent.
"""

import contextlib
import hashlib
import importlib
import os
import sys
import threading
import time
import traceback
from typing import NoReturn

import psutil

from gan_dist import urls
from gan_dist.files import locked
from gan_dist.run_storage.folder import RunFolder
from gan_dist.run_storage.logs import read_metrics
from gan_dist.settings.files import read_config
from gan_dist.settings.layers import without_secrets
from gan_dist.tracking.base import Bookmark, Opened, Tracker

TRACKERS = {"mlflow": "MLflow", "wandb": "WeightsAndBiases"}
"""Each key names a module here, the library that the module imports, and a pip extra."""
ENDED_WELL = "ended well"
"""Training writes this to the follower's standard input before closing it, unless training has failed."""
LAST_SECONDS = 60
_POLL_SECONDS, _RETRY_SECONDS = 5, 30
_LINES_AT_ONCE = 200


class Follower:
    def __init__(self, name: str, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.tracking / f"{name}.json"
        mark = Bookmark.read(self._path)
        if name == "mlflow":  # its default store, and one with a relative path, lie in the working folder
            with contextlib.suppress(OSError):
                os.chdir(mark.working_folder)
        module = importlib.import_module(f"gan_dist.tracking.{name}")
        self._tracker: Tracker = getattr(module, TRACKERS[name])(folder.tracking)
        destination = hashlib.sha256(os.fsencode(self._tracker.destination)).hexdigest()[:16]
        self._mark = mark if mark.destination == destination else Bookmark(destination)
        self._mark.working_folder = os.getcwd()
        self._opened: Opened | None = None
        self._line = self._sample = self._read_bytes = -1

    def catch_up(self) -> bool:
        """Send everything that is new, and return whether that succeeded."""
        try:
            self._send()
            self._mark.is_down = False
        except Exception:
            print(urls.scrubbed(traceback.format_exc()), flush=True)
            self._mark.is_down, self._opened = True, self._opened if self._tracker.queues else None
        if self._mark != Bookmark.read(self._path):
            self._mark.write(self._path)
        return not self._mark.is_down

    def close(self, failed: bool) -> None:
        self._tracker.close(failed)
        self._move_bookmark()

    def _send(self) -> None:
        folder, tracker = self._folder, self._tracker
        if self._opened is None:
            self._open()
        if (size := folder.metrics.stat().st_size) != self._read_bytes:
            lines = [line for line in read_metrics(folder.metrics) if line["step"] > self._line]
            for start in range(0, len(lines), _LINES_AT_ONCE):
                tracker.send_lines(part := lines[start : start + _LINES_AT_ONCE])
                self._line = part[-1]["step"]
                self._note_progress()
            self._read_bytes = size
        for step, path in folder.samples().items():
            if step > self._sample:
                tracker.send_sample(step, path)
                self._sample = step
                self._note_progress()

    def _open(self) -> None:
        mark = self._mark
        opened = self._tracker.open(mark.run_id, self._folder.path.name)
        if opened.is_new:
            mark.last_line = mark.last_sample = -1
        mark.run_id = opened.run_id
        mark.write(self._path)
        self._tracker.send_settings(without_secrets(read_config(self._folder.config)))
        self._opened, self._line, self._sample, self._read_bytes = opened, mark.last_line, mark.last_sample, -1
        if opened.is_offline:
            self._line, self._sample = (
                max(self._line, mark.last_offline_line),
                max(self._sample, mark.last_offline_sample),
            )

    def _note_progress(self) -> None:
        if not self._tracker.queues:
            self._move_bookmark()

    def _move_bookmark(self) -> None:
        mark = self._mark
        if self._opened and self._opened.is_offline:
            mark.last_offline_line, mark.last_offline_sample = self._line, self._sample
        else:
            mark.last_line, mark.last_sample = self._line, self._sample
        mark.write(self._path)


def main(name: str, run: str) -> int:
    psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 19))
    ended, last_words = threading.Event(), list[str]()

    def wait_for_the_end() -> NoReturn:
        last_words.append(os.read(sys.stdin.fileno(), 100).decode())
        ended.set()
        time.sleep(LAST_SECONDS)
        os._exit(1)

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    folder = RunFolder(os.path.realpath(run))
    with locked(folder.tracking / f".{name}.lock"):  # the previous job's follower may still be sending
        follower = Follower(name, folder)
        while not ended.is_set():
            ended.wait(_POLL_SECONDS if follower.catch_up() else _RETRY_SECONDS)
        if not follower.catch_up():
            return 1
        follower.close(failed=last_words != [ENDED_WELL])
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
