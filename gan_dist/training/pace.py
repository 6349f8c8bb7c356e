"""How the step number advances: in lockstep, or with each worker at its own speed."""

import time
from typing import NamedTuple

from gan_dist.cluster.watchdog import Watchdog
from gan_dist.training.trainer import StepReport, Trainer
from gan_dist.training.wishes import WISHES, Wish


class Tick(NamedTuple):
    report: StepReport
    wishes: Wish = Wish.NONE
    together: bool = True
    """Whether every rank is at this point too, so that they can save or stop."""


class Lockstep:
    def __init__(self, trainer: Trainer, watchdog: Watchdog) -> None:
        self.trainer, self._watchdog = trainer, watchdog
        self._count = self._first = trainer.step
        self._stream = trainer.feed.stream(trainer.step)

    def advance(self, wish: Wish, meeting: int) -> Tick:
        """Take a step. The ranks next have to be together at step `meeting`."""
        report = self._step(wish)
        if self._count == self._first + 1 and self.trainer.settings.sync == "sync-sgd":
            # The first step is where state could come into being, and with it a difference between ranks.
            self.trainer.cluster.broadcast_variables(self.trainer.shared.values())
        return Tick(report, report.wishes)

    def close(self) -> None:
        self._stream.close()

    def _step(self, wish: Wish) -> StepReport:
        with self._watchdog.expecting(self.trainer.is_warm(self._count)):
            began = time.perf_counter()
            reals = next(self._stream)
            waited = time.perf_counter() - began
            report = self.trainer.take_step(reals, wish, self._count)
        report.seconds["input"] = waited
        self._count += 1
        return report


class FreeRunning(Lockstep):
    """For async-sgd. The chief's window counts the groups that all workers have begun; a batch of them is a step."""

    def __init__(self, trainer: Trainer, watchdog: Watchdog) -> None:
        from gan_dist.cluster.windows import Counters

        super().__init__(trainer, watchdog)
        self._counters = Counters(1 + len(WISHES))
        self._per_step = trainer.settings.batch_size // trainer.settings.group_size
        self._done = trainer.step * self._per_step
        """Groups done before the counter last stood at zero."""

    def advance(self, wish: Wish, meeting: int) -> Tick:
        trainer = self.trainer
        for index, one in enumerate(WISHES, start=1):
            if one in wish:
                self._counters.add(0, index, 1)
        if not self._wishes():
            begun = self._done + self._counters.add(0, 0, len(trainer.groups))
            if begun < meeting * self._per_step:
                trainer.step = begun // self._per_step
                report = self._step(Wish.NONE)
                trainer.step = min(meeting - 1, (begun + len(trainer.groups)) // self._per_step)
                return Tick(report, together=False)
        return self._meet(meeting)

    def _wishes(self) -> Wish:
        return Wish(sum(one.value for index, one in enumerate(WISHES, start=1) if self._counters.add(0, index, 0)))

    def _meet(self, meeting: int) -> Tick:
        def settle() -> tuple[int, Wish]:
            wishes, begun = self._wishes(), self._counters.add(0, 0, 0)
            for index in range(1 + len(WISHES)):
                self._counters.add(0, index, -self._counters.add(0, index, 0))
            return min(self._done + begun, meeting * self._per_step), wishes

        self.trainer.cluster.gather(None)
        self._done, wishes = self.trainer.cluster.on_chief(settle)
        self.trainer.step = self._done // self._per_step
        return Tick(StepReport(), wishes)
