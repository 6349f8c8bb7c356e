"""Build a model from its seed, in its precision."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator

import keras

from gan_dist.errors import UsageError
from gan_dist.protocol.model import Model, schedules_of
from gan_dist.runtime.keras_config import stock_keras
from gan_dist.settings.training import Settings

_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}


def completed(model_class: type[Model], settings: Settings, classes: int, accelerated: bool) -> Settings:
    """The settings with the model's defaults filled in. `complete` sees the actual device, which is not stored."""
    found = model_class.complete(dataclasses.replace(settings, device="gpu" if accelerated else "cpu"), classes)
    return dataclasses.replace(found, device=settings.device)


def build_model(model_class: type[Model], settings: Settings, classes: int, precision: str = "float32") -> Model:
    model = model_class(settings, classes)
    with building(settings.seed, precision):
        model.build()
    for name, network in model.networks.items():
        if not network.weights:
            raise UsageError(f"The network {name} has no weights yet. Start it with keras.Input, or call it once.")
    wanted = [*model.averaged, *(name for optimizer in model.optimizers.values() for name in optimizer.networks)]
    if missing := [name for name in wanted if name not in model.networks]:
        raise UsageError(
            f"An optimizer or `averaged` names {missing[0]!r}; the networks are {', '.join(model.networks)}."
        )
    if tuple(model.directions) not in (("a2b",), ("a2b", "b2a")):
        raise UsageError(f'A model\'s `directions` are ("a2b",) or ("a2b", "b2a"), not {model.directions!r}.')
    schedules_of(model)
    return model


@contextlib.contextmanager
def building(seed: int, precision: str) -> Iterator[None]:
    """Set the dtype policy, and seed Python's `random`, which seeds Keras's initialisers. Restores both on exit."""
    state = random.getstate()
    random.seed(seed)
    try:
        with stock_keras():
            keras.config.set_dtype_policy(_POLICIES[precision])
            yield
    finally:
        random.setstate(state)
