"""From a request to a job that is ready to step. Nothing here writes to the run folder."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf

from gan_dist import console
from gan_dist.backup.fetching import Restoration
from gan_dist.backup.index import RUN_ID, check_url
from gan_dist.cluster import join
from gan_dist.cluster.base import Cluster
from gan_dist.data.feed import Feed
from gan_dist.errors import Failure, UsageError
from gan_dist.job.mended import mended_since
from gan_dist.job.request import Request
from gan_dist.job.resolve import Resolution, check_model, resolve
from gan_dist.output.checkpoint import Checkpoint, Record
from gan_dist.output.folder import RunFolder
from gan_dist.protocol import registry, user_code
from gan_dist.protocol.invariance import find_faults, spare_copy
from gan_dist.published.opening import open_weights
from gan_dist.published.suffixes import has_suffix
from gan_dist.runtime import devices
from gan_dist.runtime.launcher import detect
from gan_dist.settings.files import read_config
from gan_dist.step import replicas
from gan_dist.step.state import TrainState
from gan_dist.step.trainer import Trainer
from gan_dist.step.transfer import transfer
from gan_dist.supervision.failure import end_job_on_uncaught_errors
from gan_dist.sync import SCHEMES


@dataclass(frozen=True)
class Job(Resolution):
    cluster: Cluster
    state: TrainState
    trainer: Trainer
    feed: Feed
    folder: RunFolder
    resumed: Record | None
    """The record of the checkpoint that the run resumes from."""
    restoration: Restoration | None
    """Set only with --backup, and only on rank 0."""


def connect(request: Request) -> Cluster:
    """Join the cluster, using the few settings that have to be known before TensorFlow starts."""
    given = request.general()
    bitwise = given.get("bitwise")
    if bitwise is None:
        with contextlib.suppress(UsageError):  # a rank may not see the run folder
            bitwise = read_config(RunFolder(given["out"]).config).get("bitwise")
    end_job_on_uncaught_errors()
    devices.use_whole_float32()
    only_planned = given.get("workers", 1) > detect().size
    return join.join(
        "auto" if only_planned else given.get("comm", "auto"),
        given.get("device", "auto"),
        bool(bitwise),
        given.get("tpu"),
    )


def prepare(request: Request, folder: RunFolder, cluster: Cluster, is_repeated: bool = False) -> Job:
    """All ranks call this together."""
    given = request.general()
    found: list[Checkpoint] = []  # the checkpoint's tensors stay on rank 0

    restoration: Restoration | None = None
    origin = folder

    def inspect() -> tuple[Record | None, Checkpoint | None]:
        nonlocal restoration, origin
        checkpoint = folder.inspect(lock=not given.get("dry_run"))
        if "backup" in given:
            restoration = Restoration(check_url(given["backup"]), folder)
            if restoration.fetched:
                origin = restoration.fetched
                checkpoint = origin.newest()
        elif (folder.path / RUN_ID).exists():
            console.warn(f"{folder.path} has had a backup, which falls behind without --backup.")
        if checkpoint:
            found.append(checkpoint)
            check_model(request.model, checkpoint.record, origin)
            _check_source(request, checkpoint.record, folder)
            return checkpoint.record, None
        if given.get("init_from"):
            found.append(open_weights(given["init_from"], model=_family(request), for_training=True))
            return None, dataclasses.replace(found[0], tensors={})
        return None, None

    record, source = cluster.on_chief(inspect)
    with _named_after(given.get("backup") if cluster.broadcast(origin is not folder) else None, origin, folder):
        run = resolve(request, record, source, origin, cluster)
    s = run.settings
    state = cluster.together(lambda: _build(run, cluster))
    cluster.on_chief(lambda: _check_invariance(run))
    beginning = cluster.on_chief(lambda: _load(state, found[0] if found else None, run.classes, own=record is not None))
    if beginning and not is_repeated:
        console.say(beginning)
    replicas.broadcast(state, cluster)
    trainer = Trainer(state, SCHEMES[s.sync].of(cluster, s))
    feed = Feed(state.model.data_spec, run.datasets, s.seed, s.batch_size, trainer.shares.rows, trainer.batches)
    return Job(
        **vars(run),
        cluster=cluster,
        state=state,
        trainer=trainer,
        feed=feed,
        folder=folder,
        resumed=record,
        restoration=restoration,
    )


@contextlib.contextmanager
def _named_after(url: str | None, origin: RunFolder, folder: RunFolder) -> Iterator[None]:
    """Make errors name the backup URL that the run was fetched from. The user knows of no run in either folder."""
    try:
        yield
    except UsageError as error:
        text = str(error)
        for place in (origin.path, folder.path):
            if url and text.startswith(f"{place} holds a run"):
                error.args = (url + text.removeprefix(str(place)).replace("new --out", "new --backup"),)
        raise


def _family(request: Request) -> str | None:
    """The built-in model to read a published weights file for: the requested model, or the one it subclasses."""
    if not ((name := request.model) and has_suffix(Path(request.given()["init_from"]))):
        return None
    return registry.family(request.model_class or registry.find(name, last=user_code.search_path(Path(name))))


def _check_source(request: Request, record: Record, folder: RunFolder) -> None:
    """Refuse to resume a folder that is named after the --init-from file but began from another: such names recur."""
    given, began = request.given(), record.settings.get("init_from")
    source = Path(given.get("init_from") or "").expanduser()
    is_named_after = has_suffix(source) and not given.keys() & {"out", "model"}
    if is_named_after and source.resolve() != Path(began or "").expanduser().resolve():
        raise UsageError(
            f"{folder.path} holds a run that began from {began or 'scratch'}. "
            f"Give a new --out to start from {source}, or --out {folder.path} to resume that run."
        )


def _build(run: Resolution, cluster: Cluster) -> TrainState:
    if run.settings.bitwise:
        devices.make_deterministic()
    try:
        with cluster.scope():
            return TrainState(run.model_class, run.settings, len(run.classes))
    except tf.errors.ResourceExhaustedError:
        raise UsageError("The weights and their optimizers do not fit on the device. Give smaller networks.") from None


def _check_invariance(run: Resolution) -> None:
    """Check that a user's model does not depend on the number of workers. The tests check the built-in models."""
    if registry.is_built_in(run.model_class):
        return
    try:
        faults = find_faults(spare_copy(run.model_class, run.settings, len(run.classes)))
    except Failure:
        raise
    except Exception as error:  # the model may still run as a graph; if not, its first step says why
        console.warn(
            f"Whether this model depends on the workers is unknown, as it cannot be run eagerly: {error!r:.200}"
        )
        return
    if faults and run.settings.bitwise:
        raise UsageError("--bitwise cannot hold: " + "\n".join(faults))
    for fault in faults:
        console.warn(fault)


def _load(state: TrainState, found: Checkpoint | None, classes: list[str], own: bool) -> str:
    """`own` says that `found` lies in the run folder: it is the run's last checkpoint, or imported weights.

    Returns a message for the user, or nothing.
    """
    s = state.settings
    if found and own and found.record.data_fingerprint:
        if s.steps < found.record.step:
            raise UsageError(
                f"{s.out} is already at step {found.record.step}, past --steps {s.steps}. "
                "Raise that, or use a new --out."
            )
        state.restore(found)
        return mended_since(found, state.model)
    if found or s.init_from:  # a preset may set init_from
        origin = found or open_weights(str(s.init_from), model=registry.family(type(state.model)), for_training=True)
        return f"Starting from {origin.path}: {transfer(state, origin, classes, whole=own)}."
    if s.freeze_d:
        raise UsageError("--freeze-d keeps layers that have been trained. Give --init-from as well.")
    return ""
