"""python -m gan_dist.tracking.follower TRACKER RUN: send what is new in the run folder, until standard input ends.

A tracker's library may hang, retry for minutes or crash, so training never calls it. The status is 0 if all was sent.
"""

import hashlib
import importlib
import os
import re
import sys
import threading
import time
import traceback
from typing import NoReturn

import psutil

from gan_dist.files import locked
from gan_dist.output.folder import RunFolder
from gan_dist.output.logs import read_metrics
from gan_dist.settings.files import read_config
from gan_dist.tracking.base import Bookmark, Tracker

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
        module = importlib.import_module(f"gan_dist.tracking.{name}")
        self.tracker: Tracker = getattr(module, TRACKERS[name])(folder.tracking.absolute())
        destination = hashlib.sha256(os.fsencode(self.tracker.destination)).hexdigest()[:16]
        mark = Bookmark.read(self._path)
        self._mark = mark if mark.destination == destination else Bookmark(destination)
        self._is_open, self._read_bytes = False, -1

    def catch_up(self) -> bool:
        """Send everything that is new, and return whether that succeeded."""
        try:
            self._send()
            self._mark.is_down = False
        except Exception:
            print(re.sub(r"://[^/\s]*@", "://", traceback.format_exc()), flush=True)  # without a URL's password
            self._mark.is_down = True
        if self._mark != Bookmark.read(self._path):
            self._mark.write(self._path)
        return not self._mark.is_down

    def _send(self) -> None:
        folder, mark, tracker = self._folder, self._mark, self.tracker
        if not self._is_open:
            mark.run_id = tracker.open(mark.run_id, folder.path.resolve().name)
            mark.write(self._path)
            tracker.send_settings(read_config(folder.config))
            self._is_open = True
        if (size := folder.metrics.stat().st_size) != self._read_bytes:
            lines = [line for line in read_metrics(folder.metrics) if line["step"] > mark.last_line]
            for start in range(0, len(lines), _LINES_AT_ONCE):
                tracker.send_lines(part := lines[start : start + _LINES_AT_ONCE])
                mark.last_line = part[-1]["step"]
                mark.write(self._path)
            self._read_bytes = size
        for step, path in folder.samples().items():
            if step > mark.last_sample:
                tracker.send_sample(step, path)
                mark.last_sample = step


def main(name: str, run: str) -> int:
    psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 19))
    ended, last_words = threading.Event(), list[str]()

    def wait_for_the_end() -> NoReturn:
        last_words.append(os.read(sys.stdin.fileno(), 100).decode())
        ended.set()
        time.sleep(LAST_SECONDS)
        os._exit(1)

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    folder = RunFolder(run)
    with locked(folder.tracking / f".{name}.lock"):  # the previous job's follower may still be sending
        follower = Follower(name, folder)
        while not ended.is_set():
            ended.wait(_POLL_SECONDS if follower.catch_up() else _RETRY_SECONDS)
        if not follower.catch_up():
            return 1
        follower.tracker.close(failed=last_words != [ENDED_WELL])
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
