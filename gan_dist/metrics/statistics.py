"""The mean and the covariance of real images' features, as they are published for FID."""

import contextlib
import hashlib
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gan_dist.data.sources.arrays.stored import are_statistics
from gan_dist.errors import UsageError


class Statistics(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.mean.tobytes() + self.covariance.tobytes()).hexdigest()[:16]


def read_statistics(path: str) -> Statistics | None:
    """None for anything but a whole .npz with `mu` and `sigma`."""
    found = None
    if path.lower().endswith(".npz"):
        faults = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
        with contextlib.suppress(*faults), np.load(Path(path).expanduser()) as file:
            if are_statistics(file.files):
                found = Statistics(file["mu"].astype(np.float64).ravel(), file["sigma"].astype(np.float64))
    if found and (found.covariance.shape != 2 * found.mean.shape or not all(np.isfinite(x).all() for x in found)):
        raise UsageError(f"In {path}, mu and sigma are not a finite mean and its covariance.")
    return found
