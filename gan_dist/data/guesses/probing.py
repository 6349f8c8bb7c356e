"""Look at some of a source's images, and remember what was found."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from gan_dist import console, remote
from gan_dist.cache import Cache
from gan_dist.data.images.decode import LeftOut, Unreadable
from gan_dist.data.images.values import Values
from gan_dist.data.sources.base import Source, spread

T = TypeVar("T")
_PROBES = 16
_KEPT_FROM = 1000


def sample(source: Source) -> np.ndarray:
    return spread(len(source), _PROBES)


def jpegs(source: Source, indices: np.ndarray) -> list[str]:
    return [name for name in map(source.name, map(int, indices)) if name.lower().endswith((".jpg", ".jpeg"))]


def remembered(source: Source, key: object, find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What `find` gives. For a large source it is cached."""
    s = source.settings
    whose = ("survey", source.label, source.variant(), s.split, s.array_key, s.layout, s.max_images, s.background)
    return (Cache.of(whose, source.version()) if len(source) >= _KEPT_FROM else Cache()).values(key, find)


def each(source: Source, indices: np.ndarray, measure: Callable[[Values], T | None]) -> Iterator[T]:
    """Measure each image, skipping those that cannot be used. Decoding reports them later."""

    def measured(index: int) -> T | None:
        with contextlib.suppress(Unreadable, LeftOut):
            return measure(source.values(index))
        return None

    source.expect(indices)
    with console.progress("surveying", len(indices), brief=True) as report:
        for done, found in enumerate(remote.in_flight(measured, map(int, indices), source.is_remote), start=1):
            report(done, "")
            if found is not None:
                yield found
