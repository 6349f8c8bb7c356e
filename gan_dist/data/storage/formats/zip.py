"""Zip files. Their directory is read once, and a member then takes one read."""

import contextlib
import hashlib
import re
import struct
import zipfile
from collections.abc import Iterator
from typing import IO

from gan_dist.data.storage.formats.base import Damaged, Format
from gan_dist.data.storage.listing import About, Entry

_LOCAL_HEADER = struct.Struct("<4s2xHH16xHH")
"""Magic, flags, method, and the lengths of the name and the extra field."""
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class Zip(Format):
    name = "zip"
    suffix = re.compile(r"\.zip$", re.IGNORECASE)

    def recognises(self, file: IO[bytes]) -> bool:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")

    def members(self, file: IO[bytes], label: str, key: str | None, about: About) -> Iterator[Entry]:
        try:
            archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise Damaged(error) from None
        members, digest = sorted(archive.infolist(), key=lambda member: member.header_offset), hashlib.sha256()
        ends = [*(member.header_offset for member in members[1:]), archive.start_dir]
        for member, end in zip(members, ends, strict=False):
            name = member.filename
            if not member.flag_bits & _UTF8_NAME:  # a Mac writes UTF-8 without saying so
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode("utf-8")
            digest.update(ascii((name, member.file_size, member.CRC)).encode())
            length = min(end - member.header_offset, _LOCAL_HEADER.size + 2**17 + member.compress_size)
            yield Entry(name, offset=member.header_offset, length=length, size=member.file_size, stamp=member.CRC)
        about["version"] = digest.hexdigest()

    def open(self, span: IO[bytes], entry: Entry, about: About) -> IO[bytes]:
        member = zipfile.ZipInfo(entry.name)
        member.compress_type, start = read_header(span)
        member.compress_size, member.file_size, member.CRC = entry.length - start, entry.size, entry.stamp
        span.seek(start)
        try:
            return zipfile.ZipExtFile(span, "r", member)  # type: ignore[return-value]
        except (NotImplementedError, RuntimeError) as error:
            raise OSError(f"cannot be unpacked ({error})") from None


def read_header(span: IO[bytes]) -> tuple[int, int]:
    """A member's compression method, and the offset of its data from the start of its header."""
    magic, flags, method, name, extra = _LOCAL_HEADER.unpack(span.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
    if magic != b"PK\x03\x04":
        raise OSError("cannot be unpacked (its header is damaged)")
    if flags & _ENCRYPTED:
        raise OSError("cannot be unpacked (it is encrypted)")
    return method, _LOCAL_HEADER.size + name + extra
