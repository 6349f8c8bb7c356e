"""How the step number advances: in lockstep, or with each worker at its own speed."""

import time
from typing import NamedTuple

from gan_dist.agreement.votes import VOTES, Vote
from gan_dist.job.prepare import Job
from gan_dist.step.state import Kind
from gan_dist.step.trainer import StepReport
from gan_dist.supervision.watchdog import Watchdog


class Tick(NamedTuple):
    report: StepReport
    votes: Vote = Vote.NONE


class Lockstep:
    def __init__(self, job: Job, watchdog: Watchdog) -> None:
        self.job, self._watchdog = job, watchdog
        self._count = self._first = job.state.step
        self._stream = job.feed.stream(job.state.step)

    def advance(self, vote: Vote, meeting: int) -> Tick:
        """Take a step. The ranks next have to be together at step `meeting`."""
        report = self._step(vote)
        if self._count == self._first + 1 and self.job.trainer.scheme.identical:
            # The first step is where state could come into being, and with it a difference between ranks.
            self.job.cluster.broadcast_variables(self.job.state.variables(Kind.REPLICATED).values())
        return Tick(report, report.votes)

    def close(self) -> None:
        self._stream.close()

    def _step(self, vote: Vote) -> StepReport:
        with self._watchdog.expecting(self.job.trainer.is_warm(self._count)):
            began = time.perf_counter()
            reals = next(self._stream)
            waited = time.perf_counter() - began
            report = self.job.trainer.take_step(reals, vote, self._count)
        report.seconds["input"] = waited
        self._count += 1
        return report


class FreeRunning(Lockstep):
    """The chief's window counts the groups that all workers have begun; a batch of them is a step."""

    def __init__(self, job: Job, watchdog: Watchdog) -> None:
        from gan_dist.cluster.windows import Counters

        super().__init__(job, watchdog)
        self._counters = Counters(1 + len(VOTES))
        self._per_step = job.settings.batch_size // job.settings.group_size
        self._done = job.state.step * self._per_step
        """Groups done before the counter last stood at zero."""

    def advance(self, vote: Vote, meeting: int) -> Tick:
        state, groups = self.job.state, len(self.job.trainer.groups)
        for index, one in enumerate(VOTES, start=1):
            if one in vote:
                self._counters.add(0, index, 1)
        if not self._votes():
            begun = self._done + self._counters.add(0, 0, groups)
            if begun < meeting * self._per_step:
                state.step = begun // self._per_step
                report = self._step(Vote.NONE)
                state.step = min(meeting - 1, (begun + groups) // self._per_step)
                return Tick(report)
        return self._meet(meeting)

    def _votes(self) -> Vote:
        return Vote(sum(one.value for index, one in enumerate(VOTES, start=1) if self._counters.add(0, index, 0)))

    def _meet(self, meeting: int) -> Tick:
        def settle() -> tuple[int, Vote]:
            votes, begun = self._votes(), self._counters.add(0, 0, 0)
            for index in range(1 + len(VOTES)):
                self._counters.add(0, index, -self._counters.add(0, index, 0))
            return min(self._done + begun, meeting * self._per_step), votes

        self.job.cluster.gather(None)
        self._done, votes = self.job.cluster.on_chief(settle)
        self.job.state.step = self._done // self._per_step
        return Tick(StepReport(), votes)


def pace_for(job: Job, watchdog: Watchdog) -> Lockstep:
    return (Lockstep if job.trainer.scheme.lockstep else FreeRunning)(job, watchdog)
