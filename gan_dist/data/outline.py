"""What identifies a data set without reading all of it: its count, its labels, its files' sizes, and some of its bytes.

An outline is a hash of the count and the labels, and then one for each of 64 interleaved parts of the pictures.
"""

import contextlib
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gan_dist import hashing
from gan_dist.data import decode
from gan_dist.data.sources import Source

_PARTS = 64
_ANY = "*"


def outline_of(source: Source, used: np.ndarray, labels: np.ndarray | None) -> str:
    sizes, parts = source.sizes()[used].astype("<u4"), range(min(_PARTS, len(used)))
    probes = np.array([(own := used[part::_PARTS])[hashing.key(part) % len(own)] for part in parts])

    def checksum(index: int) -> int:
        with contextlib.suppress(decode.Unreadable, decode.LeftOut):
            return source.checksum(index)
        return 0

    source.expect(probes)
    with ThreadPoolExecutor(16 if source.is_remote else 1) as pool:
        hashes = [zlib.crc32(sizes[part::_PARTS].tobytes(), crc) for part, crc in enumerate(pool.map(checksum, probes))]
    whole = zlib.crc32(b"" if labels is None else labels.astype("<i4").tobytes())
    return ".".join([f"{len(used)}:{whole:x}", *(f"{value:x}" for value in hashes)])


def excusing(outline: str, indices: Iterable[int]) -> str:
    """One that still matches once these pictures have been repaired."""
    head, *parts = outline.split(".")
    for index in indices:
        parts[index % _PARTS] = _ANY
    return ".".join([head, *parts])


def matches(stored: str, now: str) -> bool:
    """Of one or several sets, joined by +."""
    one, other = (text.replace("+", ".").split(".") for text in (stored, now))
    return bool(stored) and len(one) == len(other) and all(a in (b, _ANY) for a, b in zip(one, other, strict=True))
