"""A sorted listing of files with normalised names, whether they are in a folder, in a bucket or in containers."""

import dataclasses
import hashlib
import io
import lzma
import os
import posixpath
import time
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, BinaryIO, TypeVar

from gan_dist import remote, urls
from gan_dist.cache import Cache, key_of, share
from gan_dist.data.storage import listing, places, ranges
from gan_dist.data.storage.listing import Entry, Listing
from gan_dist.data.storage.ranges import File
from gan_dist.data.storage.shard import Shard
from gan_dist.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")
MOST_BYTES = 2**29
"""The largest size of one image's file, which is read into memory whole."""
MANY = 20_000
"""For a tree with at least this many files, the listing and what is computed from it are cached."""


@dataclass(frozen=True)
class Tree:
    """Files in order of relative path, except hidden files and file managers' clutter."""

    label: str
    root: str
    """The folder that the paths of its files, or of its containers, are relative to."""
    entries: Listing
    version: str
    """Changes when any file does."""
    cache: Cache
    shards: Sequence[Shard] = ()
    is_one_file: bool = False
    holder: "Tree | None" = None
    """For a tree of containers' members, the tree that holds the containers themselves."""
    remarks: Sequence[str] = ()
    """Warnings about its containers."""
    gaps: Sequence[tuple[str, list[int]]] = ()
    """For each numbered set of containers that lacks some: a message, and the numbers of those that are there."""
    left_out: Collection[str] = ()
    """The names that `without` has removed."""
    view: tuple[str, ...] = ()
    """The `derived` steps that made this tree from the tree that owns the cache."""
    listed_ns: int = dataclasses.field(default_factory=time.time_ns)

    @property
    def is_remote(self) -> bool:
        return urls.is_url(self.root)

    def read(self, entry: Entry) -> bytes:
        """The bytes of an image file. Raises `OSError` if it cannot be read."""
        check_size(entry)
        if entry.shard < 0:
            return self.file_of(entry).read()
        shard = self.shards[entry.shard]
        span = shard.span(entry).read()
        if shard.format.is_verbatim(entry):
            return span
        try:
            with shard.format.open(io.BytesIO(span), entry, shard.about) as member:
                return member.read()
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError) as error:
            raise OSError(f"cannot be unpacked ({error})") from None

    def open(self, entry: Entry) -> BinaryIO:
        """Like `read`, but as a file object, for an image of which only a part may be needed."""
        is_on_disk = entry.shard < 0 and not self.is_remote
        return self.file_of(entry).open_local() if is_on_disk else io.BytesIO(self.read(entry))

    def stream(self, entry: Entry, buffer: int | None = None) -> IO[bytes]:
        """Open a file of any size, without reading it into memory."""
        try:
            if entry.shard < 0:
                return self.file_of(entry).open(buffer) if self.is_remote else self.open(entry)
            shard = self.shards[entry.shard]
            return shard.format.open(shard.span(entry).open(buffer), entry, shard.about)
        except OSError as error:
            raise UsageError(f"Cannot read {self.describe(entry)}: {error}.") from None

    def file_of(self, entry: Entry) -> File:
        """The entry's own file, or the container that holds it."""
        if entry.shard >= 0:
            return self.shards[entry.shard].file
        return File(f"{self.root.rstrip('/')}/{entry.stored or entry.name}", entry.stamp, entry.size, 0, self.listed_ns)

    def in_place(self, entry: Entry) -> File | None:
        """The byte range of the entry's content, or None if that cannot be read by offset."""
        if entry.shard < 0:
            return self.file_of(entry)
        shard = self.shards[entry.shard]
        return shard.span(entry) if shard.format.is_verbatim(entry) else None

    def stamp_of(self, entry: Entry) -> int:
        """A number that changes when the entry's content does."""
        return entry.stamp if entry.shard < 0 else zlib.crc32(f"{self.version} {entry.name}".encode(errors="replace"))

    def expect(self, entries: Iterable[Entry]) -> None:
        """Announce the entries that will be opened, so that a shard without an unpacked copy is scanned only once."""
        if any(shard.lacks_copy(shard.about) for shard in self.shards):
            by_shard = defaultdict(list)
            for entry in entries:
                by_shard[entry.shard].append(entry)
            jobs = [(self.shards[number], own) for number, own in by_shard.items()]
            names = [shard.content for shard, _ in jobs]
            share("unpacking", self.shards[0].home, names, lambda job: jobs[job][0].pick(jobs[job][1]))

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return remote.in_flight(function, items, self.is_remote)

    def describe(self, entry: Entry) -> str:
        return self.label if self.is_one_file else os.path.join(self.label, entry.name)

    def derived(self, view: str, label: str, rename: Callable[[str], str | None]) -> "Tree":
        """A tree of the files that `rename` gives a name, under that name. `view` identifies `rename` in the cache."""

        def renamed() -> Iterator[Entry]:
            for entry in self.entries:
                if (name := rename(entry.name)) is not None:
                    yield Entry(name, entry.stored or entry.name if entry.shard < 0 else entry.stored, *entry[2:])

        views = (*self.view, view)
        entries = listing.cached(self.cache, views, lambda: (listing.in_order(renamed()), self.entries.about))
        return dataclasses.replace(self, label=label, entries=entries, view=views)

    def without(self, other: "Tree", label: str) -> "Tree":
        """This tree, less the files that `other` has too, unless that is all of them."""
        ours, theirs = (f"{places.real(tree.root)}/" for tree in (self, other))
        paths = (theirs + name for name in other.entries.names())
        names = {path[len(ours) :] for path in paths if path.startswith(ours)}
        if not 0 < sum(name in names for name in self.entries.names()) < len(self.entries):
            return self
        view = key_of(theirs, other.version)
        rest = self.derived(view, label, lambda name: None if name in names else name)
        return dataclasses.replace(rest, version=key_of(self.version, view), left_out=names)


def check_size(entry: Entry) -> None:
    if entry.size > MOST_BYTES:
        raise OSError(f"it has {entry.size / 2**20:,.0f} MiB, and an image may have {MOST_BYTES // 2**20}")


def of_files(location: str, version: str | None = None) -> Tree:
    """The files of a folder, a pattern or a single path. Given the `version` of a cached listing, no walk is needed."""
    is_pattern = places.is_pattern(location)
    if not is_pattern and (file := ranges.find(location)):
        root, name = posixpath.split(location)
        entry = places.entry_of(name, file.size, file.stamp)
        return Tree(location, root, Listing.of([entry]), ascii(entry), Cache(), is_one_file=True)
    root = places.root_of(location) if is_pattern else location
    if version and (kept := listing.existing(cache := Cache.of(("files", location), version))) is not None:
        return Tree(location, root, kept, version, cache)
    total = 0

    def summed(entries: Iterable[Entry]) -> Iterator[Entry]:
        nonlocal total
        for entry in entries:
            text = f"{entry.name}\0{entry.stamp}".encode(errors="surrogateescape")
            total += int.from_bytes(hashlib.blake2b(text, digest_size=16).digest())  # a sum ignores the order
            yield entry

    runs = listing.runs(summed(places.matches(location) if is_pattern else places.walk(location)))
    is_kept = sum(map(len, runs)) >= MANY or (urls.is_url(location) and runs)
    cache = Cache.of(("files", location), hex(total)) if is_kept else Cache()
    return Tree(location, root, listing.cached(cache, (), lambda: (listing.merged(runs), {})), hex(total), cache)
