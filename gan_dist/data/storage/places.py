"""The files that a `--data` value names: a file, a folder, a pattern of braces or a glob, on a disk or behind a URL."""

import contextlib
import functools
import glob
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, islice
from pathlib import Path

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from gan_dist import remote, urls
from gan_dist.data.storage import ranges
from gan_dist.data.storage.listing import Entry
from gan_dist.errors import UsageError
from gan_dist.remote.store import IN_FLIGHT

_CLUTTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "icon\r"}
_MOST_NAMES = 10**6


def locate(data: str) -> str:
    """A concealed URL, or an absolute path."""
    data = data.removeprefix("file://")
    return remote.checked(data) if urls.is_url(data) else str(Path(data).expanduser().absolute())


def real(place: str) -> str:
    """A path without links, or a URL without its secret. Two of these are equal if they name the same place."""
    place = place.removeprefix("file://")
    return (urls.public(place) if urls.is_url(place) else os.path.realpath(os.path.expanduser(place))).rstrip("/")


def is_pattern(location: str) -> bool:
    """Whether this is a glob or a brace pattern. The name of an existing file or folder is taken literally."""
    return bool(_magic(location).search(location)) and not os.path.lexists(location)


def root_of(location: str) -> str:
    """The folder above a pattern's first wildcard or brace. The names of the matches are relative to it."""
    parts = location.split("/")
    depth = next(depth for depth in range(len(parts)) if is_pattern("/".join(parts[: depth + 1])))
    return "/".join(parts[:depth]) or "/"


def is_clutter(part: str) -> bool:
    return part.startswith(".") or part.lower() in _CLUTTER


def entry_of(stored: str, size: int, stamp: int) -> Entry:
    name = unicodedata.normalize("NFC", stored)
    return Entry(name, "" if name == stored else stored, size=size, stamp=stamp)


def walk(folder: str, prefix: str = "") -> Iterator[Entry]:
    """The files under a folder, except hidden files and file managers' clutter. `prefix` is put before their names."""
    return _walk_remote(folder, prefix) if urls.is_url(folder) else _walk_local(folder, prefix, frozenset())


def matches(pattern: str) -> Iterator[Entry]:
    """The files that match, once each, named relative to the pattern's root. A folder that matches gives its files."""
    root = root_of(pattern).rstrip("/")
    names = _names(pattern, root)

    def expand(name: str) -> Iterable[Entry]:
        if _magic(root).search(name):
            return _glob(root, name)
        file = ranges.find(f"{root}/{name}")
        return [entry_of(name, file.size, file.stamp)] if file else _under(root, name)

    seen: set[int] = set()
    with ThreadPoolExecutor(IN_FLIGHT if urls.is_url(root) else 1) as pool:
        for name, entries in zip(names, pool.map(expand, names), strict=True):
            entry = None
            for entry in entries:
                if len(names) == 1 or hash(entry) not in seen:
                    seen |= {hash(entry)} if len(names) > 1 else set()
                    yield entry
            if entry is None:
                pool.shutdown(cancel_futures=True)
                raise UsageError(f"Nothing matches {root}/{name}" + (f", of {pattern}." if len(names) > 1 else "."))


def would_match(pattern: str, path: str) -> bool:
    """Whether a file at this absolute path or URL would be among the matches."""
    root = root_of(pattern).rstrip("/")
    if urls.is_url(root) != urls.is_url(path):
        return False
    inside = os.path.relpath(os.path.realpath(path), os.path.realpath(root or "/"))
    return not any(map(is_clutter, inside.split("/"))) and any(_fits(name, inside) for name in _names(pattern, root))


def _names(pattern: str, root: str) -> list[str]:
    """The pattern's brace expansions, relative to `root`."""
    try:
        names = list(dict.fromkeys(islice(braceexpand(pattern[len(root) + 1 :]), _MOST_NAMES + 1)))
    except ValueError:
        raise UsageError(f"{pattern} does not exist, and as a pattern its braces do not match.") from None
    if len(names) > _MOST_NAMES:
        raise UsageError(f"{pattern} names more than {_MOST_NAMES:,} files. Give their folder, or a glob.")
    return names


def _fits(pattern: str, name: str) -> bool:
    """Whether the glob names this file, or a folder that holds it."""
    return any(map(_translated(pattern).match, _folders_to(name)))


@functools.lru_cache(maxsize=1)
def _translated(pattern: str) -> re.Pattern[str]:
    return re.compile(glob_translate(pattern.rstrip("/")))


def _folders_to(name: str) -> Iterator[str]:
    """Each folder on the path to `name`, and then `name` itself."""
    return accumulate(name.rstrip("/").split("/"), lambda above, part: f"{above}/{part}")


def _magic(location: str) -> re.Pattern[str]:
    return re.compile(r"[{]" if location.startswith("http") else r"[{*?[]")  # HTTP cannot list, so no globs


def _under(root: str, name: str) -> Iterator[Entry]:
    if urls.is_url(root) or os.path.isdir(f"{root}/{name}"):
        yield from walk(f"{root}/{name}", f"{name.rstrip('/')}/")


def _glob(root: str, pattern: str) -> Iterator[Entry]:
    if urls.is_url(root):
        entries = _walk_remote(root, "", re.split(r"[*?[]", pattern)[0])
        yield from (entry for entry in entries if _fits(pattern, entry.stored or entry.name))
        return
    walked: set[str] = set()
    for name in glob.iglob(pattern, root_dir=root or "/", recursive=True):
        if any(map(is_clutter, name.split("/"))) or walked.intersection(_folders_to(name)):
            continue
        if file := ranges.find(f"{root}/{name}"):
            yield entry_of(name, file.size, file.stamp)
        elif os.path.islink(f"{root}/{name}") and not os.path.exists(f"{root}/{name}"):
            yield entry_of(name, 0, 0)
        else:
            walked.add(name.rstrip("/"))
            yield from _under(root, name)


def _walk_remote(folder: str, prefix: str, starting: str = "") -> Iterator[Entry]:
    for name, listed in remote.store_of(folder).walk(folder, starting):
        if not any(map(is_clutter, name.split("/"))):
            yield entry_of(prefix + name, listed.size, ranges.stamp_of_version(listed.version))


def _walk_local(folder: str, prefix: str, above: frozenset[str]) -> Iterator[Entry]:
    real = os.path.realpath(folder)
    if real in above:  # a symbolic link that forms a cycle
        return
    with _explained(folder), os.scandir(folder) as children:
        for child in children:
            if is_clutter(child.name):
                continue
            stored = prefix + child.name
            if child.is_dir():
                yield from _walk_local(child.path, stored + "/", above | {real})
            elif child.is_file():
                yield entry_of(stored, child.stat().st_size, ranges.stamp_of(child.stat()))
            elif child.is_symlink() and not os.path.exists(child.path):  # listed, to be reported as unreadable
                yield entry_of(stored, 0, 0)


@contextlib.contextmanager
def _explained(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
