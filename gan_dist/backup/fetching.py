"""Download a backup into a local folder, for a command that uses the run or for a job that resumes it."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from gan_dist import console, remote
from gan_dist.backup import index
from gan_dist.backup.index import Index
from gan_dist.data.index.shelf import key_of
from gan_dist.errors import Failure, UsageError
from gan_dist.files import cache_root, locked, replacing, writing
from gan_dist.output import checkpoint
from gan_dist.output.checkpoint import Checkpoint, Damaged
from gan_dist.output.folder import RunFolder

_TRIES = 3
"""A fetch is retried, since a job that is still running may prune a checkpoint while it is being fetched."""


def is_backup(url: str) -> bool:
    return remote.is_url(url) and remote.store_of(url).find(f"{url.rstrip('/')}/{index.NAME}") is not None


def open_backup(url: str, which: str | int) -> Checkpoint:
    """Fetch one checkpoint into the cache, with the source code of a user's model beside it, and load it."""
    url = index.check_url(url)
    folder = _mirror_of(url)
    for _ in range(_TRIES):
        found = _index_at(url)
        with contextlib.suppress(FileNotFoundError):
            return _first_whole(url, found, folder, _steps_to_try(url, found, which))
    raise _incomplete(url)


def _steps_to_try(url: str, found: Index, which: str | int) -> list[int]:
    if which == "last":
        return found.steps[::-1]
    if which == "best":
        if found.best is None:
            raise UsageError(f"{url} has no scored checkpoint. Train with --eval-every, or use --checkpoint last.")
        return [found.best]
    if not (str(which).isdecimal() and int(which) in found.steps):
        choices = ", ".join(map(str, found.steps))
        raise UsageError(f"{url} has no checkpoint {which!r}. Choose from: best, last, {choices}.")
    return [int(which)]


def _first_whole(url: str, found: Index, folder: RunFolder, steps: list[int]) -> Checkpoint:
    for step in steps:
        name = folder.checkpoint_path(step).relative_to(folder.path).as_posix()
        _refresh(url, found, folder, [*filter(index.is_code, found.files), name])
        try:
            return checkpoint.load(folder.checkpoint_path(step))
        except Damaged:
            if step == steps[-1]:
                raise Damaged(f"{url}/{name} is damaged.") from None
            console.warn(f"{url}/{name} is damaged. Trying the checkpoint before it.")
    raise AssertionError


def fetch_logs(url: str) -> RunFolder:
    """Fetch every file of the backup except the checkpoints into the cache."""
    url = index.check_url(url)
    found, folder = _index_at(url), _mirror_of(url)
    try:
        _refresh(url, found, folder, [name for name in found.files if index.step_of(name) is None])
    except FileNotFoundError:
        raise _incomplete(url) from None
    return folder


class Restoration:
    """The files that a job restores from its backup. They wait in the cache until the job has passed its checks."""

    def __init__(self, url: str, folder: RunFolder) -> None:
        """Refuses a URL that holds anything but the backup of this folder's run."""
        self.url, self._folder = url, folder
        self.fetched: RunFolder | None = None
        """The downloaded backup, if it has a newer checkpoint than the run folder."""
        self.was_reached = True
        id_file = folder.path / index.RUN_ID
        own_id, own_step = id_file.exists() and id_file.read_text(), max(folder.checkpoints(), default=-1)
        for _ in range(_TRIES):
            try:
                found = self._look()
            except UsageError:
                raise
            except Failure:
                if own_step < 0:  # with no local checkpoint, going on might repeat training that the backup has
                    raise
                self.was_reached = False
                return
            if found is None or not found.steps:
                return
            if own_step >= 0 and own_id != found.run:
                raise UsageError(f"{url} holds another run than {folder.path}. Give a new --backup, or a new --out.")
            with contextlib.suppress(FileNotFoundError):
                if found.newest > own_step:
                    self.fetched = self._fetch(found)
                return
        raise _incomplete(url)

    def _look(self) -> Index | None:
        store = remote.store_of(self.url)
        store.check_place(self.url)
        if (found := index.read(store, self.url)) is not None:
            return found
        if store.find(self.url) or any(not name.endswith(".partial") for name, _ in store.walk(self.url)):
            raise UsageError(f"{self.url} holds files that are no backup. Give a --backup that is new or empty.")
        return None

    def _fetch(self, found: Index) -> RunFolder:
        with writing(cache_root()):
            cache_root().mkdir(parents=True, exist_ok=True)
            self._scratch = tempfile.TemporaryDirectory(prefix="restoring-", dir=cache_root())
        _refresh(self.url, found, fetched := RunFolder(self._scratch.name), found.files)
        console.say(f"Fetched step {found.newest} from {self.url}")
        return fetched

    def move_in(self) -> None:
        """Move the fetched files into the run folder.

        Checkpoints come late, so that a folder left by a kill is behind its backup and is restored again.
        """
        if self.fetched is None:
            return
        source, folder = self.fetched, self._folder
        last = [*source.checkpoints().values(), source.animation, source.report]
        passed = (source.config, source.path / ".fetching", *last)
        first = [source.config, *(path for path in source.path.rglob("*") if path not in passed)]
        folder.lock()
        for path in filter(Path.is_file, first + last):
            with replacing(folder.path / path.relative_to(source.path), durable=path in last) as scratch:
                shutil.move(path, scratch)
        self._scratch.cleanup()
        self.fetched = None


def _index_at(url: str) -> Index:
    found = index.read(remote.store_of(url), url)
    if found is None or not found.steps:
        problem = "has no checkpoint yet" if found else "is not a backup"
        raise UsageError(f"{url} {problem}. Give the URL that `train --backup` wrote, or download a single file.")
    return found


def _mirror_of(url: str) -> RunFolder:
    return RunFolder(cache_root() / "runs" / key_of(url))


def _incomplete(url: str) -> UsageError:
    return UsageError(f"{url} lacks files that its {index.NAME} lists. Restore them, or give another URL.")


def _refresh(url: str, found: Index, folder: RunFolder, names: Iterable[str]) -> None:
    """Fetch the named files that are missing or out of date, and remove local files that the backup no longer has."""
    store, names = remote.store_of(url), list(names)

    def fetch(name: str) -> None:
        path = folder.path / name
        if not (path.exists() and index.digest_of_file(path) == found.files[name]):
            try:
                content = store.read_whole(f"{url}/{name}")
            except FileNotFoundError:
                if name.startswith("samples/"):  # a bucket's lifecycle rules may expire samples, and nothing needs them
                    return
                raise
            with replacing(path) as scratch:
                scratch.write_bytes(content)

    with writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
    with locked(folder.path / ".fetching"):
        for path in folder.path.rglob("*"):
            if index.is_kept(name := path.relative_to(folder.path).as_posix()) and name not in found.files:
                path.unlink()
        for _ in console.counted("fetching", remote.in_flight(fetch, names, True), len(names)):
            pass
