"""One phase within the step's graph: compute its gradients, exchange them between ranks, and apply them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from gan_dist.distributed.cluster.base import pack
from gan_dist.distributed.sync.scheme import SyncScheme
from gan_dist.protocol.model import Phase
from gan_dist.protocol.variables import spectral_layers
from gan_dist.runtime.chunked import Chunked
from gan_dist.runtime.graphs import Staged
from gan_dist.step.buckets import Contents, Inputs, Layout
from gan_dist.step.division import Pieces, Shares
from gan_dist.step.gradients import PhaseGradients
from gan_dist.step.sharding import Sharding
from gan_dist.step.state import TrainState
from gan_dist.step.summing import FixedPointSum, FloatSum, ShardedFloatSum
from gan_dist.step.updates import Update

Message = tuple[list[tf.Tensor], Contents]


class CompiledPhase:
    def __init__(
        self,
        phase: Phase,
        batches: range,
        previous: Phase | None,
        state: TrainState,
        scheme: SyncScheme,
        updates: Mapping[str, Update],
        shares: Shares,
        pieces: Pieces,
        sharding: Sharding | None,
    ) -> None:
        cluster, s = scheme.cluster, state.settings
        self.declared, self.batches = phase, batches
        self._state, self._scheme, self._updates, self._shares = state, scheme, updates, shares
        # A lazy regularisation phase runs too rarely to be worth compiling an XLA program for each bucket.
        least_bucket = shares.least_bucket if phase.every == 1 and phase.trains else None
        self._sharding = sharding
        self._objective = PhaseGradients(phase, state, not cluster.accelerated, least_bucket, sharding)
        in_floats = ShardedFloatSum() if sharding else FloatSum()
        self._sum = FixedPointSum(s.batch_size // s.group_size) if s.bitwise else in_floats
        self._selects = pieces.whole_xla or pieces.updates_xla

        mode: Any = "eager" if s.eager else "xla" if cluster.compiles_updates else "graph"
        self.losses = Chunked(self._objective.losses, unit=s.group_size, most=s.group_size, mode=mode)
        """A group at a time, so that a sample's losses do not depend on the rank that takes it."""
        self._of_chunk = pieces.piece(self._chunk_gradients, pieces.gradients_xla)
        if pieces.staged and least_bucket:
            trained = [state.trained[name].values() for name in previous.trains.values()] if previous else []
            pending = [variable.value for variable in itertools.chain(*trained)]
            self._of_chunk = Staged(self._chunk_gradients, pieces.gradients_xla, pending)
        self._applier = functools.cache(
            lambda layout: pieces.piece(functools.partial(self._apply, layout), pieces.updates_xla)
        )

    def gradients(self, inputs: Inputs) -> Message:
        """This process's contribution to the buckets, summed over its devices and passes."""
        first = self._shares.rows.start
        parts = [inputs.part(rows.start - first, rows.stop - first) for rows in self._shares.replicas]
        buckets, contents = self._scheme.cluster.across_replicas(self._worker_gradients, parts)
        return self._sum.sealed(buckets), Contents.joined(contents)

    def exchange(
        self, buckets: Sequence[tf.Tensor], layout: Layout, earlier: Sequence[tf.Tensor]
    ) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        """Returns the buckets to apply, and any weights to move towards first. `earlier` is `apply`'s last result."""
        if self._sharding:
            flats = dict(zip(layout.variables, buckets, strict=False))
            return self._sharding.exchange(flats, buckets[-1], earlier), None
        share = len(self._shares.rows) / self._state.settings.batch_size
        exchanged = [
            self._scheme.exchange(layout.variables, bucket, layout.extras if bucket is buckets[-1] else 0, share)
            for bucket in buckets
        ]
        return [one.flat for one in exchanged], exchanged[0].others

    def apply(self, buckets: list[tf.Tensor], others: tf.Tensor | None, contents: Contents) -> tf.Tensor:
        """Update the variables, unless an exchanged value is not finite. `Outcome.read` decodes the result."""
        summary = self._applier(contents.layout)(buckets, others, contents.rows)
        for optimizer in contents.layout.variables:
            self._scheme.publish(optimizer)
        return summary

    def _worker_gradients(self, inputs: Inputs) -> Message:
        total: list[tf.Tensor] = []
        contents, chunk = [], self._shares.chunk
        for start in range(0, inputs.labels.shape[0], chunk):
            buckets, own = self._of_chunk(inputs.part(start, start + chunk).after(total))
            total = [a + b for a, b in zip(total, buckets, strict=True)] if total else buckets
            contents.append(own)
        return total, Contents.joined(contents)

    def _chunk_gradients(self, inputs: Inputs) -> Message:
        buckets, contents = self._objective.gradients(inputs)
        return self._sum.encode(buckets), contents

    def _apply(
        self, layout: Layout, totals: list[tf.Tensor], others: tf.Tensor | None, rows: list[tf.Tensor]
    ) -> tf.Tensor:
        buckets, finite = self._sum.decode(totals)
        pieces = layout.unpack(buckets)
        if sharding := self._sharding:

            def update_shard() -> tf.Tensor:
                done = sharding.update(buckets[:-1], layout.variables)
                self._follow_update(layout, pieces, rows)
                return done

            with tf.control_dependencies([tf.cond(finite, update_shard, lambda: sharding.host.after_all([]))]):
                return pack([tf.cast(finite, tf.float32), pieces[-1]])
        update = functools.partial(self._update, layout, pieces, others, rows)
        if self._selects:
            _select(finite, update, self._written(layout))
        else:
            tf.cond(finite, update, lambda: None)
        norms, rest = [], iter(pieces)
        if layout.noise:
            norms = [tf.add_n([2 * tf.nn.l2_loss(next(rest)) for _ in own]) for own in layout.variables.values()]
        return pack([tf.cast(finite, tf.float32), *norms, pieces[-1]])

    def _update(self, layout: Layout, pieces: list[tf.Tensor], others: tf.Tensor | None, rows: list[tf.Tensor]) -> None:
        rest = iter(pieces)
        parts = [None] * len(layout.variables) if others is None else tf.split(others, layout.gradients)
        for (name, variables), other in zip(layout.variables.items(), parts, strict=True):
            self._scheme.move(variables, other)
            self._updates[name]([tf.reshape(next(rest), v.shape) for v in variables], variables)
        self._follow_update(layout, list(rest), rows)

    def _follow_update(self, layout: Layout, extras: list[tf.Tensor], rows: list[tf.Tensor]) -> None:
        for name in layout.variables:
            for layer in self._spectral_layers(name):
                layer.refresh()
        for reporter, statistics in zip(layout.reporters, extras, strict=False):
            if reporter not in self._state.held:
                reporter.commit(statistics)
        for holder, values in zip(layout.holders, rows, strict=True):
            holder.commit(self._shares.groups.start, values)

    def _spectral_layers(self, optimizer: str) -> list[Any]:
        model = self._state.model
        networks = {name: model.networks[name] for name in model.optimizers[optimizer].networks}
        return [layer for layer in spectral_layers(networks) if layer not in self._state.held]

    def _written(self, layout: Layout) -> list[Any]:
        """Every variable that `_update` may change."""
        found = [weight for layer in (*layout.reporters, *layout.holders) for weight in layer.non_trainable_weights]
        for name in layout.variables:
            found += [*self._state.trained[name].values(), *self._state.slots[name].values()]
            found += [layer.vector for layer in self._spectral_layers(name)]
        return list({id(variable): variable for variable in found}.values())


def _select(wanted: tf.Tensor, update: Callable[[], None], variables: Sequence[Any]) -> None:
    """`tf.cond` by `tf.where`. XLA would copy a cond's predicate to the host, but fuses a select into the update."""
    before = [tf.convert_to_tensor(variable.value) for variable in variables]
    update()
    for variable, old in zip(variables, before, strict=True):
        variable.assign(tf.where(wanted, variable.value, old))
