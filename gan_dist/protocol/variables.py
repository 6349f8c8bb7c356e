"""A model's variables, under the names that they have in a checkpoint."""

from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from gan_dist.errors import UsageError
from gan_dist.nn.kernels import KernelLayer
from gan_dist.nn.naming import named_variables, sublayers
from gan_dist.nn.shared import SharedState
from gan_dist.protocol.model import Model

Variables = dict[str, keras.Variable]
Tensors = dict[str, np.ndarray]


def variables_of(layers: Mapping[str, keras.Layer], prefix: str) -> Variables:
    return {k: v for name, layer in layers.items() for k, v in named_variables(layer, f"{prefix}/{name}").items()}


def averaged_networks(model: Model) -> dict[str, keras.Layer]:
    return {name: model.networks[name] for name in model.averaged}


def live_name(averaged: str) -> str:
    """The checkpoint name of the trained weight that this EMA weight follows."""
    return "network" + averaged.removeprefix("ema")


def shared_state(model: Model) -> Variables:
    """The `SharedState` variables in `Model.state`, by name. Per-group state is left out."""
    layers = layers_of(model.state, "state")
    return {f"{path}/value": layer.value for path, layer in layers.items() if isinstance(layer, SharedState)}


def trained_by(model: Model, optimizer: str) -> Variables:
    networks = {name: model.networks[name] for name in model.optimizers[optimizer].networks}
    unique = {id(v): (name, v) for name, v in variables_of(networks, "network").items() if v.trainable}
    return dict(unique.values())


def layers_of(layers: Mapping[str, keras.Layer], prefix: str = "") -> dict[str, keras.Layer]:
    """These layers and all their sublayers, each once, by path."""
    found: dict[int, tuple[str, keras.Layer]] = {}
    for name, root in layers.items():
        for path, layer in sublayers(root, f"{prefix}/{name}" if prefix else name):
            found.setdefault(id(layer), (path, layer))
    return dict(found.values())


def spectral_layers(networks: Mapping[str, keras.Layer]) -> list[KernelLayer]:
    return [layer for layer in layers_of(networks).values() if isinstance(layer, KernelLayer) and layer.spectral_norm]


def settle_spectral_norms(networks: Mapping[str, keras.Layer]) -> None:
    """Run several rounds of power iteration, for weights that have changed since their singular vectors were found."""
    for layer in spectral_layers(networks):
        layer.refresh(rounds=15)


def read(variables: Variables) -> Tensors:
    """The values as read-only arrays. On a CPU nothing is copied now: TensorFlow copies a variable that has a reader
    when it next changes it.
    """
    return {name: np.asarray(tf.convert_to_tensor(variable.value)) for name, variable in variables.items()}


def check_fit(variables: Variables, tensors: Mapping[str, np.ndarray], origin: str) -> None:
    for name, variable in variables.items():
        found = tensors[name].shape if name in tensors else "absent"
        if found != tuple(variable.shape):
            raise UsageError(
                f"{origin} does not fit this model: {name} is {found} there, and {tuple(variable.shape)} here. "
                "Use the same model, preset, image size and channels."
            )


def assign(variables: Variables, tensors: Mapping[str, np.ndarray]) -> None:
    for name, variable in variables.items():
        variable.assign(tensors[name])
