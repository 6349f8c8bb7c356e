"""Build a model, and give each of its variables the name that it has in a checkpoint."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from gan_dist.errors import UsageError
from gan_dist.nn.kernels import KernelLayer
from gan_dist.nn.naming import named_variables, sublayers
from gan_dist.training.model import Model

Variables = dict[str, keras.Variable]
Tensors = dict[str, np.ndarray]
SETTLING_ROUNDS = 15
_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}
_REPLACEMENTS = {
    keras.layers.BatchNormalization: "gan_dist.nn.BatchNorm",
    keras.layers.Dropout: "gan_dist.nn.Dropout",
    keras.layers.SpectralNormalization: "spectral_norm=True on gan_dist.nn.Dense or Conv",
    keras.layers.GaussianNoise: "gan_dist.nn.normal",
}


def build_model(model_class: type[Model], settings: Any, classes: int, precision: str = "float32") -> Model:
    model = model_class(settings, classes)
    with _building(settings.seed, precision):
        model.build()
    for name, network in model.networks.items():
        if not network.weights:
            raise UsageError(f"The network {name} has no weights yet. Start it with keras.Input, or call it once.")
    wanted = [*model.averaged, *(name for optimizer in model.optimizers.values() for name in optimizer.networks)]
    if missing := [name for name in wanted if name not in model.networks]:
        raise UsageError(
            f"An optimizer or `averaged` names {missing[0]!r}; the networks are {', '.join(model.networks)}."
        )
    return model


@contextlib.contextmanager
def _building(seed: int, precision: str) -> Iterator[None]:
    """Keras seeds its initialisers from Python's generator. The caller's state and policy are put back."""
    policy, state = keras.config.dtype_policy(), random.getstate()
    keras.config.set_dtype_policy(_POLICIES[precision])
    random.seed(seed)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
        random.setstate(state)


def spectral_layers(*networks: keras.Layer) -> list[KernelLayer]:
    layers = {id(layer): layer for network in networks for _, layer in sublayers(network)}
    return [layer for layer in layers.values() if isinstance(layer, KernelLayer) and layer.spectral_norm]


def impure_layers(model: Model) -> list[tuple[str, keras.Layer, str]]:
    """Stock layers that change state or draw randomness by themselves, each with its path and our replacement."""
    return [
        (path, layer, replacement)
        for name, network in model.networks.items()
        for path, layer in sublayers(network, name)
        for kind, replacement in _REPLACEMENTS.items()
        if isinstance(layer, kind)
    ]


def variables_of(layers: Mapping[str, keras.Layer], prefix: str) -> Variables:
    return {k: v for name, layer in layers.items() for k, v in named_variables(layer, f"{prefix}/{name}").items()}


def trained_by(model: Model, optimizer: str) -> Variables:
    networks = {name: model.networks[name] for name in model.optimizers[optimizer].networks}
    unique = {id(v): (name, v) for name, v in variables_of(networks, "network").items() if v.trainable}
    return dict(unique.values())


def build_optimizer(optimizer: keras.optimizers.Optimizer, trained: Variables, prefix: str) -> Variables:
    """Build it, and name each of its slots after the variable that the slot serves."""
    owners = {id(variable): name.removeprefix("network/") for name, variable in trained.items()}
    names = {}
    original = optimizer.add_variable_from_reference

    def recording(reference_variable: Any, name: str | None = None, **kwargs: Any) -> keras.Variable:
        slot = original(reference_variable, name=name, **kwargs)
        names[id(slot)] = f"{owners[id(reference_variable)]}/{name}"
        return slot

    optimizer.add_variable_from_reference = recording
    try:
        optimizer.build(list(trained.values()))
    finally:
        del optimizer.add_variable_from_reference
    return {
        f"{prefix}/{names.get(id(v)) or (v.name if v.name in ('iteration', 'learning_rate') else index)}": v
        for index, v in enumerate(optimizer.variables)
    }


def read(variables: Variables) -> Tensors:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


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
