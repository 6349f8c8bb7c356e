"""The content of a file of weights: a plain pickle, or what torch.save wrote, in its old layout or its zip."""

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

_MAGIC = 0x1950A86A20F9469CFC6C
_STATE_DICT: reader.Makers = {**arrays.MAKERS, "collections.OrderedDict": reader.as_dict}


def load(path: Path) -> Any:
    """Raises `reader.Forbidden` for a file that names anything but weights, and any exception for a damaged one."""
    with path.open("rb") as file:
        start = file.read(2)
        file.seek(0)
        if start == b"PK":
            return _zipped(file, path.stat().st_size)
        snapshot: reader.Makers = {
            "dnnlib.util.EasyDict": reader.as_dict,
            "builtins.set": None,  # every torch module has a set, pickled by name before protocol 4
            "torch.storage._load_from_bytes": _old_layout,
            PERSISTENT_OBJECT: None,
            TF_NETWORK: None,
        }
        content = reader.read(file, {**_STATE_DICT, **snapshot})
    return _old_layout(path.read_bytes()) if content == _MAGIC else content


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    return {name: arrays.array_of(node) for name, node in load(path).items()}


def _with_storages(file: IO[bytes]) -> tuple[Any, dict[str, Storage]]:
    """Read the next pickle. Returns its content, and its storages by key, whose data is not yet filled in."""
    storages: dict[str, Storage] = {}

    def storage(identity: Any) -> Storage:
        _, kind, key, _device, _length, *part = identity
        if any(part) or not isinstance(key, str):
            raise ValueError("it holds a kind of storage that state dicts do not have")
        return storages.setdefault(key, Storage(np.dtype(arrays.STORAGE_TYPES[kind.text])))

    return reader.read(file, _STATE_DICT, storage), storages


def _zipped(file: IO[bytes], size: int) -> Any:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > 100 * size:
            raise ValueError("it unpacks to far more than weights do")
        root = archive.namelist()[0].partition("/")[0]
        content, storages = _with_storages(io.BytesIO(archive.read(f"{root}/data.pkl")))
        for key, storage in storages.items():
            storage.data = archive.read(f"{root}/data/{key}")
    return content


def _old_layout(data: bytes) -> Any:
    """Read torch.save's old layout.

    It is five pickles (the fourth is the content, the fifth lists the storages), then each storage after its length.
    """
    file = io.BytesIO(data)
    magic, _version, _system = (reader.read(file, {}) for _ in range(3))
    if magic != _MAGIC:
        raise ValueError("torch.save did not write it")
    content, storages = _with_storages(file)
    keys, place = reader.read(file, {}), file.tell()
    for storage in (storages[key] for key in keys if isinstance(key, str)):
        start = place + 8
        place = start + int.from_bytes(data[place:start], "little") * storage.dtype.itemsize
        if place > len(data):
            raise EOFError
        storage.data = memoryview(data)[start:place]
    return content
