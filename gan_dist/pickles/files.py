"""The content of a file of weights: a plain pickle, or what torch.save wrote, in its old layout or its zip."""

import contextlib
import io
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from gan_dist.pickles import arrays, reader
from gan_dist.pickles.arrays import Storage

PERSISTENT_OBJECT = "torch_utils.persistence._reconstruct_persistent_obj"
"""How NVIDIA's PyTorch modules are pickled. Each holds its source code, which is never run here."""
TF_NETWORK = "dnnlib.tflib.network.Network"

PICKLE, ZIP, SAFETENSORS = "pickle", "zip", "safetensors"

_MAGIC = 0x1950A86A20F9469CFC6C
_MAKERS: reader.Makers = {
    **arrays.MAKERS,
    **dict.fromkeys(["collections.OrderedDict", "dnnlib.util.EasyDict"], reader.as_dict),
    **dict.fromkeys(["builtins.set", "__builtin__.set", PERSISTENT_OBJECT, TF_NETWORK]),  # each torch module has a set
}


class OtherZip(ValueError):
    """A whole zip that torch.save did not write."""


def container_of(path: Path) -> str | None:
    """What a file is by its first bytes."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[5:] == b"\0\0\0{":  # the length of a header, and its start
        return SAFETENSORS
    return ZIP if start.startswith(b"PK") else PICKLE if start.startswith(b"\x80") else None


def holds_weights(path: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        if (container := container_of(path)) != ZIP:
            return bool(container)
        with zipfile.ZipFile(path) as archive:
            return _root_of(archive) is not None
    return False


def load(path: Path, foreign: list[str] | None = None) -> Any:
    """See `reader.read` for `foreign`. Raises any kind of exception for a file that is damaged."""
    with path.open("rb") as file:
        if container_of(path) == ZIP:
            return _zipped(file, path.stat().st_size, foreign)
        nested = {"torch.storage._load_from_bytes": lambda data: _old_layout(data, foreign)}
        content = reader.read(file, {**_MAKERS, **nested}, None, foreign)
    return _old_layout(path.read_bytes(), foreign) if content == _MAGIC else content


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    return {name: arrays.array_of(node) for name, node in load(path).items()}


def _with_storages(file: IO[bytes], foreign: list[str] | None) -> tuple[Any, dict[str, Storage]]:
    """Read the next pickle. Returns its content, and its storages by key, whose data is not yet filled in."""
    storages: dict[str, Storage] = {}

    def storage(identity: Any) -> Storage:
        _, kind, key, _device, _length, *part = identity
        if any(part) or not isinstance(key, str):
            raise ValueError("it holds a kind of storage that state dicts do not have")
        return storages.setdefault(key, Storage(np.dtype(arrays.STORAGE_TYPES[kind.text])))

    return reader.read(file, _MAKERS, storage, foreign), storages


def _root_of(archive: zipfile.ZipFile) -> str | None:
    return next((name[:-9] for name in archive.namelist() if name.partition("/")[2] == "data.pkl"), None)


def _zipped(file: IO[bytes], size: int, foreign: list[str] | None) -> Any:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > 100 * size:
            raise ValueError("it unpacks to far more than weights do")
        if (root := _root_of(archive)) is None:
            raise OtherZip
        content, storages = _with_storages(io.BytesIO(archive.read(f"{root}/data.pkl")), foreign)
        for key, storage in storages.items():
            storage.data = archive.read(f"{root}/data/{key}")
    return content


def _old_layout(data: bytes, foreign: list[str] | None) -> Any:
    """Read torch.save's old layout.

    It is five pickles (the fourth is the content, the fifth lists the storages), then each storage after its length.
    """
    file = io.BytesIO(data)
    magic, _version, _system = (reader.read(file, {}) for _ in range(3))
    if magic != _MAGIC:
        raise ValueError("torch.save did not write it")
    content, storages = _with_storages(file, foreign)
    keys, place = reader.read(file, {}), file.tell()
    for storage in (storages[key] for key in keys if isinstance(key, str)):
        start = place + 8
        place = start + int.from_bytes(data[place:start], "little") * storage.dtype.itemsize
        if place > len(data):
            raise EOFError
        storage.data = memoryview(data)[start:place]
    return content
