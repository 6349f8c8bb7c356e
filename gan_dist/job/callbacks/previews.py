"""Save sample grids from the EMA generator, and an animation of them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from gan_dist.data import domains
from gan_dist.data.images.coding import to_pixels
from gan_dist.data.sources.opening import open_subfolder
from gan_dist.data.storage import places
from gan_dist.errors import UsageError
from gan_dist.inference.compiled import CompiledModel
from gan_dist.job.background import Tasks
from gan_dist.job.callbacks.base import LoopCallback, StepContext
from gan_dist.job.callbacks.ema import EMA
from gan_dist.job.prepare import Job
from gan_dist.output import pictures
from gan_dist.protocol.model import Model, grid_columns
from gan_dist.step.results import StepReport

_MOST_WAITING = 2
"""Each grid that has yet to be drawn holds a copy of the EMA, so beyond this many, training waits."""


class Previews(LoopCallback):
    dispensable = "drawing the samples"

    def __init__(self, job: Job, ema: EMA, listeners: Sequence[Callable[[int, Path], None]]) -> None:
        """The `listeners` get the step and the path of each grid, in the main thread."""
        self._job, self._ema, self._listeners = job, ema, listeners
        self._reals, self._are_held_out = fixed_reals(job)
        self._tasks = Tasks[int | None](ema.painter)

    def on_step(self, step: int, reports: Sequence[StepReport]) -> None:
        self._announce(unfinished=math.inf)

    def on_state(self, moment: StepContext) -> None:
        if moment.due.sample:
            self._tasks.submit(self._ema.later(moment, functools.partial(self._draw, moment.step)))
            self._announce(unfinished=_MOST_WAITING)

    def on_finish(self) -> None:
        self._announce(unfinished=0)

    def _draw(self, step: int, model: CompiledModel) -> int | None:
        if not len(rows := model.preview(self._reals)):
            return None
        sheet = pictures.grid([to_pixels(row) for row in rows], pictures.MOST_SAMPLE_PIXELS)
        notes = {pictures.SHAREABLE: str(self._shareable_rows(model, rows) / len(rows))}
        pictures.save_png(self._job.folder.sample_path(step), sheet, None, **notes)
        return step

    def _shareable_rows(self, model: CompiledModel, rows: Sequence[np.ndarray]) -> int:
        """The rows above the first training image. What follows one is made from it, and may look much like it."""
        if self._are_held_out:
            return len(rows)
        if "generate" not in model.model.abilities:
            return 0
        reals = {real.tobytes() for domain in self._reals for real in domain}
        has_real = [any(image.tobytes() in reals for image in np.asarray(row)) for row in rows]
        if any(has_real):
            return has_real.index(True)
        return len(rows) if type(model.model).preview is Model.preview else 0  # its own may have altered them

    def _announce(self, unfinished: float) -> None:
        for step in self._tasks.results(unfinished):
            if step is None:
                continue
            for listener in self._listeners:
                listener(step, self._job.folder.sample_path(step))


class Animation(LoopCallback):
    dispensable = "writing progress.gif"

    def __init__(self, job: Job, ema: EMA, on_written: Callable[[], None]) -> None:
        self._folder, self._on_written, self._tasks = job.folder, on_written, Tasks[None](ema.painter)
        self._newest = -1

    def on_state(self, moment: StepContext) -> None:
        if moment.due.save:
            self._newest = moment.step
            self._tasks.submit(functools.partial(self._write, moment.step, moment.saving))
            self._tasks.wait(unfinished=math.inf)

    def on_finish(self) -> None:
        self._tasks.wait()

    def _write(self, step: int, saving: Future[None] | None) -> None:
        if not (saving and saving.exception()) and step == self._newest:  # or a later task replaces the file anyway
            pictures.save_progress(self._folder.animation, self._folder.samples())
            self._on_written()


def fixed_reals(job: Job) -> tuple[list[np.ndarray], bool]:
    """A few images of each domain, in [-1, 1], and whether all come from test folders. Those are preferred."""
    s, spec, count = job.settings, job.state.model.data_spec, grid_columns(job.state.model)
    datasets, are_held_out = list(job.datasets), False
    if spec.paired:
        with contextlib.suppress(UsageError):
            forgiving = dataclasses.replace(s, skip_bad=True)
            datasets, are_held_out = domains.held_out_pairs(
                job.state.model, spec, forgiving, count, domains.VAL_FIRST, not s.dry_run
            )
    else:
        for side, domain in enumerate(spec.domains):
            few = dataclasses.replace(domains.of_side(s, side), max_images=count, skip_bad=True)
            if domain.name and s.data and (source := open_subfolder(s.data, f"test{domain.name}", few)):
                with contextlib.suppress(UsageError):
                    datasets[side] = domains.decode(source, dataclasses.replace(domain, margin=0), keep=not s.dry_run)
        shown, trained = ({places.real(d.summary.label) for d in some} for some in (datasets, job.datasets))
        are_held_out = not shown & trained and s.split in (None, "train")
    images = [d.forgiving().floats(d.spread(count), own.shape) for d, own in zip(datasets, spec.domains, strict=True)]
    return images, are_held_out
