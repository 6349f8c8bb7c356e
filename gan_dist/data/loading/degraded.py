"""The inputs of a model that makes them from its targets."""

import numpy as np

from gan_dist import hashing
from gan_dist.data.dataset import Dataset, Decoded, Summary
from gan_dist.data.sources.base import Degradation
from gan_dist.data.spec import Domain


def seeds_of(indices: np.ndarray) -> list[int]:
    """Outside training, an image is degraded in the same way every time, and by every run."""
    return [hashing.key(hashing.Purpose.DEGRADATION, index) for index in indices.tolist()]


class Degraded(Dataset):
    def __init__(self, targets: Dataset, degradation: Degradation, domain: Domain) -> None:
        self.targets, self.degradation, self._domain = targets, degradation, domain
        self.labels, self.shape = None, domain.stored_shape[:2]

    @property
    def summary(self) -> Summary:  # type: ignore[override]
        """It follows that of the targets, whose identity changes when a stream meets a bad image."""
        own = self.targets.summary
        label = f"{own.label}, {self.degradation}"
        return Summary(label, own.identity, coding=own.coding, typical_shape=own.typical_shape, used=own.used)

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def channels(self) -> int:
        return self.targets.channels

    def subset(self, indices: np.ndarray) -> tuple[Decoded, np.ndarray]:
        targets = self.targets.take(indices, self._domain.channels or self.channels)
        return Decoded(self.degradation(targets, seeds_of(indices)), None, self.summary), np.arange(len(indices))

    def forgiving(self) -> "Degraded":
        return Degraded(self.targets.forgiving(), self.degradation, self._domain)
