"""What the three wrappers share: an update is an exchange, and then an application that holds no collective."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import keras
import tensorflow as tf

from gan_dist.cluster import join
from gan_dist.cluster.base import pack, unpack
from gan_dist.cluster.compression import allreduce_float16


class Exchanged(NamedTuple):
    flat: tf.Tensor
    """The gradients to apply, then the extras, each as a mean over samples."""
    others: tf.Tensor | None = None
    """Weights to move towards first."""


class DistributedOptimizer(abc.ABC):
    """Users call `apply_gradients` or `apply`.

    The trainer calls their two halves, `_exchange` and `_update`, itself. That lets it send several optimizers'
    gradients and its own statistics in one message, and compile the second half with XLA.
    """

    _mix = 0.0

    def __init__(self, optimizer: keras.optimizers.Optimizer, *, compress: Literal["none", "float16"] = "none") -> None:
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise TypeError(f"optimizer must be a Keras optimizer, not {optimizer!r}")
        if compress not in ("none", "float16"):
            raise ValueError(f"compress must be 'none' or 'float16', not {compress!r}")
        self.optimizer = optimizer
        self._compress = compress
        self._cluster = join.current()

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]], *, samples: Any = None) -> None:
        """Exchange and apply. Every rank passes the same variables, in the same order.

        `samples` is how many samples this rank's gradient is the mean of, where that differs between ranks.
        """
        pairs = list(grads_and_vars)
        if not pairs:
            return
        variables = [variable for _, variable in pairs]
        with tf.init_scope():
            self.build(variables)
        weight = 1.0 if samples is None else tf.cast(samples, tf.float32)
        dense = [tf.zeros(v.shape) if g is None else tf.cast(tf.convert_to_tensor(g), tf.float32) for g, v in pairs]
        # A rank cannot know whose gradient is None elsewhere, so each sends zeros and says which it has.
        extras = tf.constant([1.0] + [float(gradient is not None) for gradient, _ in pairs])
        flat, others = self._exchange([(self, variables)], pack([*dense, extras]) * weight, len(pairs) + 1, weight)
        body, total, present = tf.split(flat, [-1, 1, len(pairs)])
        self._apply_present(unpack(body / total, variables), pairs, present > 0, others)
        self._publish()

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        self.apply_gradients(zip(grads, trainable_variables or self.optimizer._trainable_variables, strict=True))

    def build(self, variables: Sequence[Any]) -> None:
        """Make the optimizer's state. All ranks call this together; the first update does it otherwise."""
        if not self.optimizer.built:
            self.optimizer.build(list(variables))

    @property
    def variables(self) -> list[Any]:
        return self.optimizer.variables

    @property
    def iterations(self) -> Any:
        return self.optimizer.iterations

    @property
    def learning_rate(self) -> Any:
        return self.optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.optimizer.learning_rate = value

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return self.optimizer.scale_loss(loss)

    @abc.abstractmethod
    def _exchange(self, updates: "Updates", flat: tf.Tensor, extras: int, share: Any) -> Exchanged:
        """`flat` is the gradients of `updates` and then `extras` more values, all times this rank's `share`."""

    def _update(self, gradients: Sequence[Any], variables: Sequence[Any], others: tf.Tensor | None) -> None:
        self._move(variables, others)
        self.optimizer.apply(gradients, variables)

    def _publish(self) -> None:  # noqa: B027
        """Called after an update."""

    def _move(self, variables: Sequence[Any], others: tf.Tensor | None) -> None:
        if others is not None:
            for variable, other in zip(variables, unpack(others, variables), strict=True):
                variable.assign_add(self._mix * (tf.cast(other, variable.dtype) - variable))

    def _sum(self, flat: tf.Tensor, extras: int) -> tf.Tensor:
        if self._compress == "float16" and self._cluster.size > 1:
            return allreduce_float16(self._cluster, flat, extras)
        return self._cluster.allreduce(flat)

    def _apply_present(
        self, gradients: list[tf.Tensor], pairs: list[tuple[Any, Any]], present: tf.Tensor, others: tf.Tensor | None
    ) -> None:
        """A variable for which no rank has a gradient is left alone, as Keras would leave it."""
        variables = [variable for _, variable in pairs]
        self._move(variables, others)
        doubtful = {i: tf.identity(variables[i]) for i, (gradient, _) in enumerate(pairs) if gradient is None}
        self.optimizer.apply([tf.cast(g, v.dtype) for g, v in zip(gradients, variables, strict=True)], variables)
        for i, before in doubtful.items():  # momentum and weight decay move a variable even on zeros
            variables[i].assign(tf.where(present[i], variables[i], before))


Updates = Sequence[tuple[DistributedOptimizer, Sequence[Any]]]
"""The optimizers that share an exchange, each with the variables that it is about to update."""
