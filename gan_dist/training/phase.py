"""One phase, compiled: its gradients, their exchange, and their application."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gan_dist import nn
from gan_dist.cluster.base import Cluster, pack, sizes
from gan_dist.errors import UsageError
from gan_dist.nn import context, pairs
from gan_dist.optimizers.base import DistributedOptimizer, Exchanged
from gan_dist.training import state
from gan_dist.training.compiling import compiled
from gan_dist.training.model import Batch, Losses, Model, Phase
from gan_dist.training.summing import FixedPointSum, FloatSum
from gan_dist.training.wishes import WISHES


class Inputs(NamedTuple):
    """What a worker needs for its part of a phase. Every member is an array."""

    images: tuple[Any, ...]
    labels: Any
    first: Any
    key: Any
    progress: Any
    loss_scale: Any
    wishes: Any

    def part(self, start: int, stop: int) -> "Inputs":
        images = tuple(domain[start:stop] for domain in self.images)
        return self._replace(images=images, labels=self.labels[start:stop], first=self.first + start)

    def in_32_bits(self) -> "Inputs":
        """For a TPU, which has no other integers."""
        images = tuple(domain.astype(np.int32) for domain in self.images)
        return self._replace(images=images, first=np.int32(self.first), key=pairs.halves(int(self.key)))


@dataclass
class Layout:
    """What the exchanged vector holds, in order: gradients, statistics, losses, noise measures and wishes."""

    variables: dict[str, list[Any]]
    """By optimizer, those that the phase has a gradient for."""
    reporters: list[Any]
    statistics: list[int]
    losses: list[str]
    noise: int
    holders: list[nn.GroupState]

    @functools.cached_property
    def gradients(self) -> list[int]:
        return [sum(sizes(variables)) for variables in self.variables.values()]

    @property
    def scalars(self) -> int:
        return len(self.losses) + self.noise + len(WISHES)

    @property
    def extras(self) -> int:
        return sum(self.statistics) + self.scalars


class Outcome(NamedTuple):
    finite: bool
    losses: dict[str, float]
    noise: dict[str, tuple[float, float, float]]
    """By optimizer: the mean squared norm of the parts' gradients, that of the whole, and the number of parts."""
    wishes: np.ndarray


class CompiledPhase:
    def __init__(
        self, phase: Phase, model: Model, optimizers: Mapping[str, DistributedOptimizer], cluster: Cluster, chunk: int
    ) -> None:
        """`chunk` is the most samples that pass through the networks at once."""
        self.phase, self.model, self.cluster, self.chunk = phase, model, cluster, chunk
        self.settings = s = model.settings
        if unknown := set(phase.trains.values()) - set(optimizers):
            raise UsageError(f"A phase trains {unknown.pop()!r}; the optimizers are {', '.join(optimizers)}.")
        if len(set(phase.trains.values())) != len(phase.trains) or not phase.trains:
            raise UsageError("A phase trains one or more optimizers, each by one loss. Add up losses that share one.")
        self.optimizers = {name: optimizers[name] for name in phase.trains.values()}
        self.sum = FixedPointSum(s.batch_size // s.group_size, len(WISHES)) if s.bitwise else FloatSum()
        self.layout: Layout
        for stage in () if s.eager else (self._chunk_gradients, self._inspect, self._apply, self.mean_losses):
            xla = cluster.accelerated if stage == self._chunk_gradients else cluster.compiles_updates
            setattr(self, stage.__name__, compiled(stage, xla))
        self._on_replicas = cluster.across_replicas(self._worker_gradients)

    def gradients(self, inputs: Sequence[Inputs]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """This process's part of the exchanged vector, and its new rows of group state. One input a replica."""
        flat, rows = self._on_replicas(inputs)
        return flat, _join(rows)

    def exchange(self, flat: tf.Tensor, share: float) -> Exchanged:
        updates = [(self.optimizers[name], variables) for name, variables in self.layout.variables.items()]
        exchanged = updates[0][0]._exchange(updates, flat, self.layout.extras, share)
        return exchanged._replace(flat=self.sum.decode(exchanged.flat))

    def apply(self, exchanged: Exchanged, rows: list[tf.Tensor], first_group: int) -> Outcome:
        """Update the variables, unless something in the exchange is not finite."""
        layout = self.layout
        values = self._inspect(exchanged.flat).numpy()
        norms, scalars, wishes = (
            values[: -layout.scalars],
            values[-layout.scalars : -len(WISHES)],
            values[-len(WISHES) :],
        )
        losses, parts = scalars[: len(layout.losses)], scalars[len(layout.losses) :]
        finite = bool(np.isfinite(norms).all())
        if finite:
            self._apply(exchanged, rows, np.int64(first_group))
            for optimizer in self.optimizers.values():
                optimizer._publish()
        noise = {name: (parts[i], norms[i], parts[-1]) for i, name in enumerate(layout.variables) if layout.noise}
        return Outcome(finite, dict(zip(layout.losses, losses.tolist(), strict=True)), noise, wishes)

    def mean_losses(self, inputs: Inputs) -> Losses:
        """The forward pass alone."""
        with self._pass(inputs):
            return {name: tf.reduce_mean(loss) for name, loss in self._losses(inputs).items()}

    def _worker_gradients(self, inputs: Inputs) -> tuple[tf.Tensor, list[tf.Tensor]]:
        total, rows = None, []
        for start in range(0, inputs.labels.shape[0], self.chunk):
            flat, new_rows = self._chunk_gradients(inputs.part(start, start + self.chunk))
            total = flat if total is None else total + flat
            rows.append(new_rows)
        return total, _join(rows)

    def _pass(self, inputs: Inputs) -> contextlib.AbstractContextManager[context.Pass]:
        s = self.settings
        scale = tf.maximum(1.0, inputs.loss_scale / s.batch_size)
        size, on_cpu = inputs.labels.shape[0], not self.cluster.accelerated
        return context.training(
            context.Pass(tf.convert_to_tensor(inputs.key), inputs.first, size, s.group_size, scale, on_cpu)
        )

    def _losses(self, inputs: Inputs) -> Losses:
        domains = [tf.cast(images, tf.float32) / 127.5 - 1 for images in inputs.images]
        domains = [nn.random_flip(images) if self.settings.flip else images for images in domains]
        losses = self.phase.losses(
            Batch(tuple(domains), tf.convert_to_tensor(inputs.labels), tf.convert_to_tensor(inputs.progress))
        )
        size = inputs.labels.shape[0]
        if missing := set(self.phase.trains) - set(losses):
            raise UsageError(f"A phase trains with the loss {missing.pop()!r}, and returns only {', '.join(losses)}.")
        for name, loss in losses.items():
            if tuple(loss.shape) not in ((size,), (size, 1)):
                raise UsageError(
                    f"The loss {name!r} has shape {loss.shape}. Return one value a sample, here ({size},)."
                )
        return {name: tf.reshape(tf.cast(loss, tf.float32), [size]) for name, loss in losses.items()}

    def _chunk_gradients(self, inputs: Inputs) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Everything is weighted by the chunk's share of the global batch, so the sum of all chunks is the mean."""
        s = self.settings
        share = inputs.labels.shape[0] / s.batch_size
        scaled = s.precision == "float16"
        with self._pass(inputs) as report, tf.GradientTape(persistent=True) as tape:
            losses = {name: tf.reduce_sum(loss) / s.batch_size for name, loss in self._losses(inputs).items()}
            targets = {name: losses[name] * inputs.loss_scale if scaled else losses[name] for name in self.phase.trains}
        variables, gradients = {}, []
        for loss, optimizer in self.phase.trains.items():
            candidates = list(state.trained_by(self.model, optimizer).values())
            found = tape.gradient(targets[loss], [variable.value for variable in candidates])
            variables[optimizer] = [v for v, gradient in zip(candidates, found, strict=True) if gradient is not None]
            if not variables[optimizer]:
                raise UsageError(f"The loss {loss!r} does not depend on the networks of the optimizer {optimizer!r}.")
            dense = [tf.convert_to_tensor(gradient) for gradient in found if gradient is not None]
            gradients.append([gradient / inputs.loss_scale for gradient in dense] if scaled else dense)
        statistics = report.mean_statistics()
        noise = [tf.linalg.global_norm(part) ** 2 / share for part in gradients] + [1.0] if s.noise_scale else []
        self.layout = Layout(
            variables,
            [layer for layer, _ in statistics],
            sizes(values for _, values in statistics),
            list(losses),
            len(noise),
            [holder for holder, _ in report.rows.values()],
        )
        weighted = [values * share for _, values in statistics]
        flat = pack([*tf.nest.flatten(gradients), *weighted, *losses.values(), *noise, inputs.wishes])
        return self.sum.encode(flat), [rows for _, rows in report.rows.values()]

    def _inspect(self, flat: tf.Tensor) -> tf.Tensor:
        """Squared norms, which also overflow where Adam's squares would, and then the scalars."""
        parts = tf.split(flat, [*self.layout.gradients, self.layout.extras])
        return pack([*(2 * tf.nn.l2_loss(part) for part in parts), parts[-1][-self.layout.scalars :]])

    def _apply(self, exchanged: Exchanged, rows: list[tf.Tensor], first_group: tf.Tensor) -> None:
        layout = self.layout
        everything = [variable for variables in layout.variables.values() for variable in variables]
        parts = iter(tf.split(exchanged.flat, [*sizes(everything), *layout.statistics, layout.scalars]))
        count = len(layout.variables)
        others = [None] * count if exchanged.others is None else tf.split(exchanged.others, layout.gradients)
        for (name, variables), other in zip(layout.variables.items(), others, strict=True):
            self.optimizers[name]._update([tf.reshape(next(parts), v.shape) for v in variables], variables, other)
            networks = [self.model.networks[network] for network in self.model.optimizers[name].networks]
            for layer in state.spectral_layers(*networks):
                layer.refresh()
        for reporter in layout.reporters:
            reporter.commit(next(parts))
        for holder, values in zip(layout.holders, rows, strict=True):
            holder.commit(first_group, values)


def _join(rows: Sequence[Sequence[tf.Tensor]]) -> list[tf.Tensor]:
    """From each part's rows of every state, every state's rows."""
    return [parts[0] if len(parts) == 1 else tf.concat(parts, axis=0) for parts in zip(*rows, strict=True)]
