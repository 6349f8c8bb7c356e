"""The callbacks of every run, in order."""

from gan_dist.job.callbacks.backup import Backup
from gan_dist.job.callbacks.base import LoopCallback
from gan_dist.job.callbacks.checkpoints import Checkpoints
from gan_dist.job.callbacks.ema import EMA
from gan_dist.job.callbacks.final_page import Report
from gan_dist.job.callbacks.folder import OpenFolder
from gan_dist.job.callbacks.health import Health
from gan_dist.job.callbacks.held_out import HeldOut
from gan_dist.job.callbacks.logs import Logs
from gan_dist.job.callbacks.meter import Meter
from gan_dist.job.callbacks.previews import Previews
from gan_dist.job.callbacks.scores import Scores
from gan_dist.job.callbacks.telling import Measuring, Telling
from gan_dist.job.callbacks.terminal import Terminal
from gan_dist.job.callbacks.tracking import Tracking
from gan_dist.job.prepare import Job
from gan_dist.job.watching import Audience


def standard_callbacks(job: Job, audience: Audience, backup: Backup | None) -> list[LoopCallback]:
    """Order matters: a checkpoint is saved after its log line, which a resumed run then keeps, and before previews."""
    s, ema, meter, logs = job.settings, EMA(job), Meter(job), Logs(job)
    return [
        OpenFolder(job),
        ema,
        Checkpoints(job, meter),
        *([backup] if backup else []),
        *([Scores(job, ema)] if s.eval_every else []),
        Measuring(job, audience),
        *([HeldOut(job)] if s.test_data else []),
        meter,
        logs,
        Terminal(job),
        Previews(job, ema, logs),
        Telling(job, audience),
        Report(job, ema),
        Health(job, ema),
        *(Tracking(job, name) for name in dict.fromkeys(s.track)),
    ]
