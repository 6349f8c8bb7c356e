"""Treat a run of a user's subclass as a run of the built-in model that it descends from."""

import dataclasses

import numpy as np

from gan_dist.errors import UsageError
from gan_dist.inference.trained import Trained
from gan_dist.protocol import registry
from gan_dist.protocol.model import seeded_labels
from gan_dist.settings.schema import annotations


def as_built_in(run: Trained, direction: str) -> Trained:
    """The run as its built-in parent, for formats that name the parent's tensors. Refused if the outputs differ."""
    if registry.is_built_in(type(run.model)) or not (family := registry.family(type(run.model))):
        return run
    parent, record = registry.find(family), run.checkpoint.record
    settings = {name: value for name, value in record.settings.items() if name in annotations(parent.Settings)}
    record = dataclasses.replace(record, settings=settings | {"model": family})
    plain = Trained(dataclasses.replace(run.checkpoint, record=record), parent, "auto")
    if not np.allclose(_output(run, direction), _output(plain, direction), atol=1e-4):
        raise UsageError(
            f"This run's generator is not that of {family}, so it has no official form. Use --format onnx."
        )
    return plain


def _output(run: Trained, direction: str) -> np.ndarray:
    model = run.model
    if "generate" in model.abilities:
        return run.compiled.generate(model.seeded_latents([0]), seeded_labels(model, [0]))
    image = np.random.default_rng(0).uniform(-1, 1, (1, *model.data_spec.domains[0].shape)).astype(np.float32)
    return run.compiled.convert(image, direction)
