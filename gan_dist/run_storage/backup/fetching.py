"""Download files of a backup into the cache, for a command that uses the run."""

from collections.abc import Iterable

from gan_dist import console, remote, urls
from gan_dist.cache import holding, key_of
from gan_dist.errors import UsageError
from gan_dist.files import cache_folder
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.backup import index
from gan_dist.run_storage.backup.index import Index
from gan_dist.run_storage.checkpoint import Checkpoint, Damaged
from gan_dist.run_storage.folder import RunFolder


def is_backup(url: str) -> bool:
    if not urls.is_url(url) or "?" in url:
        return False
    url = index.check_url(url)
    return any(remote.store_of(url).find(f"{url}/{name}") for name in (index.NAME, index.RUN_ID))


def open_backup(url: str, which: str | int) -> Checkpoint:
    """Fetch one checkpoint into the cache, with the source code of a user's model beside it, and load it."""
    url = index.check_url(url)
    folder, found, tried = _mirror_of(url), _index_at(url), set[int]()
    while steps := [step for step in _steps_to_try(url, found, which) if step not in tried]:
        name = index.name_of(steps[0])
        _refresh(url, found, folder, [*filter(index.is_code, found.files), name])
        try:
            if (folder.path / name).exists():
                return checkpoint.load(folder.path / name)
        except Damaged:
            (folder.path / name).unlink()
        tried.add(steps[0])
        found = _index_at(url)  # a job that is still running may have pruned the file
        if name in found.files:
            console.warn(f"{url}/{name} is damaged or gone.")
    raise Damaged(f"{url} has no whole copy of the checkpoint {which}. Give another --checkpoint, or another URL.")


def fetch_logs(url: str) -> RunFolder:
    """Fetch every file of the backup except the checkpoints into the cache."""
    url = index.check_url(url)
    found, folder = _index_at(url), _mirror_of(url)
    _refresh(url, found, folder, [name for name in found.files if index.step_of(name) is None])
    return folder


def _steps_to_try(url: str, found: Index, which: str | int) -> list[int]:
    if which == "last":
        return found.steps[::-1]
    if which == "best":
        best = found.best if found.writer else _best_by_reading(url, found)
        if best is None:
            raise UsageError(f"{url} has no scored checkpoint. Train with --eval-every, or use --checkpoint last.")
        return [best]
    if not (str(which).isdecimal() and int(which) in found.steps):
        choices = ", ".join(map(str, found.steps))
        raise UsageError(f"{url} has no checkpoint {which!r}. Choose from: best, last, {choices}.")
    return [int(which)]


def _best_by_reading(url: str, found: Index) -> int | None:
    _refresh(url, found, folder := _mirror_of(url), map(index.name_of, found.steps))
    return folder.best()


def _index_at(url: str) -> Index:
    """If the index is lost, one that is made from a listing. It has no writer."""
    store = remote.store_of(url)
    if (found := index.read(store, url)) is None and index.may_be_backup(listing := dict(store.walk(url))) and listing:
        found = Index("", "", dict.fromkeys(filter(index.is_kept, listing), ""))
    if found is None or not found.steps:
        problem = "has no checkpoint yet" if found else "is not a backup"
        raise UsageError(f"{url} {problem}. Give the URL that `train --backup` wrote, or download a single file.")
    return found


def _mirror_of(url: str) -> RunFolder:
    return RunFolder(cache_folder("backups") / key_of(url))


def _refresh(url: str, found: Index, folder: RunFolder, names: Iterable[str]) -> None:
    """Fetch the named files that are missing or out of date, and remove local files that the backup no longer has."""
    store, names = remote.store_of(url), list(names)

    def fetch(name: str) -> None:
        path = folder.path / name
        if not (path.exists() and index.digest_of_file(path) == found.files[name]):
            try:
                store.download(f"{url}/{name}", path)
            except FileNotFoundError:
                path.unlink(missing_ok=True)

    with holding(folder.path / ".fetching"):
        for path in folder.path.rglob("*"):
            name = path.relative_to(folder.path).as_posix()
            if index.is_partial(name) or (index.is_kept(name) and name not in found.files):
                path.unlink()
        for _ in console.counted("fetching", remote.in_flight(fetch, names, True), len(names)):
            pass
