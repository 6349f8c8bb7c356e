"""Gather the read errors and bad images that the ranks' data streams meet in mid-run. All ranks call together."""

from gan_dist import console
from gan_dist.data.dataset import identity_of, listing
from gan_dist.data.loading.stream import BadPicture, Streamed
from gan_dist.errors import Failure
from gan_dist.job.prepare import Job
from gan_dist.job.stepping import Lockstep
from gan_dist.job.timetable import Due

_MOST_NAMED = 1000


class StreamErrors:
    def __init__(self, job: Job, stepping: Lockstep) -> None:
        self._job, self._stepping, self._named, self._count = job, stepping, set[str](), 0
        if job.resumed and job.resumed.data.is_flawed:
            if job.resumed.data.plain_outline == identity_of(job.datasets).outline:
                self._allow_repairs()
            else:
                console.warn("Images that could not be read have changed. They are taken as repaired.")

    def fault(self, saved_at: int | None = None) -> Failure | None:
        """The data error that stops some rank from continuing, or None."""
        faults = list(filter(None, self._job.cluster.gather(self._stepping.fault))) if self._job.feed.streams else []
        if not faults:
            return None
        if any(isinstance(fault, BadPicture) for fault in faults):
            self._allow_repairs()
        lines = dict.fromkeys(str(fault) for fault in faults if type(fault) is type(faults[0]))
        text = "\n".join(lines if isinstance(faults[0], BadPicture) else list(lines)[:1])
        return type(faults[0])(text + ("" if saved_at is None else f"\nThe run is saved at step {saved_at}.")).agreed()

    def count(self, due: Due) -> dict[str, float]:
        """For the log: how many bad images were replaced since the last line. A warning names each image once."""
        are_together = due.needs_state or (due.log and self._job.trainer.scheme.lockstep)
        if self._job.feed.streams and are_together:
            self._add([line for lines in self._job.cluster.gather(self._stepping.replaced()) for line in lines])
        if not (due.log and self._count):
            return {}
        count, self._count = self._count, 0
        return {"replaced_pictures": count}

    def _allow_repairs(self) -> None:
        for dataset in self._job.datasets:
            if isinstance(dataset, Streamed):
                dataset.allow_repairs()

    def _add(self, replaced: list[str]) -> None:
        self._count += len(replaced)
        if replaced:
            self._allow_repairs()
        if len(self._named) < _MOST_NAMED and (new := sorted(set(replaced) - self._named)):
            self._named.update(new)
            console.warn(f"Others were drawn in the place of {len(new)} images that cannot be used:{listing(new)}")
