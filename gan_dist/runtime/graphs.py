"""Cut a traced function into stages, so that its first results can be used while the rest are computed."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from gan_dist.runtime.compiling import Compiled

T = TypeVar("T")
Values = dict[str, tf.Tensor]
"""Maps the name of each tensor of a traced graph to the tensor that replaces it."""

_READS = ("ReadVariableOp", "ResourceGather")


class Staged(Compiled[tuple[list[tf.Tensor], T]]):
    """For use inside another graph. Each tensor of the result's list ends a stage, which is compiled separately.

    The operations that read none of the `pending` variables form an extra first stage, which can run before those
    variables are updated. A function that has side effects or control flow is not split.
    """

    def __init__(
        self, function: Callable[..., tuple[list[tf.Tensor], T]], xla: bool, pending: Collection[tf.Variable] = ()
    ) -> None:
        super().__init__(function, xla)
        self._xla, self._pending = xla, {id(variable.handle) for variable in pending}
        self._stages = functools.cache(self._cut)

    def _call_in_graph(self, args: Any) -> list[tf.Tensor]:
        trace, tensors = self._general.get_concrete_function(*args), tf.nest.flatten(args)
        if not all(map(_can_move, trace.graph.get_operations())):
            return super()._call_in_graph(args)
        values = {argument.name: tensor for argument, tensor in zip(trace.inputs, tensors, strict=False)}
        made: list[tf.Tensor] = []
        for stage, takes, gives in self._stages(trace, len(self._structure(tensors)[0])):
            with tf.control_dependencies(made[:1]):
                made = stage(*(values[name] for name in takes))
            values |= zip(gives, made, strict=True)
        return [values[output.op.inputs[0].name] for output in trace.outputs]

    def _cut(self, trace: Any, ends: int) -> list[tuple[Compiled[list[tf.Tensor]], list[str], list[str]]]:
        operations, results = trace.graph.get_operations(), [output.op.inputs[0] for output in trace.outputs]
        captured = {inner.name: outer for outer, inner in trace.graph.captures}
        free, late = set(), set()  # free: any stage can recompute the op; late: it needs a pending variable
        for op in operations:
            sources = [tensor.op for tensor in op.inputs]
            if op.type == "Placeholder":
                if (outer := captured.get(op.outputs[0].name)) is not None:
                    free.add(op)
                    if id(outer) in self._pending:
                        late.add(op)
            elif _static_shapes(op):
                free.add(op)
            else:
                is_cheap = op.type == "ReadVariableOp" or not any(s.type in ("Placeholder", *_READS) for s in sources)
                if is_cheap and free.issuperset(sources):
                    free.add(op)
                if not late.isdisjoint(sources):
                    late.add(op)
        goals = [[result.op] for result in results[: ends - 1]] + [[result.op for result in results]]
        if late:
            goals.insert(0, [op for op in _ancestors(goals[-1]) - late - free if op.type != "Placeholder"])
        done, parts = {op for op in operations if op.type == "Placeholder"} - free, []
        for goal in goals:
            part = _ancestors(goal, done)
            parts.append([op for op in operations if op in part])
            done |= part - free
        stages, wanted = [], dict.fromkeys(result.name for result in results)
        for part in reversed(parts):
            own = {tensor.name for op in part for tensor in op.outputs}
            gives = [name for name in wanted if name in own]
            takes = list({x.name: None for op in part for x in _needs(op) if x.name not in own})
            wanted = {name: None for name in [*wanted, *takes] if name not in own}
            if gives:
                stages.append(
                    (Compiled(functools.partial(_stage, part, captured, takes, gives), self._xla), takes, gives)
                )
        return stages[::-1]


def replay(operations: Iterable[tf.Operation], values: Values) -> None:
    """Copy the operations into the graph that is being traced, and add their outputs to `values`."""
    graph = tf.compat.v1.get_default_graph()
    for op in operations:
        if op.type == "Placeholder":
            continue
        if shapes := _static_shapes(op):
            outputs = [tf.constant(shape, op.outputs[0].dtype) for shape in shapes]
        else:
            inputs, types = [values[tensor.name] for tensor in op.inputs], [tensor.dtype for tensor in op.outputs]
            attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
            outputs = graph.create_op(op.type, inputs, types, attrs=attributes).outputs
        for old, new in zip(op.outputs, outputs, strict=True):
            new.set_shape(old.shape)
            values[old.name] = new


def _stage(
    part: Sequence[tf.Operation], captured: Values, takes: Sequence[str], gives: Sequence[str], *tensors: tf.Tensor
) -> list[tf.Tensor]:
    values = captured | dict(zip(takes, tensors, strict=True))
    replay(part, values)
    return [values[name] for name in gives]


def _can_move(op: tf.Operation) -> bool:
    return op.type in _READS or not (op.op_def.is_stateful or any("func" in attr.type for attr in op.op_def.attr))


def _static_shapes(op: tf.Operation) -> list[list[int]]:
    """A Shape op's values, if they are static. XLA needs shapes as constants, so they must not pass between stages."""
    is_static = op.type in ("Shape", "ShapeN") and all(tensor.shape.is_fully_defined() for tensor in op.inputs)
    return [tensor.shape.as_list() for tensor in op.inputs] if is_static else []


def _needs(op: tf.Operation) -> Sequence[tf.Tensor]:
    return () if _static_shapes(op) else op.inputs


def _ancestors(goals: Iterable[tf.Operation], done: Collection[tf.Operation] = ()) -> set[tf.Operation]:
    found, waiting = set(), list(goals)
    while waiting:
        if (op := waiting.pop()) not in found and op not in done:
            found.add(op)
            waiting += [tensor.op for tensor in _needs(op)]
    return found
