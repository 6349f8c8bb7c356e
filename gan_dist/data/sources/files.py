"""A `Source` whose images come from the files of a tree."""

import contextlib
import errno
import functools
import io
import posixpath
import statistics
import threading
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from gan_dist import hashing
from gan_dist.cache import Cache
from gan_dist.data import splits
from gan_dist.data.images import clips, decode, high_bit_depth, jpeg
from gan_dist.data.images.axes import given_range
from gan_dist.data.images.coding import PLAIN
from gan_dist.data.images.decode import Hint, Picture
from gan_dist.data.images.values import Values
from gan_dist.data.sources import classes, companions
from gan_dist.data.sources.base import Source
from gan_dist.data.sources.frames import Frames
from gan_dist.data.sources.selection import Selection
from gan_dist.data.storage.listing import Entry
from gan_dist.data.storage.tree import MOST_BYTES, Tree, check_size
from gan_dist.errors import Failure, UsageError
from gan_dist.settings.reading import ReadingSettings

_PROBES = 64
_OPEN_STACKS, _STACKS_IN_MEMORY = 128, 16
_NEVER_DEEP = (".jpg", ".jpeg", ".webp", ".gif", ".bmp", *clips.VIDEOS)
_ALONE = -1
"""The page number given to a file that holds a single image."""


class FileSource(Source):
    def __init__(
        self, tree: Tree, settings: ReadingSettings, wanted: splits.Wanted | None = None, more: tuple[str, ...] = ()
    ) -> None:
        """Without `wanted`, the images of every split are taken. `more` are extra suffixes that count as images."""
        super().__init__(settings)
        self.tree, self.files = tree, Selection(tree, wanted, more)
        self.frames = Frames(self.files, settings.frame_every)
        if self.frames.takes_videos:
            self.files = Selection(tree, wanted, more + clips.VIDEOS)
        self._clip_rows = self.files.clips if self.frames.step else np.zeros(0, np.uint32)
        self.reads_in_order = bool(len(self._clip_rows))
        self.label, self.is_remote = self.files.label, tree.is_remote
        self.remark, self._classes = "\n".join(self.tree.remarks) or None, classes.Classes()
        self._is_data_set, self._labelled = wanted is not None, (np.zeros(0, np.uint32), classes.Classes())
        if tree.gaps and wanted is not None and not settings.skip_bad:
            used = np.unique(tree.entries.column("shard")[self.files.named])
            if gaps := [text for text, shards in tree.gaps if np.isin(shards, used).any()]:
                raise UsageError(f"{gaps[0]} Add the others, name these with a pattern, or pass --skip-bad.")
        self._reading_pages = threading.RLock()
        self._stacks: dict[Entry, tuple[BinaryIO, list[high_bit_depth.Page]]] = {}
        self._stream_cache: Cache | None = None

    def version(self) -> str:
        return repr((decode.formats(), self.tree.version))

    def stay_in_place(self, cache: Cache) -> None:
        self._stream_cache = cache

    @functools.cached_property
    def _headers(self) -> list[tuple[int, int, bool]]:
        """For a sample of the files: the width, the height, and whether the image is grey."""

        def header_of(entry: Entry) -> tuple[int, int, bool] | None:
            with contextlib.suppress(decode.Unreadable, decode.LeftOut), self._opened(entry) as file:
                if header := decode.header_of(file) if entry.size <= MOST_BYTES else None:
                    return header
                if pages := self._pages_of(entry, file):
                    if isinstance(loaded := high_bit_depth.load(pages[0]), Image.Image):
                        return loaded.width, loaded.height, False
                    height, width, channels = loaded.colours.shape
                    return width, height, channels == 1
            return None  # decoding reports the bad file later

        rows = self.files.named if len(self.files.named) else self.files.pictures
        entries = list(self.tree.entries.at(rows[:: max(1, len(rows) // _PROBES)]))
        self.tree.expect(entries)
        return list(filter(None, self.tree.map(header_of, entries)))

    @property
    def _shapes(self) -> list[tuple[int, int]]:
        return [header[:2] for header in self._headers]

    def seems_grey(self) -> bool:
        return all(header[2] for header in self._headers)

    def typical_shape(self) -> tuple[int, int]:
        width, height = statistics.median_low(self._shapes or [(1, 1)])
        return height, width

    def typical_side(self) -> int:
        return statistics.median_low([min(size) for size in self._shapes] or [1])

    @functools.cached_property
    def _unused(self) -> dict[str, np.ndarray]:
        """The rows of the images that only go with others, and of those that lack a label."""

        def find() -> dict[str, np.ndarray]:
            rows = self.files.pictures
            beside = companions.among(lambda: (entry.name for entry in self.tree.entries.at(rows)))
            rest = np.delete(rows, beside)
            labels = self._some_labelled(rest).labels if self.needs_labels else None
            return {"companions": rows[beside], "unlabelled": rest[:0] if labels is None else rest[labels < 0]}

        if self.is_side or not (self._is_data_set and len(self.files.pictures)):
            return dict.fromkeys(("companions", "unlabelled"), np.zeros(0, np.uint32))
        found = self.tree.cache.values(("unused", self.files.key, self.needs_labels), find)
        lacking = found["unlabelled"]
        if len(lacking) and not splits.are_strays(len(lacking), len(self.files.pictures)):
            if self.may_lack_labels:
                return found | {"unlabelled": lacking[:0]}
            if not self.settings.skip_bad:
                raise UsageError(
                    f"{self.label} has labels, but none for {self.tree.entries[int(lacking[0])].name} and "
                    f"{len(lacking) - 1} more. Label them, or pass --skip-bad to leave them out."
                )
        return found

    @functools.cached_property
    def _chosen(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The row of each image's file in the listing, and each image's page if any file has several."""
        unused = np.concatenate(list(self._unused.values()))
        rows = np.setdiff1d(self.files.pictures, unused) if len(unused) else self.files.pictures
        if not (self.settings.max_images or len(self.files.stacks) or len(self._clip_rows)):
            return rows, None
        key = ("chosen", self.files.key, len(rows), self.settings.max_images, self.frames.step)
        found = self.tree.cache.values(key, functools.partial(self._choose, rows))
        return found["rows"], found["pages"]

    def _choose(self, every: np.ndarray) -> dict[str, Any]:
        rows = self._limited(every, lambda: self._classes_of(every).labels)
        counts, is_stack = np.ones(len(rows), int), np.isin(rows, np.union1d(self.files.stacks, self._clip_rows))
        self.tree.expect(filter(self._may_have_pages, self.tree.entries.at(rows[is_stack])))
        counts[is_stack] = list(self.tree.map(self._count_pages, self.tree.entries.at(rows[is_stack])))
        if not len(rows) or counts.max() == 1:
            return {"rows": rows, "pages": None}
        pages = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        pages[np.repeat(counts == 1, counts)] = _ALONE
        rows = np.repeat(rows, counts)
        wanted = np.flatnonzero(~np.isin(rows, self._clip_rows) | (pages.clip(0) % max(1, self.frames.step) == 0))
        kept = self._limited(wanted, lambda: self._classes_of(rows[wanted]).labels)
        return {"rows": rows[kept], "pages": pages[kept].astype(np.int32)}

    def _count_pages(self, entry: Entry) -> int:
        if self._may_have_pages(entry):
            with contextlib.suppress(decode.Unreadable), self._opened(entry) as file:  # decoding reports it later
                return max(1, len(self._pages_of(entry, file)))
        return 1

    def _may_be_deep(self, entry: Entry) -> bool:
        return not (entry.hint >= Hint.PLAIN or entry.name.lower().endswith(_NEVER_DEEP))

    def _may_have_pages(self, entry: Entry) -> bool:
        return self._may_be_deep(entry) or self.frames.is_clip(entry)

    def _pages_of(self, entry: Entry, file: BinaryIO) -> list[high_bit_depth.Page]:
        if self.frames.is_clip(entry) and (clip := clips.open_clip(file, entry.name)).count:
            return [
                high_bit_depth.Page(functools.partial(clip.frame, number), is_deep=False)
                for number in range(clip.count)
            ]
        file.seek(0)
        return high_bit_depth.pages_of(file, entry.name) if self._may_be_deep(entry) else []

    def _item(self, index: int) -> tuple[Entry, int]:
        rows, pages = self._chosen
        return self.tree.entries[int(rows[index])], _ALONE if pages is None else int(pages[index])

    @contextlib.contextmanager
    def _page(self, entry: Entry, number: int) -> Iterator[tuple[BinaryIO, high_bit_depth.Page | None]]:
        """The open file and its page (None for an ordinary image). Recent multi-page files stay open for reuse."""
        if number == _ALONE:
            with self._opened(entry) as file:
                yield file, next(iter(self._pages_of(entry, file)), None)
            return
        with self._reading_pages, self._explained(entry):
            if entry not in self._stacks:
                is_large = self.is_remote or self.tree.shards or self.reads_in_order
                if len(self._stacks) >= (_STACKS_IN_MEMORY if is_large else _OPEN_STACKS):
                    self._stacks.pop(next(iter(self._stacks)))[0].close()
                file = self.tree.open(entry)
                self._stacks[entry] = file, self._pages_of(entry, file)
            elif not self.is_remote:
                self.tree.file_of(entry).check()
            yield self._stacks[entry][0], self._stacks[entry][1][number]

    def _deep_among(self, indices: np.ndarray) -> np.ndarray:
        def is_deep(index: int) -> bool:
            with contextlib.suppress(decode.Unreadable), self._page(*self._item(index)) as (_, page):
                return bool(page and page.is_deep)
            return False

        entries = self.tree.entries.at(self._chosen[0][indices])
        indices = indices[np.fromiter(map(self._may_be_deep, entries), bool)]
        self.expect(indices)
        return indices[np.fromiter(self.tree.map(is_deep, indices), bool)]

    @functools.cached_property
    def _ranges(self) -> dict[str, high_bit_depth.Range]:
        """The values of black and white, by the name of the dtype. The key "" applies to every dtype."""
        cache = self._stream_cache or Cache()
        found = cache.values(
            ("ranges", self.label, self.settings.max_images, self.settings.value_range), self._find_ranges
        )
        ranges: dict[str, high_bit_depth.Range] = {kind: (low, high) for kind, (low, high) in found.items()}
        if len(ranges) == 1 and "" not in ranges:
            self.value_range = tuple(map(float, *ranges.values()))
        return ranges

    def _find_ranges(self) -> dict[str, high_bit_depth.Range]:
        """A stream scans every file only if a sample, or a TIFF or DICOM file, has more than 8 bits."""
        indices = np.arange(len(self))
        if self._stream_cache and len(self) > 4 * _PROBES:
            sample = self._deep_among(np.unique(hashing.words(0, 4 * _PROBES) % np.uint64(len(self))).astype(int))
            if not len(sample):
                sample = self._deep_among(np.flatnonzero(np.isin(self._chosen[0], self.files.stacks)))
            indices = sample if self.settings.value_range or not len(sample) else indices
        indices = self._deep_among(indices)
        if len(indices) and self.settings.value_range:
            return {"": given_range(self.settings.value_range)}

        def load(index: int) -> Values | Image.Image | None:
            with contextlib.suppress(decode.Unreadable, decode.LeftOut), self._page(*self._item(index)) as (_, page):
                return page and high_bit_depth.load(page)
            return None

        pictures = (loaded for loaded in map(load, map(int, indices)) if isinstance(loaded, Values))
        return high_bit_depth.ranges_of(pictures, self.label, beside_8_bits=len(indices) <= len(self) / 2)

    def range_of(self, kind: str) -> high_bit_depth.Range:
        if found := self._ranges.get("") or self._ranges.get(kind):
            return found
        # A stream's sample has missed this file, one of a few with more than 8 bits among many 8-bit files.
        if self.settings.value_range or kind == "uint16":
            return given_range(self.settings.value_range or (0, 65535))
        raise decode.Unreadable(f"it holds {kind} values, unlike the others, so white is unknown: give --value-range")

    def __len__(self) -> int:
        return len(self._chosen[0])

    def name(self, index: int) -> str:
        return self._name_of(*self._item(index))

    def names(self) -> Iterator[str]:
        rows, pages = self._chosen
        entries = self.tree.entries.at(rows)
        return (entry.name for entry in entries) if pages is None else map(self._name_of, entries, pages)

    def file_names(self) -> Iterator[str]:
        """For each image, the name of its file."""
        return (entry.name for entry in self.tree.entries.at(self._chosen[0]))

    def _name_of(self, entry: Entry, page: int) -> str:
        stem, suffix = posixpath.splitext(entry.name)
        if page >= 0 and self.frames.is_clip(entry):
            return f"{stem}-frame{page:06d}{suffix}"
        return f"{stem}-page{page + 1}{suffix}" if page > 0 else entry.name

    def clips(self) -> dict[str, range]:
        """The indices of the frames of each video or animation, by the file's name."""
        rows, pages = self._chosen
        files, firsts, counts = np.unique(rows, return_index=True, return_counts=True)
        return {
            self.tree.entries[int(row)].name: range(first, first + count)
            for row, first, count, is_clip in zip(files, firsts, counts, np.isin(files, self._clip_rows), strict=True)
            if is_clip and pages is not None and pages[first] != _ALONE
        }

    def seconds(self, clip: range) -> list[float]:
        """The time from each frame that is taken from a clip to the next one that is taken."""
        entry = self._item(clip.start)[0]
        with self._opened(entry) as file:
            each = clips.open_clip(file, entry.name).seconds()
        return np.add.reduceat(each, [self._item(index)[1] for index in clip]).tolist()

    def file_of(self, index: int) -> BinaryIO:
        with self._explained(entry := self._item(index)[0]):
            return self.tree.open(entry)

    def sizes(self) -> np.ndarray:
        return self.tree.entries.column("size", np.uint32)[self._chosen[0]]

    def known_grey(self) -> np.ndarray:
        return self.tree.entries.column("hint", np.uint8)[self._chosen[0]] == Hint.GREY

    def expect(self, indices: np.ndarray) -> None:
        self.tree.expect(self._item(index)[0] for index in indices)

    def checksum(self, index: int) -> int:
        entry, page = self._item(index)
        if page > 0:
            return self.read(index).origin if self.coding == PLAIN else zlib.crc32(self.values(index).colours.tobytes())
        with self._opened(entry) as file:
            return functools.reduce(lambda crc, block: zlib.crc32(block, crc), iter(lambda: file.read(2**24), b""), 0)

    def _load(self, index: int) -> Values | Image.Image | bytes:
        """An ordinary image is returned as the bytes of its file, not yet decoded."""
        entry, number = self._item(index)
        if not self._may_have_pages(entry):
            with self._explained(entry):
                return self.tree.read(entry)
        with self._page(entry, number) as (file, page):
            if page is None:
                check_size(entry)
                file.seek(0)
            return high_bit_depth.load(page) if page else file.read()

    def shown(self, index: int, least_side: int | None, alpha: bool) -> Picture:
        loaded = self._load(index)
        if isinstance(loaded, Values):
            return loaded.shown(*self.range_of(loaded.colours.dtype.name), self.background, alpha)
        if isinstance(loaded, Image.Image):
            image = decode.flatten(loaded, self.background, alpha).image
            origin = loaded.info.get(clips.ORIGIN) or zlib.crc32(loaded.tobytes())
            return Picture(image, not self.frames.is_clip(self._item(index)[0]), origin)
        if (pixels := jpeg.decode_plain(loaded, least_side)) is not None:
            return Picture(pixels, False, zlib.crc32(loaded))
        picture = decode.decode(io.BytesIO(loaded), self.background, least_side, alpha)
        return Picture(picture.image, picture.converted, zlib.crc32(loaded))

    def values(self, index: int) -> Values:
        if isinstance(loaded := self._load(index), Values):
            return loaded.upright()
        if isinstance(loaded, Image.Image):
            return Values.of_image(loaded)
        with decode.loaded(io.BytesIO(loaded)) as image:
            return Values.of_image(image)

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
            # A fault of the machine and not of the file, so the cache must not record the file as unreadable.
            raise Failure(f"Reading {entry.name} failed: {error.strerror}. Run the command again.") from None

    def _classes_of(self, rows: np.ndarray) -> classes.Classes:
        found = self._some_labelled(rows)
        return found if found.labels is None or (found.labels >= 0).all() else classes.Classes()

    def _some_labelled(self, rows: np.ndarray) -> classes.Classes:
        if not (self.is_side or np.array_equal(rows, self._labelled[0])):
            pictures = functools.partial(self.tree.entries.at, rows)
            self._labelled = rows, classes.of_download(self.tree, pictures, self.files.split_depth)
        return self._labelled[1]

    def labels(self, used: np.ndarray) -> tuple[np.ndarray | None, list[str]]:
        found = self._classes_of(self._chosen[0][used])
        remarks = [found.remark, *self.tree.remarks]
        shapes = self._shapes if self.settings.crop == "center" else []
        if shapes and all(width == 2 * height for width, height in shapes):
            remarks.append(
                f"The images of {self.label} look like side-by-side pairs, and a square crop cuts both halves. "
                "If they are pairs, use --model pix2pix. If not, --image-size takes a width and a height."
            )
        self._classes, self.remark = found, "\n".join(filter(None, remarks)) or None
        return found.labels, found.names

    def left_out(self) -> list[tuple[str, str]]:
        return [(entry.name, "it has no class") for entry in self.tree.entries.at(self._unused["unlabelled"])]

    def ignored(self) -> int:
        return (
            self.files.ignored
            + len(self._unused["companions"])
            + (len(self.tree.holder.entries) - len(self.tree.shards) if self.tree.holder else 0)
        )

    def notes(self) -> list[str]:
        ranges = [self.coding.describe()]
        if self.coding == PLAIN:
            ranges = [f"{kind or 'deep'} values from {low:g} to {high:g}" for kind, (low, high) in self._ranges.items()]
        pages = ["each page of a stack as an image"] if self._has_pages else []
        maps = (
            [f"not the {count} masks or maps beside their images"] if (count := len(self._unused["companions"])) else []
        )
        links = ["links in a tar as their files"] if any("links" in shard.about for shard in self.tree.shards) else []
        return [
            *self.files.notes,
            *maps,
            *links,
            *pages,
            *self.frames.notes(),
            *ranges,
            *filter(None, [self._classes.note]),
        ]

    @property
    def _has_pages(self) -> bool:
        rows, pages = self._chosen
        return pages is not None and bool(((pages > 0) & ~np.isin(rows, self._clip_rows)).any())
