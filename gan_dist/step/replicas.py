"""Broadcast the state to the ranks, and collect it from them for a checkpoint. All ranks call these together."""

import numpy as np

from gan_dist.distributed import agreement
from gan_dist.distributed.agreement import Drift, check_same
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.protocol.variables import Tensors, read
from gan_dist.step.state import Kind, TrainState
from gan_dist.step.trainer import Trainer


def broadcast(state: TrainState, cluster: Cluster) -> None:
    """Give every rank the state of rank 0."""
    check_same(cluster, state.frozen_hash, "frozen weights", "Give every host the same file.")
    scale = [state.loss_scale.value, state.loss_scale.streak] if state.loss_scale else []
    cluster.broadcast_variables([*state.variables(Kind.SAVED).values(), *scale])
    state.step, state.schedule, state.stage = cluster.broadcast((state.step, state.schedule, state.stage))


def collect(trainer: Trainer) -> tuple[Tensors, Drift | None]:
    """Gather the state, without `sharded_slots`. Ranks that have drifted take rank 0's values."""
    state, scheme, groups = trainer.state, trainer.scheme, trainer.shares.groups
    if trainer.sharding:
        trainer.sharding.share_averages()
    cluster, replicated = scheme.cluster, state.variables(Kind.REPLICATED)
    tensors, found = read(replicated), None
    if cluster.size > 1:
        unlike = agreement.unlike(cluster, tensors)
        may_differ = state.variables(Kind.LOCAL) if scheme.identical else replicated
        tensors |= {
            name: agreement.mean(cluster, tensors[name])
            for name in unlike
            if name in may_differ and "float" in replicated[name].dtype
        }
        if drifted := {name: replicated[name] for name in unlike if name not in may_differ}:
            found = agreement.repair(cluster, drifted)
            tensors |= read(drifted)
    for name, rows in read(state.variables(Kind.PER_GROUP)).items():
        tensors[name] = np.concatenate(cluster.gather(rows[groups.start : groups.stop]))
    return tensors | state.counters(), found


def sharded_slots(trainer: Trainer) -> Tensors:
    """The rest of the state. The next call overwrites it, so the checkpoint that holds it must be written by then."""
    return trainer.sharding.gather() if trainer.sharding else {}
