"""`train`, with a last rank that is slower than the others: slow_rank.py [flags]."""

import sys
import time
from typing import Any

from gan_dist import cli, train
from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow(lean=True)

from gan_dist.step.trainer import Trainer  # noqa: E402

take_step = Trainer.take_step


def slow_step(self: Trainer, *args: Any) -> None:
    """The last rank takes three times as long over its own work."""
    warm, began = self.is_warm(self.state.step), time.process_time()
    take_step(self, *args)
    if warm and self.cluster.rank == self.cluster.size - 1:
        time.sleep(2 * (time.process_time() - began))


Trainer.take_step = slow_step  # type: ignore[method-assign, assignment]
cli.run(train.main, sys.argv[1:])
