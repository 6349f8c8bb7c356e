"""How one rank divides its step: into replicas, gradient accumulation passes, all-reduce buckets and functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gan_dist.data.loading.sampler import shard
from gan_dist.distributed.sync import SyncScheme
from gan_dist.protocol.model import Phase
from gan_dist.runtime.compiling import Compiled
from gan_dist.settings.training import Resolved

T = TypeVar("T")
_LEAST_BUCKET = 2**20
"""In elements. For a smaller bucket, a separate all-reduce costs more than overlapping it with computation saves."""


@dataclass(frozen=True)
class Shares:
    """This process's part of every step."""

    replicas: list[range]
    """For each of this process's devices, the positions of its samples in the global batch."""
    group_size: int
    chunk: int
    """The micro-batch size: the most samples that pass through the networks at once."""
    least_bucket: int | None
    """The minimum size of an all-reduce bucket, the same on all ranks. None means one bucket per phase."""
    lag: int
    """How many steps late the results are read. The same on all ranks."""

    @staticmethod
    def of(s: Resolved, scheme: SyncScheme, micro_batch: int | None) -> "Shares":
        """All ranks call this together."""
        cluster, size = scheme.cluster, s.group_size
        replicas = range(cluster.rank * cluster.replicas, (cluster.rank + 1) * cluster.replicas)
        groups = [shard(s.batch_size // size, cluster.workers, replica) for replica in replicas]
        most = size if s.bitwise else micro_batch or s.batch_size
        if s.noise_scale and cluster.workers == 1:  # the noise scale needs at least two parts of the batch
            most = min(most, max(size, s.batch_size // 2))
        accelerated, overlaps = map(any, zip(*cluster.gather((cluster.accelerated, cluster.overlaps)), strict=True))
        return Shares(
            [range(own.start * size, own.stop * size) for own in groups],
            size,
            most // size * size,
            _LEAST_BUCKET if overlaps and scheme.identical and not s.bitwise else None,
            int(accelerated),  # on a CPU a step has ended when its call returns, and reading costs nothing
        )

    @property
    def rows(self) -> range:
        return range(self.replicas[0].start, self.replicas[-1].stop)

    @property
    def groups(self) -> range:
        return range(self.rows.start // self.group_size, self.rows.stop // self.group_size)

    @property
    def is_one_pass(self) -> bool:
        return max(map(len, self.replicas)) <= self.chunk


@dataclass(frozen=True)
class Pieces:
    """A step is one graph. This says which parts of it are separate functions, and which of those XLA compiles."""

    whole_xla: bool = False
    gradients_xla: bool = False
    updates_xla: bool = False
    reused: bool = False
    """Whether a phase's functions are called in several places, and so are better traced and optimised once."""
    staged: bool = False
    """Whether the backward pass yields its buckets one by one, so that their all-reduces overlap with it."""

    @staticmethod
    def of(s: Resolved, scheme: SyncScheme, shares: Shares, phases: Sequence[Phase]) -> "Pieces":
        if s.eager:
            return Pieces()
        cluster = scheme.cluster
        # Under --bitwise, a pass has to be compiled identically however many passes a worker takes.
        repeats = s.bitwise or not shares.is_one_pass or any(phase.repeat > 1 for phase in phases)
        reused = repeats or not all(phase.every == 1 and phase.start == 0 for phase in phases)
        if cluster.compiles_steps and not (repeats or s.profile):  # one XLA program per set of due phases
            return Pieces(whole_xla=True, reused=reused)
        staged = shares.least_bucket is not None and shares.is_one_pass
        return Pieces(False, cluster.accelerated, cluster.compiles_updates, reused, staged)

    def piece(self, function: Callable[..., T], xla: bool) -> Callable[..., T]:
        return Compiled(function, xla) if xla or self.reused else function
