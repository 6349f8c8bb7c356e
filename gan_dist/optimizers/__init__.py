"""Three ways to synchronise workers, each a wrapper around any Keras optimizer."""

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow()

from gan_dist.optimizers.wrappers import (  # noqa: E402
    PairAveragingOptimizer,
    SynchronousAveragingOptimizer,
    SynchronousSGDOptimizer,
)

__all__ = ["PairAveragingOptimizer", "SynchronousAveragingOptimizer", "SynchronousSGDOptimizer"]
