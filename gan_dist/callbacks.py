"""Callbacks for `keras.Model.fit` on many workers, under the names that Horovod gave them."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow()

import keras  # noqa: E402

from gan_dist.api import broadcast_variables, current_cluster_size  # noqa: E402
from gan_dist.distributed.cluster import join  # noqa: E402
from gan_dist.errors import UsageError  # noqa: E402
from gan_dist.optimizers.wrappers import DistributedOptimizer  # noqa: E402

__all__ = ["BroadcastGlobalVariablesCallback", "MetricAverageCallback"]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Broadcasts `root_rank`'s weights before the first step, and its weights and optimizer state after that step."""

    def __init__(self, root_rank: int = 0) -> None:
        super().__init__()
        self.root_rank, self._is_first = root_rank, True

    def on_train_begin(self, logs: Any = None) -> None:
        if current_cluster_size() > 1:
            self._prepare()
        self._is_first = True
        broadcast_variables(self.model.weights, self.root_rank)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_first:  # optimizer state, and the weights of a model that builds late, exist only now
            self._is_first = False
            slots = {id(variable): variable for optimizer in self._optimizers() for variable in optimizer.variables}
            if len(set(join.current().gather(len(slots)))) > 1:
                raise UsageError(
                    "An optimizer is built on some ranks only, so its state cannot be broadcast. "
                    "Call its build(variables) on every rank before fit."
                ).agreed()
            broadcast_variables([*self.model.weights, *slots.values()], self.root_rank)

    def _optimizers(self) -> Iterator[keras.optimizers.Optimizer]:
        return _optimizers_in(self.model, set())

    def _prepare(self) -> None:
        if any(isinstance(getattr(one, "inner_optimizer", None), DistributedOptimizer) for one in self._optimizers()):
            raise UsageError(
                "A rank whose loss scale overflows would skip the all-reduce. Put the LossScaleOptimizer inside, as in "
                "SynchronousSGDOptimizer(keras.optimizers.LossScaleOptimizer(optimizer))."
            )
        if self.model.jit_compile:  # Keras's default on a GPU, but XLA cannot compile the all-reduce
            self.model.jit_compile = False
            self.model.make_train_function(force=True)


def _optimizers_in(value: Any, seen: set[int]) -> Iterator[keras.optimizers.Optimizer]:
    """The optimizers in `value` and its layers, sub-models, lists and dicts, in the same order on every rank."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, keras.optimizers.Optimizer):
        yield value
    elif isinstance(value, keras.Layer | Mapping):
        members = vars(value) if isinstance(value, keras.Layer) else value
        for name in sorted(members, key=str):
            yield from _optimizers_in(members[name], seen)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _optimizers_in(member, seen)


class MetricAverageCallback(keras.callbacks.Callback):
    """Replaces each epoch's metrics by their mean over the ranks, for the callbacks after it and for the history."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        everyone = join.current().gather(
            {name: value for name, value in (logs or {}).items() if isinstance(value, float)}
        )
        for name in everyone[join.current().rank]:
            logs[name] = fmean(own[name] for own in everyone if name in own)
