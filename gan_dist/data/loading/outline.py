"""What identifies a data set without reading all of it.

An outline is the number of images, a hash of the labels and the file sizes, and the checksums of up to 64 images.
"""

import contextlib
import hashlib

import numpy as np

from gan_dist import hashing, remote
from gan_dist.data.images import decode
from gan_dist.data.sources.base import Source

_PROBES = 64
FLAWED = "*"
"""Appended to the outline when streaming has met unreadable images, which the user may repair before resuming."""


def outline_of(source: Source, used: np.ndarray, labels: np.ndarray | None) -> str:
    parts = (used[start::_PROBES] for start in range(min(_PROBES, len(used))))
    probes = np.array([part[hashing.key(number) % len(part)] for number, part in enumerate(parts)])

    def checksum(index: int) -> str:
        with contextlib.suppress(decode.Unreadable, decode.LeftOut):
            return f"{source.checksum(index):x}"
        return "0"

    digest = hashlib.sha256(source.sizes()[used].astype("<u4").tobytes())
    digest.update(b"" if labels is None else labels.astype("<i4").tobytes())
    source.expect(probes)
    return ".".join([str(len(used)), digest.hexdigest()[:16], *remote.in_flight(checksum, probes, source.is_remote)])


def matches(stored: str, now: str) -> bool:
    """Compare outlines, several joined by +. A `FLAWED` one needs only the same count and half of its checksums."""
    ours, theirs = stored.split("+"), now.replace(FLAWED, "").split("+")
    return len(ours) == len(theirs) and all(map(_matches, ours, theirs))


def _matches(stored: str, now: str) -> bool:
    if not stored.endswith(FLAWED):
        return stored == now
    (count, _, *probes), (count_now, _, *probes_now) = stored.removesuffix(FLAWED).split("."), now.split(".")
    return count == count_now and sum(map(str.__eq__, probes, probes_now)) >= len(probes) // 2
