"""When a run logs, samples, scores, saves and ends. Every rank has a timetable, and they all agree."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from gan_dist.distributed.agreement import Vote
from gan_dist.job.standing import Standing
from gan_dist.settings.training import Resolved

_FIRST_GLIMPSE, _GLIMPSES_APART, _SOON = 10.0, 3, 50
"""The first regular samples may be far off. So draw early ones after 10 seconds, and again whenever the elapsed time
has tripled, until the regular ones are within 50 steps."""


class Due(NamedTuple):
    log: bool
    sample: bool
    score: bool
    save: bool

    @property
    def needs_state(self) -> bool:
        return self.sample or self.score or self.save


class Timetable:
    def __init__(
        self,
        settings: Resolved,
        standing: Standing,
        step: int,
        stop: threading.Event,
        wants_pause: Callable[[], bool],
        keeps_time: bool,
    ) -> None:
        """Clocks differ, so only the rank with `keeps_time` reads its clock and the callbacks, and votes for all."""
        self._standing, self._wants_pause = standing, wants_pause
        self._settings, self._stop, self._keeps_time = settings, stop, keeps_time
        self.end = settings.steps if settings.stop_at is None else min(settings.steps, settings.stop_at)
        self._began = self._saved = time.monotonic()
        self._logged, self._glimpse = step, _FIRST_GLIMPSE
        self._glimpses_end = min(self.end, settings.sample_every) - _SOON

    def vote(self, step: int) -> Vote:
        s, now = self._settings, time.monotonic()
        vote = Vote.STOP if self._stop.is_set() else Vote.NONE
        is_late = s.minutes is not None and now - self._began >= 60 * s.minutes
        if self._keeps_time and (is_late or self._wants_pause()):
            vote |= Vote.PAUSE
        if self._keeps_time and s.checkpoint_minutes and now - self._saved >= 60 * s.checkpoint_minutes:
            vote |= Vote.SAVE
            self._saved = now  # a vote may take effect a step late, and must not be cast twice
        if self._keeps_time and step < self._glimpses_end and now - self._began >= self._glimpse:
            vote |= Vote.SAMPLE
            self._glimpse = _GLIMPSES_APART * (now - self._began)
        return vote

    def next_meeting(self, step: int) -> int:
        """The next step at which all ranks have to synchronise, to sample, score, save or end."""
        s = self._settings
        others = [(step // every + 1) * every for every in (s.sample_every, s.checkpoint_every) if every]
        return min(self.end, self._standing.next_score(step) or self.end, *others)

    def is_last(self, step: int, votes: Vote) -> bool:
        return step >= self.end or Vote.PAUSE in votes or Vote.STOP in votes

    def due(self, step: int, votes: Vote, meeting: int) -> Due:
        s, last = self._settings, self.is_last(step, votes)

        def hits(every: int) -> bool:
            return step == meeting and every > 0 and step % every == 0

        score = Vote.STOP not in votes and (
            hits(self._standing.interval(step)) or bool(s.eval_every and step >= s.steps)
        )
        # Under async-sgd, rank 0 sees only some of the step numbers, so it may skip over a multiple of log_every.
        passed = s.log_every > 0 and step // s.log_every > self._logged // s.log_every
        log = step > self._logged and (last or score or passed)
        sample = last or Vote.SAMPLE in votes or hits(s.sample_every)
        return Due(log, sample, score, last or Vote.SAVE in votes or hits(s.checkpoint_every))

    def done(self, step: int, due: Due) -> None:
        self._logged = step if due.log else self._logged
        self._saved = time.monotonic() if due.save else self._saved
