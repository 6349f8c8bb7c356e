"""Save sample grids from the EMA generator, and an animation of them."""

import contextlib
import dataclasses

import numpy as np
import tensorflow as tf

from gan_dist.data import domains
from gan_dist.data.coding import to_pixels
from gan_dist.data.opening import open_subfolder
from gan_dist.errors import UsageError
from gan_dist.job.callbacks.base import LoopCallback, Moment
from gan_dist.job.callbacks.ema import EMA
from gan_dist.job.callbacks.logs import Logs
from gan_dist.job.prepare import Job
from gan_dist.output import pictures

_PREVIEWED = 8


class Previews(LoopCallback):
    dispensable = "drawing the samples"

    def __init__(self, job: Job, ema: EMA, logs: Logs) -> None:
        self._job, self._ema, self._logs = job, ema, logs
        self._reals = fixed_reals(job)

    def on_state(self, moment: Moment) -> None:
        folder = self._job.folder
        if moment.due.sample and len(rows := self._ema.model.preview(list(map(tf.constant, self._reals)))):
            pictures.save_png(folder.sample_path(moment.step), pictures.grid([to_pixels(row) for row in rows]))
            self._logs.log.picture(moment.step, folder.sample_path(moment.step))
        if moment.due.save:
            pictures.save_progress(folder.animation, folder.samples())


def fixed_reals(job: Job) -> list[np.ndarray]:
    """A few images of each domain, in [-1, 1]: from its test folder, if it has a usable one."""
    s, images = job.settings, []
    spec = job.state.model.data_spec
    if spec.paired:
        datasets = [dataset.forgiving() for dataset in job.datasets]
        with contextlib.suppress(UsageError):
            datasets = domains.held_out_pairs(spec, dataclasses.replace(s, skip_bad=True), _PREVIEWED, not s.dry_run)[0]
        return [d.floats(d.spread(_PREVIEWED), own.shape) for d, own in zip(datasets, spec.domains, strict=True)]
    for side, (domain, dataset) in enumerate(zip(spec.domains, job.datasets, strict=True)):
        few = dataclasses.replace(domains.of_side(s, side), max_images=_PREVIEWED, skip_bad=True)
        if domain.name and s.data and (source := open_subfolder(s.data, f"test{domain.name}", few)):
            with contextlib.suppress(UsageError):
                dataset = domains.decode(source, dataclasses.replace(domain, margin=0), keep=not s.dry_run)
        images.append(dataset.forgiving().floats(dataset.spread(_PREVIEWED), domain.shape))
    return images
