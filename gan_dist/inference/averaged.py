"""The EMA networks of a run in training, in float32 copies of its model. Using those cannot disturb training."""

import functools
import math
import threading
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from gan_dist import console, hashing, nn
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.cluster.sharing import everywhere, share_out
from gan_dist.inference.compiled import CompiledModel
from gan_dist.nn import context
from gan_dist.protocol.building import build_model
from gan_dist.protocol.model import Model, latents_for, seeded_labels
from gan_dist.protocol.variables import (
    Tensors,
    assign,
    averaged_networks,
    layers_of,
    live_name,
    read,
    settle_spectral_norms,
    shared_state,
    spectral_layers,
    variables_of,
)
from gan_dist.runtime.chunked import MOST_PICTURES

_CALIBRATION_SAMPLES, _BLOCK_PIXELS = 256, 2**16
"""Batch-norm statistics are measured on at least this many samples, in whole blocks of whole groups."""


class Average:
    """The EMA networks' tensors at one step, and the model's shared state. Any thread may ask for them."""

    def __init__(
        self, tensors: Tensors, progress: float, measure: Callable[[Tensors, float, Cluster], Tensors]
    ) -> None:
        self._tensors, self.progress, self._measure = tensors, progress, measure
        self._is_measured, self._lock = False, threading.Lock()

    def tensors(self, cluster: Cluster | None = None) -> Tensors:
        """The first call measures their statistics. With a `cluster`, all its ranks make that call together."""
        with self._lock:
            if not self._is_measured:
                self._tensors |= self._measure(self._tensors, self.progress, cluster or Cluster())
                self._is_measured = True
        return self._tensors


class Averages:
    """One copy of the model draws, and another measures statistics, so that a checkpoint never waits for a grid."""

    def __init__(self, live: Model) -> None:
        self._live, self._lock = live, threading.Lock()
        self._names = list(variables_of(averaged_networks(live), "ema"))
        self._shown: Average | None = None

    def of(self, state: Tensors, progress: float) -> Average:
        own = {name: state.get(name, state[live_name(name)]) for name in self._names}
        return Average(own | {name: state[name] for name in shared_state(self._live)}, progress, self._measure)

    def show(self, average: Average) -> CompiledModel:
        """Load the copy that draws. Only one thread at a time may use it."""
        if average is not self._shown:
            _load(self.drawing, average.tensors(), average.progress)
            self._shown = average
        return self.drawing

    @functools.cached_property
    def drawing(self) -> CompiledModel:
        return self._copy()

    @functools.cached_property
    def _measuring(self) -> CompiledModel:
        return self._copy()

    def _copy(self) -> CompiledModel:
        return CompiledModel(build_model(type(self._live), self._live.settings, self._live.classes))

    def _measure(self, tensors: Tensors, progress: float, cluster: Cluster) -> Tensors:
        """Spectral norms' vectors and batch-norm statistics for the EMA. The stored ones fit the trained weights."""
        if not needs_measuring(self._live):
            return {}
        with self._lock:
            model = everywhere(cluster, lambda: _load(self._measuring, tensors, progress))
            settle_spectral_norms(networks := averaged_networks(model))
            try:
                self._calibrate(cluster)
            except Exception as error:  # a failure in the model's `generate` must not prevent the checkpoint
                console.warn_of("measuring the average's statistics", error)
            return read({name: v for name, v in variables_of(networks, "ema").items() if not v.trainable})

    def _calibrate(self, cluster: Cluster) -> None:
        model, group = self._measuring.model, self._live.settings.group_size
        if not (norms := _calibrated_norms(model)):
            return

        size = max(1, min(_CALIBRATION_SAMPLES, _BLOCK_PIXELS // self._measuring.pixels) // group) * group
        chunked = self._measuring.chunked(_statistics, model, unit=group, most=min(size, MOST_PICTURES))

        def statistics(seeds: range) -> dict[str, np.ndarray]:
            z, labels = latents_for(model, seeds, hashing.Purpose.CALIBRATION), seeded_labels(model, seeds)
            return chunked(z, labels, np.array(seeds))

        found = share_out(cluster, "", size * math.ceil(_CALIBRATION_SAMPLES / size), size, statistics)
        for path in found[0]:
            mean = np.concatenate([block[path] for block in found]).mean(axis=0, dtype=np.float64)
            norms[path].commit(tf.constant(mean, tf.float32), momentum=0)


def needs_measuring(model: Model) -> bool:
    """Whether the EMA networks have statistics, and so take a second copy of the model."""
    return bool(spectral_layers(averaged_networks(model)) or _calibrated_norms(model))


def _calibrated_norms(model: Model) -> dict[str, nn.BatchNorm]:
    layers = layers_of(averaged_networks(model)) if "generate" in model.abilities else {}
    return {path: layer for path, layer in layers.items() if isinstance(layer, nn.BatchNorm)}


def _statistics(z: tf.Tensor, labels: tf.Tensor, seeds: tf.Tensor, model: Model) -> dict[str, tf.Tensor]:
    """For each batch norm that `generate` uses, a row for each group."""
    key = tf.constant(np.uint64(hashing.key(hashing.Purpose.CALIBRATION)))
    with context.training(context.Pass(key, seeds[0], z.shape[0], model.settings.group_size)) as report:
        model.generate(z, labels)
    reported = {path: report.statistics.get(id(layer)) for path, layer in _calibrated_norms(model).items()}
    return {path: _by_group(calls[1], report.groups) for path, calls in reported.items() if calls}


def _by_group(calls: list[tf.Tensor], groups: int) -> tf.Tensor:
    return tf.reduce_mean(tf.reshape(tf.concat(calls, axis=0), [-1, groups, calls[0].shape[1]]), axis=0)


def _load(copy: CompiledModel, tensors: Tensors, progress: float) -> Model:
    copy.move_to(progress)
    assign(variables_of(averaged_networks(copy.model), "ema") | shared_state(copy.model), tensors)
    return copy.model
