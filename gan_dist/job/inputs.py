"""Open a run's training data, fit the settings to it, and check that a resumed run gets the same data."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path

from gan_dist import console
from gan_dist.data import domains
from gan_dist.data.dataset import Dataset, identity_of, readings_of
from gan_dist.data.images.coding import codings_of
from gan_dist.data.loading import patches
from gan_dist.data.loading.cache_or_stream import LoadMode
from gan_dist.data.sources.base import Source
from gan_dist.data.sources.opening import is_named
from gan_dist.data.sources.pairs import Side
from gan_dist.data.storage.places import locate
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.errors import UsageError
from gan_dist.job import pixels, settling
from gan_dist.job.memory import check_memory
from gan_dist.protocol.model import Model, data_spec_of
from gan_dist.protocol.sizes import check_size, nearest
from gan_dist.run_storage.checkpoint import Checkpoint, Record
from gan_dist.run_storage.folder import RunFolder
from gan_dist.settings import migration
from gan_dist.settings.layers import data_paths, without_secrets
from gan_dist.settings.restoration import RestorationSettings
from gan_dist.settings.training import PairedSettings, Settings


def open_data(
    model_class: type[Model],
    draft: Settings,
    record: Record | None,
    source: Checkpoint | None,
    cluster: Cluster,
    given: Collection[str],
) -> tuple[Settings, list[Dataset], LoadMode]:
    """All ranks call this together. Fills in the settings' image size, channels, pixel types and absolute paths.

    `given` names the settings that the user gave.
    """
    cluster.together(lambda: domains.check_outside(model_class, draft, Path(str(draft.out))))
    if cluster.size > 1:
        domains.list_together(cluster, model_class, draft)
    keeps_sides = record and migration.never_guessed_sides(record.settings)
    asked = dataclasses.replace(draft, halves=True) if keeps_sides else draft
    sources = cluster.together(lambda: domains.open_domains(model_class, asked))
    if keeps_sides and isinstance(sources[0], Side):
        draft = dataclasses.replace(draft, halves=sources[0].is_half)
    if is_new := not (record and record.data_fingerprint):
        if changes := cluster.on_chief(
            lambda: settling.settle(draft, sources, given, source.record if source else None)
        ):
            draft = dataclasses.replace(draft, **changes)
            sources = cluster.together(lambda: domains.open_domains(model_class, draft))
        draft = dataclasses.replace(
            draft, **cluster.on_chief(lambda: pixels.survey(draft, sources, model_class.paired, source))
        )
        for each, coding in zip(sources, codings_of(draft, model_class.paired, len(sources)), strict=True):
            each.coding = coding
    accelerated = all(cluster.gather(cluster.accelerated))
    sized = cluster.together(lambda: _sized(model_class, draft, sources, source, cluster, accelerated))
    if is_new:
        cluster.on_chief(lambda: settling.check_seams(sized, sources, given))
    spec = data_spec_of(model_class, sized)
    mode = max(cluster.gather(cluster.together(lambda: domains.load_mode(sources, spec))))
    datasets = cluster.together(lambda: domains.decode_all(sources, spec, not draft.dry_run, mode))
    if is_new:
        cluster.on_chief(lambda: settling.check_alignment(sized, datasets, given))
    return cluster.together(lambda: _fitted(model_class, sized, datasets, source)), datasets, mode


def _sized(
    model_class: type[Model],
    draft: Settings,
    sources: Sequence[Source],
    source: Checkpoint | None,
    cluster: Cluster,
    accelerated: bool,
) -> Settings:
    paths = {name: locate(path) for name, path in data_paths(draft).items() if not is_named(path)}
    device, is_patch = "gpu" if accelerated else "cpu", draft.crop == "patch"
    size = draft.image_size or model_class.default_size(
        dataclasses.replace(draft, device=device),  # type: ignore[arg-type]
        sources[-1].typical_side(),
    )
    if size is None and model_class.paired and not is_patch:
        size = next(nearest(model_class, *sources[-1].natural_shape()))
    elif size is None:
        natural = min(each.natural_size() for each in sources[-1 if model_class.paired else 0 :])
        shortest = min(each.typical_side() for each in sources[-1 if model_class.paired else 0 :])
        options = (dataclasses.replace(draft, image_size=size) for size in model_class.image_sizes)
        fitting = [s.image_size for s in options if model_class.stored_size(s) <= shortest] if is_patch else []
        size = min(fitting or model_class.image_sizes, key=lambda size: abs(math.log(size / natural)))
    check_size(model_class, size)
    draft = dataclasses.replace(draft, image_size=size, **paths)  # type: ignore[arg-type]
    draft = draft.with_defaults(channels=4) if source and source.record.settings["channels"] == 4 else draft
    if draft.patches_per_image and not is_patch:
        raise UsageError("--patches-per-image needs --crop patch.")
    if is_patch and not draft.patches_per_image:
        each = patches.per_image(sources[-1].typical_shape(), data_spec_of(model_class, draft).domains[-1])
        draft = dataclasses.replace(draft, patches_per_image=each)
    check_memory(model_class, draft, cluster)
    return draft


def _fitted(
    model_class: type[Model], draft: Settings, datasets: Sequence[Dataset], source: Checkpoint | None
) -> Settings:
    """Fill in value ranges and channels. A stream may read every image to find its channels, so ask only if unset."""
    draft = pixels.with_ranges(draft, datasets, model_class.paired)
    if datasets[0].summary.is_streamed or any(dataset.summary.dropped for dataset in datasets):
        # Record which way was used, because the cache leaves out bad images and a stream replaces them.
        draft = dataclasses.replace(draft, stream=datasets[0].summary.is_streamed)
    theirs = source.record.settings if source else {}  # colour data stays colour, even with a grey --init-from source
    if isinstance(draft, RestorationSettings):
        least = theirs.get("channels", 1)
        both = draft.channels or draft.input_channels or max(least, *(dataset.channels for dataset in datasets))
        return draft.with_defaults(channels=both, input_channels=both)
    if isinstance(draft, PairedSettings):
        if draft.input_channels is None:
            least = min(theirs.get("input_channels") or 1, 3)
            draft = draft.with_defaults(input_channels=max(datasets[0].channels, least))
        datasets = datasets[1:]
    if draft.channels is None:
        return draft.with_defaults(channels=max(theirs.get("channels", 1), *(dataset.channels for dataset in datasets)))
    return draft


def check_resumed_data(
    record: Record | None, settings: Settings, datasets: Sequence[Dataset], folder: RunFolder
) -> None:
    if not (record and record.data_fingerprint):
        return
    now, streams = identity_of(datasets), datasets[0].summary.is_streamed
    if record.data.matches(now, migration.unmarked_repairs(record.settings)):
        is_cached = not (streams or record.data.is_streamed)
        if is_cached and migration.has_older_reading(record.settings) and record.data.fingerprint != now.fingerprint:
            console.warn("This run's files are now decoded otherwise than when it began, and it goes on with that.")
        return
    paths = without_secrets(data_paths(settings)).items()
    is_same_place = all(without_secrets(record.settings).get(name) == path for name, path in paths)
    is_read_alike = is_same_place and streams == record.data.is_streamed
    if is_read_alike and migration.may_have_misread(
        record.settings, readings_of(datasets), record.classes != datasets[0].summary.classes
    ):
        _adopt_todays_reading(record, datasets, folder)
        return
    was = record.settings.get("data") or record.settings.get("data_a") or "the bundled sample"
    message = (
        f"{folder.path} holds a run on other data: {was}, as it was then. To train on this data, use a new --out, "
        f"with --init-from {folder.path} to keep the weights."
    )
    if record.data.is_streamed != streams:
        message += (
            " If it is the same data, some of its images cannot be used, which the cache leaves out and a stream "
            f"replaces: resume with --{'no-' if streams else ''}stream."
        )
    raise UsageError(message)


def _adopt_todays_reading(record: Record, datasets: Sequence[Dataset], folder: RunFolder) -> None:
    """This is said once, since the run's next checkpoint records the data as it is read now."""
    classes, shapes = datasets[0].summary.classes, [dataset.summary.typical_shape for dataset in datasets]
    if classes != record.classes or record.data_shapes not in ([], shapes):
        what = (
            f"{len(classes)} classes in place of {len(record.classes)}" if classes != record.classes else "other shapes"
        )
        raise UsageError(
            f"{folder.path} holds a run that misread its data, which has {what}. It cannot go on. "
            f"Use a new --out, with --init-from {folder.path} to keep the weights."
        )
    console.warn(
        f"The data is not what {folder.path} has seen, probably because the run began under a release that misread it. "
        "The run goes on with the data as it is read now."
    )
