"""Decode, crop and resize one image for training. Caching and streaming both use this, so their pixels agree."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import PIL

from gan_dist.data.dataset import UncroppedImages
from gan_dist.data.images import crop, decode
from gan_dist.data.images.coding import PLAIN
from gan_dist.data.sources.base import Source, spread
from gan_dist.settings.reading import ReadingSettings
from gan_dist.settings.schema import Resume, declarations

_PROBES = 16


class Cut(NamedTuple):
    """The size and the form that each image is brought to."""

    height: int
    width: int
    margin: int = 0
    """The part of the height and width that a model crops off. An image that lacks only this is not called upscaled."""
    alpha: bool = False
    slack: float = 9 / 8
    """See `crop.covering`."""


class Cutting(NamedTuple):
    pixels: np.ndarray
    """Levels [height, width, 1, 3 or 4]"""
    converted: bool
    upscaled: bool
    origin: int
    whole: np.ndarray | None
    """The larger image that --crop random or patch draws its crops from."""
    proportion: float
    """The aspect ratio of the stored image: its width over its height."""


def cut_out(
    source: Source, cut: Cut, index: int, with_whole: bool = True
) -> Cutting | decode.Unreadable | decode.LeftOut:
    rule, shape, background = source.settings.crop, cut[:2], source.background
    counts_pixels = rule in ("face", "patch") or rule.isdecimal()
    try:
        picture = source.read(index, None if counts_pixels else 2 * max(shape), cut.alpha)
        if picture.shape == shape and rule == "center":
            part, height = picture, cut.height
        else:
            part, height = crop.fit(picture, rule, shape, background, cut.alpha)
    except (decode.Unreadable, decode.LeftOut) as problem:
        return type(problem)(str(problem))  # without the traceback, which holds the image
    whole = None
    if with_whole and rule in ("random", "patch"):
        whole = (picture if rule == "patch" else crop.covering(picture, shape, background, cut.slack)).array
    is_upscaled, proportion = height < cut.height - cut.margin, picture.shape[1] / picture.shape[0]
    return Cutting(part.array, picture.converted, is_upscaled, picture.origin, whole, proportion)


def stacked(found: Sequence[Cutting], source: Source, cut: Cut) -> tuple[np.ndarray, UncroppedImages | None]:
    """The images as one array, with the most channels that any has, and what random crops are drawn from."""
    channels = max((one.pixels.shape[-1] for one in found), default=1)
    pixels = np.array([decode.with_channels(one.pixels, channels) for one in found], source.coding.level_type)
    if wholes := [decode.with_channels(one.whole, channels) for one in found if one.whole is not None]:
        rows = np.concatenate([whole.reshape(-1, channels) for whole in wholes])
        return pixels, UncroppedImages(rows, np.array([whole.shape[:2] for whole in wholes]))
    return pixels.reshape(-1, cut.height, cut.width, channels), None


def probes(source: Source, cut: Cut) -> list[Cutting]:
    """A few images spread evenly over the source, leaving out those that cannot be used."""
    source.expect(indices := spread(len(source), _PROBES))
    return [found for index in indices if isinstance(found := cut_out(source, cut, index, False), Cutting)]


def decoded_bytes(source: Source, cut: Cut) -> int:
    """Estimate how many bytes the source's images take once decoded. Only a few headers are read."""
    is_grey = source.seems_grey() and len(set(source.background)) == 1
    pixels = float(cut.height * cut.width)
    if source.settings.crop == "random":
        height, width = source.typical_shape()
        cover = max(cut.height / height, cut.width / width)
        pixels += height * width * max(cover, min(1, cover * cut.slack)) ** 2
    elif source.settings.crop == "patch":
        pixels += math.prod(source.typical_shape())
    channels = source.coding.kept_channels(4 if cut.alpha else 1 if is_grey else 3)
    return round(len(source) * pixels * channels * np.dtype(source.coding.level_type).itemsize)


def recipe(source: Source, cut: Cut, **changes: tuple[float, ...]) -> list[object]:
    """Everything that determines the decoded pixels, apart from the files themselves."""
    names = [name for name, declared in declarations(ReadingSettings).items() if declared.resume is Resume.FIXED]
    settings = dataclasses.replace(source.settings, **changes)  # type: ignore[arg-type]
    if source.coding != PLAIN:  # the coding already holds the value range
        settings = dataclasses.replace(settings, value_range=())
    return [PIL.__version__, cut, str(source.coding), *(getattr(settings, name) for name in names)]
