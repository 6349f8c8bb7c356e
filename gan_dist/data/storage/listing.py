"""A listing of millions of files, sorted by name, at a few bytes each: compressed blocks that can be read singly."""

import heapq
import io
import itertools
import json
import mmap
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from gan_dist.cache import Cache, key_of
from gan_dist.files import replacing

_BLOCK, _RUN = 64, 50_000
_TEXTS = 3
_TRAILER = struct.Struct("<QQI")
"""The count of entries, the length of the JSON before it, and the CRC of all that precedes."""
About = dict[str, Any]


class Entry(NamedTuple):
    name: str
    """The relative path, with forward slashes."""
    stored: str = ""
    """The path as the folder or the archive spells it, if that differs from `name`."""
    label: str = ""
    """The class that a record gives its image, or the text of a .cls file, as JSON."""
    shard: int = -1
    """The number of the container that holds it. A file of its own has -1."""
    offset: int = 0
    length: int = 0
    """How many bytes it occupies in the container."""
    size: int = 0
    stamp: int = 0
    """A file's stamp changes when its content does. A container member's is set by the format, such as a zip's CRC."""
    hint: int = 0
    """A `decode.Hint`, if its first bytes were seen."""


_NUMBERS = Entry._fields[_TEXTS:]


class Listing:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        """Raises `ValueError` if it is damaged."""
        end = len(data) - _TRAILER.size
        if end < 0 or zlib.crc32(memoryview(data)[:-4]) != _TRAILER.unpack_from(data, end)[2]:
            raise ValueError("the listing is damaged")
        self._data, (self._count, length, _) = data, _TRAILER.unpack_from(data, end)
        self.about: About = json.loads(data[end - length : end])
        bounds = -(-self._count // _BLOCK) + 1
        self._bounds = np.frombuffer(data, "<i8", bounds, end - length - 8 * bounds)

    @classmethod
    def of(cls, entries: Iterable[Entry], about: About | None = None) -> "Listing":
        """Build a listing in memory, with the entries in the order given."""
        write(file := io.BytesIO(), entries, about or {})
        return cls(file.getvalue())

    @classmethod
    def load(cls, path: Path, mapped: bool = True) -> "Listing | None":
        """None if the file is absent or damaged. A memory-mapped listing keeps a file descriptor open."""
        try:
            with path.open("rb") as file:
                return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else file.read())
        except (OSError, ValueError):
            return None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Entry:
        block, place = divmod(int(row), _BLOCK)
        count, planes, texts = self._block(block)
        numbers = struct.unpack(f"<{len(_NUMBERS)}q", planes[place::count])
        return Entry._make([*_split(texts)[place::count], *numbers])

    def __iter__(self) -> Iterator[Entry]:
        return itertools.chain.from_iterable(map(self._entries, range(len(self._bounds) - 1)))

    def in_shard(self, number: int) -> Iterator[Entry]:
        """The entries, with their `shard` set to `number`."""
        for block in range(len(self._bounds) - 1):
            yield from self._entries(block, number)

    def names(self) -> Iterator[str]:
        for count, _, texts in map(self._block, range(len(self._bounds) - 1)):
            yield from _split(texts, count)[:count]

    def column(self, field: str, dtype: type = np.int64) -> np.ndarray:
        values: np.ndarray = np.empty(len(self), dtype)
        at = _NUMBERS.index(field)
        for block, start in enumerate(range(0, len(self), _BLOCK)):
            values[start : start + _BLOCK] = _numbers(*self._block(block)[:2])[:, at]
        return values

    def at(self, rows: np.ndarray) -> Iterator[Entry]:
        """The entries in these rows. Fastest if the rows are in ascending order."""
        block, entries = -1, list[Entry]()
        for start in range(0, len(rows), _RUN):
            for row in rows[start : start + _RUN].tolist():
                if row // _BLOCK != block:
                    entries = self._entries(block := row // _BLOCK)
                yield entries[row % _BLOCK]

    def _entries(self, block: int, shard: int | None = None) -> list[Entry]:
        count, planes, joined = self._block(block)
        texts = _split(joined)
        columns = [texts[start : start + count] for start in range(0, len(texts), count)]
        numbers = _numbers(count, planes).T.tolist()
        if shard is not None:
            numbers[_NUMBERS.index("shard")] = [shard] * count
        return list(map(Entry._make, zip(*columns, *numbers, strict=True)))

    def _block(self, block: int) -> tuple[int, bytes, bytes]:
        count = min(_BLOCK, self._count - block * _BLOCK)
        data = zlib.decompress(self._data[self._bounds[block] : self._bounds[block + 1]])
        return count, data[: 8 * len(_NUMBERS) * count], data[8 * len(_NUMBERS) * count :]


def write(file: IO[bytes], entries: Iterable[Entry], about: About) -> None:
    """`about` is serialised after the last entry, so iterating over `entries` may still fill it."""
    bounds, count, crc = [0], 0, 0
    for block in _batches(entries, _BLOCK):
        columns = list(zip(*block, strict=True))
        # Store the numbers as byte planes, since their high bytes compress well together.
        planes = np.array(columns[_TEXTS:], "<i8").T.copy().view(np.uint8).T.tobytes()
        texts = "\0".join(itertools.chain(*columns[:_TEXTS])).encode(errors="surrogatepass")
        file.write(data := zlib.compress(planes + texts, 3))
        bounds.append(bounds[-1] + len(data))
        count, crc = count + len(block), zlib.crc32(data, crc)
    text = json.dumps(about).encode()
    tail = np.array(bounds, "<i8").tobytes() + text + _TRAILER.pack(count, len(text), 0)[:-4]
    file.write(tail + zlib.crc32(tail, crc).to_bytes(4, "little"))


def save(path: Path, entries: Iterable[Entry], about: About) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        write(file, entries, about)


def cached(cache: Cache, key: object, work: Callable[[], tuple[Iterable[Entry], About]]) -> Listing:
    return cache.kept(key, Listing.load, lambda path: save(path, *work())) if cache.folder else Listing.of(*work())


def existing(cache: Cache) -> Listing | None:
    """The cached listing of a whole tree, whose key is ()."""
    return Listing.load(cache.folder / key_of(())) if cache.folder else None


def runs(entries: Iterable[Entry]) -> list[Listing]:
    """The sorted runs of a merge sort, so that the entries are never all in memory as objects."""
    return [Listing.of(sorted(batch, key=_order)) for batch in _batches(entries, _RUN)]


def merged(sorted_runs: Iterable[Iterable[Entry]]) -> Iterator[Entry]:
    return heapq.merge(*sorted_runs, key=_order)


def in_order(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Sort by name. Entries with the same name stay in the order given."""
    batches = _batches(entries, _RUN)
    if len(first := next(batches, [])) < _RUN:
        return iter(sorted(first, key=_order))
    return merged(runs(itertools.chain(first, itertools.chain.from_iterable(batches))))


def _order(entry: Entry) -> tuple[str, str]:
    return entry.name, entry.stored or entry.name


def _batches(entries: Iterable[Entry], size: int) -> Iterator[list[Entry]]:
    rest = iter(entries)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def _numbers(count: int, planes: bytes) -> np.ndarray:
    return np.frombuffer(planes, np.uint8).reshape(-1, count).T.copy().view("<i8")


def _split(texts: bytes, most: int = -1) -> list[str]:
    return texts.decode(errors="surrogatepass").split("\0", most)
