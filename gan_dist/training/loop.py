"""The training loop: step, and now and then log, sample, score and save."""

import contextlib
import threading
import time

from gan_dist import console
from gan_dist.cluster.watchdog import Watchdog
from gan_dist.errors import Failure
from gan_dist.training import replicas
from gan_dist.training.pace import FreeRunning, Lockstep
from gan_dist.training.recorder import Due, Recorder
from gan_dist.training.trainer import Trainer
from gan_dist.training.wishes import Wish


class Loop:
    def __init__(self, trainer: Trainer, recorder: Recorder | None, stop: threading.Event) -> None:
        """Only the chief has a recorder."""
        self.trainer, self.recorder, self.stop = trainer, recorder, stop
        self.settings = s = trainer.settings
        self.end = s.steps if s.stop_at is None else min(s.steps, s.stop_at)
        self._free = s.sync == "async-sgd" and trainer.cluster.size > 1
        self._began = self._saved = time.monotonic()
        self._logged = trainer.step

    def run(self, watchdog: Watchdog) -> Wish:
        """Train to the end, or until the ranks agree to stop early. Returns their reason."""
        trainer = self.trainer
        pace = (FreeRunning if self._free else Lockstep)(trainer, watchdog)
        with contextlib.closing(pace), console.progress("training", self.settings.steps, trainer.step) as show:
            while True:
                meeting = self._next_meeting()
                tick = pace.advance(self._wish(), meeting)
                last = trainer.step >= self.end or bool(tick.wishes & (Wish.PAUSE | Wish.STOP))
                if self.recorder:
                    self.recorder.observe(tick.report)
                self.record(self._due(last, Wish.SAVE in tick.wishes, trainer.step == meeting), tick.together)
                if self.recorder:
                    show(trainer.step, self.recorder.note)
                if last:
                    return tick.wishes if trainer.step < self.settings.steps else Wish.NONE

    def record(self, due: Due, together: bool = True) -> None:
        if not any(due):
            return
        trainer, recorder = self.trainer, self.recorder
        tensors, drift = replicas.collect(trainer) if due.needs_state else ({}, None)
        faulty = drift is not None and drift.size > replicas.ROUNDING
        if faulty:
            due = due._replace(save=True)
        elif drift and recorder:
            recorder.count_repair(drift)
        measured = due.log and self.settings.sync != "sync-sgd" and (recorder or not self._free)
        extra = {"replica_distance": replicas.distance(trainer)} if measured else {}
        if together and (due.needs_state or not self._free):
            trainer.cluster.on_chief(lambda: recorder.record(due, tensors, extra) if recorder else None)
        elif recorder:
            recorder.record(due, tensors, extra)
        if faulty:
            raise Failure(
                f"The replicas have drifted apart: at step {trainer.step}, {drift}. Rank 0's state is saved. "
                "Look for faulty hardware, or a layer that changes its own weights."
            ).agreed()
        self._logged = trainer.step if due.log else self._logged
        self._saved = time.monotonic() if due.save else self._saved

    def _wish(self) -> Wish:
        """A signal counts on any rank. The clock is the chief's."""
        s, now = self.settings, time.monotonic()
        wish = Wish.STOP if self.stop.is_set() else Wish.NONE
        if self.recorder and s.minutes is not None and now - self._began >= 60 * s.minutes:
            wish |= Wish.PAUSE
        if self.recorder and s.checkpoint_minutes and now - self._saved >= 60 * s.checkpoint_minutes:
            wish |= Wish.SAVE
        return wish

    def _next_meeting(self) -> int:
        s, step = self.settings, self.trainer.step
        intervals = (s.sample_every, s.eval_every, s.checkpoint_every)
        return min([self.end, *((step // every + 1) * every for every in intervals if every)])

    def _due(self, last: bool, wished: bool, at_meeting: bool) -> Due:
        s, step = self.settings, self.trainer.step

        def hits(every: int) -> bool:
            return at_meeting and every > 0 and step % every == 0

        score = hits(s.eval_every) or (s.eval_every > 0 and step >= s.steps)
        # Under async-sgd the chief sees only some of the step numbers, so it may pass a multiple without hitting it.
        passed = s.log_every > 0 and step // s.log_every > self._logged // s.log_every
        log = step > self._logged and (last or score or passed)
        return Due(log, last or hits(s.sample_every), score, last or wished or hits(s.checkpoint_every))
