"""Writing files so that a crash leaves the old content or the new, and locking them."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gan_dist.errors import Failure, UsageError

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
LEASE_SECONDS = 60.0
_PARTIAL = ".partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a message that names the file."""
    try:
        yield
    except OSError as error:
        full = error.errno in FULL
        if path.is_relative_to(cache_root()):
            problem = f"Cannot write the cache {cache_root()}: {error.strerror or error}."
            raise UsageError(f"{problem} Set GAN_DIST_CACHE to a folder that has room and can be written.") from None
        remedy = "Free some disk space and run the same command again." if full else "Check the path and its rights."
        raise Failure(f"Cannot write {path}: {error.strerror or error}. {remedy}") from None


@contextlib.contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. `durable` syncs it, to survive a power cut."""
    scratch = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            if durable:
                _sync(scratch)
            scratch.replace(path)
            if durable:
                _sync(path.parent)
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


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder, and its renames need no flush
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path, wait: bool = True, shared: bool = False, lease: bool = True) -> Iterator[bool]:
    """Hold a file lock that is released when the process ends, even if it is killed. Yields whether it was acquired.

    Some cluster file systems are mounted without locks. There it falls back on a lease, which outlives a killed process
    by a minute, or with `lease=False` on no lock at all.
    """
    try:
        import fcntl
    except ImportError:  # Windows, where SQLite's locks do the same
        import filelock

        with _held(filelock.ReadWriteLock(path, is_singleton=False), wait, shared) as held:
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
            held = stack.enter_context(_leased(path, wait, shared)) if lease else True
        yield held


def _leased(path: Path, wait: bool, shared: bool) -> contextlib.AbstractContextManager[bool]:
    import filelock

    lock = filelock.SoftReadWriteLock(
        path, is_singleton=False, heartbeat_interval=LEASE_SECONDS / 6, stale_threshold=LEASE_SECONDS
    )
    return _held(lock, wait, shared)


@contextlib.contextmanager
def _held(lock: Any, wait: bool, shared: bool) -> Iterator[bool]:
    import filelock

    with contextlib.closing(lock):
        try:
            (lock.acquire_read if shared else lock.acquire_write)(blocking=wait)
            held = True
        except filelock.Timeout:
            held = False
        yield held


def cache_root() -> Path:
    if chosen := os.environ.get("GAN_DIST_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gan_dist"
