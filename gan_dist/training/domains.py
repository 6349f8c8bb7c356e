"""The real images of a run: found, fitted to the model, and the same on every rank."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gan_dist.cluster import devices
from gan_dist.cluster.base import Cluster
from gan_dist.data import cache
from gan_dist.data.dataset import Dataset
from gan_dist.data.opening import is_named, open_source, open_subfolder
from gan_dist.data.sources import Source
from gan_dist.errors import UsageError
from gan_dist.output.checkpoint import Record
from gan_dist.output.pictures import from_pixels
from gan_dist.settings.resolve import is_data_path
from gan_dist.training.model import Model

_PREVIEWED = 8


def load_domains(model_class: type[Model], settings: Any) -> tuple[Any, list[Dataset]]:
    """The settings with the image size, the channels and absolute paths filled in, and a data set a domain."""
    paths = {
        name: str(Path(value).expanduser().absolute())
        for name, value in vars(settings).items()
        if is_data_path(name) and value and not is_named(value)
    }
    out = Path(settings.out).expanduser().resolve()
    for path in paths.values():
        # A model with domains reads only their own folders.
        is_read = "" in model_class.domains or path != paths.get("data")
        inside = out.is_relative_to(Path(path).resolve()) and out.relative_to(Path(path).resolve())
        if is_read and inside and not any(part.startswith(".") for part in inside.parts):
            raise UsageError(f"The run folder {settings.out} is inside the data {path}. Give an --out elsewhere.")
    sources = open_domains(model_class, settings, settings.data, "train")
    settings = dataclasses.replace(settings, image_size=_image_size(model_class, settings, sources), **paths)
    datasets = [decoded(source, model_class.stored_size(settings), settings) for source in sources]
    return settings.with_defaults(channels=max(dataset.channels for dataset in datasets)), datasets


def decoded(source: Source, size: int, settings: Any) -> Dataset:
    return cache.load(source, size, devices.threads(), keep=not settings.dry_run, enough=settings.image_size)


def open_domains(model_class: type[Model], settings: Any, data: str | None, split: str) -> list[Source]:
    own = {name: getattr(settings, f"data_{name}", None) if split == "train" else None for name in model_class.domains}
    if any(own.values()) and not all(own.values()):
        raise UsageError(
            f"Give all of {' and '.join(f'--data-{name}' for name in own)}, or one --data that holds them."
        )
    sources = []
    for name, sample_class in model_class.domains.items():
        if own[name] or not name or data is None:
            sources.append(open_source(own[name] or data, settings, sample_class, held_out=split == "test"))
        elif not is_named(data) and (source := open_subfolder(data, split + name, settings)):
            sources.append(source)
        else:
            folders = " and ".join(split + name.upper() for name in own)
            flags = f", or give {' and '.join(f'--data-{name}' for name in own)}" * (split == "train")
            raise UsageError(f"{data} has no folder {split}{name.upper()}. Put the pictures in {folders}{flags}.")
    return sources


def _image_size(model_class: type[Model], settings: Any, sources: Sequence[Source]) -> int:
    sizes = model_class.image_sizes
    if settings.image_size is None:
        natural = min(source.natural_size() for source in sources)
        return min(sizes, key=lambda size: abs(math.log(size / natural)))
    check_size(model_class, settings.image_size)
    return settings.image_size


def check_size(model_class: type[Model], size: int) -> None:
    sizes = model_class.image_sizes
    if size not in sizes:
        listed = [*sizes[:2], "...", sizes[-1]] if len(sizes) > 10 else sizes
        raise UsageError(
            f"This model's networks cannot reach --image-size {size}. They can: {', '.join(map(str, listed))}."
        )


def fingerprint(datasets: Sequence[Dataset]) -> str:
    return "+".join(dataset.summary.fingerprint for dataset in datasets)


def origin(datasets: Sequence[Dataset]) -> str:
    return "+".join(dataset.summary.origin for dataset in datasets)


def is_data_of(record: Record, datasets: Sequence[Dataset]) -> bool:
    """The same pictures in other files will do, and so will the same files under a newer decoder."""
    return record.data_fingerprint == fingerprint(datasets) or record.data_origin == origin(datasets)


def check_same(cluster: Cluster, datasets: Sequence[Dataset]) -> None:
    views = defaultdict(list)
    own = f"{' and '.join(str(len(dataset)) for dataset in datasets)} images, fingerprint {fingerprint(datasets)}"
    for rank, view in enumerate(cluster.gather(own)):
        views[view].append(str(rank))
    if len(views) > 1:
        seen = "; ".join(f"rank {', '.join(ranks)}: {view}" for view, ranks in views.items())
        raise UsageError(f"The ranks see different data ({seen}). Give every host the same files and Pillow.").agreed()


def preview_images(model_class: type[Model], settings: Any, datasets: Sequence[Dataset]) -> list[np.ndarray]:
    """A few fixed images of each domain, in [-1, 1]: from its test folder, if it has a usable one."""
    images = []
    for name, dataset in zip(model_class.domains, datasets, strict=True):
        few = dataclasses.replace(settings, max_images=_PREVIEWED, skip_bad=True)
        if name and settings.data and (source := open_subfolder(settings.data, f"test{name}", few)):
            with contextlib.suppress(UsageError):
                dataset = decoded(source, settings.image_size, settings)
        images.append(from_pixels(dataset.take(dataset.spread(_PREVIEWED), settings.channels, settings.image_size)))
    return images
