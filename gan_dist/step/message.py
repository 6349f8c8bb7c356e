"""What goes into a phase on one worker, and the vector that comes out of it to be exchanged."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gan_dist import nn
from gan_dist.agreement.votes import VOTES
from gan_dist.cluster.base import sizes
from gan_dist.nn import pairs


class Inputs(NamedTuple):
    """What a worker needs for its part of a phase. Every member is an array."""

    images: tuple[Any, ...]
    labels: Any
    first: Any
    key: Any
    progress: Any
    loss_scale: Any
    votes: Any

    def part(self, start: int, stop: int) -> "Inputs":
        images = tuple(domain[start:stop] for domain in self.images)
        return self._replace(images=images, labels=self.labels[start:stop], first=self.first + start)

    def in_32_bits(self) -> "Inputs":
        """For a TPU, which has no other integers."""
        images = tuple(domain.astype(np.int32) for domain in self.images)
        return self._replace(images=images, first=np.int32(self.first), key=pairs.halves(int(self.key)))


@dataclass(frozen=True, eq=False)
class Layout:
    """What the exchanged vector holds, in order: gradients, statistics, losses, noise measures and votes."""

    variables: dict[str, list[Any]]
    """By optimizer, those that the phase has a gradient for."""
    reporters: list[Any]
    statistics: list[int]
    losses: list[str]
    noise: int
    holders: list[nn.GroupState]

    @functools.cached_property
    def gradients(self) -> list[int]:
        return [sum(sizes(variables)) for variables in self.variables.values()]

    @property
    def scalars(self) -> int:
        return len(self.losses) + self.noise + len(VOTES)

    @property
    def extras(self) -> int:
        return sum(self.statistics) + self.scalars


class Contents(NamedTuple):
    """What comes with a vector, and stays on its worker."""

    layout: Layout
    rows: list[tf.Tensor]
    """The new rows of each of the layout's holders."""

    @staticmethod
    def joined(parts: "list[Contents]") -> "Contents":
        """Of consecutive parts of the batch."""
        if len(parts) == 1:
            return parts[0]
        rows = [tf.concat(same, axis=0) for same in zip(*(part.rows for part in parts), strict=True)]
        return Contents(parts[0].layout, rows)
