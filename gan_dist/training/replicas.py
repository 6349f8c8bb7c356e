"""Between the ranks' copies of the state and the one state in a checkpoint."""

import hashlib

import numpy as np
import tensorflow as tf

from gan_dist.cluster.base import pack
from gan_dist.errors import Failure
from gan_dist.optimizers import PairAveragingOptimizer
from gan_dist.training import state
from gan_dist.training.schedule import LossScale
from gan_dist.training.state import Tensors
from gan_dist.training.trainer import Trainer


def collect(trainer: Trainer) -> Tensors:
    """The whole state, on every rank. All ranks call this together."""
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
            _compare(trainer, tensors)
    for name, rows in state.read(trainer.group_state).items():
        tensors[name] = np.concatenate(cluster.gather(rows[trainer.groups.start : trainer.groups.stop]))
    tensors["state/stage"] = np.array(trainer.stage, np.int64)
    if trainer.loss_scale:
        tensors["state/loss_scale"] = np.array(trainer.loss_scale.value, np.float32)
        tensors["state/loss_scale_streak"] = np.array(trainer.loss_scale.streak, np.int64)
    return tensors


def restore(trainer: Trainer, tensors: Tensors) -> None:
    """Load a checkpoint into the chief. `deal_out` then hands it to the others."""
    variables = trainer.shared | trainer.group_state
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


def _compare(trainer: Trainer, tensors: Tensors) -> None:
    everyone = trainer.cluster.gather({name: hashlib.sha1(value.tobytes()).digest() for name, value in tensors.items()})
    for name in tensors:
        if odd := [str(rank) for rank, digests in enumerate(everyone) if digests[name] != everyone[0][name]]:
            raise Failure(
                f"The replicas have drifted apart: at step {trainer.step}, {name} on rank "
                f"{', '.join(odd)} differs from "
                "rank 0's. Nothing was saved. Look for faulty or unlike hardware, or a layer that "
                "changes its own weights."
            ).agreed()
