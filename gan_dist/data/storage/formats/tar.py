"""Tar files, WebDataset's among them.

Headers are parsed here, as `tarfile` is ten times slower and mistakes a damaged header for the end of the archive.
"""

import contextlib
import io
import json
import posixpath
import re
import tarfile
import zlib
from array import array
from collections.abc import Iterator
from typing import IO

from gan_dist.data.images import decode
from gan_dist.data.storage.formats.base import BLOCK, Damaged, Format, decompressed
from gan_dist.data.storage.listing import About, Entry

_HEADER, _RECORD, _LARGEST_RECORD = 512, 10240, 2**20
_FILES, _LINK, _SYMLINK, _GNU_SPARSE, _WITHOUT_DATA = b"0\x007", b"1", b"2", b"S", b"123456"
_LONG = {b"L": b"path", b"K": b"linkpath"}
_SPARSE = 1
"""The `stamp` of a sparse member. Its span starts at its headers, so that `tarfile` can fill its holes."""
_DANGLING, _MOST_HOPS = 2, 8
"""The `stamp` of a symbolic link whose file the tar lacks."""
_LONGEST_LABEL, _LONGEST_HEADER = 256, 2**26


class Tar(Format):
    name = "tar"
    suffix = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz)$", re.IGNORECASE)

    def unpacked(self, file: IO[bytes], label: str, key: str | None) -> Iterator[bytes] | None:
        return None if _is_header(file.read(_HEADER)) else decompressed(file)

    def members(self, file: IO[bytes], label: str, key: str | None, about: About) -> Iterator[Entry]:
        targets, symlinks = _Targets(), dict[bytes, tuple[bytes, bytes]]()
        for kind, name, link, entry in _headers(file):
            if kind == _SYMLINK:
                symlinks[_normal(name)] = name, _normal(posixpath.join(posixpath.dirname(name), link))
                continue
            if kind == _LINK:
                if not (target := targets.find(link)):
                    raise Damaged(f"{name.decode(errors='replace')} is a link to a file that it lacks")
                entry = target
            elif not entry.stamp:
                head = file.read(min(entry.size, decode.HEAD))
                is_label = name.endswith(b".cls") and entry.size <= _LONGEST_LABEL
                text = json.dumps(head.decode("utf-8-sig", "replace").strip()) if is_label else ""
                entry = Entry("", "", text, -1, entry.offset, entry.size, entry.size, 0, decode.hint_of(head))
            targets.add(name, entry)
            yield _named(name, entry)
        for name, link in symlinks.values():
            for _ in range(_MOST_HOPS):
                link = symlinks.get(link, (name, link))[1]
            entry = _named(name, targets.find(link) or Entry("", stamp=_DANGLING))
            if entry.stamp != _DANGLING or decode.named_like_image(entry.name):
                about["links"] = True
                yield entry
            else:
                about["remark"] = (
                    f"{label} has links such as {entry.name} that lead to no file in it. Pack with tar -h."
                )

    def open(self, span: IO[bytes], entry: Entry, about: About) -> IO[bytes]:
        if self.is_verbatim(entry):
            return span
        if entry.stamp == _DANGLING:
            raise OSError("it is a link to a file outside the tar. Pack with tar -h")
        with contextlib.suppress(tarfile.TarError), tarfile.open(fileobj=span, mode="r:") as archive:
            if (member := archive.next()) and (content := archive.extractfile(member)):
                return io.BytesIO(content.read())
        raise OSError("its holes cannot be filled")

    def is_verbatim(self, entry: Entry) -> bool:
        return not entry.stamp


def _named(name: bytes, entry: Entry) -> Entry:
    return Entry(name.decode(errors="backslashreplace").replace("\\x", "%"), *entry[1:])


def _normal(name: bytes) -> bytes:
    return posixpath.normpath(name) if b"./" in name or b"//" in name else name


def _headers(file: IO[bytes]) -> Iterator[tuple[bytes, bytes, bytes, Entry]]:
    """The type, name, link target and location of each file and link. At each yield, `file` is at the member's data."""
    start = position = 0
    extended: dict[bytes, bytes] = {}
    while True:
        file.seek(position)
        if not _is_header(header := file.read(_HEADER)):
            _check_end(file, header, position, expects_more=start != position)
            return
        kind, position = header[156:157], position + _HEADER
        try:
            size = _number(header[124:136])
            if kind in b"xXgLK":
                data = file.read(min(size, _LONGEST_HEADER))
                extended |= {_LONG[kind]: _text(data)} if kind in _LONG else {} if kind == b"g" else _pax(data)
                position += size + -size % _HEADER
                start = position if kind == b"g" else start
                continue
            size = 0 if kind in _WITHOUT_DATA else int(extended.get(b"size", size))
            whole = extended.get(b"GNU.sparse.realsize") or extended.get(b"GNU.sparse.size")
            whole_size = _number(header[483:495]) if kind == _GNU_SPARSE else int(whole) if whole else None
            if size < 0:
                raise ValueError
        except ValueError:
            raise Damaged(f"the header before byte {position:,} is damaged") from None
        has_more = kind == _GNU_SPARSE and header[482]
        while has_more:
            has_more, position = any(file.read(_HEADER)[504:505]), position + _HEADER
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or _name(header)
        end = position + size + -size % _HEADER
        if whole_size is not None:
            yield kind, name, b"", Entry("", offset=start, length=end - start, size=whole_size, stamp=_SPARSE)
        elif kind in (_LINK, _SYMLINK):
            yield kind, name, extended.get(b"linkpath") or _text(header[157:257]), Entry("")
        elif kind in _FILES and not name.endswith(b"/"):
            yield kind, name, b"", Entry("", "", "", -1, position, size, size)
        start = position = end
        extended = {}


def _is_header(block: bytes) -> bool:
    try:
        stated = int(block[148:156].strip(b" \0"), 8)
    except ValueError:
        return False
    # The low half of Adler-32 is one more than the sum of the bytes, modulo 65521.
    total = (zlib.adler32(block) & 0xFFFF) - 1 - sum(block[148:156]) + 8 * ord(" ")
    return len(block) == _HEADER and ((total - stated) % 65521 == 0 or stated in tarfile.calc_chksums(block))  # type: ignore[attr-defined]


def _check_end(file: IO[bytes], block: bytes, position: int, expects_more: bool) -> None:
    """A tar ends with zeros up to the end of a record. More zeros than that mean an unfinished download."""
    if len(block) < _HEADER:
        raise Damaged("it is cut short")
    if any(block) or expects_more:
        raise Damaged(f"the header at byte {position:,} is damaged")
    zeros = _HEADER
    for block in iter(lambda: file.read(BLOCK), b""):
        if block.strip(b"\0"):
            raise Damaged(f"it goes on after zeros at byte {position:,}: it is damaged, or is several tars joined")
        zeros += len(block)
    size = position + zeros
    if zeros > 2 * _HEADER + max(_RECORD, min(_LARGEST_RECORD, size & -size)):
        raise Damaged(f"its last {zeros:,} bytes are zeros")


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(_text(field).strip() or b"0", 8)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    has_prefix = header[345] and header[257:263] == b"ustar\0"
    return _text(header[345:500]) + b"/" + _text(header[:100]) if has_prefix else _text(header[:100])


def _pax(data: bytes) -> dict[bytes, bytes]:
    """Parse a pax extended header, in which each line starts with its own length."""
    found, position = {}, 0
    while position < len(data) and data[position]:
        space = data.index(b" ", position)
        end = position + int(data[position:space])
        if not space < end <= len(data):
            raise ValueError
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        found[key], position = _text(value), end
    return found


class _Targets:
    """The members seen so far, which a link may point to. Until one does, they take only a few bytes each."""

    def __init__(self) -> None:
        self._numbers, self._labels = array("q"), dict[str, int]()
        self._rows, self._known = dict[int, int](), 0

    def add(self, name: bytes, entry: Entry) -> None:
        label = self._labels.setdefault(entry.label, len(self._labels))
        self._numbers.extend((hash(_normal(name)), label, *entry[4:]))

    def find(self, name: bytes) -> Entry | None:
        self._rows |= {self._numbers[at]: at for at in range(self._known, len(self._numbers), 7)}
        self._known = len(self._numbers)
        if (at := self._rows.get(hash(_normal(name)))) is None:
            return None
        label = next(text for text, number in self._labels.items() if number == self._numbers[at + 1])
        return Entry("", "", label, -1, *self._numbers[at + 2 : at + 7])
