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
_FLAWED, _PROBES = "*", 64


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

    def with_flaws(self, flawed: bool) -> "Identity":
        parts = self.outline.replace(_FLAWED, "").split("+")
        return self._replace(outline="+".join(part + _FLAWED * flawed for part in parts))

    def matches(self, now: "Identity") -> bool:
        """Whether both have the same images in any files, or the same files under any decoder."""
        if not (self.is_streamed or now.is_streamed):
            return self.fingerprint == now.fingerprint or self.origin == now.origin
        ours, theirs = self.outline.split("+"), now.with_flaws(False).outline.split("+")
        return len(ours) == len(theirs) and all(map(_outlines_match, ours, theirs))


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


def _outlines_match(stored: str, now: str) -> bool:
    """A flawed one needs only the same count and half of its checksums."""
    if not stored.endswith(_FLAWED):
        return stored == now
    (count, _, *probes), (count_now, _, *probes_now) = stored.removesuffix(_FLAWED).split("."), now.split(".")
    return count == count_now and sum(map(str.__eq__, probes, probes_now)) >= len(probes) // 2
