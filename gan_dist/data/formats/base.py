"""What a format of container has to do: list its members, and give one's bytes."""

import abc
import bz2
import gzip
import lzma
import re
from collections.abc import Iterator
from typing import IO, Any

from gan_dist.data.index.listing import About, Entry

BLOCK = 2**20
UNKNOWN_LABEL = "[]"
"""Of a damaged record. It is no class, and no reason to doubt the others' labels."""
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}


class Damaged(Exception):
    """A container is cut short, or is not what its format says."""


class Format(abc.ABC):
    name: str
    suffix: re.Pattern[str]
    """What marks a file's name."""
    has_paths = True
    """Whether members have names of their own. If not, they are numbered, and files are always shards of one set."""

    def recognises(self, file: IO[bytes]) -> bool:
        """For a format whose files often have no suffix."""
        return False

    def unpacked(self, file: IO[bytes], label: str, key: str | None) -> Iterator[bytes] | None:
        """For a file that cannot be read by offset: in blocks, one that can. `members` and `open` then get that."""
        return None

    @abc.abstractmethod
    def members(self, file: IO[bytes], label: str, key: str | None, about: About) -> Iterator[Entry]:
        """Where each one's bytes are. Raises `Damaged`. If `unpacked` gave the file, it may only seek forward.

        `key` is --array-key. `about` is for notes, which `open` gets. These are read by others too: `classes`, a name
        for each label; `from`, where the labels are; `remark`, a warning; and `version`, a hash of the content.
        """

    def open(self, span: IO[bytes], entry: Entry, about: About) -> IO[bytes]:
        """A member's content, from the `entry.length` bytes at its offset. Raises `OSError` if it is damaged."""
        return span

    def is_verbatim(self, entry: Entry) -> bool:
        """Whether `open` gives the span as it is."""
        return False


def decompressed(file: IO[bytes]) -> Iterator[bytes] | None:
    """None unless it is gzip, bzip2 or xz. Their checksums are compared at the end."""
    file.seek(0)
    head = file.read(6)
    file.seek(0)
    for magic, opener in _OPENERS.items():
        if head.startswith(magic):
            stream = opener(file)
            return iter(lambda: stream.read1(BLOCK), b"")  # noqa: B023
    return None
