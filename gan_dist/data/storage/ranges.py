"""Read byte ranges of a file, on a disk or behind a URL, and fail if the file has changed since it was listed."""

import hashlib
import io
import os
import time
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from gan_dist import remote, urls
from gan_dist.errors import UsageError

_LOCAL_BUFFER, _REMOTE_BUFFER = 2**13, 2**23
_CONTENT, _RIGHTS, _CTIME = -1 << 36, 2**36 - 2**22, 2**22 - 1
"""The bits of a local file's stamp that come from its size and mtime, from its rights and links, and from its ctime."""


class Changed(UsageError):
    """A file has changed since it was indexed."""


class File(NamedTuple):
    """A file, or a part of one."""

    location: str
    """A path or a URL."""
    stamp: int
    """Changes when the content does. 0 for a link that leads nowhere."""
    size: int
    start: int = 0
    listed_ns: int = 0

    @property
    def is_remote(self) -> bool:
        return urls.is_url(self.location)

    def part(self, offset: int, size: int) -> "File":
        return self._replace(size=max(0, min(size, self.size - offset)), start=self.start + offset)

    def read(self) -> bytes:
        try:
            data, stamp = self._read_remote() if self.is_remote else self._read_local()
        except FileNotFoundError:
            if not self.stamp:
                raise
            data, stamp = b"", 0
        if not self._is_still(stamp) or len(data) != self.size:
            raise self.changed()
        return data

    def open(self, buffer: int | None = None) -> BinaryIO:
        size = buffer or (_REMOTE_BUFFER if self.is_remote else _LOCAL_BUFFER)
        ranges = _Ranges(lambda offset, length: self.part(offset, length).read(), self.size)
        return io.BufferedReader(ranges, max(1, min(size, self.size)))

    def open_local(self) -> BinaryIO:
        """Open the whole file, for libraries that need a file descriptor. Changes are checked for only at opening."""
        if self.stamp and not os.path.exists(self.location):
            raise self.changed()
        file = open(self.location, "rb")  # noqa: SIM115
        if not self._is_still(stamp_of(os.fstat(file.fileno()))):
            file.close()
            raise self.changed()
        return file

    def check(self) -> None:
        if (found := find(self.location)) is None or not self._is_still(found.stamp):
            raise self.changed()

    def _is_still(self, stamp: int) -> bool:
        """chmod and hard links change the ctime. If nothing else explains that, the folder shows a replaced file."""
        changed = stamp ^ self.stamp
        if not changed or changed & _CONTENT or self.is_remote:
            return not changed
        if changed & _RIGHTS:
            return True
        folder = os.stat(os.path.dirname(os.path.realpath(self.location))).st_mtime_ns
        return folder <= self.listed_ns or abs(os.stat(self.location).st_ctime_ns - folder) > 10**9

    def _read_local(self) -> tuple[bytes, int]:
        with open(self.location, "rb", buffering=0) as file:
            file.seek(self.start)
            return file.read(self.size), stamp_of(os.fstat(file.fileno()))

    def _read_remote(self) -> tuple[bytes, int]:
        if not self.size:
            return b"", self.stamp
        data, version = remote.store_of(self.location).read(self.location, self.start, self.start + self.size)
        return data, stamp_of_version(version)

    def changed(self) -> Changed:
        return Changed(
            f"{self.location} was changed or removed while it was in use. "
            "If it holds the same images as before, run the same command again."
        )


def find(location: str) -> File | None:
    """None if the location is a folder or does not exist."""
    if urls.is_url(location):
        listed = remote.store_of(location).find(location)
        return listed and File(location, stamp_of_version(listed.version), listed.size)
    if not os.path.isfile(location):
        return None
    return File(location, stamp_of(stat := os.stat(location)), stat.st_size, listed_ns=time.time_ns())


def stamp_of(stat: os.stat_result) -> int:
    content, rights = (stat.st_size, stat.st_mtime_ns), (stat.st_mode, stat.st_uid, stat.st_gid, stat.st_nlink)
    return hash(content) & _CONTENT | hash(rights) & _RIGHTS | hash((stat.st_ctime_ns,)) & _CTIME


def stamp_of_version(version: str) -> int:
    return int.from_bytes(hashlib.blake2b(version.strip('"').encode(), digest_size=8).digest(), signed=True)


class _Ranges(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._read(self._position, min(len(buffer), 2**30))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(max(1, self._size - self._position)), b""))
