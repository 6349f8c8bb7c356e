"""Save a checkpoint when one is due, and whenever the score is the best so far. A thread writes it beside training.

Weights can have diverged and still be finite. So older checkpoints are deleted only once training has continued
successfully from a newer one.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence

import numpy as np

from gan_dist import console
from gan_dist.data.dataset import identity_of
from gan_dist.distributed.agreement import Vote
from gan_dist.errors import Failure
from gan_dist.job.background import Tasks, Worker, is_interrupted
from gan_dist.job.callbacks.base import LoopCallback, StepContext
from gan_dist.job.callbacks.health import Health
from gan_dist.job.callbacks.held_out import losses_of
from gan_dist.job.callbacks.meter import Meter
from gan_dist.job.prepare import Job
from gan_dist.run_storage import lineage
from gan_dist.run_storage.checkpoint import Record
from gan_dist.step.results import StepReport

_PROOF = 5
"""This many finite steps in a row show that the checkpoints before them are valid."""
_LOG_SECONDS = 1.0
"""A checkpoint waits this long at most for its step's line of the log, which a resume from it would never write."""


class Checkpoints(LoopCallback):
    def __init__(self, job: Job, meter: Meter, health: Health, on_saved: Callable[[], None]) -> None:
        """`on_saved` is called from the writing thread, after a checkpoint is written and after pruning."""
        self._job, self._meter, self._health, self._on_saved = job, meter, health, on_saved
        self._writer = Worker("checkpoints")
        self._tasks = Tasks[None](self._writer)
        self._is_logged = threading.Event()
        self._streaks = {job.resumed.step: 0} if job.resumed else {}
        """For each checkpoint not yet known to be valid, the number of finite steps in a row since it was saved."""

    def on_step(self, step: int, reports: Sequence[StepReport]) -> None:
        for report in reports if self._streaks else ():
            self._streaks = {saved: streak + 1 if report.finite else 0 for saved, streak in self._streaks.items()}
            proven = [saved for saved, streak in self._streaks.items() if streak >= _PROOF]
            if proven := [saved for saved in proven if self._health.has_checked(saved)]:
                self._streaks = {saved: streak for saved, streak in self._streaks.items() if saved not in proven}
                self._tasks.submit(functools.partial(self._prune, max(proven)))

    def vote(self) -> Vote:
        """After a failed write, ask for a checkpoint, so that all ranks meet and `on_flush` tells them of it."""
        return Vote.SAVE if self._tasks.has_failed else Vote.NONE

    def on_flush(self) -> None:
        self._tasks.wait()

    on_finish = on_flush

    def on_snapshot(self, moment: StepContext) -> None:
        if moment.due.save:
            self._is_logged = threading.Event()
            if moment.due.score or not moment.due.log:
                self._is_logged.set()
            self._save(moment)
            if moment.due.score:  # a score that ran out of memory would end the process, and the write with it
                self._tasks.wait()

    def on_state(self, moment: StepContext) -> None:
        self._is_logged.set()
        if moment.score and (moment.due.save or moment.is_best):
            self._tasks.wait()
            self._save(moment)

    def close(self) -> None:
        self._writer.close()
        try:
            if not is_interrupted():
                self._tasks.wait()
        except Failure as failure:  # another error is already ending the run
            console.warn(str(failure))

    def on_end(self) -> None:
        """No step follows the last checkpoint, so validate it by a forward pass before deleting older ones."""
        job, step = self._job, self._job.state.step
        if not (surplus := job.folder.surplus(job.settings.keep_checkpoints)):
            return
        try:
            losses = losses_of(job.trainer, job.feed.forgiving(), step)
        except Exception as error:  # training is done, so the only cost is keeping an extra checkpoint
            console.warn_of("checking the last checkpoint", error)
            return
        if all(np.isfinite(each).all() for each in losses.values()):
            job.folder.prune(job.settings.keep_checkpoints, before=step)
        else:
            console.warn(f"The losses at step {step} are not finite, so the checkpoint of step {surplus[-1]} stays.")

    def _save(self, moment: StepContext) -> None:
        score = moment.score.as_json() if moment.score else None
        record = dataclasses.replace(record_of(self._job, moment.step), seconds=self._meter.seconds, score=score)
        tensors, average, is_logged = moment.tensors, moment.average, self._is_logged

        def write() -> None:
            is_logged.wait(_LOG_SECONDS)
            self._job.folder.save(record, tensors | average.tensors())
            self._on_saved()

        moment.saving = self._tasks.submit(write)
        self._streaks[moment.step] = 0

    def _prune(self, sound: int) -> None:
        if (folder := self._job.folder).checkpoint_path(sound).exists():  # or its write has failed
            folder.mark_sound(sound)
            folder.prune(self._job.settings.keep_checkpoints, before=sound)
            self._on_saved()


def record_of(job: Job, step: int) -> Record:
    data = identity_of(job.datasets)
    return Record(
        step=step,
        settings=job.standing.stored(job.settings),
        data_fingerprint=data.fingerprint,
        data_origin=data.origin,
        data_outline=data.outline,
        data_shapes=[dataset.summary.typical_shape for dataset in job.datasets],
        classes=job.classes,
        schedule=dataclasses.asdict(job.state.schedule),
        progress=job.state.progress_of_weights,
        frozen=job.state.frozen_hash,
        lineage=lineage.continued(job.resumed, job.id, step),
        scores_since_best=job.standing.scores_since_best,
    )


def retreat(job: Job) -> str:
    """After a divergence, rank 0 sets aside the checkpoints that may be affected. Returns a message for the user."""
    left, doubtful = job.folder.retreat(job.resumed.step if job.resumed else None)
    text = "No checkpoint is known to be good, so the same command starts again."
    if left is not None:
        is_sound = left == job.folder.sound_step() or not job.resumed or left < job.resumed.step
        which = "last good" if is_sound else "oldest"
        path = job.folder.checkpoint_path(left)
        text = f"The {which} checkpoint is {path}, and the same command resumes from step {left}."
    if doubtful:
        text += f" Those that may be ruined (step {', '.join(map(str, doubtful))}) are set aside as .diverged."
    return text
