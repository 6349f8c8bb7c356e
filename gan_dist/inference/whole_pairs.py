"""Score a model that restores images on whole pairs, as super-resolution papers do. All ranks share the work."""

import functools
from collections.abc import Sequence

import numpy as np

from gan_dist import console
from gan_dist.cache import key_of
from gan_dist.data.dataset import check_usable, listing
from gan_dist.data.identity import outline_of
from gan_dist.data.images.decode import LeftOut, Unreadable, with_channels
from gan_dist.data.loading.degraded import seeds_of
from gan_dist.data.loading.proportions import misfits
from gan_dist.data.sources.base import Source
from gan_dist.distributed.agreement import check_same
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.cluster.sharing import share_out
from gan_dist.errors import UsageError
from gan_dist.inference.tiles import Translator
from gan_dist.metrics import fidelity
from gan_dist.metrics.lpips import LEAST_SIDE, Lpips
from gan_dist.metrics.scorer import Score
from gan_dist.protocol.model import Model
from gan_dist.settings.restoration import DegradationSettings
from gan_dist.settings.schema import annotations


class WholePairs:
    def __init__(self, model: Model, sources: Sequence[Source], lpips: str) -> None:
        """`lpips` is its VGG16, or none."""
        self._sources, self._scale, self._channels = sources, model.settings.factor, model.data_spec.shape[2]
        self._stored = sources[bool(sources[0].degradation) :]
        for source in self._stored:
            check_usable(source)
        self.count, self.label = len(sources[1]), sources[1].label
        self._lpips = None if lpips == "none" else Lpips(lpips)
        self._vgg = self._lpips.weights if self._lpips else "none"
        self._translator = functools.cache(lambda model: Translator(model, "a2b"))
        self._left_out = [f"{name}: {why}" for source in self._stored for name, why in source.left_out()]
        self._fingerprint = key_of([outline_of(source, np.arange(self.count), None) for source in self._stored])[:16]
        for index in range(self.count):  # a mistake should not wait for the first score
            if not isinstance(self._pair(index), str):
                break

    def check_same(self, cluster: Cluster) -> None:
        check_same(cluster, self._fingerprint, "images to score", "Give every host the same files.")
        check_same(cluster, self._vgg, "networks for LPIPS", "Give every host the same file.")

    def score(self, model: Model, cluster: Cluster) -> Score:
        found = share_out(cluster, "pairs", self.count, 1, lambda rows: self._measure(model, rows.start))
        measured = [one for one in found if not isinstance(one, str)]
        left_out, self._left_out = self._left_out + [one for one in found if isinstance(one, str)], []
        if not measured:
            raise UsageError(f"None of the images in {self.label} can be scored:{listing(left_out)}").agreed()
        if left_out:
            console.warn(f"{len(left_out)} images are not scored:{listing(left_out)}")
        real = {"fingerprint": self._fingerprint, "channels": self._channels, "count": len(measured)}
        protocol = {"pairs": "whole", "real": real, "border": self._scale, "lpips": self._vgg}
        if degradation := self._sources[0].degradation:
            ranges = {name: getattr(model.settings, name) for name in annotations(DegradationSettings)}
            protocol["inputs"] = key_of(ranges)[:8] if getattr(degradation, "settings", None) else "bicubic"
        return Score("pairs", {name: float(np.mean([one[name] for one in measured])) for name in measured[0]}, protocol)

    def _measure(self, model: Model, index: int) -> dict[str, float] | str:
        if isinstance(pair := self._pair(index), str):
            return pair
        output, target = self._translator(model)(pair[0]), pair[1]
        values = fidelity.means(fidelity.measure(output[None], target[None]))
        values |= fidelity.of_luma(output, target, self._scale)
        return values | ({"lpips": self._lpips(output, target)} if self._lpips else {})

    def _pair(self, index: int) -> tuple[np.ndarray, np.ndarray] | str:
        """The input and its target, or why they are left out."""
        name, scale = self._sources[1].name(index), self._scale
        try:
            *given, target = (with_channels(source.read(index).array, self._channels) for source in self._stored)
        except (LeftOut, Unreadable) as problem:
            if isinstance(problem, Unreadable) and not self._sources[1].settings.skip_bad:
                raise UsageError(
                    f"{name} of {self.label} cannot be read: {problem}. --skip-bad leaves it out."
                ) from None
            return f"{name}: {problem}"
        shapes = np.array([[image.shape[:2]] for image in (*given, target)])
        if given and (odd := misfits(shapes, [(1, 1), (scale, scale)])):
            raise UsageError(f"{name} of {self.label} does not line up: {odd[0]}.")
        target = target[: len(target) // scale * scale, : target.shape[1] // scale * scale]
        if min(target.shape[:2]) < max(LEAST_SIDE, 3 * scale):
            return f"{name}: it is too small"
        degradation = self._sources[0].degradation
        return degradation(target[None], seeds_of(np.array([index])))[0] if degradation else given[0], target
