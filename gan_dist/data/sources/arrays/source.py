"""A `Source` whose images come from an array."""

import bisect
import functools
import math
import zlib
from collections.abc import Iterator

import numpy as np

from gan_dist.cache import Cache
from gan_dist.data.images import axes, decode
from gan_dist.data.images.coding import PLAIN, Mask
from gan_dist.data.images.decode import Picture
from gan_dist.data.images.values import Values
from gan_dist.data.sources.arrays.stored import ArrayFile, Rows, fits_in_memory
from gan_dist.data.sources.base import Source, spread
from gan_dist.errors import UsageError, suggest
from gan_dist.settings.reading import ReadingSettings

_BLOCK_VALUES = 2**24


class ArraySource(Source):
    def __init__(self, file: ArrayFile, label: str, settings: ReadingSettings, only: str | None = None) -> None:
        """If `only` names a class, only the images of that class are kept."""
        super().__init__(settings)
        self.file, self.label, self._only = file, label, only
        self.is_remote = file.is_remote
        self._layout = axes.choose_layout(file.images.shape, settings.layout or file.layout, label)
        sides = dict(zip(self._layout, file.images.shape, strict=True))
        self._count, self._channels = sides["N"], sides.get("C", 1)
        if math.prod(sides.get(axis, 1) for axis in "HWP") > decode.MAX_PIXELS:
            raise UsageError(f"The images in {label} have more than {decode.MAX_PIXELS:,} pixels each. Cut them up.")
        self._rows: Rows | None = None
        self._cache = Cache()

    def version(self) -> str:
        return repr([array.stamp for array in (self.file.images, self.file.labels, self.file.classes) if array])

    def typical_shape(self) -> tuple[int, int]:
        return axes.height_and_width(self.file.images.shape, self._layout)

    def seems_grey(self) -> bool:
        return self._channels == 1

    def stay_in_place(self, cache: Cache) -> None:
        """A large array whose images cannot be read one by one is unpacked into the cache."""
        images = self.file.images
        if not fits_in_memory(math.prod(images.shape)):
            self._cache, self._rows = cache, self._rows_in_place
        if self._rows is None:
            self._pixels  # noqa: B018 (load it now, before several threads ask for it)

    @property
    def _rows_in_place(self) -> Rows | None:
        images = self.file.images
        is_large = not fits_in_memory(math.prod(images.shape))
        return images.rows if is_large and images.rows and self._layout[images.rows.axis] == "N" else None

    @functools.cached_property
    def _pixels(self) -> np.ndarray:
        def load() -> dict[str, np.ndarray]:
            return {"pixels": axes.as_nhwc(self.file.images.load(), self._layout)}

        return self._cache.values(("pixels", self._layout), load)["pixels"]

    def _block(self, start: int, stop: int) -> np.ndarray:
        return axes.as_nhwc(self._rows.read(start, stop), self._layout) if self._rows else self._pixels[start:stop]

    def _blocks(self) -> Iterator[np.ndarray]:
        step = max(1, _BLOCK_VALUES * self._count // math.prod(self.file.images.shape))
        return (self._block(start, min(start + step, self._count)) for start in range(0, self._count, step))

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        def find() -> dict[str, tuple[float, float]]:
            return {"range": axes.range_of_blocks(self._blocks(), self.settings.value_range, self.label)}

        black, white = self._cache.values(("range", self.settings.value_range), find)["range"]
        return black, white

    @functools.cached_property
    def _labelling(self) -> tuple[np.ndarray | None, list[str]]:
        if self.file.labels is None:
            return None, []
        values = axes.read_labels(self.file.labels.load(), self._count, self.label)
        distinct, labels = np.unique(values, return_inverse=True)
        names = self.file.classes.load() if self.file.classes else distinct
        return labels.astype(np.int32), [str(name) for name in (names if len(names) == len(distinct) else distinct)]

    @functools.cached_property
    def _chosen(self) -> np.ndarray:
        if self._only is None:
            return self._limited(np.arange(self._count, dtype=np.uint32), lambda: self._labelling[0])
        labels, classes = self._labelling
        if self._only not in classes:
            raise UsageError(f"A model's `domains` names no class of {self.label}. {suggest(self._only, classes)}")
        return self._limited(np.flatnonzero(labels == classes.index(self._only)))

    def __len__(self) -> int:
        return len(self._chosen)

    def name(self, index: int) -> str:
        return f"image {self._chosen[index]}"

    def known_grey(self) -> np.ndarray:
        return np.full(len(self), self._channels == 1)

    def _row(self, row: int) -> np.ndarray:
        rows = self._rows_in_place
        return axes.as_nhwc(rows.read(row, row + 1), self._layout)[0] if rows else self._pixels[row]

    def _is_blank(self, row: int) -> bool:
        return bool((self._row(row) == self.file.images.fill).all())

    @property
    def _written(self) -> int:
        """From this row on, a blank one was never written. Masks are often blank, so for them the file must say so."""
        return 0 if self.file.images.has_gaps else self._count if isinstance(self.coding, Mask) else self._blank_end

    @functools.cached_property
    def _blank_end(self) -> int:
        count = self._count
        if self.file.images.fill is None or not self._is_blank(count - 1):
            return count
        start = bisect.bisect_left(range(count), True, key=self._is_blank)
        is_sharp = start and all(self._is_blank(row) == (row >= start) for row in spread(count, 32).tolist())
        return start if is_sharp and count - start >= max(2, count / 10) else count

    def _number(self, index: int) -> int:
        if (row := int(self._chosen[index])) >= self._written and self._is_blank(row):
            raise decode.Unreadable("it was never written")
        return row

    def _picture(self, index: int) -> np.ndarray:
        row = self._number(index)
        return axes.to_uint8(self._block(row, row + 1)[0], *self._range)

    def values(self, index: int) -> Values:
        array = self._row(self._number(index))
        if array.dtype.kind not in "buif" or not np.isfinite(array).all():
            raise decode.Unreadable("it holds NaN, infinity or no numbers")
        return Values.of_array(array)

    def checksum(self, index: int) -> int:
        pixels = self._picture(index) if self.coding == PLAIN else self.values(index).colours
        return zlib.crc32(pixels.tobytes())

    def shown(self, index: int, least_side: int | None, alpha: bool) -> Picture:
        pixels = self._picture(index)
        has_alpha = pixels.shape[-1] == 4
        content = decode.flatten(decode.to_image(pixels), self.background, alpha).image if has_alpha else pixels
        return Picture(content, has_alpha, zlib.crc32(pixels.tobytes()))

    def labels(self, used: np.ndarray) -> tuple[np.ndarray | None, list[str]]:
        labels, classes = self._labelling
        if labels is None or self._only or len(classes) < 2:
            return None, []
        return labels[self._chosen[used]], classes

    def notes(self) -> list[str]:
        values = "from {:g} to {:g}".format(*self._range) if self.coding == PLAIN else self.coding.describe()
        array = f"{self._block(0, 1).dtype.name} {list(self.file.images.shape)} as {self._layout}"
        unwritten = ["with images that were never written"] if self._written < self._count else []
        return [*self.file.notes, f"{array}, {values}", *unwritten]
