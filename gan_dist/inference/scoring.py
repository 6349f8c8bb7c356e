"""Find the two sides of a score: a run or a folder, and the real images."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gan_dist import console
from gan_dist.cluster import devices, join
from gan_dist.data import cache
from gan_dist.data.dataset import Dataset
from gan_dist.data.opening import open_source
from gan_dist.errors import UsageError
from gan_dist.inference.run import Run, load_run
from gan_dist.metrics.extractors import load_extractor
from gan_dist.metrics.scorer import Images, Score, Scorer
from gan_dist.output.folder import RunFolder
from gan_dist.settings.reading import ReadingSettings
from gan_dist.training import domains
from gan_dist.training.showing import generated_and_real

_READING = [field.name for field in dataclasses.fields(ReadingSettings)]


def evaluate(options: Any, given: Mapping[str, Any]) -> Score:
    """`options` are those of the `evaluate` command, and `given` those of them that the user set."""
    cluster = join.join(device=options.device)
    devices.use_whole_float32()
    extractor = cluster.together(lambda: load_extractor(options.features))
    folder = RunFolder(options.subject)
    is_run = folder.checkpoints() or folder.metrics.exists() or Path(options.subject).suffix == ".safetensors"
    fake, real, datasets = cluster.together(lambda: _of_run(options, given) if is_run else _of_folder(options))
    domains.check_same(cluster, datasets)
    for warning in (warning for dataset in datasets for warning in dataset.summary.warnings()):
        console.warn(warning)
    return Scorer(extractor, cluster).score(fake, real)


def training_data(run: Run, **changes: Any) -> list[Dataset]:
    settings = dataclasses.replace(run.settings, **changes)
    model_class = type(run._model)
    sources = domains.open_domains(model_class, settings, settings.data, "train")
    return [domains.decoded(source, model_class.stored_size(settings), settings) for source in sources]


def _of_run(options: Any, given: Mapping[str, Any]) -> tuple[Images, Images, list[Dataset]]:
    run = load_run(options.subject, options.checkpoint, device=options.device)
    if options.image_size not in (None, run.settings.image_size):
        raise UsageError(f"A run is scored at its own size, {run.settings.image_size}. Leave out --image-size.")
    changes = {name: given[name] for name in _READING if name in given}
    if options.data:  # other files: keep how pictures are cut, and forget how the training files were read
        fresh = {name: getattr(options, name) for name in _READING if name not in ("crop", "background")}
        own_folders = {f"data_{name}": None for name in run._model.domains if hasattr(run.settings, f"data_{name}")}
        changes = fresh | own_folders | changes | {"data": options.data}
    elif not run._checkpoint.record.data_fingerprint:
        raise UsageError("These weights were imported, so their data is unknown. Give --data.")
    datasets = training_data(run, **changes)
    return *generated_and_real(run._model, datasets, options.count, options.seed, options.direction), datasets


def _of_folder(options: Any) -> tuple[Images, Images, list[Dataset]]:
    plain = ReadingSettings(background=options.background, skip_bad=options.skip_bad)
    subject = open_source(options.subject, plain)
    if options.data is None:
        raise UsageError(f"{options.subject} is not a run, so give the real images as --data.")
    sources = [subject, open_source(options.data, options)]
    size = options.image_size or min(source.natural_size() for source in sources)
    datasets = [cache.load(source, size, devices.threads()) for source in sources]
    fake, real = (Images.of(dataset, options.count, size, max(d.channels for d in datasets)) for dataset in datasets)
    return fake, real, datasets
