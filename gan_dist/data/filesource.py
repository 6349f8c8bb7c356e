"""The files of a tree, as numbered pictures."""

import contextlib
import errno
import functools
import hashlib
import io
import posixpath
import statistics
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from gan_dist.data import arrays, classes, decode, deep, splits
from gan_dist.data.decode import Picture
from gan_dist.data.sources import Source
from gan_dist.data.tree import MOST_BYTES, Entry, Tree, check_size
from gan_dist.errors import Failure
from gan_dist.settings.reading import ReadingSettings

_PROBES = 64
_NEVER_DEEP = (".jpg", ".jpeg", ".webp", ".gif", ".bmp")
_OVERVIEWS = ("grid.png", "interpolation.gif", "mixing.png")


class _Item(NamedTuple):
    entry: Entry
    page: int | None = None
    """None for an ordinary picture."""
    is_deep: bool = False


class FileSource(Source):
    def __init__(
        self, tree: Tree, settings: ReadingSettings, wanted: splits.Wanted | None = None, more: tuple[str, ...] = ()
    ) -> None:
        """Without `wanted`, every picture is taken, whatever its folder. `more` are further suffixes of pictures."""
        super().__init__(settings)
        self.tree, self.label = tree, tree.label
        self._is_first_reader = settings.reader == 1
        self._more = more if self._is_first_reader else (*more, ".dcm", ".dicom")
        self._entries, self._notes = tree.entries, list[str]()
        self._split_depth: int | None = None
        self._classes = classes.Classes()
        self._reading_pages = threading.Lock()
        self._open: tuple[Entry, BinaryIO, list[deep.Page]] | None = None
        if wanted is not None and not self._is_first_reader:
            self._narrow(wanted)

    def _narrow(self, wanted: splits.Wanted) -> None:
        drawn = {posixpath.dirname(e.name) for e in self._entries if posixpath.basename(e.name).startswith("seed-")}
        if overviews := {posixpath.join(folder, name) for folder in drawn for name in _OVERVIEWS}:
            self._entries = [entry for entry in self._entries if entry.name not in overviews]
            self._notes += ["not the grid and the animation of `generate`"] * (self._entries != self.tree.entries)
        level = splits.level_of([entry.name for entry in self._named or self._entries])
        taken = wanted.among(level[1] if level else [], self.label) if level or wanted.name else []
        if level and len(level[1]) > 1:
            depth = self._split_depth = level[0]
            self._entries = [e for e in self._entries if set(e.name.split("/")[:-1][depth : depth + 1]) & set(taken)]
            self._notes += splits.note(taken, level[1])
        self.label += f" ({', '.join(sorted(taken))})" * (self._split_depth is not None)

    @property
    def _named(self) -> list[Entry]:
        return [entry for entry in self._entries if self._is_named(entry)]

    def _is_named(self, entry: Entry) -> bool:
        return decode.named_like_image(entry.name) or entry.name.lower().endswith(self._more)

    def version(self) -> str:
        digest = hashlib.sha256(repr(decode.formats()).encode())
        for entry in self.tree.entries:
            digest.update(f"{entry.name}\0{entry.stamp}\0".encode(errors="surrogateescape"))
        return digest.hexdigest()

    @functools.cached_property
    def _sizes(self) -> list[tuple[int, int]]:
        """The widths and heights of some."""
        entries, sizes = self._named or self._images, []
        for entry in entries[:: max(1, len(entries) // _PROBES)]:
            with contextlib.suppress(decode.Unreadable, decode.LeftOut, Failure):  # decoding names it
                with self._opened(entry) as file:
                    size = decode.header_size(file) if entry.size <= MOST_BYTES else None
                if size is None and not self._is_first_reader and self._items_of(entry)[0].page == 0:
                    loaded = self._load(_Item(entry, 0))
                    size = loaded.size if isinstance(loaded, Image.Image) else loaded.colours.shape[1::-1]
                sizes += [size] if size else []
        return sizes

    def typical_shape(self) -> tuple[int, int]:
        width, height = statistics.median_low(self._sizes or [(1, 1)])
        return height, width

    def typical_side(self) -> int:
        return statistics.median_low([min(size) for size in self._sizes] or [1])

    @functools.cached_property
    def _images(self) -> list[Entry]:
        return [entry for entry in self._entries if self._is_named(entry) or self._sniff(entry)]

    def _sniff(self, entry: Entry) -> bool:
        with contextlib.suppress(OSError):
            check_size(entry)
            with self.tree.open(entry) as file:
                is_dicom = deep.is_dicom(file.read(132)) and not self._is_first_reader
                file.seek(0)
                return is_dicom or decode.looks_like_image(file)
        return False

    @functools.cached_property
    def _chosen(self) -> Sequence[_Item]:
        return self._limited([item for entry in self._limited(self._images) for item in self._items_of(entry)])

    def _items_of(self, entry: Entry) -> list[_Item]:
        if not (self._is_first_reader or entry.name.lower().endswith(_NEVER_DEEP)):
            with contextlib.suppress(decode.Unreadable), self._reading_pages:  # decoding names it
                if pages := self._pages(entry):
                    return [_Item(entry, number, page.is_deep) for number, page in enumerate(pages)]
        return [_Item(entry)]

    def _pages(self, entry: Entry) -> list[deep.Page]:
        """The last file stays open, since its other pages come next."""
        if self._open is None or self._open[0] != entry:
            if self._open:
                self._open[1].close()
            self._open = None
            with self._explained(entry):
                file = self.tree.open(entry)
                self._open = entry, file, deep.pages_of(file, entry.name)
        return self._open[2]

    def _load(self, item: _Item) -> deep.Values | Image.Image:
        with self._reading_pages:
            return deep.load(self._pages(item.entry)[item.page or 0])

    @functools.cached_property
    def _ranges(self) -> dict[str, deep.Range]:
        """By the name of a type, or under the empty name for all."""
        items = [item for item in self._chosen if item.is_deep]
        if items and self.settings.value_range:
            return {"": arrays.given_range(self.settings.value_range)}

        def pictures() -> Iterator[deep.Values]:
            for item in items:
                with contextlib.suppress(decode.Unreadable, decode.LeftOut):
                    if isinstance(loaded := self._load(item), deep.Values):
                        yield loaded

        ranges = deep.ranges_of(pictures(), self.label, beside_8_bits=len(items) <= len(self._chosen) / 2)
        self.value_range = tuple(map(float, *ranges.values())) if len(ranges) == 1 else ()
        return ranges

    def __len__(self) -> int:
        return len(self._chosen)

    def name(self, index: int) -> str:
        entry, page, _ = self._chosen[index]
        stem, suffix = posixpath.splitext(entry.name)
        return f"{stem}-page{page + 1}{suffix}" if page else entry.name

    def checksum(self, index: int) -> int:
        if self._chosen[index].page:
            return self.read(index).origin
        with self._opened(self._chosen[index].entry) as file:
            return functools.reduce(lambda crc, block: zlib.crc32(block, crc), iter(lambda: file.read(2**24), b""), 0)

    def read(self, index: int, least_side: int | None = None, alpha: bool = False) -> Picture:
        item = self._chosen[index]
        if item.page is not None:
            ranges, loaded = self._ranges, self._load(item)
            if isinstance(loaded, deep.Values):
                return loaded.shown(*(ranges.get("") or ranges[loaded.colours.dtype.name]), self.background, alpha)
            return Picture(decode.flatten(loaded, self.background, alpha).image, True, zlib.crc32(loaded.tobytes()))
        with self._opened(item.entry) as file:
            check_size(item.entry)
            data = file.read()
        picture = decode.decode(io.BytesIO(data), self.background, least_side, alpha)
        return Picture(picture.image, picture.converted, zlib.crc32(data))

    @contextlib.contextmanager
    def _opened(self, entry: Entry) -> Iterator[BinaryIO]:
        with self._explained(entry), self.tree.open(entry) as file:
            yield file

    @contextlib.contextmanager
    def _explained(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (None, errno.ENOENT, errno.EACCES, errno.ELOOP):
                raise decode.Unreadable(error.strerror or str(error)) from None
            # The machine's trouble and not the file's, so the cache must not remember it.
            raise Failure(f"Reading {entry.name} failed: {error.strerror}. Run the command again.") from None

    def labels(self, used: Sequence[int]) -> tuple[np.ndarray | None, list[str]]:
        paths = [self._chosen[index].entry.name for index in used]
        found = (
            classes.of_folders(paths)
            if self._is_first_reader
            else classes.of_download(self.tree, paths, self._split_depth)
        )
        remarks = [found.remark] if found.remark else []
        if self.settings.crop == "center" and self._sizes and all(width == 2 * height for width, height in self._sizes):
            remarks.append(
                f"The pictures of {self.label} look like side-by-side pairs, and a square crop cuts both halves. "
                "If they are pairs, use --model pix2pix. If not, --image-size takes a width and a height."
            )
        self._classes, self.remark = found, "\n".join(remarks) or None
        return found.labels, found.names

    def ignored(self) -> int:
        return len(self._entries) - len(self._images)

    def reading(self) -> str | None:

        ranges = [f"{kind or 'deep'} values from {low:g} to {high:g}" for kind, (low, high) in self._ranges.items()]
        pages = ["each page of a stack as a picture"] * any(item.page for item in self._chosen)
        return "; ".join([*self._notes, *pages, *ranges, *filter(None, [self._classes.note])]) or None

    def corrections(self) -> list[str]:
        if len(self):
            self.labels(range(len(self)))
        found = [*self._notes, *["a picture a page"] * any(item.page for item in self._chosen)]
        found += [self._classes.note] if self._classes.note not in ("", classes.BY_FOLDER) else []
        with contextlib.suppress(decode.Unreadable, decode.LeftOut):
            for index in [index for index, item in enumerate(self._chosen) if item.is_deep][:_PROBES]:
                with self._opened(self._chosen[index].entry) as file:
                    then = decode.to_array(decode.decode(file, self.background).image).astype(int)
                if then.shape != (now := decode.to_array(self.read(index).image)).shape or np.abs(then - now).max() > 1:
                    return [*found, "black and white of the files with more than 8 bits"]
        return found
