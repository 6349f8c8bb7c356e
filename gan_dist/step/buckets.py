"""A phase's inputs on one worker, and the layout of its outputs in flat buckets for the all-reduce."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from gan_dist import nn
from gan_dist.distributed.agreement import VOTES
from gan_dist.distributed.cluster.base import pack, sizes
from gan_dist.step.sharding import Sharding

_MOST_BUCKETS = 3
"""Each bucket ends an XLA program, which every rank has to compile."""


class Inputs(NamedTuple):
    """What a worker needs for its part of a phase. Every member is an array."""

    images: tuple[Any, ...]
    labels: Any
    first: Any
    key: Any
    """The random key: the bits of a uint64 as an int64, or for a TPU as uint32 [2]."""
    progress: Any
    loss_scale: Any
    votes: Any

    def part(self, start: int, stop: int) -> "Inputs":
        if start == 0 and stop >= self.labels.shape[0]:
            return self
        images = tuple(domain[start:stop] for domain in self.images)
        return self._replace(images=images, labels=self.labels[start:stop], first=self.first + start)

    def after(self, earlier: Sequence[tf.Tensor]) -> "Inputs":
        """Wait for `earlier`. Otherwise a graph would begin all passes at once, and hold all their activations."""
        if not earlier:
            return self
        with tf.control_dependencies(earlier):
            return self._replace(images=tuple(map(tf.identity, self.images)), key=tf.identity(self.key))


@dataclass(frozen=True, eq=False)
class Layout:
    """A phase's pieces in order: gradients, then the extras: layer statistics and scalars (losses, noise, votes)."""

    variables: dict[str, list[Any]]
    """For each optimizer, the variables that the phase has a gradient for."""
    reporters: list[Any]
    statistics: list[int]
    losses: list[str]
    noise: int
    holders: list[nn.GroupState]
    least_bucket: int | None
    """The minimum size of a bucket, in elements. None puts everything into one bucket."""
    sharding: Sharding | None = None
    """With sharding, each optimizer has a bucket, and the extras have another."""

    @functools.cached_property
    def gradients(self) -> list[int]:
        return [sum(sizes(variables)) for variables in self.variables.values()]

    @property
    def scalars(self) -> int:
        return len(self.losses) + self.noise + len(VOTES)

    @property
    def extras(self) -> int:
        return sum(self.statistics) + self.scalars

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [*sizes(itertools.chain(*self.variables.values())), *self.statistics, self.scalars]

    @functools.cached_property
    def _buckets(self) -> list[list[int]]:
        """The indices of the pieces in each bucket. Gradients go in backward-pass order, and the extras last."""
        if self.sharding:
            return [list(range(len(self._sizes) - len(self.statistics) - 1, len(self._sizes)))]
        if self.least_bucket is None:
            return [list(range(len(self._sizes)))]
        full = max(self.least_bucket, -(-sum(self.gradients) // _MOST_BUCKETS))
        buckets: list[list[int]] = []
        start = 0
        for variables in self.variables.values():
            for piece in reversed(range(start, start + len(variables))):
                held = sum(self._sizes[index] for index in buckets[-1]) if buckets else full
                is_next_pass = piece == start + len(variables) - 1
                if held >= full or (is_next_pass and held >= self.least_bucket):
                    buckets.append([])
                buckets[-1].append(piece)
            start += len(variables)
        buckets[-1] += range(start, len(self._sizes))
        return buckets

    def pack(self, pieces: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        flats, rest = [], iter(pieces)
        for name, variables in self.variables.items() if self.sharding else ():
            assert self.sharding
            flats.append(self.sharding.optimizers[name].pack(variables, [next(rest) for _ in variables]))
        return [*flats, *(pack(pieces[index] for index in bucket) for bucket in self._buckets)]

    def unpack(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The flat pieces; with sharding, only the extras. Values appended to a bucket since `pack` are dropped."""
        pieces: dict[int, tf.Tensor] = {}
        for flat, bucket in zip(buckets[-len(self._buckets) :], self._buckets, strict=True):
            pieces |= zip(bucket, tf.split(flat, [*(self._sizes[index] for index in bucket), -1]), strict=False)
        return [pieces[index] for index in sorted(pieces)]


class Contents(NamedTuple):
    """The results of a phase that are not all-reduced, but stay on the worker."""

    layout: Layout
    rows: list[tf.Tensor]
    """The new rows of each `GroupState` layer in `layout.holders`."""

    @staticmethod
    def joined(parts: "list[Contents]") -> "Contents":
        """Concatenate the contents of consecutive parts of the batch."""
        if len(parts) == 1:
            return parts[0]
        rows = [tf.concat(same, axis=0) for same in zip(*(part.rows for part in parts), strict=True)]
        return Contents(parts[0].layout, rows)
