"""A run's step as StableHLO for a GPU, on a machine that has none."""

import operator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow(lean=True)

import tensorflow as tf  # noqa: E402

from gan_dist.distributed.agreement import Vote  # noqa: E402
from gan_dist.distributed.cluster.base import Cluster  # noqa: E402
from gan_dist.job.prepare import Job, connect, prepare  # noqa: E402
from gan_dist.job.request import Request  # noqa: E402
from gan_dist.run_storage.folder import RunFolder  # noqa: E402
from gan_dist.runtime.graphs import replay  # noqa: E402
from gan_dist.step.state import Kind  # noqa: E402

_READS: dict[str, Any] = {"ReadVariableOp": tf.identity, "ResourceGather": tf.gather}
_WRITES: dict[str, Any] = {
    "AssignVariableOp": lambda old, new: new,
    "AssignAddVariableOp": operator.add,
    "AssignSubVariableOp": operator.sub,
    "ResourceScatterUpdate": lambda old, rows, new: tf.tensor_scatter_nd_update(old, rows[:, None], new),
}


class Lowered(NamedTuple):
    """The program takes the state and then the batch. It gives the new state and then the step's report."""

    step: Any
    state: dict[str, np.ndarray]
    """Under the names of a checkpoint."""
    batch: list[np.ndarray]
    is_one_program: bool
    """Whether training on one GPU compiles it whole too."""

    def stablehlo(self, stage: str = "stablehlo_serialized") -> Any:
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in (*self.state.values(), *self.batch)]
        return self.step.experimental_get_compiler_ir(*specs)(stage=stage, platform_name="GPU")


def job_of(**settings: Any) -> Job:
    request = Request(lambda schema, strict: settings | {"out": "never-written", "dry_run": True, "device": "cpu"})
    return prepare(request, RunFolder("never-written"), connect(request))


def lower(count: int = 0, **settings: Any) -> Lowered:
    """A step of the last stage. `count` decides which phases are due: at 0, all. The keywords are those of `fit`.

    Where a GPU runs several programs a step, as under --bitwise, they are joined.
    """
    with mock.patch.object(Cluster, "accelerated", True):
        job = job_of(**settings)
        trainer, state = job.trainer, job.state
        if state.model.stage(1.0) != state.stage:
            state.step = job.settings.steps - 1
        inputs = (job.feed.read(0), *map(np.asarray, trainer.controls(Vote.NONE, count)))
        function = tf.function(lambda *inputs: trainer.program(count).step(*inputs)[0], autograph=False)
        trace = function.get_concrete_function(*inputs)
    names = {id(variable.value): name for name, variable in state.variables(Kind.SAVED | Kind.FROZEN).items()}
    variables = {names.get(id(v), f"other/{index}"): v for index, v in enumerate(trace.variables)}
    step = tf.function(_pure(trace, list(variables.values())), jit_compile=True, autograph=False)
    return Lowered(
        step,
        {name: np.asarray(v) for name, v in variables.items()},
        tf.nest.flatten(inputs),
        trainer._current().pieces.whole_xla,
    )


def _pure(trace: Any, variables: list[tf.Variable]) -> Any:
    """StableHLO has no variables, so each becomes an argument and a result."""

    def step(*arguments: tf.Tensor) -> list[tf.Tensor]:
        cells = {id(variable.handle): [value] for variable, value in zip(variables, arguments, strict=False)}
        captured = [cells.get(id(outer), outer) for outer in trace.captured_inputs]
        (report,) = _replay(trace.graph, [*arguments[len(variables) :], *captured])
        return [*(cell[0] for cell in cells.values()), report]

    return step


def _replay(graph: Any, arguments: list[Any]) -> list[tf.Tensor]:
    """A variable is a list that holds its value."""
    values = {placeholder.name: value for placeholder, value in zip(graph.inputs, arguments, strict=True)}
    for op in graph.get_operations():
        inputs = [values[x.name] for x in op.inputs]
        if op.type in _READS:
            values[op.outputs[0].name] = _READS[op.type](inputs[0][0], *inputs[1:])
        elif op.type in _WRITES:
            inputs[0][0] = _WRITES[op.type](inputs[0][0], *inputs[1:])
        elif op.type.endswith("PartitionedCall"):
            results = _replay(graph._get_function(op.get_attr("f").name).graph, inputs)
            values |= zip((x.name for x in op.outputs), results, strict=True)
        else:
            replay([op], values)
    return [values[x.name] for x in graph.outputs]
