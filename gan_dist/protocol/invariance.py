"""Find the layers that make a model's result depend on the number of workers, by running the model.

Each phase runs on a batch of two groups, and then twice on the second group alone, as another worker would. That
group's outputs must be the same each time, and no variable may change. A layer whose output differs is reported, and
its output is replaced by that of the first run, so that the layers after it are checked independently.
"""

import contextlib
import dataclasses
import enum
import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gan_dist.nn import context
from gan_dist.protocol.building import build_model
from gan_dist.protocol.model import Batch, Model, Phase, schedules_of
from gan_dist.protocol.variables import layers_of, variables_of
from gan_dist.settings.batching import divisors
from gan_dist.settings.schema import size_of
from gan_dist.settings.training import Settings

_PROBED_PIXELS, _MOST_PIXELS = 2**14, 2**18
"""The pixels of all probed images together: what to aim for, and the most for a model that cannot shrink."""
_TOLERANCE = 1e-4
_LOSS_TOLERANCE = 1e-3
_LOSS_FUNCTION = "The model's own code"
_REPLACEMENTS = {
    "BatchNormalization": "gan_dist.nn.BatchNorm",
    "Dropout": "gan_dist.nn.Dropout",
    "SpectralNormalization": "spectral_norm=True on gan_dist.nn.Dense or Conv",
    "RandomFlip": "gan_dist.nn.random_flip",
    "RandomCrop": "gan_dist.nn.random_crop",
}
"""Replacements for Keras layers, by the end of the class name. They only make the warning more specific."""


class Fault(enum.Enum):
    STATE = "changes a variable by itself", "gan_dist.nn.SharedState"
    RANDOM = "draws randomness of its own", "gan_dist.nn.normal or gan_dist.nn.uniform"
    MIXING = "mixes samples of different groups", "gan_dist.nn.MinibatchDeviation, BatchNorm or group_mean"


def spare_copy(model_class: type[Model], settings: Settings, classes: int) -> Model:
    """A copy to probe. The probe keeps every layer's output, so a large model gets small groups and small images."""
    sides, group = [settings.height_and_width], settings.group_size
    if group > 2 and 2 * group * math.prod(sides[0]) > _PROBED_PIXELS:
        group = divisors(settings.batch_size)[1]
    while 2 * group * math.prod(sides[0]) > _PROBED_PIXELS:
        if not model_class.takes_size(*(half := (sides[0][0] // 2, sides[0][1] // 2))):
            break
        sides.insert(0, half)
    for height, width in sides:
        if 2 * group * height * width > _MOST_PIXELS:
            break
        with contextlib.suppress(Exception):  # its other settings, or its own code, may need larger images
            smaller = dataclasses.replace(settings, image_size=size_of(height, width), group_size=group)
            model = build_model(model_class, smaller, classes)
            if (height, width) == sides[-1] or _runs(model):
                return model
    raise MemoryError("its images are too large for that")


def _runs(model: Model) -> bool:
    """Whether the model's first phase takes images of its size. If not, this raises the model's error."""
    size = model.settings.group_size
    images = tuple(tf.zeros([size, *domain.stored_shape]) for domain in model.data_spec.domains)
    with context.training(context.Pass(tf.constant(1, tf.uint64), np.int64(0), size, size)):
        model.phases(model.stage(0.0))[0].losses(Batch(images, tf.zeros(size, tf.int32), tf.constant(0.0)))
    return True


def find_faults(model: Model) -> list[str]:
    """A message for each fault found. This alters the model's weights and layers, so pass a spare copy."""
    probe = _Probe(model)
    for stage, progress in {model.stage(float(p)): float(p) for p in np.linspace(0, 0.995, 200)}.items():
        for phase in model.phases(stage):
            probe.examine(phase, progress)
    schedules_of(model).check_all_were_read()
    return [probe.describe(place, fault) for place, fault in probe.faults.items()]


class _Probe:
    def __init__(self, model: Model) -> None:
        self.model, self.faults = model, dict[str, Fault]()
        self.layers = layers_of({**model.networks, **model.state})
        self.group = model.settings.group_size
        self.size = min(2 * self.group, model.settings.batch_size)
        self.random = np.random.default_rng(0)
        for variable in variables_of(model.networks, "network").values():
            if variable.trainable:  # a gain that starts at zero would hide what it multiplies
                variable.assign_add(self.random.normal(0, 0.05, variable.shape))
        self.variables = self._variables()
        self.watcher = _Watcher(self.group)
        for path, layer in self.layers.items():
            layer.call = functools.partial(self.watcher.call, path, layer.call)  # Keras has no hooks

    def examine(self, phase: Phase, progress: float) -> None:
        contrast = np.linspace(0.2, 1, self.size)[:, None, None, None]
        images = [
            contrast * self.random.uniform(-1, 1, (self.size, *d.stored_shape)) for d in self.model.data_spec.domains
        ]
        labels = self.random.integers(max(1, self.model.classes), size=self.size, dtype=np.int32)

        def run(first: int, expected: "_Values | None") -> tuple["_Values", list["_Point"]]:
            domains = tuple(tf.constant(domain[first:], tf.float32) for domain in images)
            state = context.Pass(tf.constant(1, tf.uint64), np.int64(first), self.size - first, self.group)
            before = [variable.numpy() for _, variable in self.variables]
            self.watcher.begin(expected)
            with context.training(state):
                self.watcher.end(phase.losses(Batch(domains, tf.constant(labels[first:]), tf.constant(progress))))
            for (place, variable), value in zip(self.variables, before, strict=True):
                if not np.array_equal(variable.numpy(), value, equal_nan=True):
                    variable.assign(value)
                    if not any(
                        place.startswith(f"{outer}/") and fault is Fault.STATE for outer, fault in self.faults.items()
                    ):
                        self.faults[place] = Fault.STATE
            return self.watcher.seen, self.watcher.blamed

        whole, _ = run(0, None)
        (once, blamed), (again, _) = (run(self.size - self.group, whole) for _ in range(2))
        for key in blamed:
            steady = all(np.array_equal(a, b) for a, b in zip(once[key], again.get(key, ()), strict=False))
            self.faults.setdefault(key.culprit, Fault.MIXING if steady else Fault.RANDOM)

    def describe(self, place: str, fault: Fault) -> str:
        does, remedy = fault.value
        if place in self.layers:
            kind = type(self.layers[place]).__name__
            remedy = next((ours for stock, ours in _REPLACEMENTS.items() if kind.endswith(stock)), remedy)
            place = f"{place} ({kind})"
        return f"{place} {does}, so the result depends on the workers. Use {remedy}."

    def _variables(self) -> list[tuple[str, Any]]:
        """Each variable with its owner's path, outer layers first. Includes plain `tf.Variable`s, which Keras omits."""
        named = variables_of({**self.model.networks, **self.model.state}, "")
        found = {id(variable): (name[1:].rpartition("/")[0], variable) for name, variable in named.items()}
        for place, owner in {**self.layers, _LOSS_FUNCTION: self.model}.items():
            for value in vars(owner).values():
                if isinstance(value, tf.Variable | keras.Variable):
                    found.setdefault(id(value), (place, value))
        return list(found.values())


class _Point(NamedTuple):
    """A place in a forward pass."""

    culprit: str
    """The path of the layer that computed the values at this point, or `_LOSS_FUNCTION`."""
    number: int


_Values = dict[_Point, list[np.ndarray]]


class _Watcher:
    """Records the inputs and outputs of every layer, and compares them with those of an earlier pass."""

    def __init__(self, group: int) -> None:
        self.group = group
        self.begin(None)

    def begin(self, expected: _Values | None) -> None:
        self.expected, self.seen, self.blamed = expected or {}, _Values(), list[_Point]()
        self._callers, self._counts = [_LOSS_FUNCTION], Counter[str]()

    def call(self, path: str, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return plain(*args, **kwargs)
        args, kwargs = self._hold((args, kwargs), self._callers[-1], _TOLERANCE)
        self._callers.append(path)
        result = plain(*args, **kwargs)
        return self._hold(result, self._callers.pop(), _TOLERANCE)

    def end(self, losses: Any) -> None:
        if not self.blamed:  # after a faulty layer, a gradient penalty would differ too
            self._hold(dict(losses), _LOSS_FUNCTION, _LOSS_TOLERANCE)

    def _hold(self, values: Any, culprit: str, tolerance: float) -> Any:
        self._counts[culprit] += 1
        point, leaves = _Point(culprit, self._counts[culprit]), tf.nest.flatten(values)
        floats = [i for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor) and leaf.dtype == tf.float32]
        self.seen[point] = [leaves[i].numpy() for i in floats]
        for i, found, whole in zip(floats, self.seen[point], self.expected.get(point, ()), strict=False):
            errors = [(np.abs(found - part).max(initial=0), part) for part in self._parts(whole, found.shape)]
            error, part = min(errors, key=lambda pair: pair[0], default=(0, found))
            if error > tolerance * np.abs(part).max(initial=0) + 1e-6:
                self.blamed.append(point)
            leaves[i] += tf.constant(np.nan_to_num(part - found))
        return tf.nest.pack_sequence_as(values, leaves)

    def _parts(self, whole: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
        """The rows of `whole` that may be the last group's. Rows may be stacked by batch, or by sample."""
        if whole.shape == shape:
            return [whole]
        if whole.shape[1:] != shape[1:] or len(whole) != 2 * shape[0] or shape[0] % self.group:
            return []
        return [whole.reshape(-1, 2, self.group, *shape[1:])[:, 1].reshape(shape), whole[shape[0] :]]
