"""One phase, compiled: its gradients, their exchange, and their application."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from gan_dist.agreement.votes import VOTES
from gan_dist.cluster.base import pack, sizes
from gan_dist.protocol.model import Phase
from gan_dist.protocol.variables import spectral_layers
from gan_dist.runtime.compiling import Compiled
from gan_dist.step.gradients import Objective
from gan_dist.step.message import Contents, Inputs, Layout
from gan_dist.step.state import TrainState
from gan_dist.step.summing import FixedPointSum, FloatSum
from gan_dist.step.updates import Update
from gan_dist.sync.scheme import Exchanged, SyncScheme

T = TypeVar("T")


class Outcome(NamedTuple):
    finite: bool
    losses: dict[str, float]
    noise: dict[str, tuple[float, float, float]]
    """By optimizer: the mean squared norm of the parts' gradients, that of the whole, and the number of parts."""
    votes: np.ndarray


class CompiledPhase:
    def __init__(
        self, phase: Phase, state: TrainState, scheme: SyncScheme, updates: Mapping[str, Update], chunk: int
    ) -> None:
        """`chunk` is the most samples that pass through the networks at once."""
        cluster, s = scheme.cluster, state.settings
        self.every, self.repeat = phase.every, phase.repeat
        self._model, self._scheme, self._updates, self._chunk = state.model, scheme, updates, chunk
        self._held = state.held
        self._objective = Objective(phase, state, cpu_forms=not cluster.accelerated)
        self._sum = FixedPointSum(s.batch_size // s.group_size, len(VOTES)) if s.bitwise else FloatSum()

        def compiled(function: Callable[..., T], xla: bool = cluster.compiles_updates) -> Callable[..., T]:
            return function if s.eager else Compiled(function, xla)

        self.mean_losses = compiled(self._objective.mean_losses)
        self._of_chunk = compiled(self._chunk_gradients, cluster.accelerated)
        self._on_replicas = cluster.across_replicas(self.worker_gradients)
        self._inspector = functools.cache(lambda layout: compiled(functools.partial(_inspect, layout)))
        self._applier = functools.cache(lambda layout: compiled(functools.partial(self._apply, layout)))

    def gradients(self, inputs: Sequence[Inputs]) -> tuple[tf.Tensor, Contents]:
        """This process's part of the exchanged vector. One input a replica."""
        flat, contents = self._on_replicas(inputs)
        return flat, Contents.joined(contents)

    def exchange(self, flat: tf.Tensor, layout: Layout, share: float) -> Exchanged:
        exchanged = self._scheme.exchange(layout.variables, flat, layout.extras, share)
        return exchanged._replace(flat=self._sum.decode(exchanged.flat))

    def apply(self, exchanged: Exchanged, contents: Contents, first_group: int) -> Outcome:
        """Update the variables, unless something in the exchange is not finite."""
        layout = contents.layout
        values = self._inspector(layout)(exchanged.flat).numpy()
        norms, scalars, votes = values[: -layout.scalars], values[-layout.scalars : -len(VOTES)], values[-len(VOTES) :]
        losses, parts = scalars[: len(layout.losses)], scalars[len(layout.losses) :]
        finite = bool(np.isfinite(norms).all())
        if finite:
            self._applier(layout)(exchanged, contents.rows, _as_tensor(first_group))
            for optimizer in layout.variables:
                self._scheme.publish(optimizer)
        noise = {name: (parts[i], norms[i], parts[-1]) for i, name in enumerate(layout.variables) if layout.noise}
        return Outcome(finite, dict(zip(layout.losses, losses.tolist(), strict=True)), noise, votes)

    def worker_gradients(self, inputs: Inputs) -> tuple[tf.Tensor, Contents]:
        total, contents = None, []
        for start in range(0, inputs.labels.shape[0], self._chunk):
            flat, own = self._of_chunk(inputs.part(start, start + self._chunk))
            total = flat if total is None else total + flat
            contents.append(own)
        return total, Contents.joined(contents)

    def _chunk_gradients(self, inputs: Inputs) -> tuple[tf.Tensor, Contents]:
        flat, contents = self._objective.gradients(inputs)
        return self._sum.encode(flat), contents

    def _apply(self, layout: Layout, exchanged: Exchanged, rows: list[tf.Tensor], first_group: Any) -> None:
        everything = [variable for variables in layout.variables.values() for variable in variables]
        parts = iter(tf.split(exchanged.flat, [*sizes(everything), *layout.statistics, layout.scalars]))
        count, model = len(layout.variables), self._model
        others = [None] * count if exchanged.others is None else tf.split(exchanged.others, layout.gradients)
        for (name, variables), other in zip(layout.variables.items(), others, strict=True):
            self._scheme.move(variables, other)
            self._updates[name]([tf.reshape(next(parts), v.shape) for v in variables], variables)
            for layer in spectral_layers({key: model.networks[key] for key in model.optimizers[name].networks}):
                if layer not in self._held:
                    layer.refresh()
        for reporter, statistics in zip(layout.reporters, parts, strict=False):
            if reporter not in self._held:
                reporter.commit(statistics)
        for holder, values in zip(layout.holders, rows, strict=True):
            holder.commit(first_group, values)


@functools.cache
def _as_tensor(number: int) -> tf.Tensor:
    return tf.constant(number, tf.int64)


def _inspect(layout: Layout, flat: tf.Tensor) -> tf.Tensor:
    """Squared norms, which also overflow where Adam's squares would, and then the scalars."""
    parts = tf.split(flat, [*layout.gradients, layout.extras])
    return pack([*(2 * tf.nn.l2_loss(part) for part in parts), parts[-1][-layout.scalars :]])
