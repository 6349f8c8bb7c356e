"""Results that are slow to compute, kept on disk. The first process to need one computes it, or all share the work."""

import contextlib
import hashlib
import json
import shutil
import socket
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gan_dist import console
from gan_dist.files import cache_folder, locked, replacing, write_text, writing

T = TypeVar("T")
LAYOUT_VERSION = 3
_OTHERS_STAY_SECONDS = 30 * 24 * 3600


def key_of(*parts: object) -> str:
    return hashlib.sha256(ascii((LAYOUT_VERSION, *parts)).encode()).hexdigest()[:24]


def may_remove(path: Path, host: str) -> bool:
    """Whether `host`'s entry for another version of a source may go. Another host may still use it for its own copy."""
    return host == socket.gethostname() or time.time() - path.stat().st_mtime > _OTHERS_STAY_SECONDS


class Cache:
    """Cached results about one version of one source. Without a folder, they are computed at every call."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    @classmethod
    def of(cls, source: object, version: object) -> "Cache":
        return cls(cache_folder("index") / key_of(source) / key_of(version))

    def values(self, key: object, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The result of `work`, cached under `key`. Arrays come back memory-mapped, and other values through JSON."""
        return self.kept(key, _load_values, lambda path: _save_values(path, work())) if self.folder else work()

    def prepare(self, spared: Collection[Path] = ()) -> Path:
        """Make the folder, and remove the folders of earlier versions of the source."""
        assert self.folder
        if not (self.folder / "host").exists():
            write_text(self.folder / "host", socket.gethostname())
            for other in set(self.folder.parent.iterdir()) - {self.folder, *spared}:
                with contextlib.suppress(OSError):  # it is being made or removed
                    if may_remove(other / "host", (other / "host").read_text()):
                        shutil.rmtree(other)
        return self.folder

    def kept(self, key: object, load: Callable[[Path], T | None], save: Callable[[Path], None]) -> T:
        """What `load` reads from the file for `key`. It gives None until `save` has written that file."""
        assert self.folder
        path = self.folder / key_of(key)
        if (found := load(path)) is None:
            with holding(self.prepare() / f"{path.name}.lock"):
                if (found := load(path)) is None:
                    save(path)
                    found = load(path)
        assert found is not None
        return found


@contextlib.contextmanager
def holding(lock: Path, wait: bool = True, shared: bool = False) -> Iterator[bool]:
    """`locked`, for a file in the cache whose folder may not exist yet."""
    with contextlib.ExitStack() as stack:
        with writing(lock):
            lock.parent.mkdir(parents=True, exist_ok=True)
            held = stack.enter_context(locked(lock, wait, shared))
        yield held


def save_array(path: Path, array: np.ndarray) -> None:
    with replacing(path, durable=True) as scratch, scratch.open("wb") as file:
        np.save(file, array)


def _save_values(path: Path, values: dict[str, Any]) -> None:
    arrays = [name for name, value in values.items() if isinstance(value, np.ndarray)]
    for name in arrays:
        save_array(path.with_suffix(f".{name}.npy"), values[name])
    write_text(path, json.dumps([arrays, {name: value for name, value in values.items() if name not in arrays}]))


def _load_values(path: Path) -> dict[str, Any] | None:
    try:
        arrays, values = json.loads(path.read_text())
        return values | {name: np.asarray(np.load(path.with_suffix(f".{name}.npy"), mmap_mode="r")) for name in arrays}
    except (OSError, ValueError, EOFError):  # absent or damaged
        return None


def share(title: str, folder: Path, names: Sequence[str], do: Callable[[int], None], threads: int = 1) -> None:
    """Call `do` with each job's number, under that job's file lock. `do` must return at once if the job is done.

    So processes that need the same work divide it among themselves without communicating.
    """

    def claim(job: int, wait: bool = False) -> bool:
        with holding(folder / "locks" / names[job], wait) as held:
            if held:
                do(job)
            return held

    with console.progress(title, len(names), brief=True) as report, ThreadPoolExecutor(threads) as pool:
        busy = []
        for job, held in enumerate((pool.map if threads > 1 else map)(claim, range(len(names)))):
            busy += [] if held else [job]
            report(job + 1, "")
        for job in busy:  # the process that held the lock may have died
            claim(job, wait=True)
