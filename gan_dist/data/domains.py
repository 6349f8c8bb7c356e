"""The real images of a run: a source for each domain, decoded."""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from gan_dist import urls
from gan_dist.data.dataset import Dataset, Decoded
from gan_dist.data.guesses.sides import holds_inputs_and_targets
from gan_dist.data.images.coding import codings_of, sides_of_domains
from gan_dist.data.loading import cache, cache_or_stream
from gan_dist.data.loading.cache_or_stream import LoadMode
from gan_dist.data.loading.cutting import Cut
from gan_dist.data.loading.degraded import Degraded
from gan_dist.data.loading.proportions import check_sizes, note_unlike_proportions
from gan_dist.data.loading.stream import Streamed
from gan_dist.data.sources.base import Degradation, Source
from gan_dist.data.sources.opening import existing, is_named, open_files, open_source, open_subfolder, shards_of
from gan_dist.data.sources.pairs import Side, open_pairs
from gan_dist.data.spec import DataSpec, Domain
from gan_dist.data.splits import ALL, NoSuchSplit, kind_of
from gan_dist.data.storage import places, sharing
from gan_dist.errors import UsageError
from gan_dist.runtime.launcher import detect
from gan_dist.runtime.threads import thread_share, threads_in_use
from gan_dist.settings.layers import data_paths
from gan_dist.settings.restoration import RestorationSettings
from gan_dist.settings.training import Settings

S = TypeVar("S", bound=Settings)
TEST_FIRST: Sequence[str] = ("test", "val")
VAL_FIRST: Sequence[str] = ("val", "test")


class HasDomains(Protocol):
    """A model, or its class."""

    @property
    def domains(self) -> Mapping[str, str | None]:
        """Each domain's name, with the class of the bundled sample that stands in when no data is given."""

    @property
    def paired(self) -> bool: ...

    def may_use_labels(self, settings: Settings) -> bool: ...

    def degradation(self, settings: RestorationSettings) -> Degradation: ...


def open_domains(model: HasDomains, settings: Settings, held_out: bool = False) -> list[Source]:
    """Open a source for each of the model's domains, with the coding that the settings record.

    `held_out` opens --test-data instead.
    """
    if not held_out:
        return _open(model, settings, False)
    sides = sides_to_recognise(model, settings)
    own: dict[str, Any] = {f"data_{name}": None for name in model.domains if hasattr(settings, f"data_{name}")}
    settings = dataclasses.replace(settings, data=settings.test_data, split=None, sides=sides, **own)
    settings = for_other_data(settings)
    return _first_split(model, settings, TEST_FIRST if len(model.domains) > 1 else ()) or _open(model, settings, True)


def for_other_data(settings: S) -> S:
    """A run that has restored pairs can be tested on images that are none."""
    is_of_pairs = isinstance(settings, RestorationSettings) and settings.degrade == "none"
    return dataclasses.replace(settings, degrade=None) if is_of_pairs else settings  # type: ignore[call-arg]


def sides_to_recognise(model: HasDomains, settings: Settings) -> tuple[str, ...]:
    """Names for a run's sides A and B, by whose meaning those of other data are told apart."""
    if settings.sides or not model.paired:
        return settings.sides
    order = sides_of_domains(settings, True, 2)
    with contextlib.suppress(UsageError):  # the training data may be gone
        found = [source.part for source in _open(model, settings, False) if isinstance(source, Side) and source.part]
        if found:
            return tuple(found[at] for at in order)
    return tuple(("input", "target")[at] for at in order)


def open_held_out(model: HasDomains, settings: Settings, kinds: Sequence[str]) -> list[Source]:
    """--test-data, or else the first of these splits that every domain has and that is not trained on, or nothing."""
    if settings.test_data:
        return open_domains(model, settings, held_out=True)
    unseen = [kind for kind in kinds if settings.split != ALL and kind != kind_of(settings.split or "")]
    sources = _first_split(model, settings, unseen)
    with contextlib.suppress(UsageError):  # the data may be only that split
        return [] if sources and sources[0].label == _open(model, settings, False)[0].label else sources
    return sources


def _first_split(model: HasDomains, settings: Settings, kinds: Sequence[str]) -> list[Source]:
    for kind in kinds:
        with contextlib.suppress(NoSuchSplit):  # on one side or on both
            if all(map(len, sources := _open(model, dataclasses.replace(settings, split=kind), True))):
                return sources
    return []


def _open(model: HasDomains, settings: Settings, held_out: bool) -> list[Source]:
    domains, data, split = model.domains, settings.data, settings.split or ("test" if held_out else "train")
    own = {name: getattr(settings, f"data_{name}", None) for name in domains}
    own_flags = " and ".join(f"--data-{name}" for name in domains)
    if any(own.values()) and not all(own.values()):
        raise UsageError(f"Give all of {own_flags}, or one --data that holds them.")
    if model.paired:
        paths = [path for path in own.values() if path]
        return ([] if paths else _open_degraded(model, settings, held_out)) or _open_pairs(
            settings, data, paths, held_out
        )
    sources = []
    for side, (name, sample_class) in enumerate(domains.items()):
        if own[name] or not name or data is None:
            sources.append(open_source(own[name] or data, of_side(settings, side), sample_class, held_out))
        elif not is_named(data) and (source := open_subfolder(data, split + name, of_side(settings, side))):
            sources.append(source)
        else:
            folders = " and ".join(split + name.upper() for name in domains)
            flags = "" if held_out else f", or give {own_flags}"
            raise NoSuchSplit(f"{data} has no folder {split}{name.upper()}. Put the images in {folders}{flags}.")
    for source in sources:
        source.needs_labels, source.may_lack_labels = len(sources) == 1, not model.may_use_labels(settings)
    return _coded(sources, settings, paired=False)


def of_side(settings: Settings, side: int) -> Settings:
    """The settings, with `value_range` set to that of side A (0) or side B (1), if the side has its own."""
    own = dict(enumerate((settings.value_range_a, settings.value_range_b))).get(side)
    return dataclasses.replace(settings, value_range=own or settings.value_range)


def _coded(sources: list[Source], settings: Settings, paired: bool) -> list[Source]:
    for source, coding in zip(sources, codings_of(settings, paired, len(sources)), strict=True):
        source.coding = coding
    return sources


def list_together(team: sharing.Team, model: HasDomains, settings: Settings) -> None:
    """Share the listing of the training data among the ranks, who all call this."""
    own = [getattr(settings, f"data_{name}", None) for name in model.domains]
    for data in [settings.data, *own]:
        location = None
        with contextlib.suppress(UsageError):  # reported later, when the data is opened
            location = existing(data) if data and not is_named(data) else None
        if location and data is settings.data and os.path.isdir(location) and not ("" in model.domains or model.paired):
            location = None  # only some of its folders are read
        shards = functools.partial(shards_of, settings=settings)
        sharing.list_together(team, location, open_files, shards)


def check_outside(model: HasDomains, settings: Settings, out: Path | str, flag: str = "--out") -> None:
    """Refuse a folder or a URL inside the data, since the images written there would be read as data the next time."""
    own, place = {split + name for split in ("train", "test") for name in model.domains}, places.real(str(out))
    for name, path in data_paths(settings).items():
        location = places.real(path)
        if places.is_pattern(location):
            is_inside = places.would_match(location, f"{place}/samples/step-00000000.png")
        elif is_inside := f"{place}/".startswith(f"{location}/") and (urls.is_url(path) or os.path.exists(location)):
            parts = place.removeprefix(location).lower().split("/")[1:]
            is_read = "" in model.domains or model.paired or name not in ("data", "test_data") or own & set(parts[:2])
            is_inside = bool(is_read) and not any(part.startswith(".") for part in parts)
        if is_inside:
            raise UsageError(f"{flag} {out} is inside the data {path}. Give a place outside it.")


def _open_pairs(settings: Settings, data: str | None, own: Sequence[str], held_out: bool) -> list[Source]:
    """The two sides of the pairs, with the model's input first."""
    sides = open_pairs(data, own, [of_side(settings, side) for side in range(2)], held_out, settings)
    return _coded([sides[side] for side in sides_of_domains(settings, True, 2)], settings, paired=True)


def _open_degraded(model: HasDomains, settings: Settings, held_out: bool) -> list[Source]:
    """The images of --data, once for the inputs that are made of them and once as targets. Nothing if it has pairs."""
    if not isinstance(settings, RestorationSettings) or settings.degrade == "none" or settings.halves:
        return []
    targets = open_source(settings.data, every := of_side(settings, 1), held_out=held_out)
    targets.needs_labels = False
    if holds_inputs_and_targets(
        open_source(settings.data, dataclasses.replace(every, max_images=None), None, held_out, False), settings.sides
    ):
        return []
    inputs = copy.copy(targets)
    inputs.degradation = model.degradation(settings)
    return _coded([inputs, targets], settings, paired=True)


def pairs_to_score(model: HasDomains, settings: Settings, most: int, kinds: Sequence[str]) -> tuple[list[Source], bool]:
    """The pairs that `open_held_out` finds, with True. Or else the training pairs, with False."""
    settings = dataclasses.replace(
        settings, max_images=most, crop="center" if settings.crop == "random" else settings.crop
    )
    return (found := open_held_out(model, settings, kinds)) or _open(model, settings, False), bool(found)


def held_out_pairs(
    model: HasDomains, spec: DataSpec, settings: Settings, most: int, kinds: Sequence[str], keep: bool = True
) -> tuple[list[Dataset], bool]:
    """Those of `pairs_to_score`, at the model's size."""
    sources, is_held_out = pairs_to_score(model, settings, most, kinds)
    whole = tuple(dataclasses.replace(domain, margin=0) for domain in spec.domains)
    return decode_all(sources, dataclasses.replace(spec, domains=whole), keep), is_held_out


def load_mode(sources: Sequence[Source], spec: DataSpec) -> LoadMode:
    stored = slice(bool(sources[0].degradation), None)
    return cache_or_stream.choose(sources[stored], _cuts_of(sources, spec.domains)[stored])


def _cuts_of(sources: Sequence[Source], domains: Sequence[Domain]) -> list[Cut]:
    cuts = [Cut(*domain.stored_shape[:2], domain.margin, domain.has_alpha) for domain in domains]
    return [cut._replace(slack=1.0) if isinstance(sources[0], Side) else cut for cut in cuts]


def decode(source: Source, domain: Domain, keep: bool = True) -> Dataset:
    source.coding = domain.coding
    return decode_all([source], DataSpec((domain,)), keep)[0]


def decode_all(
    sources: Sequence[Source], spec: DataSpec, keep: bool = True, mode: LoadMode | None = None
) -> list[Dataset]:
    """With `keep` false, nothing new is left in the cache."""
    if degradation := sources[0].degradation:
        (targets,) = _decode_all(sources[1:], DataSpec(spec.domains[1:]), keep, mode)
        return [Degraded(targets, degradation, spec.domains[0]), targets]
    datasets = _decode_all(sources, spec, keep, mode)
    if spec.paired and isinstance(sources[0], Side) and not sources[0].is_half:
        note_unlike_proportions(sources[0], datasets)
    cached = [dataset for dataset in datasets if isinstance(dataset, Decoded)]
    if spec.paired and cached and sources[0].settings.crop == "patch":
        check_sizes(sources[0], cached)
    return datasets


def _decode_all(sources: Sequence[Source], spec: DataSpec, keep: bool, mode: LoadMode | None) -> list[Dataset]:
    cuts = _cuts_of(sources, spec.domains)
    if (mode or load_mode(sources, spec)).streams:
        threads = max(2, thread_share(detect().local_size))
        streams = [Streamed(source, cut, threads) for source, cut in zip(sources, cuts, strict=True)]
        for stream in streams:
            stream.sides = streams if spec.paired else [stream]
        return list(streams)
    datasets = [cache.load(source, cut, threads_in_use(), keep) for source, cut in zip(sources, cuts, strict=True)]
    if spec.paired and datasets[0].summary.dropped != datasets[1].summary.dropped:
        for source, other in zip(sources, datasets[::-1], strict=True):
            assert isinstance(source, Side)
            source.excluded = other.summary.dropped
        return _decode_all(sources, spec, keep, LoadMode(False, ""))
    return list(datasets)
