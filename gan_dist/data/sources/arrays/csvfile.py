"""CSV files of pixels."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator

import numpy as np

from gan_dist.data.sources.arrays.stored import ArrayFile, StoredArray, explained, spooled
from gan_dist.data.storage.listing import Entry
from gan_dist.data.storage.tree import Tree
from gan_dist.errors import UsageError

_WORD = re.compile("[a-df-z]")  # an e may be an exponent


def _is_header(cells: list[str]) -> bool:
    """A word in the first cell alone is an image's label. pandas numbers the columns that have no names."""
    numbered = [str(number) for number in range(len(cells))]
    is_numbered = cells == numbered or cells[1:] == numbered[:-1]
    return is_numbered or any(map(_WORD.search, cells[1:])) or not {"label", "class"}.isdisjoint(cells)


def open_csv(tree: Tree, entry: Entry) -> ArrayFile:
    """Each row holds one image's pixels, and perhaps a label: in a column named label or class, or else the first."""

    def rows() -> Iterator[list[str]]:
        with io.TextIOWrapper(tree.stream(entry), "utf-8-sig", newline="") as file:
            delimiter = max(",;\t", key=file.readline().count)
            file.seek(0)
            yield from filter(None, csv.reader(file, delimiter=delimiter))

    with explained(tree.describe(entry)):
        first = [name.strip().lower() for name in next(rows(), [])]
        has_header = _is_header(first)
        width = math.isqrt(len(first)) ** 2
        if width < 16 or len(first) - width > 1:
            raise UsageError(
                f"The CSV file {tree.describe(entry)} has {len(first)} columns, which are not a label and a square of "
                "pixels. Save the images as PNG files, or as an .npy file of [count, height, width, channels]."
            )
        column = None if len(first) == width else next((first.index(n) for n in ("label", "class") if n in first), 0)
        labels = [row[column or 0].strip() for row in itertools.islice(rows(), has_header, None)]

    def blocks() -> Iterator[bytes]:
        with explained(tree.describe(entry)):
            for row in itertools.islice(rows(), has_header, None):
                yield np.array([x for i, x in enumerate(row) if i != column], np.float32).reshape(width).tobytes()

    def load() -> np.ndarray:
        return spooled((len(labels), width), np.dtype(np.float32), blocks())

    images = StoredArray(tree.stamp_of(entry), (len(labels), width), load)
    values = np.array(labels, int if all(map(str.isdecimal, labels)) else str)
    return ArrayFile(images, None if column is None else StoredArray.of(values))
