"""Streaming: images are read from their source and decoded on demand, instead of being cached."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gan_dist import hashing
from gan_dist.cache import Cache, key_of, share
from gan_dist.data.dataset import Dataset, Decoded, Summary, check_usable, listing
from gan_dist.data.identity import Identity, probes_of
from gan_dist.data.images import crop, decode
from gan_dist.data.images.coding import Mask
from gan_dist.data.loading import cutting
from gan_dist.data.loading.cutting import Cut, Cutting
from gan_dist.data.loading.proportions import misfits
from gan_dist.data.sources.base import Source, batches
from gan_dist.errors import Failure, UsageError
from gan_dist.files import write_text
from gan_dist.remote.store import IN_FLIGHT

T = TypeVar("T")
_MOST_TRIES = 100
_SURVEYED = 4096
"""How many images make one job, in a pass over the whole data set."""


class BadPicture(UsageError):
    """A stream has met images that cannot be read."""


class Drawn(NamedTuple):
    sides: list[Decoded]
    """For each side, the images that were asked for, in that order."""
    replaced: list[str]
    """The name of each image that had to be replaced, with the cause."""


class Streamed(Dataset):
    def __init__(self, source: Source, cut: Cut, threads: int) -> None:
        crop.check_rule(source.settings.crop)
        if source.settings.crop == "face":
            raise UsageError("--stream would look for faces at every draw. Crop them once, with `gan-dist prepare`.")
        self.source, self.cut, self.shape = source, cut, (cut.height, cut.width)
        self.sides: Sequence[Streamed] = [self]
        """Both sides' data sets for paired data, or else only this one. A bad pair is replaced on both sides."""
        self.skips_bad, self._replaced = source.settings.skip_bad, dict[str, None]()
        self.threads = max(threads, IN_FLIGHT) if source.is_remote else threads
        self._pool = ThreadPoolExecutor(self.threads, "decoding")
        settings, self._recipe_key = source.settings, key_of(cutting.recipe(source, cut))
        self._cache = Cache.of(("stream", source.label, source.variant()), source.version())
        reading = ("reading", source.label, settings.array_key, settings.split)
        source.stay_in_place(Cache.of(reading, source.version()))
        check_usable(source)
        source.expect(np.arange(len(source), dtype=np.uint32))
        found = self._cache.values(("summary", self._recipe_key), self._describe)
        self.labels, self.summary, self._probed = found["labels"], Summary(**found["summary"]), found["channels"]

    def _describe(self) -> dict[str, Any]:
        source = self.source
        if not (probes := cutting.probes(source, self.cut)):
            self._one(
                0, 0, skips_bad=True, with_wholes=False
            )  # raises, unless the probes were unlucky and other images are usable
        summary, labels = Summary.of(source, np.arange(len(source), dtype=np.uint32))
        if small := sum(one.upscaled for one in probes):
            summary.add_remark(
                f"{small} of a sample of {len(probes)} images in {source.label} are too small, and upscaled."
            )
        settled = cutting.recipe(source, self.cut, value_range=source.settings.value_range or source.value_range)
        summary.identity = Identity.of_stream(summary.identity.outline, settled)
        channels = max((one.pixels.shape[-1] for one in probes), default=1)
        return {"labels": labels, "summary": dataclasses.asdict(summary), "channels": channels}

    def __len__(self) -> int:
        return self.summary.used

    @functools.cached_property
    def channels(self) -> int:
        """As many as the cache would find. If the probes are all grey, every image not known to be grey is checked."""
        if isinstance(self.coding, Mask):
            return self.coding.channels
        if self._probed > 1:
            return self._probed
        is_neutral = len(set(self.source.background)) == 1
        doubtful = np.flatnonzero(~self.source.known_grey()) if is_neutral else np.arange(len(self))
        jobs, folder = list(batches(len(doubtful), _SURVEYED)), self._cache.prepare() / f"{self._recipe_key}.grey"

        def channels(index: int) -> int:
            found = cutting.cut_out(self.source, self.cut, index, with_whole=False)
            return found.pixels.shape[-1] if isinstance(found, Cutting) else 1

        def look(job: int) -> None:
            if not ((folder / "colour").exists() or (folder / str(job)).exists()):
                is_grey = max(self._map(channels, doubtful[jobs[job]])) == 1
                write_text(folder / (str(job) if is_grey else "colour"), "")

        share("looking for colour (--channels skips this)", folder, [str(job) for job in range(len(jobs))], look)
        return 3 if (folder / "colour").exists() else 1

    def subset(self, indices: np.ndarray) -> tuple[Decoded, np.ndarray]:
        drawn = self.draw(indices, 0, with_wholes=False)
        self._replaced |= dict.fromkeys(drawn.replaced)
        return drawn.sides[self.sides.index(self)], np.arange(len(indices))

    def warnings(self) -> list[str]:
        lines = list(self._replaced)
        return [f"Others stood in for {len(lines)} images of {self.source.label}:{listing(lines)}"] if lines else []

    def allow_repairs(self) -> None:
        """Note in the identity which images are bad, so that a run can be resumed once they are repaired."""

        def is_bad(index: int) -> bool:
            with contextlib.suppress(Failure):  # the user is at work on it
                is_pair_of_patches = self.source.settings.crop == "patch" and len(self.sides) > 1
                found = (
                    self._cut_sides(index, True)
                    if is_pair_of_patches
                    else [cutting.cut_out(self.source, self.cut, index, False)]
                )
                return not all(isinstance(one, Cutting) for one in found)
            return True

        if not self.summary.identity.is_flawed:
            are_bad = self._map(is_bad, probes_of(np.arange(len(self))))
            self.summary.identity = self.summary.identity.with_flaws(are_bad)

    def forgiving(self) -> "Streamed":
        twin = copy.copy(self)
        twin.skips_bad, twin.sides = True, [twin if side is self else side for side in self.sides]
        return twin

    def draw(self, indices: np.ndarray, salt: int, with_wholes: bool = True) -> Drawn:
        """Decode these images. The replacement for a bad image is a function of its index and `salt`."""
        found = self._map(lambda index: self._one(index, salt, self.skips_bad, with_wholes), indices)
        if faults := [one for one in found if isinstance(one, _Fault)]:
            raise _bad(faults)
        good = [one for one in found if isinstance(one, _Found)]
        places = np.array([one.index for one in good], int)
        sides = [side._gathered([one.sides[at] for one in good], places) for at, side in enumerate(self.sides)]
        return Drawn(sides, [one.replaced for one in good if one.replaced])

    def _one(self, index: int, salt: int, skips_bad: bool, with_wholes: bool) -> "_Found | _Fault":
        first = None
        for attempt in range(_MOST_TRIES):
            own = (
                hashing.key(hashing.Purpose.REPLACEMENT, index, salt, attempt) % len(self.source) if attempt else index
            )
            found = self._cut_sides(own, with_wholes)
            if len(sides := [one for one in found if isinstance(one, Cutting)]) == len(found):
                return _Found(own, sides, first and first.text)
            side, problem = next(pair for pair in zip(self.sides, found, strict=True) if isinstance(pair[1], Exception))
            fault = _Fault(own, side.source, str(problem))
            if isinstance(problem, decode.Unreadable) and not skips_bad:
                return fault
            first = first or fault
        assert first
        raise UsageError(f"None of {_MOST_TRIES} images of {first.source.label} can be used, such as {first.text}")

    def _cut_sides(self, index: int, with_wholes: bool) -> list[Cutting | decode.Unreadable | decode.LeftOut]:
        found = [cutting.cut_out(side.source, side.cut, index, with_wholes) for side in self.sides]
        wholes = [one.whole.shape[:2] for one in found if isinstance(one, Cutting) and one.whole is not None]
        if self.source.settings.crop == "patch" and len(wholes) == 2:
            for problem in misfits(np.array(wholes)[:, None], [side.shape for side in self.sides]).values():
                found[0] = decode.Unreadable(problem)
        return found

    def _gathered(self, found: Sequence[Cutting], indices: np.ndarray) -> Decoded:
        pixels, wholes = cutting.stacked(found, self.source, self.cut)
        labels = None if self.labels is None else self.labels[indices]
        return Decoded(pixels, labels, self.summary, wholes, np.array([one.proportion for one in found]))

    def _map(self, function: Callable[[int], T], indices: np.ndarray) -> list[T]:
        """Each thread takes a run of indices, since handing a thread one small image costs as much as decoding it."""
        stretches = np.array_split(indices, max(1, min(len(indices), self.threads)))
        done = self._pool.map(lambda stretch: [function(index) for index in stretch.tolist()], stretches)
        return list(itertools.chain.from_iterable(done))


class _Found(NamedTuple):
    index: int  # type: ignore[assignment]
    sides: list[Cutting]
    replaced: str | None


class _Fault(NamedTuple):
    index: int  # type: ignore[assignment]
    source: Source
    cause: str

    @property
    def text(self) -> str:
        return f"{self.source.name(self.index)}: {self.cause}"


def _bad(faults: Sequence[_Fault]) -> BadPicture:
    lines = listing(list(dict.fromkeys(fault.text for fault in faults)))
    return BadPicture(
        f"Images of {faults[0].source.label} cannot be read:{lines}\n"
        "Repair them, or pass --skip-bad to draw others in their place."
    )
