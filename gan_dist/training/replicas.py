"""Between the ranks' copies of the state and the one state in a checkpoint."""

import hashlib
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from gan_dist import nn
from gan_dist.cluster.base import pack
from gan_dist.nn.naming import named_variables, sublayers
from gan_dist.optimizers import PairAveragingOptimizer
from gan_dist.training import state
from gan_dist.training.schedule import LossScale
from gan_dist.training.state import Tensors
from gan_dist.training.trainer import Trainer

ROUNDING = 1e-3
"""Replicas that differ by less than this part of a tensor's largest value have only rounded differently."""


class Drift(NamedTuple):
    """The largest difference that was found between a rank's state and the chief's."""

    size: float
    tensor: str
    rank: int

    def __str__(self) -> str:
        return f"{self.tensor} on rank {self.rank} differed from rank 0's by {self.size:.1g} of its largest value"


def collect(trainer: Trainer) -> tuple[Tensors, Drift | None]:
    """The whole state, on the chief. All ranks call this together. Those that have drifted take the chief's state."""
    drift = None
    tensors = state.read(trainer.shared)
    cluster = trainer.cluster
    if cluster.size > 1:
        # A stock batch norm keeps statistics of its own rank's samples, so those differ under any scheme.
        stock = {id(v) for _, layer, _ in state.impure_layers(trainer.model) for v in layer.non_trainable_weights}
        synchronous = trainer.settings.sync == "sync-sgd"
        apart = [
            name for name, v in trainer.shared.items() if (id(v) in stock or not synchronous) and "float" in v.dtype
        ]
        tensors |= {name: _mean(trainer, tensors[name]) for name in apart}
        if synchronous:
            drift = _repair(trainer, tensors)
    for name, rows in state.read(trainer.group_state).items():
        tensors[name] = np.concatenate(cluster.gather(rows[trainer.groups.start : trainer.groups.stop]))
    tensors["state/stage"] = np.array(trainer.stage, np.int64)
    if trainer.loss_scale:
        tensors["state/loss_scale"] = np.array(trainer.loss_scale.value, np.float32)
        tensors["state/loss_scale_streak"] = np.array(trainer.loss_scale.streak, np.int64)
    return tensors, drift


def restore(trainer: Trainer, tensors: Tensors, group_size: int) -> None:
    """Load a checkpoint with groups of this size into the chief. `deal_out` then hands it to the others."""
    variables = trainer.shared | trainer.group_state
    if group_size != trainer.settings.group_size:
        for name, root in trainer.model.state.items():
            for path, layer in sublayers(root, f"state/{name}"):
                own = named_variables(layer, path)
                if isinstance(layer, nn.ImagePool | nn.GroupState) and own.keys() <= variables.keys():
                    layer.regroup({key.removeprefix(f"{path}/"): tensors[key] for key in own})
                    variables = {key: variable for key, variable in variables.items() if key not in own}
    state.check_fit(variables, tensors, "The checkpoint")
    state.assign(variables, tensors)
    trainer.stage = int(tensors["state/stage"])
    if trainer.loss_scale and "state/loss_scale" in tensors:
        trainer.loss_scale = LossScale(float(tensors["state/loss_scale"]), int(tensors["state/loss_scale_streak"]))


def adopt(trainer: Trainer, tensors: Tensors, origin: str) -> list[str]:
    """Start the chief from another run's networks. Returns the names of those that it lacks."""
    held = {name.split("/")[1] for name in tensors if name.startswith("network/")}
    needed = held | set(trainer.model.averaged)
    variables = {name: v for name, v in trainer.weights.items() if name.split("/")[1] in needed}
    state.check_fit(variables, tensors, origin)
    state.assign(variables, tensors)
    trainer.average.restart()
    return [name for name in trainer.model.networks if name not in held]


def deal_out(trainer: Trainer) -> None:
    """Give every rank the chief's state."""
    cluster = trainer.cluster
    cluster.broadcast_variables((trainer.shared | trainer.group_state).values())
    numbers = (trainer.step, trainer.schedule, trainer.stage, trainer.loss_scale)
    trainer.step, trainer.schedule, trainer.stage, trainer.loss_scale = cluster.broadcast(numbers)
    for name, optimizer in trainer.optimizers.items():
        optimizer.build(list(state.trained_by(trainer.model, name).values()))  # async-sgd publishes its first weights


def distance(trainer: Trainer) -> float:
    """The root mean square, over ranks, of the distance from a replica's weights to the mean of all.

    Under sma all ranks call this together. Under async-sgd the chief does alone, on what the others have published.
    """
    cluster = trainer.cluster
    if cluster.size == 1:
        return 0.0
    if trainer.settings.sync == "sma":
        own = pack(variable for variable in trainer.weights.values() if variable.trainable)
        squared = tf.reduce_sum(tf.square(own - cluster.allreduce(own) / cluster.size))
        return float(np.sqrt(np.mean(cluster.gather(float(squared)))))
    squares = {}
    for name, optimizer in trainer.optimizers.items():
        assert isinstance(optimizer, PairAveragingOptimizer)
        variance, at = np.var(optimizer._all_published(), axis=0), 0
        for key, variable in state.trained_by(trainer.model, name).items():  # two optimizers may share a network
            squares[key] = variance[at : (at := at + int(np.prod(variable.shape)))].sum()
    return float(np.sqrt(sum(squares.values())))


def _mean(trainer: Trainer, value: np.ndarray) -> np.ndarray:
    return (trainer.cluster.allreduce(tf.constant(value.ravel())) / trainer.cluster.size).numpy().reshape(value.shape)


def _repair(trainer: Trainer, tensors: Tensors) -> Drift | None:
    cluster = trainer.cluster
    everyone = cluster.gather({name: hashlib.sha1(value.tobytes()).digest() for name, value in tensors.items()})
    unlike = {name: v for name, v in trainer.shared.items() if len({digests[name] for digests in everyone}) > 1}
    if not unlike:
        return None
    cluster.broadcast_variables(unlike.values())
    own = [Drift(_difference(tensors[name], variable.numpy()), name, cluster.rank) for name, variable in unlike.items()]
    return max(cluster.gather(max(own)))


def _difference(own: np.ndarray, chiefs: np.ndarray) -> float:
    if own.dtype.kind in "iub":  # counters do not round
        return float((own != chiefs).any())
    return float(np.nan_to_num(np.abs(own - chiefs).max() / max(np.abs(chiefs).max(), 1e-12), nan=np.inf))
