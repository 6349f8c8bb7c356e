"""Three ways to keep workers together, each around any Keras optimizer."""

from gan_dist.cluster.quiet import import_tensorflow

import_tensorflow()

from gan_dist.optimizers.averaging import PairAveragingOptimizer, SynchronousAveragingOptimizer  # noqa: E402
from gan_dist.optimizers.synchronous import SynchronousSGDOptimizer  # noqa: E402

__all__ = ["PairAveragingOptimizer", "SynchronousAveragingOptimizer", "SynchronousSGDOptimizer"]
