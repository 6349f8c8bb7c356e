"""Find the two image sets that a score compares: those of a run or a folder, and the real images."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from gan_dist import console, urls
from gan_dist.data import domains
from gan_dist.data.dataset import Dataset, identity_of, readings_of
from gan_dist.data.guesses.background import background_for
from gan_dist.data.images.coding import Deep, parse
from gan_dist.data.loading import cache_or_stream
from gan_dist.data.loading.cutting import Cut
from gan_dist.data.sources.arrays import cifar
from gan_dist.data.sources.files import FileSource
from gan_dist.data.sources.opening import open_source
from gan_dist.data.storage.places import locate
from gan_dist.distributed.agreement import check_same_data
from gan_dist.distributed.cluster import join
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.errors import UsageError
from gan_dist.inference.options import ScoreOptions
from gan_dist.inference.samples import (
    drawn,
    generated_and_real,
    has_targets,
    lpips_for,
    scored_pairs,
    warn_of_training_pairs,
)
from gan_dist.inference.trained import Trained, open_trained
from gan_dist.inference.whole_pairs import WholePairs
from gan_dist.metrics.copying import Search
from gan_dist.metrics.extractors import Extractor, features_for, load_extractor
from gan_dist.metrics.lpips import Lpips
from gan_dist.metrics.scorer import Images, Score, Scorer
from gan_dist.metrics.statistics import Statistics, read_statistics
from gan_dist.nn.norms import shared_moments
from gan_dist.pickles.files import holds_weights
from gan_dist.run_storage.backup.fetching import is_backup
from gan_dist.run_storage.folder import RunFolder
from gan_dist.run_storage.published import autoencoders
from gan_dist.run_storage.published.suffixes import has_suffix
from gan_dist.runtime import devices
from gan_dist.runtime.threads import threads_in_use
from gan_dist.settings import migration
from gan_dist.settings.reading import CuttingSettings, ReadingSettings
from gan_dist.settings.schema import annotations, check, sides_of


class Sides(NamedTuple):
    shape: tuple[int, int, int]
    generated: Images
    real: Images | Statistics
    datasets: list[Dataset]
    """The data behind them."""
    are_pairs: bool = False
    own_statistics: bool = False
    training: Dataset | None = None
    """The images in which copies are sought."""
    lpips: Lpips | None = None


class Restored(NamedTuple):
    run: Trained
    pairs: WholePairs

    def score(self, cluster: Cluster) -> Score:
        self.pairs.check_same(cluster)
        return self.pairs.score(self.run.model, cluster)


def evaluate(options: Any, given: Mapping[str, Any]) -> Score:
    """Score a run or a folder. `options` are the `evaluate` command's, and `given` is those that the user set."""
    cluster = join.join(device=options.device)
    devices.use_whole_float32()
    load = functools.cache(lambda name: cluster.together(lambda: load_extractor(name, options.feature_weights)))
    if options.features != "auto":  # a mistake in it need not wait for the data
        load(options.features)
    sides = cluster.together(
        lambda: _of_run(_opened(options), options, given) if _is_run(options.subject) else _of_folder(options, given)
    )
    if isinstance(sides, Restored):
        return sides.score(cluster)
    return _score(sides, load(features_for(options.features, sides.shape)), cluster)


def evaluate_run(run: Trained, given: Mapping[str, Any]) -> Score:
    """Score a run in this process alone. `given` holds values for `ScoreOptions`, not yet validated."""
    given = check(ScoreOptions, given)
    options = ScoreOptions(**given)
    if isinstance(sides := _of_run(run, options, given), Restored):
        return sides.score(Cluster())
    return _score(
        sides, load_extractor(features_for(options.features, sides.shape), options.feature_weights), Cluster()
    )


def _is_run(subject: str) -> bool:
    folder = RunFolder(subject)
    is_file = folder.path.suffix == ".safetensors" or (has_suffix(folder.path) and not folder.path.is_dir())
    is_file |= bool(autoencoders.file_in(folder.path))
    is_file |= holds_weights(folder.path) and not cifar.is_batch(folder.path.name)
    return bool(
        is_file or folder.checkpoints() or folder.metrics.exists() or urls.is_hub(subject) or is_backup(subject)
    )


def _score(sides: Sides, extractor: Extractor, cluster: Cluster) -> Score:
    shape, fake, real, datasets, paired, own_statistics, training, lpips = sides
    check_same_data(cluster, [*datasets, training] if training else datasets)
    for warning in (warning for dataset in datasets for warning in dataset.summary.warnings()):
        console.warn(warning)
    scorer, search = Scorer(extractor, cluster, lpips), training and Search(fake, cluster)
    fake = search.watching if search else fake
    with shared_moments(None, own_statistics):
        score = scorer.distance_to(fake, real) if isinstance(real, Statistics) else scorer.score(fake, real, paired)
        if search and training:
            copies = search.among(training.forgiving(), shape)
            score = dataclasses.replace(
                score, values=score.values | {"copying": copies.share}, copying_protocol=copies.protocol
            )
    for warning in (warning for dataset in datasets for warning in dataset.warnings()):
        console.warn(warning)
    return score


def _opened(options: Any) -> Trained:
    run = open_trained(options.subject, options.checkpoint, device=options.device, trust_code=options.trust_code)
    if options.image_size in (None, run.settings.image_size):
        return run
    if "encode" not in run.model.abilities:
        raise UsageError(f"This run is scored at its own size, {run.settings.image_size}. Leave out --image-size.")
    return run.at_size(options.image_size)


def _statistics(options: ScoreOptions) -> Statistics | None:
    """With other features than FID's, opening the file as data says what it is."""
    return read_statistics(options.data) if options.data and options.features == "fid" else None


def _of_run(run: Trained, options: ScoreOptions, given: Mapping[str, Any]) -> Sides | Restored:
    if run.restores and "features" in given:
        raise UsageError("This run is scored pair by pair. For a distance, `translate` a folder and evaluate that.")
    if statistics := _statistics(options):
        if "generate" in run.model.abilities:
            generated = drawn(run.compiled, options.count, options.seed, None)
            return Sides(run.model.data_spec.shape, generated, statistics, [], training=_searched(run, options, [], -1))
        return cast(Sides, _of_run(run, dataclasses.replace(options, data=None), given))._replace(real=statistics)
    changes = {name: given[name] for name in annotations(ReadingSettings) if name in given}
    sides = {name: path for name in ("data_a", "data_b") if (path := getattr(options, name))}
    if not all(hasattr(run.settings, name) for name in sides):
        raise UsageError("This run has one set of images. Give --data in place of --data-a and --data-b.")
    is_given = options.data or sides
    if (
        options.data
        and urls.lacks_its_secret(stored := run.settings.data or "")
        and urls.public(options.data) == stored
    ):
        is_lost = urls.lacks_its_secret(run.settings.test_data or "")
        changes |= {"data": options.data} | ({"test_data": None} if is_lost else {})
    elif is_given:  # new data: keep the run's cropping, but not its other settings for reading the training files
        fresh = {
            name: getattr(options, name)
            for name in annotations(ReadingSettings).keys() - annotations(CuttingSettings).keys()
        }
        own_folders = {f"data_{name}": None for name in run.model.domains if hasattr(run.settings, f"data_{name}")}
        changes = fresh | own_folders | sides | changes | {"data": options.data, "test_data": None}
        changes["sides"] = domains.sides_to_recognise(run.model, run.settings)
        changes |= {"value_range_a": (), "value_range_b": ()}  # sides above 8 bits keep their ranges in `pixel_types`
    elif not run.knows_its_data:
        raise UsageError("These weights were imported or exported, so their data is unknown. Give --data.")
    if options.value_range:
        types = ("uint8" if isinstance(parse(text), Deep) else text for text in run.settings.pixel_types)
        changes |= {"pixel_types": tuple(types), "value_range_a": (), "value_range_b": ()}
    if options.halves is not None:
        changes["halves"] = options.halves
    if run.model.paired and options.direction and hasattr(run.settings, "direction"):
        changes["direction"] = options.direction
    if has_targets(run.model) and options.real_count:
        raise UsageError("Pairs are scored one against one, so --count holds for both sides. Leave out --real-count.")
    direction = run.direction(options.direction)
    settings = dataclasses.replace(run.settings, **changes)
    converts = len(run.model.domains) > 1 or has_targets(run.model)
    is_held_out = converts and "generate" not in run.model.abilities and "split" not in given
    if not (is_given or (is_held_out and settings.test_data)):
        _unchanged(run, changes)
    if run.restores:
        settings, kinds = domains.for_other_data(settings) if is_given else settings, domains.TEST_FIRST
        if not is_held_out:
            settings, kinds = dataclasses.replace(settings, test_data=None), ()
        sources, are_unseen = domains.pairs_to_score(run.model, settings, options.count, kinds)
        if kinds and not (are_unseen or is_given):
            warn_of_training_pairs(kinds)
        return Restored(run, WholePairs(run.model, sources, options.lpips))
    if is_held_out and has_targets(run.model) and (run.model.paired or not is_given):
        datasets = scored_pairs(run.model, settings, options.count, domains.TEST_FIRST)
    elif is_held_out and (sources := domains.open_held_out(run.model, settings, domains.TEST_FIRST)):
        datasets = domains.decode_all(sources, run.model.data_spec)
    else:
        datasets = run.training_data(**changes)
    images = generated_and_real(run.compiled, datasets, options.count, options.seed, direction, options.most_real)
    made, own_statistics = -1 if direction == "a2b" else 0, run.own_statistics and "translate" in run.model.abilities
    training = _searched(run, options, datasets, 0 if "generate" in run.model.abilities else made)
    shape = run.model.data_spec.domains[made].shape
    return Sides(
        shape, *images, datasets, has_targets(run.model), own_statistics, training, lpips_for(run.model, options.lpips)
    )


def _searched(run: Trained, options: ScoreOptions, scored: Sequence[Dataset], domain: int) -> Dataset | None:
    """The run's training images, whatever it is scored against. Where they are not to be had, the scored ones."""
    if not options.copying or not {"generate", "translate"} & set(run.model.abilities):
        return None
    if scored and run.checkpoint.record.data.matches(identity_of(scored)):
        return None if run.model.paired else scored[domain]  # those pairs' targets are what it is meant to give
    with contextlib.suppress(UsageError):
        if run.knows_its_data:
            return _unchanged(run, {"skip_bad": True} if options.skip_bad else {})[domain]
    if scored:
        label = scored[domain].summary.label
        console.say(f"This run's training images are unknown, gone or changed, so copies are sought in {label}.")
    return scored[domain] if scored else None


def _unchanged(run: Trained, changes: Mapping[str, Any]) -> list[Dataset]:
    """The training data, unless it has changed."""
    record = run.checkpoint.record
    datasets = run.training_data(**{name: changes[name] for name in changes.keys() & {"skip_bad"}})
    is_same = record.data.matches(identity_of(datasets), migration.unmarked_repairs(record.settings))
    if not (
        is_same
        or migration.may_have_misread(
            record.settings, readings_of(datasets), record.classes != datasets[0].summary.classes
        )
    ):
        raise UsageError(
            f"{datasets[0].summary.label} has changed since this run was trained on it. To score against it as it is "
            "now, give it as --data, or as --data-a and --data-b."
        )
    return datasets


def _of_folder(options: Any, given: Mapping[str, Any]) -> Sides:
    """Images to score are cropped like the real ones if they have the same size. Otherwise they count as cropped."""
    plain = ReadingSettings(background=options.background, skip_bad=options.skip_bad, stream=options.stream)
    is_same = options.data is not None and locate(options.subject) == locate(options.data)
    subject = open_source(options.subject, options if is_same else plain)
    if options.data is None:
        raise UsageError(f"{options.subject} is not a run, so give the real images as --data.")
    if statistics := _statistics(options):
        cut = Cut(*(sides_of(options.image_size) if options.image_size else subject.typical_shape()))
        dataset = cache_or_stream.load(subject, cut, threads_in_use())
        own = (*dataset.shape, dataset.channels)
        return Sides(own, Images.of(dataset, options.count, own), statistics, [dataset])
    real = open_source(options.data, options)
    subject.needs_labels = real.needs_labels = False
    if "background" not in given and (colour := background_for([real])) != options.background:
        return _of_folder(dataclasses.replace(options, background=colour), {"background": colour})
    (height, width), (real_height, real_width) = subject.typical_shape(), real.typical_shape()
    shape = sides_of(options.image_size or min(subject.natural_size(), real.natural_size()))
    if not options.image_size and math.isclose(height * real_width, width * real_height, rel_tol=0.02):
        is_whole = not (options.crop.isdecimal() or options.crop == "face")
        shape = min(subject.natural_shape(), real.natural_shape()) if is_whole else shape
    datasets = [cache_or_stream.load(real, Cut(*shape), threads_in_use())]
    changes: dict[str, Any] = {"crop": options.crop} if (height, width) == (real_height, real_width) else {}
    if isinstance(subject, FileSource) and isinstance(real, FileSource):
        changes["value_range"] = options.value_range or tuple(datasets[0].summary.value_range)
    subject = subject.with_settings(dataclasses.replace(subject.settings, **changes))
    datasets.insert(0, cache_or_stream.load(subject, Cut(*shape), threads_in_use()))
    channels = max(dataset.channels for dataset in datasets)
    generated, reals = (
        Images.of(dataset, most, (*shape, channels))
        for dataset, most in zip(datasets, (options.count, options.most_real), strict=True)
    )
    return Sides((*shape, channels), generated, reals, datasets, training=datasets[1] if options.copying else None)
