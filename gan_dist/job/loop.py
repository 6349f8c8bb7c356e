"""The training loop: step, and call the callbacks."""

import contextlib
from collections.abc import Mapping

from gan_dist.distributed.agreement import Vote
from gan_dist.distributed.supervision.watchdog import Watchdog
from gan_dist.errors import Failure
from gan_dist.job.callbacks.base import Callbacks, StepContext
from gan_dist.job.prepare import Job
from gan_dist.job.stepping import stepping_for
from gan_dist.job.stream_errors import StreamErrors
from gan_dist.job.timetable import Due, Timetable
from gan_dist.step import replicas


def run(job: Job, callbacks: Callbacks, timetable: Timetable, watchdog: Watchdog) -> Vote:
    """Train to the end, or until patience runs out or the ranks vote to stop. Returns those votes, if any."""
    state = job.state
    with contextlib.closing(stepping_for(job, watchdog, timetable.end)) as stepping:
        stream_errors = StreamErrors(job, stepping)
        stepping.foresee(first=True)
        if fault := stream_errors.fault():
            if job.resumed:  # save, so that the checkpoint accepts the data once its bad images are repaired
                record(job, callbacks, Due(log=False, sample=False, score=False, save=True), is_last=True)
            raise fault
        if job.resumed and job.standing.has_missed(job.resumed):
            record(job, callbacks, Due(log=True, sample=False, score=True, save=True))
        while not job.standing.is_out_of_patience:
            meeting = timetable.next_meeting(state.step)
            votes = stepping.advance(timetable.vote(state.step) | stepping.foresee() | callbacks.vote(), meeting)
            due, is_last = timetable.due(state.step, votes, meeting), timetable.is_last(state.step, votes)
            callbacks.on_step(state.step, stepping.reports(wait=any(due)))
            fault = stream_errors.fault(saved_at=state.step) if Vote.STOP in votes else None
            if any(due):
                record(job, callbacks, due, stream_errors.count(due), is_last)
                timetable.done(state.step, due)
            if fault:
                raise fault
            if is_last:
                return votes if state.step < job.settings.steps else Vote.NONE
    return Vote.NONE


def record(
    job: Job, callbacks: Callbacks, due: Due, values: Mapping[str, float] | None = None, is_last: bool = False
) -> None:
    """Gather what is due from all ranks, and hand it to the callbacks. Only the last moment waits for the writing."""
    cluster, scheme, step = job.cluster, job.trainer.scheme, job.state.step
    tensors, drift = replicas.collect(job.trainer) if due.needs_state else ({}, None)
    faulty = drift is not None and not drift.is_rounding
    if due.save or due.score or faulty:
        cluster.on_chief(callbacks.on_flush)
        tensors |= replicas.sharded_slots(job.trainer)
    moment = StepContext(step, due._replace(save=due.save or faulty), tensors, drift, dict(values or {}))
    if due.needs_state:
        cluster.together(lambda: callbacks.on_snapshot(moment))
    if due.log and (scheme.lockstep or cluster.is_chief) and (distance := scheme.distance()) is not None:
        moment.values["replica_distance"] = distance
    callbacks.on_share(moment)
    if job.standing.is_out_of_patience:
        moment.due, is_last = moment.due._replace(sample=True, save=True), True
    if due.needs_state or scheme.lockstep:
        cluster.on_chief(lambda: callbacks.record(moment))
    else:  # under async-sgd the other ranks are at other steps, and do not wait for a log line
        callbacks.record(moment)
    if is_last or faulty:
        cluster.on_chief(callbacks.on_finish)
    if faulty:
        raise Failure(
            f"The replicas have drifted apart: at step {step}, {drift}. Rank 0's state is saved. "
            "Look for faulty hardware, or a layer that changes its own weights."
        ).agreed()
