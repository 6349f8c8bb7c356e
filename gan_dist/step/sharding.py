"""Shard the optimizer update over the CPU ranks of one host (ZeRO stage 1, through shared memory).

A rank writes its gradients for the other ranks' shards into shared memory, sums its own shard over the ranks, and runs
Adam on it. It then shares the change to the weights, which every rank adds to its own copy. So each of n ranks does 1/n
of the summing and of Adam, and holds 1/n of the moments. Each weight's EMA is kept by one rank. The result is
bit-identical to the same Adam on whole tensors.
"""

import itertools
import math
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gan_dist.distributed.cluster import host
from gan_dist.distributed.cluster.base import Cluster, sizes
from gan_dist.distributed.cluster.host import Host
from gan_dist.distributed.sync import SyncScheme
from gan_dist.protocol.variables import Tensors, Variables
from gan_dist.step import updates
from gan_dist.step.state import Kind, TrainState

_LANE = host.ALIGNMENT // 4
_MOST_SCALARS = 2**16


class FlatAdam:
    """Adam on one optimizer's weights, flattened into one vector, of which this rank updates one shard."""

    def __init__(self, adam: Any, trained: Variables, slots: Variables, shared: Host, dtype: type) -> None:
        self._adam, self._host, self._variables = adam, shared, list(trained.values())
        self._lengths, self._width = _lengths(trained, shared.size)
        self._starts = [0, *itertools.accumulate(self._lengths)]
        self._gradients = host.as_tensor(shared.allocate((shared.size**2, self._width), dtype))
        """One row for each pair of sending rank and shard."""
        self._changes_tensor = host.as_tensor(shared.allocate((shared.size, self._width), np.float32))
        self._gathered = shared.allocate((len(updates.MOMENTS), shared.size, self._width), np.float32)
        self.slots = {role: updates.moment_names(trained, role) for role in updates.MOMENTS}
        self._moments = {
            role: tf.Variable(self._shard([slots[n] for n in names])) for role, names in self.slots.items()
        }
        # Adam runs on this, as -0 - step is exactly -step. It is a vector, as TensorFlow would turn a scalar -0 into 0.
        self._nothing = tf.constant(np.full(self._width, -0.0, np.float32))
        self._change = tf.Variable(self._nothing)

    def _shard(self, variables: Sequence[Any]) -> np.ndarray:
        shard, first = np.zeros(self._width, np.float32), self._host.rank * self._width
        for variable, start, size in zip(variables, self._starts, sizes(variables), strict=False):
            if (low := max(start, first)) < (high := min(start + size, first + self._width)):
                shard[low - first : high - first] = variable.numpy().ravel()[low - start : high - start]
        return shard

    def pack(self, variables: Sequence[Any], gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        """Flatten the gradients into one vector, with zeros for the weights that are not among `variables`."""
        given, parts, end = dict(zip(map(id, variables), gradients, strict=True)), [], 0
        for variable, start in zip(self._variables, self._starts, strict=False):
            if id(variable) in given:
                parts += [tf.zeros(start - end)] if start > end else []
                parts.append(tf.reshape(given[id(variable)], [-1]))
                end = start + parts[-1].shape[0]
        return tf.concat([*parts, tf.zeros(self._host.size * self._width - end)], axis=0)

    def send(self, flat: tf.Tensor) -> list[tf.Tensor]:
        rank, size = self._host.rank, self._host.size
        rows = tf.reshape(flat, [size, self._width])
        spans = [span for span in (range(rank), range(rank + 1, size)) if span]
        return [host.write(self._gradients, rank * size + span.start, rows[span.start : span.stop]) for span in spans]

    def total(self, flat: tf.Tensor) -> tf.Tensor:
        """The sum over the ranks of this rank's shard of the gradient. All ranks must have run `send`."""
        rank, size = self._host.rank, self._host.size
        own = tf.reshape(flat, [size, self._width])[rank]
        return tf.add_n([own if other == rank else self._gradients[other * size + rank] for other in range(size)])

    def step(self, gradient: tf.Tensor, variables: Sequence[Any]) -> tf.Tensor:
        """Adam on this rank's shard. The moments of weights that are not among `variables` stay as they are."""
        m, v = self._moments.values()
        kept = [(moment, moment.read_value()) for moment in (m, v)] if len(variables) < len(self._variables) else []
        self._change.assign(self._nothing)
        numbers = updates.adam_numbers(self._adam)
        tf.raw_ops.ResourceApplyAdam(var=self._change.handle, m=m.handle, v=v.handle, grad=gradient, **numbers)
        for moment, before in kept:
            moment.assign(tf.where(self._is_among(variables), moment, before))
        return host.write(self._changes_tensor, self._host.rank, self._change.read_value()[None])

    def _is_among(self, variables: Sequence[Any]) -> np.ndarray:
        given = set(map(id, variables))
        whole = np.repeat([*(id(variable) in given for variable in self._variables), False], self._all_lengths)
        return whole.reshape(self._host.size, -1)[self._host.rank]

    @property
    def _all_lengths(self) -> list[int]:
        return [*self._lengths, self._host.size * self._width - self._starts[-1]]

    def finish(self, variables: Sequence[Any]) -> None:
        """Add every shard's change to this rank's copy of the weights. All ranks must have run `step`."""
        given, changes = set(map(id, variables)), tf.split(tf.reshape(self._changes_tensor, [-1]), self._all_lengths)
        for variable, change, size in zip(self._variables, changes, sizes(self._variables), strict=False):
            if id(variable) in given:
                change = change if size == change.shape[0] else tf.slice(change, [0], [size])
                variable.value.assign_add(tf.reshape(change, variable.shape), read_value=False)
                if variable.constraint is not None:
                    variable.assign(variable.constraint(variable))
        self._adam.iterations.assign_add(1)

    def reset(self) -> None:
        for moment in self._moments.values():
            moment.assign(tf.zeros_like(moment))

    def gather(self) -> Tensors:
        """Adam's whole moments by slot name, as views of shared memory that the next call overwrites.

        All ranks call this together.
        """
        self._host.wait()
        for whole, moment in zip(self._gathered, self._moments.values(), strict=True):
            whole[self._host.rank] = moment.read_value()
        self._host.wait()
        return {
            name: whole.ravel()[start : start + math.prod(variable.shape)].reshape(variable.shape)
            for whole, names in zip(self._gathered, self.slots.values(), strict=True)
            for name, variable, start in zip(names, self._variables, self._starts, strict=False)
        }


class Sharding:
    def __init__(self, state: TrainState, cluster: Cluster, shared: Host) -> None:
        self._state, self._cluster, self.host = state, cluster, shared
        dtype = np.int64 if state.settings.bitwise else np.float32
        self.optimizers = {
            name: FlatAdam(spec.optimizer, state.trained[name], state.slots[name], shared, dtype)
            for name, spec in state.model.optimizers.items()
        }
        self._extras = shared.allocate((shared.size * _most_extras(state),), dtype)
        owners = _owners(state.averages, shared.size)
        self._averages = [
            {name: average for name, average in state.averages.items() if owners[name] == rank}
            for rank in range(shared.size)
        ]
        self.averages = self._averages[shared.rank]
        """The EMA variables that this rank keeps up to date."""
        for name, flat in self.optimizers.items():
            state.release([f"optimizer/{name}/{slot}" for slots in flat.slots.values() for slot in slots])

    @staticmethod
    def of(state: TrainState, scheme: SyncScheme) -> "Sharding | None":
        """All ranks call this together. None where the update needs whole gradients, or --comm names a library."""
        s, cluster = state.settings, scheme.cluster
        is_elementwise = not s.noise_scale and all(
            state.trained[name] and updates.is_elementwise_adam(spec.optimizer, state.trained[name])
            for name, spec in state.model.optimizers.items()
        )
        is_plain_sum = scheme.identical and s.compress == "none" and s.comm == "auto" and cluster.has_plain_variables
        # Outside x86-64, Adam's SIMD and scalar code may round differently, and sharding moves elements between them.
        is_exact = not s.bitwise or platform.machine() == "x86_64"
        fits = cluster.size > 1 and is_elementwise and is_plain_sum and is_exact and not cluster.accelerated
        if not all(cluster.gather(fits)):
            return None
        widths = sum(_lengths(trained, cluster.size)[1] for trained in state.trained.values())
        shared = Host.of(cluster, 8 * cluster.size * ((cluster.size + 2) * widths + _most_extras(state)))
        return Sharding(state, cluster, shared) if shared else None

    def exchange(
        self, flats: Mapping[str, tf.Tensor], extras: tf.Tensor, earlier: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Sum over the ranks. Returns this rank's shard of each optimizer's gradients, and then the whole extras."""
        count = extras.shape[0]
        row = tf.pad(extras, [[0, -count % _LANE]])[None]
        rows = self._extras_of(row.shape[1])
        with tf.control_dependencies(earlier):
            sent = [done for name, flat in flats.items() for done in self.optimizers[name].send(flat)]
            sent.append(host.write(rows, self.host.rank, row))
        with tf.control_dependencies([self.host.after_all(sent)]):
            totals = [self.optimizers[name].total(flat) for name, flat in flats.items()]
            return [*totals, tf.add_n([rows[rank] for rank in range(self.host.size)])[:count]]

    def _extras_of(self, width: int) -> tf.Tensor:
        height = max(self.host.size, -(-host.LEAST_ELEMENTS // width))
        return host.as_tensor(self._extras[: height * width].reshape(height, width))

    def update(self, gradients: Sequence[tf.Tensor], variables: Mapping[str, Sequence[Any]]) -> tf.Tensor:
        """Apply the shards that `exchange` gave. The result is ready once no rank reads the gradients any more."""
        steps = [
            self.optimizers[name].step(own, variables[name]) for name, own in zip(variables, gradients, strict=True)
        ]
        done = self.host.after_all(steps)
        with tf.control_dependencies([done]):
            for name, own in variables.items():
                self.optimizers[name].finish(own)
        return done

    def share_averages(self) -> None:
        """Bring every rank's EMA up to date. All ranks call this together."""
        for rank, averages in enumerate(self._averages):
            self._cluster.broadcast_variables(averages.values(), rank)

    def gather(self) -> Tensors:
        """See `FlatAdam.gather`."""
        return {
            f"optimizer/{name}/{slot}": values
            for name, flat in self.optimizers.items()
            for slot, values in flat.gather().items()
        }


def _lengths(trained: Variables, ranks: int) -> tuple[list[int], int]:
    """Each weight's length, padded so that the next begins aligned, and the length of one rank's shard."""
    lengths = [size + -size % _LANE for size in sizes(trained.values())]
    return lengths, max(host.LEAST_ELEMENTS, -(-sum(lengths) // (ranks * _LANE)) * _LANE)


def _most_extras(state: TrainState) -> int:
    """An upper bound on the size of the extras. A layer reports at most as many statistics as it has weight values."""
    held = [
        variable for name, variable in state.variables(Kind.SHARED).items() if name.startswith(("network", "state"))
    ]
    return _MOST_SCALARS + sum(sizes(held)) // _LANE * _LANE


def _owners(averages: Variables, ranks: int) -> dict[str, int]:
    """Assign each EMA variable to a rank: the largest first, each to the rank with the least load."""
    loads, owners = [0] * ranks, {}
    for size, name in sorted(zip(sizes(averages.values()), averages, strict=True), reverse=True):
        owners[name] = rank = loads.index(min(loads))
        loads[rank] += size + 4096  # an operation's overhead is worth about 4096 elements
    return owners
