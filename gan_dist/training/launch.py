"""A whole job on one rank: join, prepare, train and leave."""

import signal
import threading
from pathlib import Path

from gan_dist import console
from gan_dist.cluster import devices, signals
from gan_dist.cluster.base import Cluster
from gan_dist.cluster.watchdog import Watchdog
from gan_dist.errors import Failure
from gan_dist.output.folder import RunFolder
from gan_dist.settings.training import Settings
from gan_dist.training.job import connect, prepare
from gan_dist.training.loop import Loop
from gan_dist.training.plan import show_plan
from gan_dist.training.recorder import Due, Recorder
from gan_dist.training.request import Request
from gan_dist.training.wishes import Wish


def train(request: Request, stop: threading.Event) -> Path:
    """Returns the run folder. A run that a signal has stopped is saved, and then raises `SystemExit`."""
    given = request.general()
    cluster = connect(given)
    folder = RunFolder(given["out"])
    watchdog = Watchdog(cluster, given.get("timeout", Settings.timeout))
    try:
        with devices.placement():
            reason = _train(request, folder, cluster, watchdog, stop)
    except BaseException as error:
        # After a failure of this rank alone, it beats on until it has said why.
        if cluster.size == 1 or (isinstance(error, Failure) and error.is_agreed):
            watchdog.close()
        raise
    finally:
        folder.unlock()
    watchdog.close()
    if Wish.STOP in reason:
        raise SystemExit(signals.REQUEUE_STATUS)
    return folder.path


def _train(request: Request, folder: RunFolder, cluster: Cluster, watchdog: Watchdog, stop: threading.Event) -> Wish:
    job = prepare(request, folder, cluster)
    trainer, settings = job.trainer, job.trainer.settings
    recorder = cluster.together(lambda: Recorder(job) if cluster.is_chief else None)
    show_plan(job)
    if settings.dry_run:
        console.say("The settings and the data are sound. Nothing was written.")
        return Wish.NONE
    loop = Loop(trainer, recorder, stop)
    if job.record and trainer.step >= loop.end:
        limit = "--steps" if trainer.step >= settings.steps else "--stop-at"
        console.say(f"{folder.path} is already at step {trainer.step}. Raise {limit} to go on.")
        return Wish.NONE
    with signals.deferred(stop, signal.SIGTERM, signal.SIGINT):
        cluster.on_chief(lambda: recorder.open() if recorder else None)
        reason = Wish.NONE
        if trainer.step < loop.end:
            reason = loop.run(watchdog)
        else:
            loop.record(Due(log=True, sample=True, score=False, save=True))
        if Wish.STOP not in reason:  # after a signal, time may be short
            cluster.on_chief(lambda: recorder.finish() if recorder else None)
        finished = trainer.step >= settings.steps
        state = "Finished" if finished else "Stopped by a signal" if Wish.STOP in reason else "Paused"
        console.say(f"{state} at step {trainer.step}. Samples: {folder.sample_path(trainer.step)}")
        if not finished:
            console.say(
                "It is saved, and the same command resumes it." if reason else "It is saved. Raise --stop-at to go on."
            )
        cluster.gather(None)  # a launcher ends every rank at the first non-zero status
    return reason
