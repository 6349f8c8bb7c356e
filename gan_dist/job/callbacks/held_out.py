"""The model's losses on images that it does not train on. Each rank takes the groups that it has in training."""

import dataclasses
from collections import defaultdict

import numpy as np

from gan_dist import hashing
from gan_dist.data import domains
from gan_dist.data.dataset import Dataset, identity_of
from gan_dist.data.loading.feed import Feed
from gan_dist.distributed.agreement import check_same_data
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.cluster.sharing import everywhere
from gan_dist.errors import UsageError
from gan_dist.job.callbacks.base import LoopCallback, StepContext
from gan_dist.job.prepare import Job
from gan_dist.protocol.variables import assign, read
from gan_dist.step.state import Kind
from gan_dist.step.trainer import Trainer


class HeldOut(LoopCallback):
    dispensable = "taking the held-out losses"

    def __init__(self, job: Job) -> None:
        """All ranks call this together."""
        self._job, s = job, job.settings
        check_same_data(job.cluster, datasets := job.cluster.together(lambda: _open(job)))
        # Under async-sgd the other ranks are at other steps, and go on training while rank 0 takes every group.
        self._is_shared = job.trainer.scheme.lockstep
        rows = job.trainer.shares.rows if self._is_shared else range(s.batch_size)
        self._feed = Feed(job.state.model.data_spec, datasets, s.seed, s.batch_size, rows, 1, s.patches_per_image and 1)

    def on_share(self, moment: StepContext) -> None:
        if moment.due.log and (self._is_shared or self._job.cluster.is_chief):
            cluster = self._job.cluster if self._is_shared else Cluster()
            shares = cluster.gather(everywhere(cluster, lambda: losses_of(self._job.trainer, self._feed, moment.step)))
            moment.values |= {
                f"test_loss/{name}": float(np.concatenate([share[name] for share in shares]).mean())
                for name in shares[0]
            }


def _open(job: Job) -> list[Dataset]:
    model, s = job.state.model, job.settings
    sources = domains.open_domains(model, dataclasses.replace(s, max_images=None), held_out=True)
    datasets = domains.decode_all(sources, model.data_spec, keep=not s.dry_run)
    if identity_of(datasets).matches(identity_of(job.datasets)):
        raise UsageError(f"--test-data {s.test_data} is the training data. Give images that are held out.")
    if model.conditional and datasets[0].summary.classes != job.classes:
        raise UsageError(f"--test-data {s.test_data} needs the same classes as the training data.")
    return datasets


def losses_of(trainer: Trainer, feed: Feed, step: int) -> dict[str, np.ndarray]:
    """Each sample's losses on the feed's batch for `step`. No state is changed, so training is unaffected."""
    reals, places = feed.read(step)[0], np.array(feed.rows, np.int32 if trainer.cluster.on_tpu else np.int64)
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(places)))
    before = read(local := trainer.state.variables(Kind.LOCAL))
    try:
        for index, phase in enumerate(trainer.phases()):
            if not phase.declared.start < max(step, 1) <= phase.declared.stop:
                continue
            shared = trainer.outside_steps(hashing.key(hashing.Purpose.HELD_OUT, step, index))
            for name, losses in phase.losses(*reals, places, shared=shared).items():
                totals[name] += losses
    finally:
        assign(local, before)
    return dict(totals)
