"""Save an array that is passed as data through the API to the cache, where all ranks and later commands find it."""

import hashlib
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from gan_dist.errors import UsageError
from gan_dist.files import cache_folder, replacing


def is_inline(value: Any) -> bool:
    return isinstance(value, tuple | list) or hasattr(value, "__array__")


def stored(value: Any) -> Path:
    """`value` is the images, or a tuple of the images and their labels."""
    is_pair = isinstance(value, tuple) and len(value) == 2
    try:
        arrays = dict(zip(("images", "labels"), map(np.asarray, value if is_pair else [value]), strict=False))
    except ValueError:
        raise UsageError("The images of an array need one size. Resize them, or save them in a folder.") from None
    digest = hashlib.sha256()
    for name, array in arrays.items():
        if array.dtype.hasobject:
            arrays[name] = array = array.astype(str)
        digest.update(f"{array.dtype} {array.shape}".encode())
        for block in np.array_split(np.atleast_1d(array), 1 + array.nbytes // 2**26):
            digest.update(block.tobytes())
    path = cache_folder("arrays") / f"{digest.hexdigest()[:24]}.npz"
    if not zipfile.is_zipfile(path):  # absent, or cut short
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    return path
