"""Keras's Adam as one kernel a variable. Stock Keras runs about thirty, each a pass over memory."""

import functools
from typing import Any

import keras
import tensorflow as tf


def fuse(optimizer: keras.optimizers.Optimizer) -> None:
    """Leave any other optimizer as it is. Clipping, weight decay and the slots stay Keras's own."""
    if type(optimizer) is keras.optimizers.Adam and not optimizer.amsgrad:
        optimizer._backend_update_step = functools.partial(_update, optimizer)


def _update(adam: Any, gradients: list[tf.Tensor], variables: list[Any], learning_rate: Any) -> None:
    step = tf.cast(adam.iterations + 1, tf.float32)
    shared = {
        "beta1": adam.beta_1,
        "beta2": adam.beta_2,
        "beta1_power": tf.pow(float(adam.beta_1), step),
        "beta2_power": tf.pow(float(adam.beta_2), step),
        "lr": tf.cast(learning_rate, tf.float32),
        "epsilon": adam.epsilon,
    }
    shared = {name: tf.convert_to_tensor(value, tf.float32) for name, value in shared.items()}
    for gradient, variable in zip(gradients, variables, strict=True):
        index = adam._get_variable_index(variable)
        # Under tf.distribute, each has a copy on every device.
        copies = (_copies(adam, x) for x in (variable, adam._momentums[index], adam._velocities[index]))
        for var, m, v in zip(*copies, strict=True):
            with tf.device(var.device):
                tf.raw_ops.ResourceApplyAdam(var=var.handle, m=m.handle, v=v.handle, grad=gradient, **shared)


def _copies(adam: Any, variable: keras.Variable) -> tuple[tf.Variable, ...]:
    return adam._distribution_strategy.experimental_local_results(variable.value)
