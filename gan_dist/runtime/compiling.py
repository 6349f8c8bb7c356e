"""A `tf.function` with less call overhead, which would otherwise take a quarter of a small step's time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf

T = TypeVar("T")
_ARRAYS = (np.ndarray, np.generic)
_TENSOR = object()


class Compiled(Generic[T]):
    """The arguments are nests of tensors, NumPy values and None, in which only the shapes change from call to call.

    The result is a nest too. Its non-tensor leaves must depend only on those shapes, and are returned as they are.
    Inside another graph the function is not inlined, so it is optimised once, and identically at every call site.
    """

    def __init__(self, function: Callable[..., T], xla: bool) -> None:
        self._function = function
        self._general = tf.function(
            self._tensors_only, autograph=False, jit_compile=xla, experimental_attributes={"_noinline": True}
        )
        self._traces: dict[tuple[Any, ...], Any] = {}
        self._results: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def __call__(self, *args: Any) -> T:
        leaves = [tf.constant(leaf) if isinstance(leaf, _ARRAYS) else leaf for leaf in tf.nest.flatten(args)]
        tensors = [leaf for leaf in leaves if leaf is not None]
        key = _shapes(tensors)
        if not tf.executing_eagerly():
            found = self._call_in_graph(tf.nest.pack_sequence_as(args, leaves))
        else:
            if key not in self._traces:
                trace = self._general.get_concrete_function(*tf.nest.pack_sequence_as(args, leaves))
                self._traces[key] = functools.partial(trace._call_flat, captured_inputs=trace.captured_inputs)
            found = self._traces[key](tensors)
        structure, slots = self._results[key]
        computed = iter(found or ())
        return _rebuild(structure, (next(computed) if slot is _TENSOR else slot for slot in slots))

    def graph(self, *specs: Any) -> Any:
        """Trace the function for arguments like these. A later call uses the same trace."""
        return self._general.get_concrete_function(*specs).graph

    def _call_in_graph(self, args: Any) -> list[tf.Tensor]:
        return self._general(*args)

    def _structure(self, tensors: list[tf.Tensor]) -> Any:
        """The nest structure of the result. The function must already have been traced for these arguments."""
        return self._results[_shapes(tensors)][0]

    def _tensors_only(self, *args: Any) -> list[tf.Tensor]:
        result = self._function(*args)
        leaves = tf.nest.flatten(result)
        key = _shapes([leaf for leaf in tf.nest.flatten(args) if leaf is not None])
        slots = [_TENSOR if tf.is_tensor(leaf) else leaf for leaf in leaves]
        self._results[key] = tf.nest.map_structure(lambda leaf: None, result), slots
        return [leaf for leaf in leaves if tf.is_tensor(leaf)]


def _rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    """`tf.nest.pack_sequence_as` without its checks, which would noticeably slow a small step."""
    if isinstance(structure, dict):
        values = {key: _rebuild(structure[key], leaves) for key in sorted(structure)}
        return {key: values[key] for key in structure}
    if isinstance(structure, list | tuple):
        parts = [_rebuild(part, leaves) for part in structure]
        return getattr(structure, "_make", type(structure))(parts)
    return next(leaves)


def _shapes(tensors: list[tf.Tensor]) -> tuple[Any, ...]:
    return tuple(tensor._shape_tuple() for tensor in tensors)
