"""The collectives that training needs. The base class implements them for a single process."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from gan_dist.errors import Failure, explained
from gan_dist.runtime import devices, hardware

T = TypeVar("T")
_BROADCAST_ELEMENTS = 2**24
_SENT_AS = {tf.bfloat16: tf.float32, tf.float16: tf.float32, tf.bool: tf.int32, tf.uint32: tf.int64}


class Cluster:
    name = "a single process"
    rank = 0
    size = 1
    replicas = 1
    """The number of workers (devices) in this process. Only tf.distribute has several."""
    needs_own_gpu = False
    """NCCL cannot connect two ranks on one GPU."""
    on_tpu = False
    has_plain_variables = True
    """False under tf.distribute, which has its own distributed variables."""
    overlaps = False
    """Whether an all-reduce can overlap with computation without competing with it for the processor."""

    def allreduce(self, tensor: tf.Tensor) -> tf.Tensor:
        """The sum over processes, the same on each. Works inside `tf.function` too."""
        return tensor

    def broadcast_tensor(self, tensor: tf.Tensor, root: int = 0) -> tf.Tensor:
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        return self.gather(value if self.is_chief else None)[0]  # type: ignore[return-value]

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to create variables."""
        return contextlib.nullcontext()

    def copies(self, variable: tf.Variable) -> Sequence[tf.Variable]:
        """The variable's copy on each of this process's devices."""
        return [variable]

    def across_replicas(self, work: Callable[..., Any], inputs: Sequence[Any]) -> tuple[list[tf.Tensor], list[Any]]:
        """Run `work` on each replica's input. Sum the tensors that it returns, and list its second results."""
        tensors, rest = work(inputs[0])
        return tensors, [rest]

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def workers(self) -> int:
        return self.size * self.replicas

    @property
    def accelerated(self) -> bool:
        """Whether XLA is the faster compiler here."""
        return devices.on_gpu()

    @property
    def compiles_updates(self) -> bool:
        """Whether XLA compiles the optimizer update. An XLA function cannot touch variables on several devices."""
        return self.accelerated and self.replicas == 1

    @property
    def compiles_steps(self) -> bool:
        """Whether XLA can compile the whole step. It cannot compile our collectives."""
        return self.accelerated and self.size == 1

    def fast_precisions(self) -> set[str]:
        return hardware.fast_precisions()

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it raises a `Failure` on any rank, raise that on all of them."""
        result, failure = _attempt(action)
        failures = self.gather(failure)
        if failed := [rank for rank, failure in enumerate(failures) if failure]:
            failure = failures[failed[0]]
            assert failure
            where = "" if len(failed) == self.size else f"On rank {', '.join(map(str, failed))}: "
            raise type(failure)(f"{where}{failure}").agreed()
        return result

    def on_chief(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone, and hand every rank its result or its `Failure`."""
        result, failure = self.broadcast(_attempt(action) if self.is_chief else _attempt(lambda: None))
        if failure:
            raise failure.agreed()
        return result

    def broadcast_variables(self, variables: Iterable[Any], root: int = 0) -> None:
        """Give Keras or TensorFlow variables the root's values, in a few large messages."""
        if self.size == 1:
            return
        bundles: dict[tuple[str, int], list[Any]] = defaultdict(list)
        elements = 0
        for variable in variables:
            elements += tf.TensorShape(variable.shape).num_elements()
            bundles[tf.as_dtype(variable.dtype).name, elements // _BROADCAST_ELEMENTS].append(variable)
        for (name, _), bundle in bundles.items():
            dtype = tf.as_dtype(name)
            flat = tf.cast(pack(bundle), _SENT_AS.get(dtype, dtype))
            received = tf.cast(self.broadcast_tensor(flat, root), dtype)
            for variable, value in zip(bundle, unpack(received, bundle), strict=True):
                variable.assign(value)


def _attempt(action: Callable[[], Any]) -> tuple[Any, Failure | None]:
    try:
        with explained():
            return action(), None
    except Failure as failure:
        return None, failure


def pack(tensors: Iterable[Any]) -> tf.Tensor:
    """Flatten the tensors and concatenate them into one vector."""
    return tf.concat([tf.reshape(tf.convert_to_tensor(tensor), [-1]) for tensor in tensors], axis=0)


def sizes(like: Iterable[Any]) -> list[int]:
    return [tf.TensorShape(item.shape).num_elements() for item in like]


def unpack(flat: tf.Tensor, like: Sequence[Any]) -> list[tf.Tensor]:
    """The reverse of `pack`, for tensors of these shapes."""
    return [tf.reshape(part, item.shape) for part, item in zip(tf.split(flat, sizes(like)), like, strict=True)]
