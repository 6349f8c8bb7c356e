"""The callbacks of every run, in order."""

from gan_dist.job.callbacks.backup import Backup
from gan_dist.job.callbacks.base import LoopCallback
from gan_dist.job.callbacks.checkpoints import Checkpoints
from gan_dist.job.callbacks.ema import EMA
from gan_dist.job.callbacks.folder import OpenFolder
from gan_dist.job.callbacks.health import Health
from gan_dist.job.callbacks.held_out import HeldOut
from gan_dist.job.callbacks.logs import Logs
from gan_dist.job.callbacks.meter import Meter
from gan_dist.job.callbacks.previews import Animation, Previews
from gan_dist.job.callbacks.report import Report
from gan_dist.job.callbacks.scores import Scores
from gan_dist.job.callbacks.terminal import Terminal
from gan_dist.job.callbacks.tracking import Tracking
from gan_dist.job.callbacks.user import UserEvents, UserMeasures
from gan_dist.job.prepare import Job
from gan_dist.job.user_callbacks import UserCallbacks


def standard_callbacks(job: Job, user_callbacks: UserCallbacks, backup: Backup | None) -> list[LoopCallback]:
    """All ranks call this together."""
    s, ema = job.settings, EMA(job)
    shared = [*([Scores(job, ema)] if s.eval_every else []), *([HeldOut(job)] if s.test_data else [])]
    own = job.cluster.together(lambda: _of_chief(job, user_callbacks, backup, ema) if job.cluster.is_chief else [])
    return [ema, *shared, *own]


def _of_chief(job: Job, user_callbacks: UserCallbacks, backup: Backup | None, ema: EMA) -> list[LoopCallback]:
    meter, logs, events, health = Meter(job), Logs(job), UserEvents(job, user_callbacks), Health(job, ema)
    upload = backup.nudge if backup else lambda: None
    return [
        *([backup] if backup else []),
        OpenFolder(job, upload),
        Checkpoints(job, meter, health, upload),
        UserMeasures(job, user_callbacks),
        meter,
        logs,
        Terminal(job),
        Previews(job, ema, [logs.show, events.show]),
        Animation(job, ema, upload),
        events,
        Report(job, ema),
        health,
        *(Tracking(job, name) for name in dict.fromkeys(job.settings.track)),
    ]
