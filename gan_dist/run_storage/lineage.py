"""Which job trained which steps. That tells a run's own checkpoints from those of a copy that went on separately."""

from typing import NamedTuple

from gan_dist.run_storage.checkpoint import Record


class Identity(NamedTuple):
    """Checkpoints with the same identity have the same weights."""

    step: int
    job: str


def identity(record: Record) -> Identity:
    return Identity(record.step, _job_at(record, record.step))


def descends(record: Record, ancestor: Record) -> bool:
    """Whether training passed through `ancestor` on its way to `record`."""
    return ancestor.step <= record.step and _job_at(record, ancestor.step) == _job_at(ancestor, ancestor.step)


def are_related(one: Record, other: Record) -> bool:
    return bool(one.lineage.keys() & other.lineage.keys())


def continued(resumed: Record | None, job: str, step: int) -> dict[str, int]:
    """The lineage of the checkpoint that this job saves at `step`."""
    if resumed is None:
        return {job: -1}
    return resumed.lineage | ({job: resumed.step} if step > resumed.step else {})


def _job_at(record: Record, step: int) -> str:
    return max(((began, job) for job, began in record.lineage.items() if began < step), default=(0, ""))[1]
