"""`train`, with one thing changed for a measurement: altered.py no-exchange|slow-rank [flags]."""

import sys
import time
from typing import Any

from gan_dist import cli, train
from gan_dist.cluster.quiet import import_tensorflow

import_tensorflow(lean=True)

from gan_dist.optimizers.base import DistributedOptimizer  # noqa: E402
from gan_dist.training import replicas  # noqa: E402
from gan_dist.training.trainer import Trainer  # noqa: E402

take_step = Trainer.take_step


def slow_step(self: Trainer, *args: Any) -> Any:
    """The last rank takes three times as long over its own work."""
    warm = self.is_warm(self.step)
    report = take_step(self, *args)
    if warm and self.cluster.rank == self.cluster.size - 1:
        time.sleep(2 * (report.seconds["compute"] + report.seconds["apply"]))
    return report


if sys.argv[1] == "no-exchange":
    DistributedOptimizer._sum = lambda self, flat, extras: flat  # type: ignore[method-assign]
    replicas._repair = lambda trainer, tensors: None
else:
    Trainer.take_step = slow_step  # type: ignore[method-assign, assignment]
cli.run(train.main, sys.argv[2:])
