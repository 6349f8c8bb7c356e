"""How the step number advances: in lockstep, or with each worker at its own speed."""

import sys
import time
from collections import deque

from gan_dist.distributed.agreement import VOTES, Vote
from gan_dist.distributed.supervision.watchdog import Watchdog
from gan_dist.errors import Failure
from gan_dist.job.prepare import Job
from gan_dist.step.results import Outcome, StepReport
from gan_dist.step.state import Kind

_SKIPPED = 1 + len(VOTES)
"""The index of the counter of skipped updates, after the counters of groups and of votes."""


class Lockstep:
    def __init__(self, job: Job, watchdog: Watchdog, end: int) -> None:
        self.job, self._watchdog, self._end = job, watchdog, end
        self._count = self._first = job.state.step
        self._stream = job.feed.ahead(job.state.step, job.trainer.to_device, job.trainer.shares.lag)
        self._reports: list[StepReport] = []
        self._waits = deque[float]()
        self._heard, self._foreseeing = Vote.NONE, 0.0
        self.fault: Failure | None = None
        """Why this rank cannot read its data for one of the next steps."""

    def foresee(self, first: bool = False) -> Vote:
        """Vote to stop if a coming step's data cannot be read, early enough for all ranks to stop before that step.

        A vote would arrive too late for the first steps, so after a call with `first` the caller must check `fault`.
        """
        began, steps = time.perf_counter(), self.job.trainer.shares.lag + (1 if first else 2)
        self.fault = self.fault or self._stream.fault_within(min(steps, self._end - self._count))
        self._foreseeing += time.perf_counter() - began
        return Vote.STOP if self.fault else Vote.NONE

    def replaced(self) -> list[str]:
        """The bad images that the stream has replaced with others since the last call."""
        found, self._stream.replaced = self._stream.replaced, []
        return found

    def advance(self, vote: Vote, meeting: int) -> Vote:
        """Take a step, and return the votes that have arrived. All ranks must next synchronise at step `meeting`."""
        self._step(vote)
        if self._count == self._first + 1 and self.job.trainer.scheme.identical:
            # The first step could create state, and so make the ranks differ. Broadcast rank 0's state again.
            variables = self.job.state.variables(Kind.REPLICATED)
            spared = self.job.state.averages if self.job.trainer.sharding else {}  # each EMA is kept by one rank
            self.job.cluster.broadcast_variables(v for name, v in variables.items() if name not in spared)
        heard, self._heard = self._heard, Vote.NONE
        return heard

    def reports(self, wait: bool) -> list[StepReport]:
        """The step reports that have arrived since the last call. With `wait`, the newest step's too."""
        if wait:
            with self._watchdog.expecting(quick=True):
                self._listen(wait=True)
        reports, self._reports = self._reports, []
        return reports

    def close(self) -> None:
        self._stream.close()

    def _step(self, vote: Vote) -> None:
        with self._watchdog.expecting(self.job.trainer.is_warm(self._count)):
            began = time.perf_counter()
            reals = next(self._stream)
            self._waits.append(time.perf_counter() - began + self._foreseeing)
            self._foreseeing = 0.0
            self.job.trainer.take_step(reals, vote, self._count)
            self._listen(wait=False)
        self._count += 1

    def _listen(self, wait: bool) -> None:
        for report in self.job.trainer.reports(wait):
            report.seconds = {"input": self._waits.popleft()} | report.seconds
            self._heard |= report.outcomes[0].votes
            self._reports.append(report)


class FreeRunning(Lockstep):
    """For async-sgd. A counter on rank 0 counts the groups that all workers have begun; one batch of them is a step."""

    def __init__(self, job: Job, watchdog: Watchdog, end: int) -> None:
        from gan_dist.distributed.cluster.windows import Counters

        super().__init__(job, watchdog, sys.maxsize)  # a fast worker's own step count can exceed `end`
        self._counters = Counters(_SKIPPED + 1)
        self._per_step = job.settings.batch_size // job.settings.group_size
        self._done = job.state.step * self._per_step
        """The number of groups that were done before the counter was last reset."""

    def advance(self, vote: Vote, meeting: int) -> Vote:
        state, groups = self.job.state, len(self.job.trainer.shares.groups)
        for index, one in enumerate(VOTES, start=1):
            if one in vote:
                self._counters.add(0, index, 1)
        if not self._votes():
            begun = self._done + self._counters.add(0, 0, groups)
            if begun < meeting * self._per_step:
                state.step = begun // self._per_step
                self._step(Vote.NONE)
                state.step = min(meeting - 1, (begun + groups) // self._per_step)
                return Vote.NONE
        return self._meet(meeting)

    def reports(self, wait: bool) -> list[StepReport]:
        """Rank 0's reports also include the updates that the other ranks have skipped."""
        reports = super().reports(wait)
        if wait and self.job.cluster.is_chief and (skipped := self._counters.add(0, _SKIPPED, 0)):
            self._counters.add(0, _SKIPPED, -skipped)
            reports.append(StepReport([Outcome(False, {}, {}, Vote.NONE)] * skipped, loss_scale=1.0))
        return reports

    def _listen(self, wait: bool) -> None:
        known = len(self._reports)
        super()._listen(wait)
        skipped = sum(not outcome.finite for report in self._reports[known:] for outcome in report.outcomes)
        if skipped and not self.job.cluster.is_chief:
            self._counters.add(0, _SKIPPED, skipped)

    def _votes(self) -> Vote:
        return Vote(sum(one.value for index, one in enumerate(VOTES, start=1) if self._counters.add(0, index, 0)))

    def _meet(self, meeting: int) -> Vote:
        def settle() -> tuple[int, Vote]:
            votes, begun = self._votes(), self._counters.add(0, 0, 0)
            for index in range(1 + len(VOTES)):
                self._counters.add(0, index, -self._counters.add(0, index, 0))
            return min(self._done + begun, meeting * self._per_step), votes

        self._listen(wait=True)
        self.job.cluster.gather(None)
        self._done, votes = self.job.cluster.on_chief(settle)
        self.job.state.step = self._done // self._per_step
        return votes


def stepping_for(job: Job, watchdog: Watchdog, end: int) -> Lockstep:
    return (Lockstep if job.trainer.scheme.lockstep else FreeRunning)(job, watchdog, end)
