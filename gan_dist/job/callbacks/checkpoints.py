"""Save the state when that is due, and whenever it has the best score so far."""

import dataclasses

from gan_dist.data.dataset import fingerprint, origin, outline
from gan_dist.job.callbacks.base import Callback, Moment
from gan_dist.job.callbacks.meter import Meter
from gan_dist.job.prepare import Job
from gan_dist.output.checkpoint import Record
from gan_dist.settings.layers import storable


class Checkpoints(Callback):
    def __init__(self, job: Job, meter: Meter) -> None:
        self._job, self._meter = job, meter

    def on_measure(self, moment: Moment) -> None:
        if moment.due.save and moment.due.score:  # scoring takes long, and may run out of memory
            self._save(moment)

    def on_state(self, moment: Moment) -> None:
        if moment.due.save or (moment.score and self._job.folder.would_be_best(moment.score.as_json())):
            self._save(moment)

    def _save(self, moment: Moment) -> None:
        job = self._job
        record = Record(
            step=moment.step,
            settings=storable(job.settings),
            data_fingerprint=fingerprint(job.datasets),
            data_origin=origin(job.datasets),
            data_outline=outline(job.datasets),
            classes=job.classes,
            schedule=dataclasses.asdict(job.state.schedule),
            progress=job.state.progress_of_weights,
            seconds=self._meter.seconds,
            score=moment.score.as_json() if moment.score else None,
            frozen=job.state.frozen_hash,
        )
        job.folder.save(record, moment.tensors, job.settings.keep_checkpoints)
