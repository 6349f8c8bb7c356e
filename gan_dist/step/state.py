"""The training state on one rank: everything that a checkpoint holds."""

import enum
import hashlib

import keras
import numpy as np
import tensorflow as tf

from gan_dist import nn
from gan_dist.errors import UsageError
from gan_dist.nn.base import Layer
from gan_dist.nn.naming import named_variables, sublayers
from gan_dist.protocol.building import build_model, building
from gan_dist.protocol.model import Model, schedules_of
from gan_dist.protocol.variables import (
    Tensors,
    Variables,
    assign,
    averaged_networks,
    check_fit,
    layers_of,
    read,
    settle_spectral_norms,
    shared_state,
    trained_by,
    variables_of,
)
from gan_dist.run_storage.checkpoint import Checkpoint
from gan_dist.settings import migration
from gan_dist.settings.training import Resolved
from gan_dist.step.loss_scale import LossScale
from gan_dist.step.schedule import Schedule
from gan_dist.step.slots import build_slots


class Kind(enum.Flag):
    TRAINED = enum.auto()
    """Weights that an optimizer updates."""
    SHARED = enum.auto()
    """State that every rank derives from the exchanged values: optimizer slots, EMA weights and layer statistics."""
    LOCAL = enum.auto()
    """The buffers of layers from outside gan_dist, which may differ between ranks. A checkpoint holds their mean."""
    PER_GROUP = enum.auto()
    """A row for each group, which only the group's rank keeps up to date."""
    FROZEN = enum.auto()
    """Never changed, sent, averaged or saved."""
    SHARDED = enum.auto()
    """Optimizer slots whose values `Sharding` has split over the ranks. The variables themselves are empty."""
    REPLICATED = TRAINED | SHARED | LOCAL
    SAVED = REPLICATED | PER_GROUP


class TrainState:
    def __init__(self, model_class: type[Model], settings: Resolved, classes: int) -> None:
        self.settings = settings
        self.model = model = build_model(model_class, settings, classes, settings.precision)
        self.step = 0
        self.schedule = Schedule(settings.steps)
        self.stage = model.stage(0.0)
        self.loss_scale = LossScale() if settings.precision == "float16" else None

        self.weights = variables_of(model.networks, "network")
        self.held = _first_layers(model, settings.freeze_d)
        """The layers that --freeze-d keeps as they are. Unlike frozen networks, they are saved."""
        for layer in self.held:
            layer.trainable = False
        live = variables_of(averaged_networks(model), "ema")
        self.averages = {name: keras.Variable(v.numpy(), trainable=False) for name, v in live.items() if v.trainable}
        settle_spectral_norms(model.networks)
        self.trained = {name: trained_by(model, name) for name in model.optimizers}
        """The trained variables by optimizer name. `slots` has the same keys."""
        self.slots = {name: build_slots(spec.optimizer, self.trained[name]) for name, spec in model.optimizers.items()}
        self._fresh_slots = {name: _compact(read(slots)) for name, slots in self.slots.items()}
        self.learning_rates = {
            name + key.removeprefix("learning_rate"): slot
            for name, own in self.slots.items()
            for key, slot in own.items()
            if key.partition("~")[0] == "learning_rate"
        }
        """The rate variables. An optimizer with a Keras learning rate schedule has none, and follows that schedule."""
        self.first_learning_rates = {name: float(rate.numpy()) for name, rate in self.learning_rates.items()}
        self.schedules = schedules_of(model)
        with building(settings.seed, settings.precision):
            frozen = variables_of(model.frozen_networks, "frozen")
        self._table = self._classify() | {name: (Kind.FROZEN, variable) for name, variable in frozen.items()}
        self.frozen_hash = _hash(frozen) if frozen else ""

    def _classify(self) -> dict[str, tuple[Kind, keras.Variable]]:
        model = self.model
        ours = [layer for layer in layers_of(model.networks).values() if isinstance(layer, Layer | nn.SharedState)]
        kinds = {id(variable): Kind.SHARED for layer in ours for variable in layer.weights}
        kinds |= {id(variable): Kind.TRAINED for variable in self.weights.values() if variable.trainable}
        slots = {f"optimizer/{name}/{key}": v for name, own in self.slots.items() for key, v in own.items()}
        return (
            {name: (kinds.get(id(v), Kind.LOCAL), v) for name, v in self.weights.items()}
            | {name: (Kind.PER_GROUP, v) for name, v in variables_of(model.state, "state").items()}
            | {name: (Kind.SHARED, v) for name, v in (self.averages | slots | shared_state(model)).items()}
        )

    def variables(self, kinds: Kind) -> Variables:
        """The variables of these kinds, by their names in a checkpoint."""
        return {name: variable for name, (kind, variable) in self._table.items() if kind in kinds}

    def release(self, names: list[str]) -> None:
        """Free the memory of slots that have been sharded."""
        for name in names:
            self._table[name] = Kind.SHARDED, (variable := self._table[name][1])
            tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=tf.zeros(0), validate_shape=False)

    @property
    def held_weights(self) -> list[str]:
        held = {id(variable) for layer in self.held for variable in layer.weights}
        return [name for name, variable in self.weights.items() if id(variable) in held]

    @property
    def progress(self) -> float:
        return self.schedule.progress(self.step)

    @property
    def progress_of_weights(self) -> float:
        """The progress at the last step taken, which produced the current weights."""
        return self.schedule.progress(max(0, self.step - 1))

    def begin_stage(self, stage: int) -> None:
        self.stage = stage
        sharded = set(map(id, self.variables(Kind.SHARDED).values()))
        for name, slots in self.slots.items():
            assign({key: slot for key, slot in slots.items() if id(slot) not in sharded}, self._fresh_slots[name])

    def counters(self) -> Tensors:
        """The stage and loss scale for a checkpoint. They are not in `_table`, as a resume may change precision."""
        tensors = {"state/stage": np.array(self.stage, np.int64)}
        if self.loss_scale:
            tensors["state/loss_scale"] = np.array(self.loss_scale.value.numpy(), np.float32)
            tensors["state/loss_scale_streak"] = np.array(self.loss_scale.streak.numpy(), np.int64)
        return tensors

    def restore(self, checkpoint: Checkpoint) -> None:
        """Resume from a checkpoint of this run."""
        record, tensors, variables = checkpoint.record, checkpoint.tensors, self.variables(Kind.SAVED)
        if record.frozen and self.frozen_hash not in ("", record.frozen):  # a new length may add or drop a stage
            raise UsageError(f"{checkpoint.path} was trained with other frozen weights. Use those, or a new --out.")
        if record.settings["group_size"] != self.settings.group_size:
            for path, layer in layers_of(self.model.state, "state").items():
                own = named_variables(layer, path)
                if isinstance(layer, nn.ImagePool | nn.GroupState) and own.keys() <= variables.keys():
                    layer.regroup({name.removeprefix(f"{path}/"): tensors[name] for name in own})
                    variables = {name: variable for name, variable in variables.items() if name not in own}
        variables = {name: v for name, v in variables.items() if name in tensors or not migration.may_lack(name)}
        check_fit(variables, tensors, "The checkpoint")
        assign(variables, tensors)
        self.step, self.stage = record.step, int(tensors["state/stage"])
        self.schedule = Schedule(**record.schedule).continued(self.step, self.settings.steps)
        if self.loss_scale and "state/loss_scale" in tensors:
            self.loss_scale.value.assign(tensors["state/loss_scale"])
            self.loss_scale.streak.assign(tensors["state/loss_scale_streak"])


def _first_layers(model: Model, count: int) -> list[keras.Layer]:
    """Each discriminator's first `count` layers with a kernel, and the layers with weights up to its next kernel."""
    first: list[keras.Layer] = []
    for network in model.discriminator_networks() if count else ():
        leaves = [layer for _, layer in sublayers(network) if layer.weights and len(list(sublayers(layer))) == 1]
        starts = [index for index, layer in enumerate(leaves) if any(weight.ndim > 1 for weight in layer.weights)]
        if count >= len(starts):
            raise UsageError(
                f"--freeze-d {count} leaves nothing of {network.name} to train. Give at most {len(starts) - 1}."
            )
        first += leaves[: starts[count]]
    if count and not first:
        raise UsageError("--freeze-d needs a model that has a discriminator.")
    return first


def _hash(variables: Variables) -> str:
    digest = hashlib.sha256()
    for _, variable in sorted(variables.items()):
        digest.update(variable.numpy().tobytes())
    return digest.hexdigest()[:16]


def _compact(tensors: Tensors) -> Tensors:
    """Store constant tensors as broadcast views. Slots start as one repeated value, so this takes no memory."""
    return {
        name: np.broadcast_to(value.flat[0], value.shape) if value.size and (value == value.flat[0]).all() else value
        for name, value in tensors.items()
    }
