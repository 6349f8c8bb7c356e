"""Fit a job into memory: estimate its peak from the traced step, and divide the batch until it fits."""

import dataclasses
import gc
import math
from collections.abc import Callable
from typing import NamedTuple

from gan_dist.distributed.cluster.base import Cluster
from gan_dist.errors import UsageError
from gan_dist.job import memory
from gan_dist.job.estimate import Estimate, estimate
from gan_dist.job.prepare import Job, prepare
from gan_dist.job.request import Request
from gan_dist.run_storage.folder import RunFolder
from gan_dist.runtime.chunked import check_elements
from gan_dist.runtime.footprint import MOST_ELEMENTS, Footprint
from gan_dist.settings.batching import divisors

_LAST_RESORT = 0.9
"""Groups of one have no statistics, so groups of two may take this share of the memory."""


class MemoryPlan(NamedTuple):
    estimates: list[Estimate]
    """For this rank's host, and its GPU if it has one."""
    remarks: list[str]


def prepare_to_fit(request: Request, folder: RunFolder, cluster: Cluster) -> tuple[Job, MemoryPlan]:
    """All ranks call this together. A new run whose groups are too large is prepared again with smaller ones."""
    job, remarks = prepare(request, folder, cluster), []
    is_new = not (job.resumed and job.resumed.data_fingerprint)
    may_regroup = is_new and not {"group_size", "micro_batch"} & request.given().keys()
    asked, batch = job.settings.group_size, job.settings.batch_size
    while True:
        fit = _divide(job)
        group = _smaller_group(job, fit) if may_regroup else None
        if group is None:
            break
        del job
        gc.collect()
        job = prepare(request.with_values(batch_size=batch, group_size=group), folder, cluster, is_repeated=True)
        remarks = [f"groups of {asked} would not fit, so batch norm and minibatch stddev see {group} at a time"]
    cluster.together(lambda: _check(job, fit))
    if fit.samples < fit.asked:
        remarks.append(f"--micro-batch {fit.samples}, to fit in memory; that changes only the rounding")
    if job.settings.eager:
        remarks.append("under --eager the steps are not traced, so their memory is not planned")
    return job, MemoryPlan(fit.estimates, remarks)


@dataclasses.dataclass(frozen=True)
class _Fit:
    asked: int
    samples: int
    """How many pass through the networks at once."""
    step: Footprint
    estimates: list[Estimate]

    def most(self, share_of: Callable[[Estimate], float]) -> float:
        """How many samples would fit at once in this share of each memory, and in a tensor."""
        by_size = self.samples * MOST_ELEMENTS / max(1, self.step.largest)
        return min(by_size, *(self.samples * each.scale_to_fit(share_of(each)) for each in self.estimates))


def _divide(job: Job) -> _Fit:
    """Give the trainer the fewest passes that fit, unless the user has chosen them."""
    s, cluster, trainer = job.settings, job.cluster, job.trainer
    share = memory.share_of(s, cluster)
    asked = samples = min(share, trainer.shares.chunk)
    if not s.micro_batch:  # a trace holds constants that grow with the batch, so spare it one that is far too large
        samples = _even_pass(share, min(asked, *cluster.gather(memory.most_samples(job.state.model))), s.group_size)
        samples = asked if samples >= _even_pass(share, asked, s.group_size) else samples
    while True:
        if samples != min(len(trainer.shares.rows), trainer.shares.chunk) or cluster.size > 1:
            trainer.divide(samples)
        step = cluster.together(trainer.footprint) if job.state.step < s.steps and not s.eager else Footprint(0, 0)
        fit = _Fit(asked, samples, step, estimate(job, step, samples))
        most = min(cluster.gather(fit.most(lambda each: each.preferred)))
        if most >= samples or samples == s.group_size or s.micro_batch or not step.peak:
            return fit
        samples = _even_pass(share, most, s.group_size)


def _even_pass(share: int, most: float, group: int) -> int:
    """The size of as few and as equal passes as there can be, of whole groups."""
    groups = share // group
    passes = math.ceil(groups / max(1, math.floor(most / group)))
    return math.ceil(groups / passes) * group


def _smaller_group(job: Job, fit: _Fit) -> int | None:
    s = job.settings
    if fit.samples > s.group_size or not fit.step.peak:
        return None
    limits = job.cluster.gather((fit.most(lambda each: each.preferred), fit.most(lambda each: _LAST_RESORT)))
    preferred, last_resort = map(min, zip(*limits, strict=True))
    most = max(1, preferred, min(2, last_resort))
    return max(size for size in divisors(s.batch_size) if size <= most) if most < s.group_size else None


def _check(job: Job, fit: _Fit) -> None:
    s, group = job.settings, job.settings.group_size
    memory.check_passes(memory.share_of(s, job.cluster), fit.samples)
    check_elements(fit.step, "Give a smaller --micro-batch, --group-size or --batch-size, or more workers.")
    remedy = "Give a smaller --micro-batch, or leave it out."
    if fit.samples == group:
        remedy = f"Give {'a smaller --group-size, ' * (group > 1)}fewer workers a host, or smaller networks or images."
    for each in fit.estimates:
        if each.total - each.doubtful > each.limit:
            raise UsageError(f"With {fit.samples} samples at once, this needs {each}. {remedy}")
