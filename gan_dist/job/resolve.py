"""Work out a run's settings, in one pass, from the request, the stored run, the data and the machines."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from gan_dist.data import domains
from gan_dist.data.dataset import Dataset
from gan_dist.data.loading.cache_or_stream import LoadMode
from gan_dist.distributed.agreement import check_same_data
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.sync import SCHEMES
from gan_dist.errors import UsageError
from gan_dist.job.choice import Choice, choose
from gan_dist.job.inherited_settings import inherited_settings
from gan_dist.job.inputs import check_resumed_data, open_data
from gan_dist.job.memory import planned_ranks
from gan_dist.job.request import Request
from gan_dist.metrics.extractors import features_for
from gan_dist.protocol import registry, trust, user_code
from gan_dist.protocol.building import build_model, completed
from gan_dist.protocol.model import Model, draws_of
from gan_dist.run_storage.checkpoint import Checkpoint, Record
from gan_dist.run_storage.folder import RunFolder
from gan_dist.run_storage.published.suffixes import has_suffix
from gan_dist.runtime import devices
from gan_dist.settings import batching, migration
from gan_dist.settings.layers import Layers, check_resume, merge
from gan_dist.settings.schema import check
from gan_dist.settings.training import PairedSettings, Resolved, Settings

DEFAULT_STEPS = 10_000
_LEAST_SCORED, _MOST_SCORED = 500, 2000


@dataclass(frozen=True)
class Resolution:
    model_class: type[Model]
    settings: Resolved
    datasets: list[Dataset]
    mode: LoadMode
    remark: str
    """A note for the plan, if the batch size or the group size was adjusted."""
    choice: Choice | None
    """What --model auto chose."""
    is_default_model: bool
    code: trust.Code | None
    """For a model in a user's file."""

    @property
    def classes(self) -> list[str]:
        return self.datasets[0].summary.classes


def resolve(
    request: Request, record: Record | None, source: Checkpoint | None, folder: RunFolder, cluster: Cluster
) -> Resolution:
    """All ranks call this together. Nothing changes the result later.

    `record` belongs to the checkpoint to resume, and `source` is the checkpoint that a new run starts from.
    """
    accelerated, given = all(cluster.gather(cluster.accelerated)), request.given()
    is_auto = given.get("model") == registry.AUTO and not (record or source)
    choice = _choose(request, cluster, accelerated) if is_auto else None
    found = cluster.on_chief(lambda: _find_model(request, choice, record, source, folder))
    name, code = (found, None) if isinstance(found, str) else (str(found.file), found)
    model_class = request.model_class or cluster.together(lambda: registry.find(found))
    draft, remark = cluster.together(lambda: _as_asked(request, name, model_class, choice, record, source, cluster))
    draft = dataclasses.replace(draft, precision=_precision(draft, cluster))  # type: ignore[arg-type]
    file, flags = request.layers(model_class.Settings)
    draft, datasets, mode = open_data(model_class, draft, record, source, cluster, file | flags)
    check_same_data(cluster, datasets)
    cluster.on_chief(lambda: check_resumed_data(record, draft, datasets, folder))
    settings = cluster.together(lambda: _completed(model_class, draft, datasets, accelerated))
    is_default_model = not (record or source or "model" in given)
    return Resolution(model_class, settings, datasets, mode, remark, choice, is_default_model, code)


def _choose(request: Request, cluster: Cluster, accelerated: bool) -> Choice:
    file, flags = request.layers(PairedSettings, strict=False)
    if cluster.size > 1:
        domains.list_together(cluster, Model, PairedSettings(**file | flags))
    return cluster.on_chief(lambda: choose(file | flags, accelerated))


def check_model(name: str | None, record: Record, folder: RunFolder) -> None:
    stored = record.settings["model"]
    name = name or stored
    if not (registry.is_file(name) and registry.is_file(stored)):
        check_resume(Settings, {"model": name}, record.settings, folder.path)
    elif folder.model_file.exists() and Path(name).exists():
        for copy, original in code_copies(Path(name), folder).items():  # compare the code, as the files may move
            if copy.exists() and not user_code.is_same_code(original, copy):
                raise UsageError(
                    f"The code in {original} has changed since {folder.path} began. Resume with --model "
                    f"{folder.model_file} if you trust that copy. Or use a new --out, with --init-from {folder.path} "
                    "to keep the weights."
                )


def code_copies(model_file: Path, folder: RunFolder) -> dict[Path, Path]:
    """Map each copy's path in the run folder to the user's original. Empty if the model is the run's own copy."""
    if model_file.resolve() == folder.model_file.resolve():
        return {}
    modules = {folder.modules / place: file for place, file in user_code.own_modules(model_file).items()}
    return {folder.model_file: model_file} | modules


def _find_model(
    request: Request, choice: Choice | None, record: Record | None, source: Checkpoint | None, folder: RunFolder
) -> str | trust.Code:
    given = choice.model if choice else request.model
    if source and not given:
        record, folder = source.record, RunFolder.around(source.path)
        is_unnamed = not request.given().keys() & {"out", "model"}
        if record.settings["model"] != Settings.model and is_unnamed and not has_suffix(source.path):
            raise UsageError("The run folder is named after --model. Give --out, or --model as well.")
    if given:
        return request.named_model(given, folder)
    name = record.settings["model"] if record else Settings.model
    return trust.of_run(name, folder, request.trusts_code, prefer_original=True) if registry.is_file(name) else name


def _as_asked(
    request: Request,
    name: str,
    model_class: type[Model],
    choice: Choice | None,
    record: Record | None,
    source: Checkpoint | None,
    cluster: Cluster,
) -> tuple[Settings, str]:
    schema, out = model_class.Settings, request.general()["out"]
    file, flags = request.layers(schema)
    stored = migration.of_checkpoint(schema, record.settings, out) if record else {}
    if record and record.data_fingerprint:
        check_resume(schema, file | flags | {"model": stored["model"]}, stored, out)
    elif record:  # imported weights fix only the architecture, which is checked when they are loaded
        for key in (
            "batch_size",
            "group_size",
            "stream",
            "masks",
            "sides",
            "pixel_types",
            "clip_values",
            "frame_every",
        ):
            del stored[key]
        stored["init_from"] = out  # training them is fine-tuning
    layers = Layers(stored, file, flags | {"model": name, "out": out}, chosen=choice.values if choice else {})
    if source:
        layers = dataclasses.replace(
            layers, source=inherited_settings(model_class, name, source, layers.given.get("image_size"))
        )
    alone = merge(schema, model_class.presets, layers)
    planned = planned_ranks(alone, cluster)
    workers = planned if planned > 1 else cluster.workers
    draft = merge(schema, model_class.presets, layers, workers)
    assert draft.group_size
    batching.check_workers(draft.batch_size, draft.group_size, workers, resuming="group_size" in stored)
    devices.check_gpu_count(draft.device, planned)
    SCHEMES[draft.sync].check(draft, max(cluster.size, planned), cluster.replicas)
    if draft != alone:
        return draft, f"fitted to {workers} workers, from {alone.batch_size} in groups of {alone.group_size}"
    if stored.get("group_size", draft.group_size) != draft.group_size:
        return draft, f"from here on, {batching.regrouping(stored['group_size'], draft.group_size)}"
    return draft, ""


def _precision(settings: Settings, cluster: Cluster) -> str:
    shared = set.intersection(*cluster.gather(cluster.fast_precisions()))
    if settings.precision != "auto":
        return settings.precision
    return next((name for name in ("bfloat16", "float16") if name in shared), "float32")


def _completed(model_class: type[Model], draft: Settings, datasets: Sequence[Dataset], accelerated: bool) -> Resolved:
    """The settings with the model's own defaults filled in, and --epochs converted to steps."""
    classes = len(datasets[0].summary.classes)
    s = completed(model_class, draft, classes, accelerated)
    if s.steps is None and s.epochs is not None:
        images = draws_of(build_model(model_class, s, classes)) * s.batch_size
        steps = math.ceil(round(s.epochs * (max(map(len, datasets)) * (s.patches_per_image or 1) / images), 6))
        s = completed(model_class, dataclasses.replace(draft, steps=steps), classes, accelerated)  # it may need them
    s = s.with_defaults(steps=DEFAULT_STEPS, eval_count=min(max(_LEAST_SCORED, *map(len, datasets)), _MOST_SCORED))
    if s.eval_every:
        own = {"best_by": model_class.best_by or ("l1" if model_class.paired else "fd")}
        s = s.with_defaults(**check(Settings, own, f"the model {model_class.__name__}"))
        s = dataclasses.replace(s, features=features_for(s.features, (*s.height_and_width, s.channels)))
    return cast(Resolved, dataclasses.replace(s, epochs=None))
