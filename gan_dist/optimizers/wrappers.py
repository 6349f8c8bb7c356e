"""Combine a Keras optimizer with a `SyncScheme`, for `compile` or the user's own training loop."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import keras
import tensorflow as tf

from gan_dist.distributed.cluster import join
from gan_dist.distributed.cluster.base import pack, unpack
from gan_dist.distributed.supervision.failure import end_job_on_uncaught_errors
from gan_dist.distributed.sync import PairAveraging, SynchronousAveraging, SynchronousSGD, SyncScheme
from gan_dist.nn.naming import owners_of_slots

_ONLY = "optimizer"


class DistributedOptimizer:
    """Becomes an instance of the wrapped optimizer's class, shares its state, and adds only the synchronisation.

    So everything that Keras does to an optimizer works on the wrapper, and a saved model holds the plain optimizer.
    """

    optimizer: keras.optimizers.Optimizer
    _scheme: SyncScheme
    _attached: bool
    _slots: dict[int, list[Any]]

    def __init__(self, optimizer: keras.optimizers.Optimizer, scheme: SyncScheme) -> None:
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise TypeError(f"optimizer must be a Keras optimizer, not {optimizer!r}")
        end_job_on_uncaught_errors()
        plain = type(optimizer)
        own = vars(self) | {"optimizer": optimizer, "_scheme": scheme, "_attached": False}
        own |= {"__module__": plain.__module__, "from_config": plain.from_config}
        self.__dict__, self.__class__ = vars(optimizer), type(plain.__name__, (type(self), plain), own)

    def __dir__(self) -> list[str]:
        """Hide `optimizer`: Keras saves every attribute listed here, and would save the state twice."""
        return [name for name in super().__dir__() if name != "optimizer"]

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]], *, samples: Any = None) -> None:
        """Synchronise with the other ranks and update. Every rank passes the same variables, in the same order.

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
        # A gradient may be None on some ranks only, so each rank sends zeros for None, and flags those that it has.
        extras = tf.constant([1.0] + [float(gradient is not None) for gradient, _ in pairs])
        flat, others = self._scheme.exchange(
            {_ONLY: variables}, pack([*dense, extras]) * weight, len(pairs) + 1, weight
        )
        body, total, present = tf.split(flat, [-1, 1, len(pairs)])
        self._apply_present(unpack(body / total, variables), pairs, present > 0, others)
        self._scheme.publish(_ONLY)

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        self.apply_gradients(zip(grads, trainable_variables or self._built_for(), strict=True))

    def build(self, variables: Sequence[Any]) -> None:
        """Create the optimizer's state. All ranks call this together, or else the first update calls it."""
        if not self.optimizer.built:
            self.optimizer.build(list(variables))
        if not self._attached:
            self._scheme.attach(_ONLY, self._built_for())
            type(self)._attached, type(self)._slots = True, self._find_slots()

    def _built_for(self) -> list[Any]:
        """The variables that the optimizer was built for, perhaps by the user. Keras has no public way to get them."""
        return list(self.optimizer._trainable_variables)

    def _apply_present(
        self, gradients: list[tf.Tensor], pairs: list[tuple[Any, Any]], present: tf.Tensor, others: tf.Tensor | None
    ) -> None:
        """A variable for which no rank has a gradient is left alone, as Keras would leave it."""
        variables = [variable for _, variable in pairs]
        doubtful = [i for i, (gradient, _) in enumerate(pairs) if gradient is None]
        kept = [(i, own, tf.identity(own)) for i in doubtful for own in (variables[i], *self._slots[id(variables[i])])]
        self._scheme.move(variables, others)
        self.optimizer.apply([tf.cast(g, v.dtype) for g, v in zip(gradients, variables, strict=True)], variables)
        for i, own, before in kept:  # undo: momentum, weight decay and averaging act even on a zero gradient
            own.assign(tf.where(present[i], own, before))

    def _find_slots(self) -> dict[int, list[Any]]:
        """The optimizer's slots for each variable, by the variable's id."""
        variables, found = self._built_for(), defaultdict(list)
        owners = owners_of_slots(self.optimizer, variables)
        for slot, (owner, role) in zip(self.optimizer.variables, owners, strict=True):
            if owner is not None and role != "average":  # Keras updates its EMA even without a gradient
                found[id(variables[owner])].append(slot)
        return found


class SynchronousSGDOptimizer(DistributedOptimizer):
    """Every worker applies the sample-weighted mean of all the workers' gradients."""

    def __init__(self, optimizer: keras.optimizers.Optimizer, *, compress: Literal["none", "float16"] = "none") -> None:
        super().__init__(optimizer, SynchronousSGD(join.current(), compress))


class SynchronousAveragingOptimizer(DistributedOptimizer):
    """Every worker moves `alpha` of the way to the mean of all the workers' weights."""

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        *,
        alpha: float = 0.1,
        compress: Literal["none", "float16"] = "none",
    ) -> None:
        super().__init__(optimizer, SynchronousAveraging(join.current(), compress, alpha))

    def apply_gradients(self, grads_and_vars: Any, *, samples: Any = None) -> None:
        super().apply_gradients(grads_and_vars, samples=1 / self._scheme.cluster.size)  # gradients are not averaged


class PairAveragingOptimizer(DistributedOptimizer):
    """Every worker averages its weights with those that a random peer last published. No worker waits."""

    def __init__(self, optimizer: keras.optimizers.Optimizer, *, seed: int = 0) -> None:
        super().__init__(optimizer, PairAveraging(join.current(), seed))
