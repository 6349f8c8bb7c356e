"""Apply gradients with a model's optimizer. Adam runs one kernel per variable, where stock Keras runs about thirty."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from gan_dist.distributed.cluster.base import Cluster
from gan_dist.protocol.variables import Variables

Update = Callable[[Sequence[tf.Tensor], Sequence[keras.Variable]], None]
MOMENTS = ("momentum", "velocity")


def update_for(optimizer: keras.optimizers.Optimizer, trained: Variables, slots: Variables, cluster: Cluster) -> Update:
    if cluster.compiles_updates or not _is_plain_adam(optimizer, trained):  # XLA fuses by itself
        # The step has undone its own loss scale. An optimizer with a loss scale will divide by it, so multiply first.
        return lambda gradients, variables: optimizer.apply(list(map(optimizer.scale_loss, gradients)), variables)
    names = zip(*(moment_names(trained, role) for role in MOMENTS), strict=True)
    moments = {id(v): [slots[name] for name in own] for v, own in zip(trained.values(), names, strict=True)}

    def update(gradients: Sequence[tf.Tensor], variables: Sequence[keras.Variable]) -> None:
        numbers = adam_numbers(optimizer)
        for gradient, variable in zip(_clipped(optimizer, gradients), variables, strict=True):
            copies = (cluster.copies(x.value) for x in (variable, *moments[id(variable)]))
            for var, m, v in zip(*copies, strict=True):
                with tf.device(var.device):
                    tf.raw_ops.ResourceApplyAdam(var=var.handle, m=m.handle, v=v.handle, grad=gradient, **numbers)
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))
        optimizer.iterations.assign_add(1)

    return update


def moment_names(trained: Variables, role: str) -> list[str]:
    return [f"{name.removeprefix('network/')}/{role}" for name in trained]


def is_elementwise_adam(adam: Any, trained: Variables) -> bool:
    """Whether the optimizer is an Adam that can update any slice of its weights independently of the rest."""
    clips = adam.clipnorm or adam.global_clipnorm or adam.clipvalue
    return _is_plain_adam(adam, trained) and not clips and all(v.dtype == "float32" for v in trained.values())


def _is_plain_adam(adam: Any, trained: Variables) -> bool:
    if type(adam) is not keras.optimizers.Adam or any(v.overwrite_with_gradient for v in trained.values()):
        return False
    return not (
        adam.amsgrad or adam.weight_decay or adam.use_ema or adam.gradient_accumulation_steps or adam.loss_scale_factor
    )


def adam_numbers(adam: keras.optimizers.Adam) -> dict[str, tf.Tensor]:
    step = tf.cast(adam.iterations + 1, tf.float32)
    beta1, beta2 = (tf.convert_to_tensor(beta, tf.float32) for beta in (adam.beta_1, adam.beta_2))
    numbers = {
        "beta1": beta1,
        "beta2": beta2,
        "beta1_power": tf.pow(beta1, step),
        "beta2_power": tf.pow(beta2, step),
        "lr": tf.cast(adam.learning_rate, tf.float32),
        "epsilon": adam.epsilon,
    }
    return {name: tf.convert_to_tensor(value, tf.float32) for name, value in numbers.items()}


def _clipped(adam: keras.optimizers.Adam, gradients: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Clip as Keras does, with the same rounding."""
    if adam.clipnorm:
        return [tf.clip_by_norm(gradient, adam.clipnorm) for gradient in gradients]
    if adam.clipvalue:
        return [tf.clip_by_value(gradient, -adam.clipvalue, adam.clipvalue) for gradient in gradients]
    if limit := adam.global_clipnorm:
        norm = tf.sqrt(tf.reduce_sum(tf.stack([tf.reduce_sum(tf.square(gradient)) for gradient in gradients])))
        factor = limit * tf.minimum(1.0 / norm, 1.0 / limit)
        return [gradient * factor for gradient in gradients]
    return gradients
