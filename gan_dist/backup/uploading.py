"""Keep a backup up to date with its run folder, from a background thread."""

import dataclasses
import secrets
import threading
import time
from pathlib import Path

from gan_dist import console, remote
from gan_dist.backup import index
from gan_dist.backup.index import Index
from gan_dist.errors import Failure
from gan_dist.files import write_text
from gan_dist.output.folder import RunFolder

_LONGEST_PAUSE = 30.0
LAST_TRIES_SECONDS = 15.0
"""When a job ends, the upload to a store that is down is retried for this long."""


class Displaced(Failure):
    """The backup holds another run, or another job has taken it over, so this job must not write to it."""


class Uploader:
    def __init__(self, url: str, folder: RunFolder, was_reached: bool) -> None:
        """`was_reached` says that the job could read the backup at its start, so the run folder is not behind it."""
        self._url, self._folder, self._store = url, folder, remote.store_of(url, retries=False)
        self._writer, self._has_written, self._was_reached = secrets.token_hex(8), False, was_reached
        self._digests: dict[str, tuple[tuple[int, int], str]] = {}
        self._changed, self._asked, self._done = threading.Condition(), 0, 0
        self._give_up_at: float | None = None
        self._problem: Exception | None = None
        self.step: int | None = None
        """The step of the newest checkpoint that is known to be in the backup."""
        if not (id_file := folder.path / index.RUN_ID).exists():
            write_text(id_file, secrets.token_hex(16))
        self._run = id_file.read_text()
        self._thread = threading.Thread(target=self._work, name="backup", daemon=True)
        self._thread.start()

    def nudge(self) -> None:
        """Tell the upload thread that the run folder has changed. Does not block."""
        with self._changed:
            self._asked += 1
            self._changed.notify()

    def finish(self, timeout: float | None) -> str | None:
        """Upload what is left. Returns why the backup is behind, if it is."""
        self._give_up_at = time.monotonic() + LAST_TRIES_SECONDS
        self.nudge()
        self._thread.join(timeout)
        if self._done == self._asked:
            return None
        return str(self._problem or f"the upload has not ended after {timeout:g} s, the --timeout")

    def _work(self) -> None:
        pause = 0.0
        while not (self._give_up_at and self._done == self._asked and self._done):
            with self._changed:
                if pause:
                    self._changed.wait(min(pause, 1.0) if self._give_up_at else pause)
                self._changed.wait_for(lambda: self._done < self._asked)
                wanted = self._asked
            try:
                while self._upload_some():
                    pass
            except Exception as error:  # no error in an upload may stop training
                is_last = isinstance(error, Displaced) or time.monotonic() > (self._give_up_at or float("inf"))
                if not (self._problem or self._give_up_at):
                    outlook = "It has stopped" if is_last else "It will catch up"
                    console.warn(f"The backup at {self._url} is behind ({error}). {outlook}, and training goes on.")
                self._problem, pause = error, min(_LONGEST_PAUSE, 2 * pause or 1.0)
                if is_last:
                    return
            else:
                self._problem, self._done, pause = None, wanted, 0.0

    def _upload_some(self) -> bool:
        """Upload changed files, but of checkpoints only the newest, as time may be short. True if more remain."""
        before, local = self._claimed(), self._local_files()
        due = [name for name, digest in local.items() if before.files.get(name) != digest]
        checkpoints = sorted((name for name in due if index.step_of(name) is not None), key=lambda n: (len(n), n))
        due = [name for name in due if name not in checkpoints[:-1]]
        gone = [name for name in before.files if name not in local]
        if not (due or gone or before.loose):
            self.step = max(before.steps, default=None)
            return False
        # Record the planned uploads in the index first, so that files left by a kill are known to be this run's.
        files = {name: "" if name in due else digest for name, digest in before.files.items()}
        loose = sorted({*before.loose, *due} - files.keys())
        self._write(dataclasses.replace(before, files=files, loose=loose))
        sent = dict(zip(due, remote.in_flight(self._send, due, True), strict=True))
        if None in sent.values():  # a file has just been pruned, so the folder has a newer checkpoint
            return True
        files = {name: sent.get(name) or files[name] for name in local if name in sent or name in files}
        loose = sorted({*loose, *gone} - files.keys())
        after = dataclasses.replace(self._claimed(), files=files, loose=loose, best=self._folder.best())
        self._write(after)
        self.step = max(after.steps, default=None)
        if loose:
            for _ in remote.in_flight(self._store.remove, (f"{self._url}/{name}" for name in loose), True):
                pass
            self._write(dataclasses.replace(self._claimed(), loose=[]))
        return len(checkpoints) > 1

    def _claimed(self) -> Index:
        found = index.read(self._store, self._url) or Index(self._run, self._writer)
        if found.steps and found.run != self._run:
            raise Displaced("it holds another run")
        if self._has_written and found.writer != self._writer:
            raise Displaced("another job has taken it over")
        if not (self._was_reached or self._has_written) and found.newest > max(self._folder.checkpoints(), default=-1):
            raise Failure(f"it has step {found.newest}, which this job could not fetch and has not reached")
        return dataclasses.replace(found, run=self._run, writer=self._writer)

    def _write(self, content: Index) -> None:
        index.write(self._store, self._url, content)
        self._has_written = True

    def _local_files(self) -> dict[str, str]:
        """The digest of each file that belongs in the backup. A file is hashed again only when it has changed."""
        found = {}
        for path in self._folder.path.rglob("*"):
            if index.is_kept(name := path.relative_to(self._folder.path).as_posix()):
                try:
                    stamp = _stamp_of(path)
                    if self._digests.get(name, [None])[0] != stamp:
                        self._digests[name] = stamp, index.digest_of_file(path)
                except FileNotFoundError:  # pruned in favour of a checkpoint that this scan may have missed
                    return self._local_files()
                found[name] = self._digests[name][1]
        return found

    def _send(self, name: str) -> str | None:
        """Returns the digest of what was sent, or None if the file is gone."""
        try:
            content = (self._folder.path / name).read_bytes()
        except FileNotFoundError:
            return None
        self._store.write(f"{self._url}/{name}", content)
        return index.digest_of(content)


def _stamp_of(path: Path) -> tuple[int, int]:
    return (stat := path.stat()).st_size, stat.st_mtime_ns
