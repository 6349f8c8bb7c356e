"""file://, such as a mounted share. What is written survives a power cut, and a share that is not mounted is down."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from gan_dist.errors import FULL
from gan_dist.files import replacing_quietly, sync
from gan_dist.remote.store import Denied, Guard, Listed, Overtaken, Store


class LocalStore(Store):
    def find(self, url: str) -> Listed | None:
        return self.retried(url, lambda: _listed(Path(self._path(url))))

    def walk(self, folder: str, prefix: str = "") -> Iterator[tuple[str, Listed]]:
        root = Path(self._path(folder))

        def unless_gone(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        for above, _, names in self.retried(folder, lambda: list(os.walk(root, onerror=unless_gone))):
            for path in (Path(above, name) for name in names):
                if (name := path.relative_to(root).as_posix()).startswith(prefix) and (listed := _listed(path)):
                    yield name, listed

    def check_place(self, url: str) -> None:
        path = Path(self._path(url))

        def request() -> None:
            if any(above.is_file() for above in (path, *path.parents)):
                raise Denied(f"{url} is a file, or lies inside one. Give a folder.")
            if not path.parent.is_dir():
                raise ConnectionError(f"there is no folder {path.parent}. Mount it, or make it")

        self.retried(url, request)

    def raise_if_final(self, url: str, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.ENAMETOOLONG, errno.EISDIR, *FULL):
            raise Denied(f"Cannot use {url}: {error.strerror}.") from None
        super().raise_if_final(url, error)

    def _write(self, folder: str, name: str, put: Callable[[str], object], guard: Guard) -> None:
        root = Path(self._path(folder))

        def request() -> None:
            for above in reversed(Path(name).parents):  # never the root's parent, which may be an empty mount point
                if not (root / above).is_dir():
                    (root / above).mkdir(exist_ok=True)
                    sync((root / above).parent)
            with replacing_quietly(root / name, durable=True, guard=guard()) as scratch:
                put(str(scratch))

        try:
            self.retried(f"{folder}/{name}", request)
        except FileNotFoundError:
            self.check_place(folder)
            raise

    @contextlib.contextmanager
    def _unchanged(self, folder: str, name: str, over: Listed | None) -> Iterator[None]:
        """Many shares have no locks or hard links, so the lock is a file. After a kill, it looks like any scratch."""
        lock = Path(self._path(folder), name).with_name(f".{hashlib.sha256(name.encode()).hexdigest()[:32]}.partial")
        try:
            lock.touch(exist_ok=False)
        except FileExistsError:
            raise Overtaken(name) from None
        try:
            with super()._unchanged(folder, name, over):
                yield
        finally:
            lock.unlink(missing_ok=True)


def _listed(path: Path) -> Listed | None:
    try:
        stat = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return None if path.is_dir() else Listed(stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")
