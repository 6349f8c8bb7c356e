"""The interface of a container format: list the members, and give the bytes of one member."""

import abc
import bz2
import gzip
import lzma
import re
from collections.abc import Iterator
from typing import IO, Any

from gan_dist.data.storage.listing import About, Entry

BLOCK = 2**20
UNKNOWN_LABEL = "[]"
"""The label of a damaged record. It is not a class, and it does not count as a missing label."""
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}


class Damaged(Exception):
    """A container is cut short, or is not what its format says."""


class Format(abc.ABC):
    name: str
    suffix: re.Pattern[str]
    """Matches the names of files in this format."""
    has_paths = True
    """Whether members have names of their own. If not, they are numbered, and files are always shards of one set."""

    def recognises(self, file: IO[bytes]) -> bool:
        """Detect the format from a file's content. For formats whose files often have no suffix."""
        return False

    def unpacked(self, file: IO[bytes], label: str, key: str | None) -> Iterator[bytes] | None:
        """If the file cannot be read by offset, the blocks of a copy that can. `members` and `open` get that copy."""
        return None

    @abc.abstractmethod
    def members(self, file: IO[bytes], label: str, key: str | None, about: About) -> Iterator[Entry]:
        """Yield each member's location. Raises `Damaged`. A file that came from `unpacked` can only seek forward.

        `key` is --array-key. Notes written to `about` are passed to `open`. Other code reads these keys too: `classes`,
        a name for each label; `from`, where the labels are; `remark`, a warning; and `version`, a hash of the content.
        """

    def open(self, span: IO[bytes], entry: Entry, about: About) -> IO[bytes]:
        """A member's content, from the `entry.length` bytes at its offset. Raises `OSError` if it is damaged."""
        return span

    def is_verbatim(self, entry: Entry) -> bool:
        """Whether `open` gives the span as it is."""
        return False


def decompressed(file: IO[bytes]) -> Iterator[bytes] | None:
    """The decompressed blocks of a gzip, bzip2 or xz file, or else None. The checksum is verified at the end."""
    file.seek(0)
    head = file.read(6)
    file.seek(0)
    for magic, opener in _OPENERS.items():
        if head.startswith(magic):
            stream = opener(file)
            return iter(lambda: stream.read1(BLOCK), b"")  # noqa: B023
    return None
