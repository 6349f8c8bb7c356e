"""From a request to a trainer that is ready to step. Nothing here writes to the run folder."""

import ast
import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gan_dist import console
from gan_dist.cluster import devices, join
from gan_dist.cluster.base import Cluster
from gan_dist.cluster.launcher import detect
from gan_dist.data.dataset import Dataset
from gan_dist.errors import UsageError
from gan_dist.output.checkpoint import Checkpoint, Record
from gan_dist.output.folder import RunFolder, open_checkpoint
from gan_dist.settings import batching
from gan_dist.settings.files import read_config
from gan_dist.settings.resolve import check_resume, resolve
from gan_dist.settings.schema import as_stored
from gan_dist.settings.training import Settings
from gan_dist.training import domains, registry, replicas, state
from gan_dist.training.model import Model
from gan_dist.training.request import Request
from gan_dist.training.schedule import Schedule
from gan_dist.training.trainer import Trainer


@dataclass(frozen=True)
class Job:
    trainer: Trainer
    datasets: list[Dataset]
    folder: RunFolder
    record: Record | None
    """Of the checkpoint that the run goes on from."""
    remark: str
    """How the batch and its groups came about, if that needs saying."""


def connect(given: dict[str, Any]) -> Cluster:
    """Join the cluster, by the few settings that have to be known before TensorFlow starts."""
    bitwise = given.get("bitwise")
    if bitwise is None:
        with contextlib.suppress(UsageError):  # a rank may not see the run folder
            bitwise = read_config(RunFolder(given["out"]).config).get("bitwise")
    devices.use_whole_float32()
    only_planned = given.get("workers", 1) > detect().size
    return join.join(
        "auto" if only_planned else given.get("comm", "auto"),
        given.get("device", "auto"),
        bool(bitwise),
        given.get("tpu"),
    )


def prepare(request: Request, folder: RunFolder, cluster: Cluster) -> Job:
    given = request.general()
    found: list[Checkpoint] = []  # the tensors stay with the chief

    def inspect() -> Record | None:
        if checkpoint := folder.inspect(lock=not given.get("dry_run")):
            found.append(checkpoint)
            _check_model(given.get("model"), checkpoint.record, folder)
        return checkpoint.record if checkpoint else None

    record = cluster.on_chief(inspect)
    model_class, settings, remark = cluster.together(lambda: _settle(request, record, folder, cluster))
    settings, datasets = cluster.together(lambda: domains.load_domains(model_class, settings))
    domains.check_same(cluster, datasets)
    if record and record.data_fingerprint and not domains.is_data_of(record, datasets):
        was = record.settings.get("data") or record.settings.get("data_a") or "the bundled sample"
        raise UsageError(
            f"{folder.path} holds a run on other data: {was}, as it was then. To train on this data, use a new --out, "
            f"with --init-from {folder.path} to keep the weights."
        ).agreed()
    settings = dataclasses.replace(settings, precision=_precision(settings, cluster))
    trainer = cluster.together(lambda: _build(model_class, settings, datasets, cluster))
    cluster.on_chief(lambda: _load(trainer, found[0] if found else None))
    replicas.deal_out(trainer)
    return Job(trainer, datasets, folder, record, remark)


def _check_model(name: str | None, record: Record, folder: RunFolder) -> None:
    stored = record.settings["model"]
    name = name or stored
    if not (registry.is_file(name) and registry.is_file(stored)):
        check_resume({"model": name}, record.settings, folder.path)
    elif folder.model_file.exists() and Path(name).exists():
        # Comments and layout may change, and the file may move.
        now, then = (ast.dump(ast.parse(path.read_bytes())) for path in (Path(name), folder.model_file))
        if now != then:
            raise UsageError(
                f"The code in {name} has changed since {folder.path} began. Resume with --model {folder.model_file}, "
                f"or use a new --out, with --init-from {folder.path} to keep the weights."
            )


def _settle(
    request: Request, record: Record | None, folder: RunFolder, cluster: Cluster
) -> tuple[type[Model], Any, str]:
    given = request.general()
    name = given.get("model") or (record.settings["model"] if record else Settings.model)
    if "model" not in given and registry.is_file(name) and not Path(name).exists() and folder.model_file.exists():
        name = str(folder.model_file.absolute())
    model_class = request.model_class or registry.find(name)
    file, flags = request.layers(model_class.Settings)
    stored = as_stored(model_class.Settings, record.settings, str(folder.path)) if record else {}
    if record and record.data_fingerprint:
        check_resume(file | flags | {"model": stored["model"]}, stored, folder.path)
    elif record:  # imported weights fix the networks, which loading them checks, and nothing else
        stored = {key: value for key, value in stored.items() if key not in ("batch_size", "group_size")}
    layers = (model_class.Settings, model_class.presets, file, flags | {"model": name, "out": given["out"]}, stored)
    planned = given.get("workers", 1) if cluster.size == 1 else 1  # a dry run plans for ranks that it does not start
    workers = planned if planned > 1 else cluster.workers
    settings, alone, remark = resolve(*layers, workers), resolve(*layers), ""
    batching.check_workers(settings.batch_size, settings.group_size, workers, resuming="group_size" in stored)
    devices.check_gpu_count(settings.device, planned)
    if settings != alone:
        remark = f"fitted to {workers} workers, from {alone.batch_size} in groups of {alone.group_size}"
    elif stored.get("group_size", settings.group_size) != settings.group_size:
        remark = f"from here on, {batching.regrouping(stored['group_size'], settings.group_size)}"
    if settings.sync == "async-sgd" and max(cluster.size, planned) > 1:
        join.require_mpi("async-sgd")
    if settings.sync != "sync-sgd" and cluster.replicas > 1:
        raise UsageError(
            f"The devices of one process share their weights, so {settings.sync} needs a process a device."
        )
    if settings.bitwise:
        devices.make_deterministic()
    return model_class, settings, remark


def _precision(settings: Any, cluster: Cluster) -> str:
    shared = set.intersection(*cluster.gather(cluster.fast_precisions()))
    if settings.precision != "auto":
        return settings.precision
    return next((name for name in ("bfloat16", "float16") if name in shared), "float32")


def _build(model_class: type[Model], settings: Any, datasets: list[Dataset], cluster: Cluster) -> Trainer:
    settings = model_class.complete(settings, len(datasets[0].summary.classes))
    trainer = Trainer(model_class, settings, datasets, cluster)
    for path, layer, replacement in state.impure_layers(trainer.model):
        message = f"{path} is Keras's {type(layer).__name__}, whose result depends on the workers. Use {replacement}."
        if settings.bitwise:
            raise UsageError(f"--bitwise cannot hold: {message}")
        console.warn(message)
    return trainer


def _load(trainer: Trainer, found: Checkpoint | None) -> None:
    if found and found.record.data_fingerprint:
        replicas.restore(trainer, found.tensors, found.record.settings["group_size"])
        trainer.step = found.record.step
        if trainer.settings.steps < trainer.step:
            raise UsageError(
                f"{trainer.settings.out} is already at step {trainer.step}, past --steps {trainer.settings.steps}. "
                "Raise that, or use a new --out."
            )
        trainer.schedule = Schedule(**found.record.schedule).continued(trainer.step, trainer.settings.steps)
    elif origin := found or (open_checkpoint(trainer.settings.init_from) if trainer.settings.init_from else None):
        if origin.record.settings["image_size"] == trainer.settings.image_size:  # networks that have grown stay grown
            trainer.schedule = Schedule(trainer.settings.steps, reached=origin.record.progress * trainer.has_stages)
        lacking = replicas.adopt(trainer, origin.tensors, str(origin.path))
        console.say(
            f"Starting from the weights in {origin.path}" + f", with new ones for {', '.join(lacking)}" * bool(lacking)
        )
