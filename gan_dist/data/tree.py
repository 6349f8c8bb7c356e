"""The files of a folder, a zip or a single path, in one order and under one spelling."""

import contextlib
import io
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

from gan_dist.errors import UsageError

_CLUTTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "icon\r"}
_UTF8_NAME = 0x800
MOST_BYTES = 2**29
"""Of one picture's file, which is read whole."""


class Entry(NamedTuple):
    name: str
    """The relative path, with forward slashes."""
    stored: str
    """The same as the folder or the archive spells it."""
    stamp: int
    """Changes when the content does."""
    size: int = 0


class Tree:
    """Files in order of relative path, without hidden ones and what file managers leave behind."""

    def __init__(self, path: Path, inside: str = "") -> None:
        """`inside` narrows a zip to one of its folders."""
        self.path, self._zip = path, None
        self.label = str(path / inside)
        try:
            if path.is_dir():
                entries = list(_walk(str(path), "", frozenset()))
            elif is_zip(path):
                self._zip = zipfile.ZipFile(path)
                entries = list(_members(self._zip, inside))
            else:
                entries = [Entry(path.name, "", _stamp(path.stat()), path.stat().st_size)]
        except zipfile.BadZipFile:
            raise UsageError(f"{path} is not a whole zip file. Download or pack it again.") from None
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
        self.entries = sorted(entries)

    def open(self, entry: Entry) -> BinaryIO:
        """For a picture."""
        if self._zip is None:
            return (self.path / entry.stored).open("rb")
        check_size(entry)
        try:
            with self._zip.open(entry.stored) as member:
                return io.BytesIO(member.read(entry.size + 1))
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:  # damaged, encrypted or exotic
            raise OSError(f"cannot be unpacked ({error})") from None

    def stream(self, entry: Entry) -> IO[bytes]:
        """For a file of any size."""
        try:
            return self._zip.open(entry.stored) if self._zip else self.open(entry)
        except (OSError, zipfile.BadZipFile, RuntimeError) as error:
            raise UsageError(f"Cannot read {self.describe(entry)}: {error}.") from None

    def describe(self, entry: Entry) -> str:
        return os.path.join(self.label, entry.name) if entry.stored else self.label


def check_size(entry: Entry) -> None:
    if entry.size > MOST_BYTES:
        raise OSError(f"it has {entry.size / 2**20:,.0f} MiB, and a picture may have {MOST_BYTES // 2**20}")


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06") or path.suffix.lower() == ".zip"


def file_stamp(path: Path) -> int:
    return _stamp(path.stat())


def _stamp(stat: os.stat_result) -> int:
    return hash((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def _is_clutter(part: str) -> bool:
    return part.startswith(".") or part.lower() in _CLUTTER


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[Entry]:
    real = os.path.realpath(folder)
    if real in above:  # a link that leads back up
        return
    with os.scandir(folder) as children:
        for child in children:
            if _is_clutter(child.name):
                continue
            stored = prefix + child.name
            if child.is_dir():
                yield from _walk(child.path, stored + "/", above | {real})
            elif child.is_file():
                yield Entry(unicodedata.normalize("NFC", stored), stored, _stamp(child.stat()), child.stat().st_size)
            elif child.is_symlink() and not os.path.exists(child.path):  # listed, so that it is named as unreadable
                yield Entry(unicodedata.normalize("NFC", stored), stored, 0)


def _members(archive: zipfile.ZipFile, inside: str) -> Iterator[Entry]:
    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & _UTF8_NAME:  # a Mac writes UTF-8 without saying so
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode("utf-8")
        name = unicodedata.normalize("NFC", name).replace("\\", "/")
        # Dropping .. keeps whatever is written under such a name inside its output folder.
        parts = [part for part in name.split("/") if part not in ("", ".", "..")]
        path = "/".join(parts)
        if parts and not name.endswith("/") and not any(map(_is_clutter, parts)) and path.startswith(inside):
            yield Entry(
                path.removeprefix(inside), member.filename, hash((member.file_size, member.CRC)), member.file_size
            )
