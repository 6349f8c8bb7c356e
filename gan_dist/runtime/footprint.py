"""The memory that a traced function needs while it runs, from the shapes in its graph. Nothing is computed."""

import graphlib
import math
from typing import Any, NamedTuple

import tensorflow as tf

MOST_ELEMENTS = 2**31 - 1
"""TensorFlow's GPU kernels count elements in 32 bits, and abort the process beyond that."""
_VIEWS = {"Identity", "IdentityN", "StopGradient", "Reshape", "ExpandDims", "Squeeze", "EnsureShape", "Bitcast"}
"""Operations whose results share their inputs' memory."""
_HELD_ELSEWHERE = {"Placeholder", "Const", "ReadVariableOp", "InplaceUpdate"}
_SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
_CALLS = {"PartitionedCall": ("f",), "If": ("then_branch", "else_branch"), "While": ("body",)}


class Footprint(NamedTuple):
    peak: int
    """The most bytes that are alive at once, apart from the arguments and the variables."""
    largest: int
    """The elements of the largest tensor."""


def footprint(graph: Any, only_activations: bool = False) -> Footprint:
    """Follow the graph as TensorFlow runs it, freeing each tensor after its last use. An unknown length counts as 1.

    `only_activations` leaves out the tensors that do not depend on the arguments, such as scaled kernels.
    """
    return _Walk(only_activations).of(graph)


class _Walk:
    def __init__(self, only_activations: bool) -> None:
        self._only_activations, self._known = only_activations, dict[str, Footprint]()

    def of(self, graph: Any) -> Footprint:
        operations = _in_running_order(graph)
        counted = _after_arguments(graph, operations) if self._only_activations else set(operations)
        owners, sizes, ends = dict[int, int](), dict[int, int](), dict[int, int]()
        made, inside, largest = [0] * len(operations), [0] * len(operations), 0
        for time, op in enumerate(operations):
            ends |= {owners[id(tensor)]: time for tensor in op.inputs if op.type not in _SHAPES}
            for index, tensor in enumerate(op.outputs):
                if op.type in _VIEWS:
                    owners[id(tensor)] = owners[id(op.inputs[index])]
                    continue
                count, is_new = _elements(tensor), op in counted and op.type not in _HELD_ELSEWHERE
                owners[id(tensor)], ends[id(tensor)] = id(tensor), time
                sizes[id(tensor)] = count * tensor.dtype.size if is_new and count else 0
                made[time], largest = made[time] + sizes[id(tensor)], max(largest, count)
            for called in self._called(graph, op):
                inside[time], largest = max(inside[time], called.peak), max(largest, called.largest)
        ends |= {owners[id(tensor)]: len(operations) for tensor in graph.outputs}
        freed = [0] * (len(operations) + 1)
        for owner, end in ends.items():
            freed[end] += sizes[owner]
        alive = peak = 0
        for new, scratch, gone in zip(made, inside, freed, strict=False):
            peak, alive = max(peak, alive + max(new, scratch)), alive + new - gone
        return Footprint(peak, largest)

    def _called(self, graph: Any, op: tf.Operation) -> list[Footprint]:
        roles = _CALLS.get(op.type.removeprefix("Stateful").removeprefix("Stateless"), ())
        names = [op.get_attr(role).name for role in roles]
        for name in set(names) - self._known.keys():
            self._known[name] = self.of(graph._get_function(name).graph)
        return [self._known[name] for name in names]


def _in_running_order(graph: Any) -> list[tf.Operation]:
    """Breadth first, since an operation is queued once its inputs are there. Those that nothing needs are pruned."""
    sources: dict[tf.Operation, list[tf.Operation]] = {}
    waiting = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
    while waiting:
        if (op := waiting.pop()) not in sources:
            sources[op] = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
            waiting += sources[op]
    needed = {op: sources[op] for op in graph.get_operations() if op in sources}
    return list(graphlib.TopologicalSorter(needed).static_order())


def _after_arguments(graph: Any, operations: list[tf.Operation]) -> set[tf.Operation]:
    found = {tensor.op for tensor in graph.inputs} - {tensor.op for tensor in graph.internal_captures}
    for op in operations:
        if any(tensor.op in found for tensor in op.inputs):
            found.add(op)
    return found


def _elements(tensor: tf.Tensor) -> int:
    if tensor.dtype in (tf.resource, tf.variant, tf.string):
        return 0
    return math.prod(length or 1 for length in tensor._shape_tuple() or ())
