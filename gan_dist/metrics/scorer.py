"""Compute a score across all ranks, and record its protocol: the features, data and counts that it depends on."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gan_dist import console
from gan_dist.cluster.base import Cluster
from gan_dist.data.dataset import Dataset
from gan_dist.errors import Failure, UsageError
from gan_dist.files import cache_root, replacing
from gan_dist.metrics import distances, fid, fidelity
from gan_dist.metrics.extractors import Extractor
from gan_dist.settings.schema import size_of

FEW = 1000
_BATCH = 32
_ROUND = 64
"""The number of blocks that each rank computes between two all-gathers, which bounds the size of a message."""


@dataclass(frozen=True)
class Images:
    count: int
    read: Callable[[range], np.ndarray]
    """Returns the images at these indices, as uint8 or uint16 [rows, size, size, channels]."""
    origin: dict[str, Any]

    @classmethod
    def of(cls, dataset: Dataset, most: int, shape: tuple[int, int, int]) -> "Images":
        chosen = dataset.spread(most)
        origin = {"fingerprint": dataset.summary.fingerprint, "image_size": size_of(*shape[:2]), "channels": shape[2]}

        def read(rows: range) -> np.ndarray:
            return dataset.coding.to_picture(dataset.middles(chosen[rows.start : rows.stop], shape))

        return cls(len(chosen), read, origin)


@dataclass(frozen=True)
class Score:
    name: str
    values: dict[str, float]
    protocol: dict[str, Any]

    def named(self) -> dict[str, float]:
        """The values, with the feature network in each name that depends on it, such as fd-builtin."""
        names = {key: key for key in fidelity.NAMES} | ({"fd": "FID"} if self._is_fid else {})
        return {names.get(key, f"{key}-{self.name}"): value for key, value in self.values.items()}

    @property
    def _is_fid(self) -> bool:
        return self.protocol["weights"] == fid.STANDARD_DIGEST

    def as_json(self) -> dict[str, Any]:
        return {**self.values, **({"fid": self.values["fd"]} if self._is_fid else {}), "protocol": self.protocol}


class Scorer:
    def __init__(self, extractor: Extractor, cluster: Cluster) -> None:
        self.extractor, self.cluster = extractor, cluster
        self._warned: set[str] = set()

    def score(self, fake: Images, real: Images, paired: bool = False) -> Score:
        """`paired` says that each real image is the target of the generated one in its row."""
        if min(fake.count, real.count) < 2:
            raise UsageError(
                f"A score needs two or more images a side; there are {fake.count} and {real.count}."
            ).agreed()
        reference = self.extractor.protocol | {"real": real.origin | {"count": real.count}}
        real_features, fake_features = self._reference(real, reference), self._features(fake, "generated images")
        self._warn("real", real_features)
        self._warn("generated", fake_features)
        values = {"fd": distances.frechet(real_features, fake_features)}
        values |= distances.pairwise(real_features, fake_features, self._map)
        if paired:
            measured = self._map(
                "pairs", fake.count, _BATCH, lambda rows: fidelity.measure(fake.read(rows), real.read(rows))
            )
            values |= fidelity.means(np.concatenate(measured))
        protocol = reference | {"generated": fake.origin | {"count": fake.count}, "neighbour": distances.NEIGHBOUR}
        return Score(self.extractor.name, values, protocol)

    def _reference(self, real: Images, protocol: dict[str, Any]) -> np.ndarray:
        path = (
            cache_root()
            / "features"
            / f"{hashlib.sha256(json.dumps(protocol, sort_keys=True).encode()).hexdigest()[:32]}.npy"
        )
        features = None
        with contextlib.suppress(OSError, ValueError, EOFError):
            features = np.load(path)
        if all(self.cluster.gather(features is not None)):
            assert features is not None
            return features
        features = self._features(real, "real images")
        with contextlib.suppress(Failure), replacing(path) as scratch, scratch.open("wb") as file:  # only a cache
            np.save(file, features)
        return features

    def _features(self, images: Images, title: str) -> np.ndarray:
        features = np.concatenate(
            self._map(title, images.count, _BATCH, lambda rows: self.extractor(images.read(rows)))
        )
        if not np.isfinite(features).all():
            raise Failure(f"The {self.extractor.name} features of the {title} are not finite.").agreed()
        return features

    def _map(self, title: str, count: int, size: int, function: Callable[[range], Any]) -> list[Any]:
        """Map `function` over blocks of rows, on all ranks. No block, and so no result, depends on the rank count."""
        blocks = [range(start, min(start + size, count)) for start in range(0, count, size)]
        ranks, results = self.cluster.size, []
        with console.progress(title, count, brief=True) as report:
            for start in range(0, len(blocks), _ROUND * ranks):
                current, mine = blocks[start : start + _ROUND * ranks], []
                for rows in current[self.cluster.rank :: ranks]:
                    mine.append(function(rows))
                    report(rows.stop, "")
                shares = self.cluster.gather(mine)
                results += [shares[index % ranks][index // ranks] for index in range(len(current))]
        return results

    def _warn(self, side: str, features: np.ndarray) -> None:
        distinct = len(np.unique(features[:FEW].round(4), axis=0))
        if side not in self._warned and (len(features) < FEW or distinct < FEW / 2):
            self._warned.add(side)
            console.warn(
                f"The score rests on {len(features)} {side} images, with {distinct} different ones "
                f"among the first {FEW}. "
                "With so few it is biased and noisy: compare it only with scores of the same counts."
            )
