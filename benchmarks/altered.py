"""`train`, with one thing changed for a measurement: altered.py no-exchange|no-overlap|slow-rank [flags]."""

import dataclasses
import sys
import time
from typing import Any

from gan_dist import cli, train
from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow(lean=True)

from gan_dist.agreement import drift  # noqa: E402
from gan_dist.step.division import Shares  # noqa: E402
from gan_dist.step.trainer import Trainer  # noqa: E402
from gan_dist.sync import SyncScheme  # noqa: E402

take_step = Trainer.take_step


def slow_step(self: Trainer, *args: Any) -> None:
    """The last rank takes three times as long over its own work."""
    warm, began = self.is_warm(self.state.step), time.process_time()
    take_step(self, *args)
    if warm and self.cluster.rank == self.cluster.size - 1:
        time.sleep(2 * (time.process_time() - began))


if sys.argv[1] == "no-exchange":
    SyncScheme._sum = lambda self, flat, extras: flat  # type: ignore[method-assign]
    drift.unlike = lambda cluster, tensors: []
elif sys.argv[1] == "no-overlap":
    shares_of = Shares.of
    Shares.of = lambda s, scheme: dataclasses.replace(shares_of(s, scheme), least_bucket=None)  # type: ignore[method-assign]
else:
    Trainer.take_step = slow_step  # type: ignore[method-assign, assignment]
cli.run(train.main, sys.argv[2:])
