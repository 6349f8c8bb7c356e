"""One container: the listing of its members, and an unpacked copy if it cannot be read by offset."""

import contextlib
import io
import lzma
import os
import socket
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gan_dist.cache import holding, key_of
from gan_dist.data.storage import listing, places, ranges
from gan_dist.data.storage.formats.base import BLOCK, Damaged, Format
from gan_dist.data.storage.listing import About, Entry, Listing
from gan_dist.data.storage.ranges import File
from gan_dist.errors import Failure, UsageError
from gan_dist.files import check_room, replacing, writing

_SCAN_BUFFER, _MOST_UNEXPECTED = 2**14, 4
_FAULTS = (Damaged, OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass
class Shard:
    format: Format
    label: str
    file: File
    """The container, or the zip that holds it."""
    home: Path
    """Its folder in the cache."""
    unzip: Callable[[], IO[bytes]] | None = None
    """Opens the container, if it lies inside a zip."""
    folder: str = ""
    prefix: str = ""
    """`folder` is put before each member's path, and `prefix` before its base name."""
    key: str | None = None

    def __post_init__(self) -> None:
        self.about: About = {}
        self._unexpected = 0
        self.content = key_of(self.file.location, self.file.stamp, self.unzip and self.label)
        self.name = f"{self.content}.{key_of(self.format.name, self.folder, self.prefix, self.key)[:8]}.members"

    def listed(self) -> Listing | None:
        return Listing.load(self.home / self.name, mapped=False)

    def is_read_in_place(self) -> bool:
        if self.unzip:
            return False
        with contextlib.suppress(Damaged), self._explained(), self.file.open(_SCAN_BUFFER) as file:
            return self.format.unpacked(file, self.label, self.key) is None
        return False

    def lacks_copy(self, about: About) -> bool:
        """Whether the container needs an unpacked copy, and that copy is missing or incomplete."""
        return "unpacked" in about and _size(self._copy) != about["unpacked"]

    def index(self, unpack: bool) -> None:
        """List the members, if not yet done."""
        if (listed := self.listed()) is not None and not (unpack and self.lacks_copy(listed.about)):
            return
        with contextlib.ExitStack() as stack:

            def copy() -> IO[bytes]:
                with writing(self._copy):
                    check_room(self.home, self.file.size if self.unzip is None else 0)
                return stack.enter_context(stack.enter_context(replacing(self._copy, durable=True)).open("wb"))

            about: About = {"host": socket.gethostname(), "location": self.file.location, "stamp": self.file.stamp}
            members = listing.in_order(self.members(about, copy if unpack else None))
            listing.save(self.home / self.name, members, about)

    def members(self, about: About, copy: Callable[[], IO[bytes]] | None = None) -> Iterator[Entry]:
        """The container's members. What else is found out about it goes into `about`."""
        try:
            with self._explained(), self._scan(about, copy) as file:
                for entry in self.format.members(file, self.label, self.key, about):
                    if name := _tidied(stored := self._path_of(entry.name)):
                        yield Entry(name, "" if stored == name else stored, *entry[2:])
        except Damaged as error:
            raise UsageError(
                f"{self.label} is not a whole {self.format.name} file ({error}). Download or pack it again."
            ) from None

    def span(self, entry: Entry) -> File:
        """The member's bytes as they are stored."""
        if "unpacked" not in self.about:
            return self.file.part(entry.offset, entry.length)
        if (whole := ranges.find(str(self._copy))) and whole.size == self.about["unpacked"]:
            return whole.part(entry.offset, entry.length)
        if _size(self._picked(entry)) != entry.length:
            self._unexpected += 1
            if self._unexpected > _MOST_UNEXPECTED:  # each `pick` costs a pass over the container
                with holding(self.home / "locks" / self.content):
                    self.index(unpack=True)
                if whole := ranges.find(str(self._copy)):
                    return whole.part(entry.offset, entry.length)
            self.pick([entry])
        picked = ranges.find(str(self._picked(entry)))
        assert picked
        return picked

    def pick(self, entries: Sequence[Entry]) -> None:
        """Unpack only these members, in one pass."""
        if not self.lacks_copy(self.about):
            return
        wanted = {entry.offset: entry for entry in entries if _size(self._picked(entry)) != entry.length}
        if not wanted:
            return
        self.file.check()
        try:
            with self._explained(), self._scan({}, None) as file:
                for offset, entry in sorted(wanted.items()):
                    file.seek(offset)
                    self._write(self._picked(entry), file, entry.length)
        except Damaged as error:
            raise OSError(f"cannot be unpacked ({error})") from None

    def _write(self, path: Path, file: IO[bytes], length: int) -> None:
        with replacing(path) as scratch, scratch.open("wb") as target:
            for start in range(0, length, BLOCK):
                with self._explained():  # or a read error would be reported as a failure to write the cache
                    block = file.read(min(BLOCK, length - start))
                target.write(block)

    @property
    def _copy(self) -> Path:
        return self.home / f"{self.content}.unpacked"

    def _picked(self, entry: Entry) -> Path:
        return self.home / f"{self.content}.picked" / str(entry.offset)

    @contextlib.contextmanager
    def _scan(self, about: About, copy: Callable[[], IO[bytes]] | None) -> Iterator[IO[bytes]]:
        """Open the container for `Format.members`, unpacking it on the fly if necessary."""
        with self.unzip() if self.unzip else self.file.open(None if self.file.is_remote else _SCAN_BUFFER) as file:
            blocks = self.format.unpacked(file, self.label, self.key)
            file.seek(0)
            if blocks is None and self.unzip is None:
                yield file
            else:
                blocks = iter(lambda: file.read(BLOCK), b"") if blocks is None else blocks
                yield io.BufferedReader(_Forward(self._noted(blocks, about, copy and copy())), _SCAN_BUFFER)

    def _noted(self, blocks: Iterator[bytes], about: About, copy: IO[bytes] | None) -> Iterator[bytes]:
        about["unpacked"] = about["version"] = 0
        for block in blocks:
            about["unpacked"] += len(block)
            about["version"] = zlib.crc32(block, about["version"])
            if copy:
                with writing(self._copy):
                    copy.write(block)
            yield block

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise UsageError(f"Cannot read {self.label}: {error.strerror}.") from None
        except _FAULTS as error:
            if getattr(error, "errno", None):  # a fault of the machine and not of the file
                raise Failure(f"Reading {self.label} failed: {error}. Run the command again.") from None
            raise Damaged(error) from None

    def _path_of(self, inside: str) -> str:
        head, slash, tail = inside.lstrip("/").rpartition("/")
        inside = head + slash + (tail if tail.startswith(".") or not tail else self.prefix + tail)
        return f"{self.folder.rstrip('/')}/{inside}" if self.folder else inside


def _tidied(path: str) -> str | None:
    """The normalised path, or None for a folder, a hidden file or a file manager's clutter."""
    path = unicodedata.normalize("NFC", path).replace("\\", "/")
    # Dropping .. keeps whatever is written under such a name inside its output folder.
    parts = [part for part in path.split("/") if part not in ("", ".", "..")]
    return None if path.endswith("/") or any(map(places.is_clutter, parts)) else "/".join(parts)


def _size(path: Path) -> int | None:
    try:
        return os.path.getsize(path)
    except OSError:
        return None


class _Forward(io.RawIOBase):
    """A file object over an iterator of blocks. It can only seek forward."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block, self._start, self._position = blocks, memoryview(b""), 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position)[whence]
        assert self._position >= self._start
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while self._position >= self._start + len(self._block):
            if (block := next(self._blocks, None)) is None:
                return 0
            self._start, self._block = self._start + len(self._block), memoryview(block)
        data = self._block[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
