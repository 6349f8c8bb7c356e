"""Run a network outside the training step: compiled, on any number of images, in bounded memory.

A Keras model that is called eagerly keeps every layer's output until it returns, where a graph frees each after use.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from gan_dist.errors import UsageError
from gan_dist.runtime import hardware
from gan_dist.runtime.devices import gpu_memory, on_gpu
from gan_dist.runtime.footprint import MOST_ELEMENTS, Footprint, footprint

MOST_PICTURES = 32
_BLOCK_PIXELS = 2**21
_CPU_PIXELS, _CPU_BYTES = 2**15, 2**26
"""On a CPU, a chunk with more pixels or more bytes of activations is no faster."""


class _Trace(NamedTuple):
    function: Any
    size: int
    """The images in a chunk."""
    footprint: Footprint = Footprint(0, 0)
    is_inline: bool = False
    convolves: bool = False

    def run(self, *arguments: Any) -> Any:
        tensors = tf.nest.map_structure(tf.convert_to_tensor, arguments)
        inline = tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")
        with inline if self.is_inline else contextlib.nullcontext():
            return tf.nest.map_structure(np.asarray, self.function(*tensors))


class Chunked:
    """A function of arrays that have a row for each image. The result is a nest of NumPy arrays with such rows.

    Every chunk has the same size, and the last is filled up with copies. So one trace serves any number of images,
    and the same kernels compute an image however many others are asked for.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        pixels: int = 1,
        *,
        unit: int = 1,
        most: int = MOST_PICTURES,
        mode: Literal["inline", "graph", "xla", "eager"] = "inline",
    ) -> None:
        """`pixels` are those of one image. A chunk is `unit` images times a power of two, at most `most`.

        On a CPU, an "inline" graph runs in the calling thread, so it does not hold up the operations of a step.
        """
        self._plain, self._function = function, tf.function(function, autograph=False, jit_compile=mode == "xla")
        self._pixels, self._unit, self._most, self._mode = pixels, unit, most, mode
        self._traces, self._lock = dict[str, _Trace](), threading.Lock()

    def __call__(self, *pictures: Any, shared: tuple[Any, ...] = ()) -> Any:
        """Every chunk also gets the `shared` arguments, after its own rows."""
        pictures = tf.nest.map_structure(np.asarray, pictures)
        trace, count = self._trace(pictures, shared), len(tf.nest.flatten(pictures)[0])
        parts = []
        for start in range(0, count, trace.size):
            real, end = min(trace.size, count - start), start + trace.size
            rows = slice(start, end) if real == trace.size else np.arange(start, end).clip(max=count - 1)
            found = trace.run(*tf.nest.map_structure(lambda x, rows=rows: x[rows], pictures), *shared)
            parts.append(tf.nest.map_structure(lambda y, real=real: y[: len(y) * real // trace.size], found))
        return tf.nest.map_structure(lambda *same: np.concatenate(same), *parts)

    def size(self, *pictures: Any, shared: tuple[Any, ...] = ()) -> int:
        """How many images like these make a chunk."""
        return self._trace(pictures, shared).size

    def whole(self, images: np.ndarray, *shared: Any) -> Any:
        """Run `images` as one chunk, in a trace that serves every count, height and width."""
        specs = tf.TensorSpec([None, None, None, images.shape[-1]], images.dtype), *_specs(shared)
        if (key := repr(specs)) not in self._traces:
            self._traces[key] = self._traced(0, *specs)
        return self._traces[key].run(images, *shared)

    def structure_of(self, *specs: Any) -> Any:
        """The result's nest, without running anything."""
        return self._function.get_concrete_function(*specs).structured_outputs

    def footprint_of(self, *specs: Any) -> Footprint:
        return self._traced(0, *specs).footprint

    def _trace(self, pictures: tuple[Any, ...], shared: tuple[Any, ...]) -> _Trace:
        key = repr([(x.shape[1:], x.dtype) for x in tf.nest.flatten(pictures)])
        with self._lock:
            if key not in self._traces:
                self._traces[key] = self._fitted(pictures, shared)
        return self._traces[key]

    def _fitted(self, pictures: tuple[Any, ...], shared: tuple[Any, ...]) -> _Trace:
        def traced(wanted: float) -> _Trace:
            size = _doubled(self._unit, wanted)
            return self._traced(size, *_specs(pictures, size), *_specs(shared))

        if self._mode == "eager":
            return _Trace(self._plain, self._unit)
        trace = traced(self._most if on_gpu() else min(self._most, _CPU_PIXELS / self._pixels))
        while (excess := max(trace.footprint.peak / _room(), trace.footprint.largest / MOST_ELEMENTS)) > 1:
            if trace.size == self._unit:
                break
            trace = traced(trace.size / excess)
        check_elements(trace.footprint, "Give a smaller image size, or narrower networks.")
        # On AVX2, oneDNN convolves a lone image with its reference code, which is hundreds of times slower.
        is_slow = trace.size == 1 < self._most and hardware.has_only_avx2() and not on_gpu()
        return traced(2) if is_slow and trace.convolves else trace

    def _traced(self, size: int, *specs: Any) -> _Trace:
        function = self._function.get_concrete_function(*specs)
        kinds = {op.type: op for op in function.graph.get_operations()}
        # The single-threaded executor hangs on a loop, so it gets no graph that calls another.
        calls = any("func" in attribute.type for op in kinds.values() for attribute in op.op_def.attr)
        is_inline = self._mode == "inline" and not (calls or on_gpu())
        return _Trace(function, size, footprint(function.graph, only_activations=True), is_inline, "Conv2D" in kinds)


def block_of(pixels: int) -> int:
    """How many images of this size to hold at once as arrays. It is a whole number of chunks, or part of one."""
    return _doubled(1, min(MOST_PICTURES, _BLOCK_PIXELS / pixels))


def _doubled(unit: int, most: float) -> int:
    """`unit`, doubled as often as that stays within `most`."""
    return unit << max(1, int(most / unit)).bit_length() - 1


def check_elements(found: Footprint, remedy: str) -> None:
    if found.largest > MOST_ELEMENTS:
        raise UsageError(f"This needs a tensor of {found.largest:,} elements, and the limit is 2^31. {remedy}")


def memory() -> int:
    """The bytes of the device that computes."""
    return gpu_memory() if on_gpu() else hardware.memory()


def _room() -> int:
    """The bytes that a chunk's activations may take, unless those of its fewest images are more."""
    return memory() // 16 if on_gpu() else min(_CPU_BYTES, memory() // 64)


def _specs(arrays: Any, rows: int | None = None) -> Any:
    def spec(x: Any) -> tf.TensorSpec:
        return tf.TensorSpec(x.shape if rows is None else (rows, *x.shape[1:]), x.dtype)

    return tf.nest.map_structure(spec, arrays)
