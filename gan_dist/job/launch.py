"""A whole job on one rank: join, prepare, train and leave."""

import contextlib
import shlex
import threading
from collections.abc import Iterator
from pathlib import Path

from gan_dist import console, remote
from gan_dist.data.sources.opening import remembering
from gan_dist.distributed.agreement import Vote
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.supervision import signals
from gan_dist.distributed.supervision.watchdog import Watchdog
from gan_dist.errors import Diverged, Failure
from gan_dist.job import loop
from gan_dist.job.callbacks.backup import Backup
from gan_dist.job.callbacks.base import Callbacks
from gan_dist.job.callbacks.checkpoints import retreat
from gan_dist.job.callbacks.standard import standard_callbacks
from gan_dist.job.callbacks.tracking import catch_up
from gan_dist.job.plan import show_plan
from gan_dist.job.planning import MemoryPlan, prepare_to_fit
from gan_dist.job.prepare import Job, connect
from gan_dist.job.request import Request
from gan_dist.job.timetable import Due, Timetable
from gan_dist.job.user_callbacks import UserCallbacks
from gan_dist.protocol import trust
from gan_dist.run_storage.folder import RunFolder
from gan_dist.runtime import devices
from gan_dist.runtime.keras_config import stock_keras
from gan_dist.settings.training import Settings


def train(request: Request, stop: threading.Event, user_callbacks: UserCallbacks) -> Path:
    """Returns the run folder. A run that a signal has stopped is saved, and then raises `SystemExit`."""
    given = request.general()
    cluster = connect(request)
    folder = RunFolder(given["out"])
    watchdog = Watchdog(cluster, timeout := given.get("timeout", Settings.timeout))
    try:
        with devices.placement(), stock_keras(), remembering(), remote.patience(timeout):
            reason = _train(*prepare_to_fit(request, folder, cluster), watchdog, stop, user_callbacks)
    except BaseException as error:
        # If only this rank has failed, keep sending heartbeats until it has printed the error and exited.
        if cluster.size == 1 or (isinstance(error, Failure) and error.is_agreed):
            watchdog.close()
        raise
    finally:
        folder.unlock()
        user_callbacks.wants_stop()  # clear a stop request from the last step, or it would stop the callback's next run
    watchdog.close()
    if Vote.STOP in reason:
        signals.exit_after_saving()
    return folder.path


def _train(
    job: Job, memory: MemoryPlan, watchdog: Watchdog, stop: threading.Event, user_callbacks: UserCallbacks
) -> Vote:
    cluster, state, settings = job.cluster, job.state, job.settings
    backup = Backup(job, job.restoration) if job.restoration else None
    callbacks = Callbacks(standard_callbacks(job, user_callbacks, backup))
    show_plan(job, memory, callbacks.plan())
    if settings.dry_run:
        console.say("The settings and the data are valid. Nothing was written.")
        return Vote.NONE
    timetable = Timetable(
        settings, job.standing, state.step, stop, user_callbacks.wants_stop, keeps_time=cluster.is_chief
    )
    if job.resumed and (state.step >= timetable.end or job.standing.is_out_of_patience):
        limit = "--steps" if state.step >= settings.steps else "--stop-at"
        limit = limit if state.step >= timetable.end else "--patience"
        console.say(f"{job.folder.path} is already at step {state.step}. Raise {limit} to go on.")
        cluster.on_chief(lambda: _catch_up(job, backup))
        return Vote.NONE
    with signals.deferred(stop, *signals.STOPPING):
        reason = Vote.NONE
        with (
            _leaving_together(cluster),
            _uploading_what_is_saved(backup),
            contextlib.closing(callbacks),
            _retreating(job, callbacks),
        ):
            cluster.on_chief(callbacks.on_start)
            if state.step < timetable.end:
                reason = loop.run(job, callbacks, timetable, watchdog)
            else:
                loop.record(job, callbacks, Due(log=True, sample=True, score=False, save=True), is_last=True)
        _say_how_it_ended(job, reason)
        if Vote.STOP not in reason:  # after a signal, time may be short
            cluster.on_chief(callbacks.on_end)
        # The other ranks wait here for rank 0, since a launcher ends every rank at the first non-zero exit status.
        if cluster.on_chief(lambda: _finish(backup, Vote.STOP in reason, stop)):
            reason |= Vote.STOP
        cluster.gather(None)
    return reason


def _catch_up(job: Job, backup: Backup | None) -> None:
    """Bring the run folder, the trackers and the backup up to date, for a run that has no steps left to take."""
    if backup:
        backup.on_start()
    if job.code:
        trust.remember(job.code)
    catch_up(job)
    if backup:
        backup.finish()


def _finish(backup: Backup | None, was_stopped: bool, stop: threading.Event) -> bool:
    """Returns whether the job is to be queued again. After a signal, a backup that is behind must not prevent that."""
    try:
        if backup:
            backup.finish()
    except Failure as failure:
        if not (was_stopped or stop.is_set()):
            raise
        console.warn(str(failure))
        return True
    return False


@contextlib.contextmanager
def _leaving_together(cluster: Cluster) -> Iterator[None]:
    """After a failure that all ranks have, wait until rank 0 has finished writing, or the launcher would kill it."""
    try:
        yield
    except Failure as failure:
        if failure.is_agreed:
            cluster.gather(None)
        raise


@contextlib.contextmanager
def _uploading_what_is_saved(backup: Backup | None) -> Iterator[None]:
    """Finish the backup after a `Failure` too. That also removes from it the checkpoints that have been set aside."""
    try:
        yield
    except Failure:
        try:
            if backup:
                backup.finish()
        except Failure as second:
            console.warn(str(second))
        raise


@contextlib.contextmanager
def _retreating(job: Job, callbacks: Callbacks) -> Iterator[None]:
    try:
        yield
    except Diverged as error:
        if job.cluster.is_chief:
            with contextlib.suppress(Failure):  # a checkpoint that could not be written need not be set aside
                callbacks.on_flush()
            error.args = (f"{error}\n{retreat(job)}",)
        raise


def _say_how_it_ended(job: Job, reason: Vote) -> None:
    step = job.state.step
    finished = step >= job.settings.steps or job.standing.is_out_of_patience
    outcome = "Finished" if finished else "Stopped by a signal" if Vote.STOP in reason else "Paused"
    sample = job.folder.sample_path(step)
    console.say(f"{outcome} at step {step}." + (f" Samples: {sample}" if sample.exists() else ""))
    if job.standing.is_out_of_patience:
        console.say(f"No new best in {job.standing.scores_since_best} scores. Raise --patience to go on.")
    if job.cluster.is_chief and job.settings.eval_every and (best := job.folder.best()) is not None:
        console.say(f"The best by {job.settings.best_by} is step {best}. Use it with --checkpoint best.")
    if not finished:
        console.say(
            "It is saved, and the same command resumes it." if reason else "It is saved. Raise --stop-at to go on."
        )
    if Vote.STOP in reason:
        console.say(f"To bring report.html up to date: gan-dist report {shlex.quote(str(job.folder.path))}")
