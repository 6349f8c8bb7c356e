"""Save the state when that is due, and whenever it has the best score so far."""

import dataclasses

from gan_dist.data.dataset import fingerprint, origin
from gan_dist.job.callbacks.base import Callback, Moment
from gan_dist.job.callbacks.meter import Meter
from gan_dist.job.prepare import Job
from gan_dist.metrics.scorer import Score
from gan_dist.output import pictures
from gan_dist.output.checkpoint import Record, peek
from gan_dist.settings.layers import storable


class Checkpoints(Callback):
    def __init__(self, job: Job, meter: Meter) -> None:
        self._job, self._meter = job, meter

    def on_state(self, moment: Moment) -> None:
        job, score = self._job, moment.score
        if moment.due.save or (score and self._is_best(score)):
            record = Record(
                step=moment.step,
                settings=storable(job.settings),
                data_fingerprint=fingerprint(job.datasets),
                data_origin=origin(job.datasets),
                classes=job.classes,
                schedule=dataclasses.asdict(job.state.schedule),
                progress=job.state.progress_of_weights,
                seconds=self._meter.seconds,
                score=score.as_json() if score else None,
                frozen=job.state.frozen_hash,
            )
            job.folder.save(record, moment.tensors, job.settings.keep_checkpoints)
            pictures.save_progress(job.folder.animation, job.folder.samples())

    def _is_best(self, score: Score) -> bool:
        step = self._job.folder.best()
        best = None if step is None else peek(self._job.folder.checkpoint_path(step)).score
        return best is None or best["protocol"] != score.protocol or score.values["fd"] < best["fd"]
