"""`tf.function` for small steps, where its own dispatch would take a quarter of the time."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def compiled(function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """The arguments are nests of arrays and None, in which only the shapes change from call to call."""
    general = tf.function(function, autograph=False, jit_compile=xla)
    traces: dict[tuple[Any, ...], Any] = {}

    def call(*args: Any) -> Any:
        if not tf.executing_eagerly():
            return general(*args)
        leaves = [leaf if leaf is None or tf.is_tensor(leaf) else tf.constant(leaf) for leaf in tf.nest.flatten(args)]
        tensors = [leaf for leaf in leaves if leaf is not None]
        key = tuple(tensor._shape_tuple() for tensor in tensors)
        if key not in traces:
            traces[key] = general.get_concrete_function(*tf.nest.pack_sequence_as(args, leaves))
        return traces[key]._call_flat(tensors, traces[key].captured_inputs)

    return call
