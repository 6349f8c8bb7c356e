"""A phase's forward and backward pass on a whole number of groups. It changes no variable."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from gan_dist import nn
from gan_dist.data.images.coding import Mask
from gan_dist.data.spec import Domain
from gan_dist.distributed.cluster.base import pack, sizes
from gan_dist.errors import UsageError
from gan_dist.nn import context
from gan_dist.nn.augment import flip_together
from gan_dist.protocol.model import Batch, Losses, Phase
from gan_dist.step.buckets import Contents, Inputs, Layout
from gan_dist.step.sharding import Sharding
from gan_dist.step.state import TrainState


class PhaseGradients:
    def __init__(
        self, phase: Phase, state: TrainState, cpu_forms: bool, least_bucket: int | None, sharding: Sharding | None
    ) -> None:
        if unknown := set(phase.trains.values()) - set(state.trained):
            raise UsageError(f"A phase trains {unknown.pop()!r}; the optimizers are {', '.join(state.trained)}.")
        if len(set(phase.trains.values())) != len(phase.trains):
            raise UsageError("A phase trains each optimizer by one loss. Add up losses that share one.")
        self.phase, self.settings, self._trained, self._cpu_forms = phase, state.settings, state.trained, cpu_forms
        self._least_bucket, self._sharding, self._paired = least_bucket, sharding, state.model.paired
        self._domains = state.model.data_spec.domains

    def losses(self, images: Any, labels: Any, places: Any, key: Any, progress: Any, loss_scale: Any) -> Losses:
        """The forward pass alone, without the metrics. `places` are the samples' positions in the global batch."""
        inputs = Inputs(images, labels, places[0], key, progress, loss_scale, None)
        with self._pass(inputs):
            return {name: loss for name, loss in self._losses(inputs).items() if not isinstance(name, nn.Metric)}

    def gradients(self, inputs: Inputs) -> tuple[list[tf.Tensor], Contents]:
        """Everything is weighted by these samples' share of the global batch, so summing all parts gives the mean."""
        s = self.settings
        share = inputs.labels.shape[0] / s.batch_size
        scaled = s.precision == "float16"
        with self._pass(inputs) as report, tf.GradientTape(persistent=True) as tape:
            losses = {name: tf.reduce_sum(loss) / s.batch_size for name, loss in self._losses(inputs).items()}
            targets = {name: losses[name] * inputs.loss_scale if scaled else losses[name] for name in self.phase.trains}
        variables, gradients = {}, []
        for loss, optimizer in self.phase.trains.items():
            candidates = list(self._trained[optimizer].values())
            found = tape.gradient(targets[loss], [variable.value for variable in candidates])
            variables[optimizer] = [v for v, gradient in zip(candidates, found, strict=True) if gradient is not None]
            if not variables[optimizer]:
                raise UsageError(f"The loss {loss!r} does not depend on the networks of the optimizer {optimizer!r}.")
            dense = [tf.convert_to_tensor(gradient) for gradient in found if gradient is not None]
            gradients.append([gradient / inputs.loss_scale for gradient in dense] if scaled else dense)
        for layer, total, weight in report.gradients:
            if (gradient := tape.gradient(total, weight.value)) is None:
                raise UsageError(f"The loss that {layer.name} measures does not depend on {weight.path}.")
            report.report(layer, tf.reshape(gradient, [1, -1]) / (report.gradient_scale * report.size))
        statistics = report.mean_statistics()
        noise = [tf.linalg.global_norm(part) ** 2 / share for part in gradients] + [1.0] if s.noise_scale else []
        layout = Layout(
            variables,
            [layer for layer, _ in statistics],
            sizes(values for _, values in statistics),
            list(losses),
            len(noise),
            [holder for holder, _ in report.rows.values()],
            self._least_bucket,
            self._sharding,
        )
        weighted = [values * share for _, values in statistics]
        buckets = layout.pack([*tf.nest.flatten(gradients), *weighted, pack([*losses.values(), *noise, inputs.votes])])
        return buckets, Contents(layout, [rows for _, rows in report.rows.values()])

    def _pass(self, inputs: Inputs) -> contextlib.AbstractContextManager[context.Pass]:
        s = self.settings
        scale = tf.maximum(1.0, inputs.loss_scale / s.batch_size)
        size = inputs.labels.shape[0]
        key = tf.convert_to_tensor(inputs.key)
        key = tf.bitcast(key, tf.uint64) if key.dtype == tf.int64 else key
        integers = s.bitwise and not self._cpu_forms
        return context.training(context.Pass(key, inputs.first, size, s.group_size, scale, self._cpu_forms, integers))

    def _losses(self, inputs: Inputs) -> Losses:
        domains = [_to_floats(levels, domain) for levels, domain in zip(inputs.images, self._domains, strict=True)]
        if self.settings.flip:
            domains = flip_together(domains) if self._paired else list(map(nn.random_flip, domains))
        losses = self.phase.losses(
            Batch(tuple(domains), tf.cast(inputs.labels, tf.int32), tf.convert_to_tensor(inputs.progress))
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


def _to_floats(levels: tf.Tensor, domain: Domain) -> tf.Tensor:
    """`Coding.to_floats`, on the device."""
    if isinstance(domain.coding, Mask):
        return tf.gather(domain.coding.table(domain.channels), tf.cast(levels, tf.int32)[..., 0])
    return tf.cast(levels, tf.float32) / (np.iinfo(domain.coding.level_type).max / 2) - 1
