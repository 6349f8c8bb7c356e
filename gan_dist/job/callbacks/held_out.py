"""The model's losses on images that it does not train on."""

import dataclasses
from collections import defaultdict

from gan_dist import hashing
from gan_dist.data import domains
from gan_dist.data.dataset import fingerprint, outline
from gan_dist.data.feed import Feed
from gan_dist.errors import UsageError
from gan_dist.job.callbacks.base import LoopCallback, Moment
from gan_dist.job.prepare import Job
from gan_dist.nn import Metric
from gan_dist.protocol.variables import assign, read
from gan_dist.step.state import Kind
from gan_dist.step.trainer import Trainer


class HeldOut(LoopCallback):
    dispensable = "taking the held-out losses"

    def __init__(self, job: Job) -> None:
        self._trainer, model, s = job.trainer, job.state.model, job.settings
        sources = domains.open_domains(model, dataclasses.replace(s, max_images=None), held_out=True)
        datasets = domains.decode_all(sources, model.data_spec, keep=not s.dry_run)
        is_streamed = datasets[0].summary.is_streamed or job.feed.streams
        identity = outline if is_streamed else fingerprint
        if identity(datasets) == identity(job.datasets):
            raise UsageError(f"--test-data {s.test_data} is the training data. Give images that are held out.")
        if model.conditional and datasets[0].summary.classes != job.classes:
            raise UsageError(f"--test-data {s.test_data} needs the same classes as the training data.")
        self._feed = Feed(model.data_spec, datasets, s.seed, s.batch_size, range(s.batch_size))

    def on_measure(self, moment: Moment) -> None:
        if moment.due.log:
            losses = mean_losses(self._trainer, self._feed, moment.step)
            moment.values |= {
                f"test_loss/{name}": loss for name, loss in losses.items() if not isinstance(name, Metric)
            }


def mean_losses(trainer: Trainer, feed: Feed, step: int) -> dict[str, float]:
    """The losses on the feed's batch for `step`. No state is changed, so training is unaffected."""
    size, chunk, reals = len(feed.rows), min(trainer.shares.chunk, len(trainer.shares.rows)), feed.read(step)[0]
    totals: dict[str, float] = defaultdict(float)
    before = read(local := trainer.state.variables(Kind.LOCAL))
    try:
        for index, phase in enumerate(trainer.phases()):
            whole = trainer.inputs(reals, hashing.key(hashing.Purpose.HELD_OUT, step, index))
            for start in range(0, size, chunk):
                part = whole.part(start, start + chunk)
                for name, loss in phase.mean_losses(part).items():
                    totals[name] += float(loss) * part.labels.shape[0] / size
    finally:
        assign(local, before)
    return totals
