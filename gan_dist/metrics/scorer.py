"""Compute a score across all ranks, and record its protocol: the features, data and counts that it depends on."""

import contextlib
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gan_dist import console
from gan_dist.cache import key_of, save_array
from gan_dist.data.dataset import Dataset
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.cluster.sharing import everywhere, share_out
from gan_dist.errors import Failure, UsageError
from gan_dist.files import cache_folder
from gan_dist.metrics import distances, fid, fidelity
from gan_dist.metrics.extractors import Extractor
from gan_dist.metrics.lpips import Lpips
from gan_dist.metrics.statistics import Statistics
from gan_dist.runtime.chunked import block_of
from gan_dist.settings.schema import size_of

FEW = 1000


@dataclass(frozen=True)
class Images:
    count: int
    read: Callable[[range], np.ndarray]
    """Returns the images at these indices, as uint8 or uint16 [rows, size, size, channels]."""
    origin: dict[str, Any]
    pixels: int = 1
    """Those of one image."""

    @property
    def block(self) -> int:
        """How many images to read at once."""
        return block_of(self.pixels)

    def part(self, first: int, most: int) -> "Images":
        def read(rows: range) -> np.ndarray:
            return self.read(range(first + rows.start, first + rows.stop))

        return Images(min(most, self.count - first), read, self.origin, self.pixels)

    @classmethod
    def of(cls, dataset: Dataset, most: int, shape: tuple[int, int, int]) -> "Images":
        chosen = dataset.spread(most)
        origin = {"fingerprint": dataset.summary.fingerprint, "image_size": size_of(*shape[:2]), "channels": shape[2]}

        def read(rows: range) -> np.ndarray:
            return dataset.coding.to_picture(dataset.middles(chosen[rows.start : rows.stop], shape))

        return cls(len(chosen), read, origin, shape[0] * shape[1])


@dataclass(frozen=True)
class Score:
    name: str
    values: dict[str, float]
    protocol: dict[str, Any]
    copying_protocol: dict[str, Any] | None = None

    def named(self) -> dict[str, float]:
        """The values, with the feature network in each name that depends on it, such as fd-builtin."""
        names = {key: key for key in (*fidelity.NAMES, "copying")} | ({"fd": "FID"} if self._is_fid else {})
        return {names.get(key, f"{key}-{self.name}"): value for key, value in self.values.items()}

    @property
    def _is_fid(self) -> bool:
        return self.protocol.get("weights") == fid.STANDARD_DIGEST

    def as_json(self) -> dict[str, Any]:
        found = {**self.values, **({"fid": self.values["fd"]} if self._is_fid else {}), "protocol": self.protocol}
        return found | ({"copying_protocol": self.copying_protocol} if self.copying_protocol else {})


class Scorer:
    def __init__(self, extractor: Extractor, cluster: Cluster, lpips: Lpips | None = None) -> None:
        self.extractor, self.cluster, self._lpips = extractor, cluster, lpips
        self._map = functools.partial(share_out, cluster)
        self._warned: set[str] = set()

    def score(self, fake: Images, real: Images, paired: bool = False) -> Score:
        """`paired` says that each real image is the target of the generated one in its row."""
        if min(fake.count, real.count) < 2:
            raise UsageError(
                f"A score needs two or more images a side; there are {fake.count} and {real.count}."
            ).agreed()
        real_features, fake_features = self._reference(real), self._features(fake, "generated images")
        self._warn("real", real_features)
        self._warn("generated", fake_features)
        values = distances.pairwise(real_features, fake_features, self._map)
        if paired:
            measured = self._map(
                "pairs", fake.count, fake.block, lambda rows: self._of_pairs(fake.read(rows), real.read(rows))
            )
            values |= fidelity.means(np.concatenate([own for own, _ in measured]))
            values |= {"lpips": float(np.concatenate([own for _, own in measured]).mean())} if self._lpips else {}
        values = {"fd": distances.frechet(real_features, fake_features)} | values
        protocol = self._protocol_of(real) | {
            "generated": fake.origin | {"count": fake.count},
            "neighbour": distances.NEIGHBOUR,
        }
        return Score(self.extractor.name, values, protocol | ({"lpips": self._lpips.weights} if self._lpips else {}))

    def _of_pairs(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, list[float]]:
        return fidelity.measure(outputs, targets), list(map(self._lpips, outputs, targets)) if self._lpips else []

    def distance_to(self, fake: Images, real: Statistics) -> Score:
        """The other metrics need each real image's features."""
        if fake.count < 2:
            raise UsageError("A score needs two or more generated images.").agreed()
        self._warn("generated", features := self._features(fake, "generated images"))
        if features.shape[1] != len(real.mean):
            raise UsageError(f"The statistics are of {len(real.mean)} features, not {features.shape[1]}.").agreed()
        sides = {"real": {"statistics": real.digest}, "generated": fake.origin | {"count": fake.count}}
        values = {"fd": distances.frechet_from(real.mean, real.covariance, features)}
        return Score(self.extractor.name, values, self.extractor.protocol | sides)

    def warm_up(self, fake: Images, real: Images) -> None:
        """Do what only a first score has to: trace the networks, and find the real images' features."""
        self._reference(real)
        everywhere(self.cluster, lambda: self.extractor(fake.read(range(1))))

    def _protocol_of(self, real: Images) -> dict[str, Any]:
        return self.extractor.protocol | {"real": real.origin | {"count": real.count}}

    def _reference(self, real: Images) -> np.ndarray:
        path = cache_folder("features") / f"{key_of(json.dumps(self._protocol_of(real), sort_keys=True))}.npy"
        features = None
        with contextlib.suppress(OSError, ValueError, EOFError):
            features = np.load(path)
        if all(self.cluster.gather(features is not None)):
            assert features is not None
            return features
        features = self._features(real, "real images")
        with contextlib.suppress(Failure):  # only a cache
            save_array(path, features)
        return features

    def _features(self, images: Images, title: str) -> np.ndarray:
        features = np.concatenate(
            self._map(title, images.count, images.block, lambda rows: self.extractor(images.read(rows)))
        )
        if not np.isfinite(features).all():
            raise Failure(f"The {self.extractor.name} features of the {title} are not finite.").agreed()
        return features

    def _warn(self, side: str, features: np.ndarray) -> None:
        distinct = len(np.unique(features[:FEW].round(4), axis=0))
        if side not in self._warned and (len(features) < FEW or distinct < FEW / 2):
            self._warned.add(side)
            console.warn(
                f"The score rests on {len(features)} {side} images, with {distinct} different ones "
                f"among the first {FEW}. "
                "With so few it is biased and noisy: compare it only with scores of the same counts."
            )
