"""Whether a set is decoded into the cache or streamed."""

import shutil
from collections.abc import Sequence
from typing import NamedTuple

from gan_dist.data.dataset import Dataset
from gan_dist.data.loading import cache, cutting
from gan_dist.data.loading.cutting import Cut
from gan_dist.data.loading.stream import Streamed
from gan_dist.data.sources.base import Source
from gan_dist.files import cache_root

LARGEST_CACHE = 32 * 2**30
_DISK_SHARE = 0.8


class LoadMode(NamedTuple):
    streams: bool
    reason: str


def choose(sources: Sequence[Source], cuts: Sequence[Cut]) -> LoadMode:
    """Choose between caching and streaming, once for all the data sets of a run."""
    settings = sources[0].settings
    if settings.stream is not None:
        return LoadMode(settings.stream, f"by --{'' if settings.stream else 'no-'}stream")
    cold = [(source, cut) for source, cut in zip(sources, cuts, strict=True) if not cache.has(source, cut)]
    if not cold or settings.crop == "face":
        return LoadMode(False, "")
    size = sum(cutting.decoded_bytes(source, cut) for source, cut in cold)
    free = shutil.disk_usage(
        next(path for path in (cache_root(), *cache_root().absolute().parents) if path.exists())
    ).free
    if size > LARGEST_CACHE:
        return LoadMode(True, f"as a cache would take {amount(size)}, and the limit is {amount(LARGEST_CACHE)}")
    if 2 * size > _DISK_SHARE * free:
        return LoadMode(True, f"as building a cache would take {amount(2 * size)}, and {amount(free)} are free")
    return LoadMode(False, "")


def load(source: Source, cut: Cut, threads: int) -> Dataset:
    """Cache or stream a single data set, whichever `choose` picks for it alone."""
    return Streamed(source, cut, threads) if choose([source], [cut]).streams else cache.load(source, cut, threads)


def amount(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**28 else f"{size / 2**20:,.1f} MiB"
