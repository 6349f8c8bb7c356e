"""The tensors of a file that torch.save wrote, in its old layout or its zip. None of its code is run."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES = {"FloatStorage": "<f4", "LongStorage": "<i8"}


class _View(NamedTuple):
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, storage: np.ndarray) -> np.ndarray:
        last = self.offset + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        if (
            min(self.offset, *self.shape, *self.strides, 0) < 0
            or last >= len(storage)
            or np.prod(self.shape, dtype=float) > len(storage)
        ):
            raise ValueError("a tensor lies outside its storage")
        strides = [stride * storage.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(storage[self.offset :], self.shape, strides).copy()


class _Unpickler(pickle.Unpickler):
    """It knows stand-ins for the few names that a state dict needs."""

    def __init__(self, file: IO[bytes], types: dict[str, str]) -> None:
        super().__init__(file, encoding="latin1")
        self._types = types

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda key, offset, shape, strides, *rest: _View(key, offset, shape, strides)
        if module == "torch" and name in _TYPES:
            return _TYPES[name]
        raise ValueError(f"it asks for {module}.{name}, and no code is run from it")

    def persistent_load(self, identity: Any) -> str:
        _, self._types[identity[2]], key = identity[:3]
        return str(key)


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Raises all kinds of exception for a file that is none."""
    types: dict[str, str] = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{root}/data.pkl") as file:
                views = _Unpickler(file, types).load()
            return _viewed(views, {key: np.frombuffer(archive.read(f"{root}/data/{key}"), types[key]) for key in types})
    with path.open("rb") as file:
        if _Unpickler(file, types).load() != _MAGIC:
            raise ValueError("torch.save did not write it")
        _version, _system, views, keys = (_Unpickler(file, types).load() for _ in range(4))
        storages = {}
        for key in keys:
            size = int.from_bytes(file.read(8), "little") * np.dtype(types[key]).itemsize
            storages[key] = np.frombuffer(file.read(min(size, path.stat().st_size)), types[key])
    return _viewed(views, storages)


def _viewed(views: Mapping[str, _View], storages: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: view.of(storages[view.key]) for name, view in views.items()}
