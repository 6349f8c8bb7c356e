"""Find out what a run folder and a store hold, by verifying their checkpoints. A file is read again when it changes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Literal, TypeVar

from gan_dist import console, remote
from gan_dist.errors import UsageError
from gan_dist.remote.store import Denied, Down, Listed
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.backup import index
from gan_dist.run_storage.backup.index import Index
from gan_dist.run_storage.backup.plan import Copy, Side
from gan_dist.run_storage.folder import RunFolder
from gan_dist.run_storage.lineage import Identity

T = TypeVar("T")
_TRIES = 3
Verdict = Copy | Literal["damaged", "other"]


class _Memory(dict[str, tuple[Hashable, T]]):
    def recall(self, name: str, stamp: Hashable, examine: Callable[[], T]) -> T:
        if name not in self or self[name][0] != stamp:
            self[name] = stamp, examine()
        return self[name][1]


class FolderSide:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._verdicts, self._digests = folder, _Memory[Verdict](), _Memory[str]()

    def survey(self) -> Side:
        folder, verdicts, files = self.folder, dict[int, Verdict](), dict[str, str]()
        for path in folder.path.rglob("*"):
            if not index.is_kept(name := path.relative_to(folder.path).as_posix()):
                continue
            try:
                stamp = (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns
                if (step := index.step_of(name)) is None:
                    files[name] = self._digests.recall(name, stamp, functools.partial(index.digest_of_file, path))
                else:
                    verdicts[step] = self._verdicts.recall(name, stamp, functools.partial(_verdict, path, step))
            except (OSError, UsageError) as error:  # it has just been pruned, cannot be read, or has a newer format
                if path.exists() and (step := index.step_of(name)) is not None:
                    verdicts[step] = "damaged" if isinstance(error, OSError) else "other"
        run = folder.run_id.read_text(errors="replace") if index.RUN_ID in files else ""
        return _side(verdicts, Side(run, files=files, diverged=folder.diverged(), pruned=folder.pruned()))

    def still_has(self, name: str, copy: Copy) -> bool:
        """Whether the file is as it was verified. A disk can spoil one without changing its time."""
        with contextlib.suppress(FileNotFoundError):
            if index.digest_of_file(self.folder.path / name) == copy.digest:
                return True
        self._verdicts.pop(name, None)
        return False


class StoreSide:
    def __init__(self, url: str, scratch: Path, retries: bool) -> None:
        """Checkpoints are downloaded into `scratch` to be verified."""
        self.url, self.store, self._scratch = url, remote.store_of(url, retries), scratch
        self._verdicts, self._digests, self._listing = _Memory[Verdict](), _Memory[str](), dict[str, Listed]()
        self.index: Index | None = None
        """As it was at the last survey. None if it was missing or damaged."""

    def survey(self, local: Side, to_restore: bool = False) -> Side:
        """`to_restore` keeps the downloads, and spares those that the index and the run folder agree on."""
        for _ in range(_TRIES):
            with contextlib.suppress(FileNotFoundError):  # a job that is still running has pruned a listed file
                return self._survey(local, to_restore)
        raise Down(f"{self.url} lists files that it does not have.")

    def _survey(self, local: Side, to_restore: bool) -> Side:
        self.store.check_place(self.url)
        self._listing = listing = dict(self.store.walk(self.url))
        if not listing:  # a share that has just been unmounted looks empty
            self.store.check_place(self.url)
        self.index = index.read(self.store, self.url) if index.NAME in listing else None
        if self.index is None and not index.may_be_backup(listing):
            raise UsageError(f"{self.url} holds files that are no backup. Give a --backup that is new or empty.")
        listed = self.index or Index(self.run_id(), "")
        verdicts, loose = dict[int, Verdict](), set[int]()
        for step in sorted(index.steps_among(listing), reverse=True):
            name, own = index.name_of(step), local.sound.get(step)
            if to_restore and own and own.digest == listed.files.get(name):
                verdicts[step] = own
            elif name in listed.loose and not own and self._has_usable(verdicts, local, listed):
                loose.add(step)
            else:
                verdicts[step] = self._examined(step, to_restore)
        files = {
            name: self._digests.recall(name, found, lambda: "" if name in self._digests else listed.files.get(name, ""))  # noqa: B023
            for name, found in listing.items()
            if index.is_kept(name) and index.step_of(name) is None
        }
        diverged = {Identity(*each) for each in listed.diverged}
        return _side(verdicts, Side(listed.run, files=files, diverged=diverged, loose=loose))

    @property
    def litter(self) -> list[str]:
        """What interrupted writes have left."""
        return [name for name in self._listing if index.is_partial(name)]

    def read_index(self) -> Index | None:
        """Listing comes first, since S3 may answer a request for a missing file with a refusal."""
        return index.read(self.store, self.url) if self._has(index.NAME) else None

    def run_id(self) -> str:
        """From the run's own file, for when the index is lost."""
        if not self._has(index.RUN_ID):
            return ""
        return self.store.read_whole(f"{self.url}/{index.RUN_ID}").decode(errors="replace")

    def send(self, name: str, content: bytes) -> None:
        self.store.write(self.url, name, content)
        self._digests[name] = self.store.find(f"{self.url}/{name}"), index.digest_of(content)

    def send_checkpoint(self, name: str, path: Path, copy: Copy) -> None:
        """It takes the place only of what the last survey found there."""
        before = path.stat()
        self.store.upload(self.url, name, path, self._listing.get(name))
        self._verdicts[name] = self.store.find(f"{self.url}/{name}"), copy
        if not path.exists() or path.stat().st_ctime_ns != before.st_ctime_ns:  # it is unknown what was sent
            self._verdicts.pop(name, None)

    def download(self, names: Iterable[str]) -> None:
        """Into the scratch folder. A file that has vanished is left out."""

        def fetch(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._download(name)

        names = list(names)
        for _ in console.counted("fetching", remote.in_flight(fetch, names, True), len(names)):
            pass

    def _has(self, name: str) -> bool:
        return name in dict(self.store.walk(self.url, name))

    def _download(self, name: str) -> Path:
        self.store.download(f"{self.url}/{name}", path := self._scratch / name)
        return path

    def _examined(self, step: int, keep: bool) -> Verdict:
        name = index.name_of(step)
        try:
            return self._verdicts.recall(name, self._listing[name], lambda: self._fetched(step, keep))
        except (Denied, Down) as error:
            if isinstance(error, Down) and not self.url.startswith("file://"):
                raise
            if not self.run_id():  # the store answers for that, so only this file is archived, or on a bad sector
                raise
            console.warn_once(f"{self.url}/{name} cannot be read, and is passed over.")
            return "other"

    def _fetched(self, step: int, keep: bool) -> Verdict:
        try:
            return _verdict(self._download(index.name_of(step)), step)
        except Denied:
            raise
        except UsageError as error:
            raise UsageError(str(error).replace(str(self._scratch), self.url)) from None
        finally:
            if not keep:
                (self._scratch / index.name_of(step)).unlink(missing_ok=True)

    @staticmethod
    def _has_usable(verdicts: Mapping[int, Verdict], local: Side, listed: Index) -> bool:
        doubtful = {step for step, _ in (*local.diverged, *listed.diverged)}
        return any(isinstance(verdict, Copy) and step not in doubtful for step, verdict in verdicts.items())


def _verdict(path: Path, step: int) -> Verdict:
    try:
        digest, record = index.digest_of_file(path), checkpoint.verify(path)
    except checkpoint.Damaged:
        return "damaged"
    return Copy(digest, record) if record.step == step else "other"


def _side(verdicts: Mapping[int, Verdict], rest: Side) -> Side:
    sound = {step: verdict for step, verdict in verdicts.items() if isinstance(verdict, Copy)}
    damaged = {step for step, verdict in verdicts.items() if verdict == "damaged"}
    return dataclasses.replace(rest, sound=sound, damaged=damaged, others=verdicts.keys() - sound.keys() - damaged)
