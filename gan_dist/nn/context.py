"""The current training pass: which samples it holds, and the statistics that its layers have reported.

Outside a pass, layers do inference.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tensorflow as tf

T = TypeVar("T")


@dataclass
class Pass:
    key: Any
    """uint64: the hash of the seed, the step and the phase. For a TPU, its halves as uint32 [2]."""
    first: Any
    """The position of the first sample in the global batch."""
    size: int
    group_size: int
    gradient_scale: Any = 1.0
    """The loss scale, which keeps gradients inside float16's range."""
    cpu_forms: bool = False
    """Whether the faster CPU implementations in `nn.cpu` are used."""
    integer_scatter: bool = False
    """Whether `ops.gather` sums its gradient in integers."""
    calls: int = 0
    statistics: dict[int, tuple[Any, list[tf.Tensor]]] = field(default_factory=dict)
    rows: dict[int, tuple[Any, tf.Tensor]] = field(default_factory=dict)
    gradients: list[tuple[Any, tf.Tensor, Any]] = field(default_factory=list)
    """Each layer that is to get a gradient as its report, with the scaled sum of the losses, and the weight."""

    @property
    def groups(self) -> int:
        return self.size // self.group_size

    def report(self, layer: Any, values: tf.Tensor) -> None:
        """Record one row for each group or sample. `layer.commit` later gets their mean over the global batch."""
        self.statistics.setdefault(id(layer), (layer, []))[1].append(tf.stop_gradient(values))

    def mean_statistics(self) -> list[tuple[Any, tf.Tensor]]:
        return [(layer, tf.reduce_mean(tf.concat(rows, axis=0), axis=0)) for layer, rows in self.statistics.values()]


_current: contextvars.ContextVar[Pass | None] = contextvars.ContextVar("pass", default=None)
_noise: contextvars.ContextVar[Pass | None] = contextvars.ContextVar("noise", default=None)
_reused: contextvars.ContextVar[dict[Hashable, Any] | None] = contextvars.ContextVar("reused", default=None)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def training(state: Pass) -> contextlib.AbstractContextManager[Pass]:
    return _setting(_current, state)


def drawing_noise(state: Pass) -> contextlib.AbstractContextManager[Pass]:
    """Layers do inference, except that `Noise` draws its maps as in this pass."""
    return _setting(_noise, state)


def reusing_weights() -> contextlib.AbstractContextManager[Any]:
    """Inside this context, a layer that is called again reuses its transformed weights, and so their backward pass.

    A gradient tape that is opened inside must not take gradients with respect to those weights.
    """
    return _setting(_reused, {})


def once(owner: Any, key: Hashable, work: Callable[[], T]) -> T:
    """Return `work()`, cached by `owner` and `key` while `reusing_weights` is active."""
    if (known := _reused.get()) is None:
        return work()
    place = id(owner), key, None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    if place not in known:
        known[place] = owner, work()  # keep the owner alive, so that its id is not reused
    return known[place][1]


def current() -> Pass | None:
    return _current.get()


def of_noise() -> Pass | None:
    """The pass that noise maps are drawn in, or None if the fixed ones are used."""
    return _current.get() or _noise.get()


def require(what: str) -> Pass:
    state = _current.get()
    if state is None:
        raise RuntimeError(f"{what} works only inside a phase's loss function")
    return state
