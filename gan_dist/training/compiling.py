"""`tf.function` for small steps, where its own dispatch would take a quarter of the time."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_ARRAYS = (np.ndarray, np.generic)


def compiled(function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """The arguments are nests of tensors, NumPy values and None, in which only the shapes change from call to call."""
    general = tf.function(function, autograph=False, jit_compile=xla)
    traces: dict[tuple[Any, ...], Any] = {}

    def call(*args: Any) -> Any:
        if not tf.executing_eagerly():
            return general(*args)
        leaves = [tf.constant(leaf) if isinstance(leaf, _ARRAYS) else leaf for leaf in tf.nest.flatten(args)]
        tensors = [leaf for leaf in leaves if leaf is not None]
        key = tuple(tensor._shape_tuple() for tensor in tensors)
        if key not in traces:
            trace = general.get_concrete_function(*tf.nest.pack_sequence_as(args, leaves))
            traces[key] = functools.partial(trace._call_flat, captured_inputs=trace.captured_inputs)
        return traces[key](tensors)

    return call
