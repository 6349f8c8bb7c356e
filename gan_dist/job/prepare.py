"""From a request to a job that is ready to step. Nothing here writes to the run folder."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import tensorflow as tf

from gan_dist import console, urls
from gan_dist.data.loading.feed import Feed
from gan_dist.data.storage import places
from gan_dist.distributed.cluster import join
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.supervision.failure import end_job_on_uncaught_errors
from gan_dist.distributed.sync import SCHEMES
from gan_dist.errors import Failure, UsageError
from gan_dist.inference.compiled import CompiledModel
from gan_dist.job import backup_checks
from gan_dist.job.request import Request
from gan_dist.job.resolve import Resolution, check_model, resolve
from gan_dist.job.standing import Standing
from gan_dist.protocol import registry
from gan_dist.protocol.invariance import find_faults, spare_copy
from gan_dist.protocol.model import batches_of, draws_of
from gan_dist.run_storage.backup.index import check_url
from gan_dist.run_storage.backup.restoring import Restoration
from gan_dist.run_storage.checkpoint import Checkpoint, Record
from gan_dist.run_storage.folder import RunFolder
from gan_dist.run_storage.published.opening import local_path, open_weights, with_discriminator
from gan_dist.run_storage.published.suffixes import has_suffix
from gan_dist.runtime import devices
from gan_dist.runtime.launcher import detect
from gan_dist.settings import migration
from gan_dist.settings.files import read_config
from gan_dist.settings.restoration import DiscriminatorFile
from gan_dist.step import replicas
from gan_dist.step.state import TrainState
from gan_dist.step.trainer import Trainer
from gan_dist.step.transfer import transfer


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
    standing: Standing
    id: str = field(default_factory=lambda: secrets.token_hex(6))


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

    def inspect() -> tuple[Record | None, Checkpoint | None, str | None]:
        nonlocal restoration
        folder.claim(lock=not given.get("dry_run"))
        if "backup" in given:
            backup_checks.check_apart(url := check_url(given["backup"]), folder)
            restoration = Restoration(url, folder)
        elif folder.run_id.exists():
            console.warn(f"{folder.path} has had a backup, which falls behind without --backup.")
        if checkpoint := restoration.to_resume() if restoration else folder.inspect():
            if checkpoint.record.withheld is not None:
                raise UsageError(f"{folder.path} is an export. Give it as --init-from, with a new --out.")
            found.append(checkpoint)
            url_if_fetched = restoration.url if restoration and restoration.is_fetched else None
            with _named_after(url_if_fetched, folder, restoration):
                check_model(request.model, checkpoint.record, restoration.code if restoration else folder)
            _check_beginning(request, checkpoint.record, folder, url_if_fetched)
            return checkpoint.record, None, url_if_fetched
        init_d = request.given_in(DiscriminatorFile).get("init_d")
        if init_d and not given.get("init_from"):
            raise UsageError("--init-d goes with the generator that it was trained against. Give --init-from as well.")
        if given.get("init_from"):
            source = open_weights(given["init_from"], model=_family(request, folder), for_training=True)
            found.append(with_discriminator(source, init_d) if init_d else source)
            return None, dataclasses.replace(found[0], tensors={}), None
        return None, None, None

    record, source, fetched_from = cluster.on_chief(inspect)
    with _named_after(fetched_from, folder, restoration):
        run = resolve(request, record, source, restoration.code if restoration else folder, cluster)
    cluster.on_chief(lambda: backup_checks.name_run(restoration, request, run) if restoration else None)
    s = run.settings
    state = cluster.together(lambda: _build(run, cluster))
    cluster.on_chief(lambda: _check_invariance(run))
    beginning = cluster.on_chief(lambda: _load(state, found[0] if found else None, run.classes, own=record is not None))
    if beginning and not is_repeated:
        console.say(beginning)
    replicas.broadcast(state, cluster)
    trainer = Trainer(state, SCHEMES[s.sync].of(cluster, s))
    spec, rows = state.model.data_spec, trainer.shares.rows
    feed = Feed(spec, run.datasets, s.seed, s.batch_size, rows, trainer.batches, s.patches_per_image)
    return Job(
        **vars(run),
        cluster=cluster,
        state=state,
        trainer=trainer,
        feed=feed,
        folder=folder,
        resumed=record,
        restoration=restoration,
        standing=Standing.of(state, record),
    )


@contextlib.contextmanager
def _named_after(url: str | None, folder: RunFolder, restoration: Restoration | None) -> Iterator[None]:
    """Make errors name the backup for what was fetched from it. `url` is given if that includes the checkpoint."""
    try:
        yield
    except UsageError as error:
        text = str(error).replace(str(restoration.scratch.path), restoration.url) if restoration else str(error)
        if url and text.startswith((f"{folder.path} holds a run", f"{url} holds a run")):
            text = f"{url} holds{text.partition(' holds')[2]}".replace("new --out", "new --backup")
        error.args = (urls.scrubbed(text),)
        raise


def _family(request: Request, folder: RunFolder) -> str | None:
    """The built-in model to read a published weights file for: the requested model, or the one it subclasses."""
    if not ((name := request.model) and local_path(request.given()["init_from"]).is_file()):
        return None
    return registry.family(request.model_class or registry.find(request.named_model(name, folder)))


def _check_beginning(request: Request, record: Record, folder: RunFolder, fetched_from: str | None) -> None:
    """Refuse a run that began from another --init-from, if it is in a backup or in a folder named after that file."""
    given, began = request.given(), record.settings.get("init_from")
    if not (source := given.get("init_from")) or (began and places.real(source) == places.real(began)):
        return
    is_named_after = has_suffix(Path(source)) and not given.keys() & {"out", "model"}
    if fetched_from or is_named_after:
        place, flag = (fetched_from, "--backup") if fetched_from else (folder.path, "--out")
        raise UsageError(
            f"{place} holds a run that began from {began or 'scratch'}. Give a new {flag} to start from {source}, "
            f"or {'leave out --init-from' if fetched_from else f'--out {place}'} to resume that run."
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
        return migration.mended_since(
            found.release,
            is_fine_tuned=bool(s.init_from),
            has_own_batches=batches_of(state.model) > draws_of(state.model),
            has_noisy_scores=bool(s.eval_every) and CompiledModel(state.model).has_noise,
        )
    if found or s.init_from:  # a preset may set init_from
        origin = found or open_weights(str(s.init_from), model=registry.family(type(state.model)), for_training=True)
        return f"Starting from {origin.path}: {transfer(state, origin, classes, whole=own)}."
    if s.freeze_d:
        raise UsageError("--freeze-d keeps layers that have been trained. Give --init-from as well.")
    return ""
