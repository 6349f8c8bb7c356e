"""Writing files so that a crash leaves the old content or the new, locking them, and the cache's folders."""

import contextlib
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gan_dist.errors import FULL, Failure, UsageError, as_mistake

LEASE_SECONDS = 60.0
_PARTIAL = ".partial"
_CACHE_PARTS = ("arrays", "backups", "downloads", "features", "images", "index", "shards", "xla")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a message that names the file."""
    try:
        _make_cache_folder_of(path)
        yield
    except OSError as error:
        full = error.errno in FULL
        if path.is_relative_to(cache_root()):
            problem = f"Cannot write the cache {cache_root()}: {error.strerror or error}."
            raise UsageError(f"{problem} Set GAN_DIST_CACHE to a folder that has room and can be written.") from None
        remedy = "Free some disk space and run the same command again." if full else "Check the path and its rights."
        raise (UsageError if as_mistake(error) else Failure)(
            f"Cannot write {path}: {error.strerror or error}. {remedy}"
        ) from None


@contextlib.contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. `durable` syncs it, to survive a power cut."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing_quietly(path, durable) as scratch:
            yield scratch


@contextlib.contextmanager
def replacing_quietly(
    path: Path, durable: bool = False, guard: contextlib.AbstractContextManager[None] | None = None
) -> Iterator[Path]:
    """Like `replacing`, in a folder that exists, and with the system's own errors. `guard` is held for the rename."""
    scratch = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
    try:
        yield scratch
        if durable:
            sync(scratch)
        with guard or contextlib.nullcontext():
            scratch.replace(path)
        if durable:
            sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(folder: Path) -> None:
    """Remove the temporary files that `replacing` left in `folder` when its process was killed."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}{_PARTIAL}"):
        path.unlink()


def check_room(path: Path, size: int) -> None:
    """Raise ENOSPC now if the disk of `path` has fewer than `size` bytes free."""
    if size > (free := shutil.disk_usage(path).free):
        raise OSError(errno.ENOSPC, f"it needs {size / 2**30:,.1f} GiB, and {free / 2**30:,.1f} are free")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def check_writable(folder: Path, what: str, flag: str = "--out") -> None:
    """Refuse, before any work, a folder that could not be made or written."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"{flag} cannot be {what}: {nearest} is not a folder that you can write to.")


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder, and its renames need no flush
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(
    path: Path, wait: bool = True, shared: bool = False, on_lost: Callable[[], None] | None = None
) -> Iterator[bool]:
    """Hold a file lock that is released when the process ends, even if it is killed. Yields whether it was acquired.

    Some cluster file systems are mounted without locks. There it falls back on a lease, which outlives a killed process
    by a minute. With `on_lost`, it waits that long for a lease to run out, and calls that if this process stalls for so
    long that its own does.
    """
    try:
        import fcntl
    except ImportError:  # Windows, where SQLite's locks do the same
        import filelock

        with _held(filelock.ReadWriteLock(path, is_singleton=False), -1 if wait else 0, shared) as held:
            yield held
        return
    with path.open("a+") as file, contextlib.ExitStack() as stack:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            held = True
        except BlockingIOError:
            held = False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            held = stack.enter_context(_leased(path, wait, shared, on_lost))
        yield held


def _leased(
    path: Path, wait: bool, shared: bool, on_lost: Callable[[], None] | None
) -> contextlib.AbstractContextManager[bool]:
    import filelock

    lock = filelock.SoftReadWriteLock(
        path,
        is_singleton=False,
        heartbeat_interval=LEASE_SECONDS / 6,
        stale_threshold=LEASE_SECONDS,
        on_compromise=(lambda cause: on_lost()) if on_lost else None,
    )
    return _held(lock, -1 if wait else 1.1 * LEASE_SECONDS + 1 if on_lost else 0, shared)


@contextlib.contextmanager
def _held(lock: Any, timeout: float, shared: bool) -> Iterator[bool]:
    import filelock

    with contextlib.closing(lock):
        try:
            (lock.acquire_read if shared else lock.acquire_write)(timeout, blocking=bool(timeout))
            held = True
        except filelock.Timeout:
            held = False
        yield held


def cache_root() -> Path:
    if chosen := os.environ.get("GAN_DIST_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gan_dist"


def cache_folder(name: str) -> Path:
    """A part of the cache. It may hold training images, so only its owner may enter, unless the cache is shared."""
    assert name.partition("-")[0] in _CACHE_PARTS
    root = cache_root()
    with contextlib.suppress(OSError):
        # A folder that the user has chosen may hold other things too, so its own rights stay.
        private = root / name if os.environ.get("GAN_DIST_CACHE") else root
        if private.stat().st_mode & 0o077 and not _is_shared(root.stat()):
            private.chmod(0o700)
    return root / name


def _make_cache_folder_of(path: Path) -> None:
    root = cache_root()
    name = path.relative_to(root).parts[0] if root in path.parents else ""
    if name.partition("-")[0] in _CACHE_PARTS and not (root / name).exists():
        root.mkdir(0o700, parents=True, exist_ok=True)
        (root / name).mkdir(0o777 if _is_shared(root.stat()) else 0o700, exist_ok=True)


def _is_shared(folder: os.stat_result) -> bool:
    """Whether others may write to it on purpose. A plain 775 with one's own group is only the result of a umask."""
    is_by_umask = stat.S_IMODE(folder.st_mode) == 0o775 and folder.st_gid == os.getegid()
    return bool(folder.st_mode & 0o022) and not is_by_umask
