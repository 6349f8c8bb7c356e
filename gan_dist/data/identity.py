"""What tells one data set from another, when a run resumes and between its ranks."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gan_dist import hashing, remote
from gan_dist.cache import key_of
from gan_dist.data.images import decode
from gan_dist.data.sources.base import Source

_STREAMED = "streamed-"
_FLAWED, _BAD, _PROBES = "*", "?", 64


class Identity(NamedTuple):
    """For a model of several domains, each field joins those of its data sets with +."""

    fingerprint: str = ""
    """A hash of the pixels and the labels, and so the same for a folder, its copy and its zip."""
    origin: str = ""
    """A hash of the stored bytes and the labels, and so the same under any version of the decoders."""
    outline: str = ""
    """The count, a hash of the labels and the file sizes, and the checksums of up to 64 images. A stream has it too."""

    @classmethod
    def joined(cls, parts: Sequence["Identity"]) -> "Identity":
        return cls(*map("+".join, zip(*parts, strict=True)))

    @classmethod
    def of_stream(cls, outline: str, recipe: object) -> "Identity":
        """A stream never sees all its images, so the outline and the way of reading stand for them."""
        mark = _STREAMED + key_of(outline, recipe)[:16]
        return cls(mark, mark, outline)

    @property
    def is_streamed(self) -> bool:
        return self.fingerprint.startswith(_STREAMED)

    @property
    def is_flawed(self) -> bool:
        """Whether a stream has met unreadable images, which the user may repair before resuming."""
        return _FLAWED in self.outline

    def with_flaws(self, are_bad: Sequence[bool]) -> "Identity":
        """For one data set. `are_bad` says which of its probes cannot be used, and so may change."""
        count, digest, *probes = self.outline.split(".")
        marked = (_BAD * is_bad + probe for probe, is_bad in zip(probes, are_bad, strict=True))
        return self._replace(outline=".".join([count, digest, *marked]) + _FLAWED)

    @property
    def plain_outline(self) -> str:
        return self.outline.replace(_FLAWED, "").replace(_BAD, "")

    def matches(self, now: "Identity", spare: int = 0) -> bool:
        """Whether both have the same images in any files, or the same files under any decoder.

        Of a flawed stream, the bad probes may differ, and `spare` others.
        """
        if not (self.is_streamed or now.is_streamed):
            return self.fingerprint == now.fingerprint or self.origin == now.origin
        ours, theirs = self.outline.split("+"), now.plain_outline.split("+")
        return len(ours) == len(theirs) and all(_outlines_match(*x, spare) for x in zip(ours, theirs, strict=True))


def probes_of(used: np.ndarray) -> np.ndarray:
    parts = (used[start::_PROBES] for start in range(min(_PROBES, len(used))))
    return np.array([part[hashing.key(number) % len(part)] for number, part in enumerate(parts)])


def outline_of(source: Source, used: np.ndarray, labels: np.ndarray | None) -> str:
    probes = probes_of(used)

    def checksum(index: int) -> str:
        with contextlib.suppress(decode.Unreadable, decode.LeftOut):
            return f"{source.checksum(index):x}"
        return "0"

    digest = hashlib.sha256(source.sizes()[used].astype("<u4").tobytes())
    digest.update(b"" if labels is None else labels.astype("<i4").tobytes())
    source.expect(probes)
    return ".".join([str(len(used)), digest.hexdigest()[:16], *remote.in_flight(checksum, probes, source.is_remote)])


def _outlines_match(stored: str, now: str, spare: int) -> bool:
    if not stored.endswith(_FLAWED):
        return stored == now
    (count, _, *probes), (count_now, _, *probes_now) = stored.removesuffix(_FLAWED).split("."), now.split(".")
    changed = sum(old != new and not old.startswith(_BAD) for old, new in zip(probes, probes_now, strict=False))
    return count == count_now and changed <= spare
