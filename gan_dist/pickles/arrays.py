"""PyTorch's tensors and NumPy's arrays, from the records that `reader` gives for them."""

import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from gan_dist.pickles.reader import Instance, Makers

STORAGE_TYPES: dict[str, Any] = {
    "torch.BFloat16Storage": ml_dtypes.bfloat16,
    "torch.HalfStorage": "<f2",
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
    "torch.IntStorage": "<i4",
    "torch.LongStorage": "<i8",
    "torch.ShortStorage": "<i2",
    "torch.CharStorage": "i1",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "?",
    "torch.ComplexFloatStorage": "<c8",
    "torch.storage.UntypedStorage": "u1",
}
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_ARRAYS, _BUFFERS, _SCALARS = (
    (f"numpy.core.{name}", f"numpy._core.{name}")
    for name in ("multiarray._reconstruct", "numeric._frombuffer", "multiarray.scalar")
)
_NUMERIC = (*_PARAMETERS, *_TENSORS, *_ARRAYS, *_BUFFERS, *_SCALARS)
MAKERS: Makers = {
    **dict.fromkeys([*STORAGE_TYPES, *_NUMERIC, "numpy.dtype", "numpy.ndarray"]),
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how Python 3 writes bytes under protocol 2
}


class NoNumbers(ValueError):
    """An array of texts or of objects."""


@dataclass(eq=False, repr=False)
class Storage:
    """The buffer that tensors are views of. A file stores it after the pickle, so `data` is filled in later."""

    dtype: np.dtype
    data: bytes | memoryview = b""


def is_array(node: Any) -> bool:
    return isinstance(node, Instance) and node.name in _NUMERIC


def array_of(node: Any) -> np.ndarray:
    """A view of the file's bytes. Raises any kind of exception for a record that is malformed."""
    name = node.name if isinstance(node, Instance) else None
    if name in _PARAMETERS:
        return array_of(node.arguments[0])
    if name in _TENSORS:
        return view(*node.arguments[:4])
    if name in _ARRAYS:
        _version, shape, dtype, is_fortran, data = node.state
        return np.frombuffer(_bytes(data), _dtype(dtype)).reshape(shape, order="F" if is_fortran else "C")
    if name in _BUFFERS:  # protocol 5
        data, dtype, shape, order, *axes = node.arguments
        flat = np.frombuffer(data, _dtype(dtype))
        return flat.reshape(shape).transpose(*axes) if order == "K" else flat.reshape(shape, order=order)
    if name in _SCALARS:
        return np.frombuffer(_bytes(node.arguments[1]), _dtype(node.arguments[0])).reshape(())
    raise ValueError("it holds something else than a tensor where one belongs")


def plain(node: Any) -> Any:
    """Convert a setting that was stored as a NumPy scalar to a Python number. Other values pass unchanged."""
    return array_of(node).item() if isinstance(node, Instance) and node.name in _SCALARS else node


def view(storage: Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """`offset` and `strides` count elements."""
    size = storage.dtype.itemsize
    try:
        steps = [int(stride) * size for stride in strides]
        tensor: np.ndarray = np.ndarray(shape, storage.dtype, storage.data, int(offset) * size, steps)
    except (TypeError, ValueError):
        raise ValueError("a tensor lies outside its storage") from None
    if tensor.nbytes > len(storage.data):  # with strides of 0, a few bytes could claim gigabytes
        raise ValueError("a tensor is larger than its storage")
    return tensor


def _bytes(data: Any) -> bytes:
    """Python 2's bytes are read as text."""
    return data.encode("latin-1") if isinstance(data, str) else data


def _dtype(node: Instance) -> np.dtype:
    code, order = node.arguments[0], node.state[1]
    if not (re.fullmatch(r"[fiub]\d", code) and order in ("<", ">", "|")):
        raise NoNumbers("it holds an array of something else than numbers")
    return np.dtype(order + code)
