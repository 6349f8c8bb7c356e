"""Write float32 tensors as torch.save does, without PyTorch. `pickle` refuses to name what it cannot import."""

import pickle
import pickletools
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np


def save_torch(path: Path, key: str, tensors: Mapping[str, np.ndarray], comment: str) -> None:
    """The file loads as {key: tensors}."""
    items = b"".join(_plain(name) + _tensor(str(number), x) for number, (name, x) in enumerate(tensors.items()))
    content = pickle.PROTO + b"\x02" + _dict(_plain(key) + _dict(items)) + pickle.STOP
    members = {"data.pkl": content, "version": b"3\n"}
    members |= {f"data/{number}": x.astype("<f4").tobytes() for number, x in enumerate(tensors.values())}
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment.encode()
        for name, data in members.items():
            archive.writestr(f"archive/{name}", data)


def _tensor(key: str, x: np.ndarray) -> bytes:
    storage = (
        _tuple(_plain("storage"), b"ctorch\nFloatStorage\n", *map(_plain, (key, "cpu", x.size))) + pickle.BINPERSID
    )
    strides = tuple(int(np.prod(x.shape[axis + 1 :])) for axis in range(x.ndim))
    hooks = b"ccollections\nOrderedDict\n" + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, *map(_plain, (0, x.shape, strides, False)), hooks)
    return b"ctorch._utils\n_rebuild_tensor_v2\n" + arguments + pickle.REDUCE


def _plain(value: object) -> bytes:
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _dict(items: bytes) -> bytes:
    return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
