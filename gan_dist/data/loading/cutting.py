"""Decode, crop and resize one image for training. Caching and streaming both use this, so their pixels agree."""

import dataclasses
import zlib
from typing import NamedTuple

import numpy as np
import PIL
from PIL import Image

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
    """The larger image that --crop random draws its crops from."""
    proportion: float
    """The aspect ratio of the stored image: its width over its height."""


def cut_out(source: Source, cut: Cut, index: int) -> Cutting | decode.Unreadable | decode.LeftOut:
    rule, shape = source.settings.crop, cut[:2]
    try:
        if source.coding != PLAIN:
            values = source.values(index)
            levels = crop.Levels(source.coding.of_values(values, source.background))
            return _cut(levels, source, cut, False, zlib.crc32(values.colours.tobytes()))
        picture = source.read(index, None if rule == "face" or rule.isdecimal() else 2 * max(shape), cut.alpha)
        if isinstance(pixels := picture.content, np.ndarray) and pixels.shape[:2] == shape and rule == "center":
            return Cutting(pixels, picture.converted, False, picture.origin, None, cut.width / cut.height)
        return _cut(picture.image, source, cut, picture.converted, picture.origin)
    except (decode.Unreadable, decode.LeftOut) as problem:
        return type(problem)(str(problem))  # without the traceback, which holds the picture


def _cut(image: crop.Raster, source: Source, cut: Cut, converted: bool, origin: int) -> Cutting:
    rule, shape, background = source.settings.crop, cut[:2], source.background
    part, height = crop.fit(image, rule, shape, background, cut.alpha)
    whole = as_array(crop.covering(image, shape, background, cut.slack)) if rule == "random" else None
    return Cutting(
        as_array(part), converted, height < cut.height - cut.margin, origin, whole, image.width / image.height
    )


def as_array(image: Image.Image | crop.Levels) -> np.ndarray:
    return image.array if isinstance(image, crop.Levels) else decode.to_array(image)


def probes(source: Source, cut: Cut) -> list[Cutting]:
    """A few images spread evenly over the source, leaving out those that cannot be used."""
    source.expect(indices := spread(len(source), _PROBES))
    return [found for index in indices if isinstance(found := cut_out(source, cut, index), Cutting)]


def decoded_bytes(source: Source, cut: Cut) -> int:
    """Estimate how many bytes the source's images take once decoded. Only a few headers are read."""
    is_grey = source.seems_grey() and len(set(source.background)) == 1
    pixels = float(cut.height * cut.width)
    if source.settings.crop == "random":
        height, width = source.typical_shape()
        cover = max(cut.height / height, cut.width / width)
        pixels += height * width * max(cover, min(1, cover * cut.slack)) ** 2
    channels = source.coding.kept_channels(4 if cut.alpha else 1 if is_grey else 3)
    return round(len(source) * pixels * channels * np.dtype(source.coding.level_type).itemsize)


def recipe(source: Source, cut: Cut, **changes: tuple[float, ...]) -> list[object]:
    """Everything that determines the decoded pixels, apart from the files themselves."""
    names = [name for name, declared in declarations(ReadingSettings).items() if declared.resume is Resume.FIXED]
    settings = dataclasses.replace(source.settings, **changes)  # type: ignore[arg-type]
    if source.coding != PLAIN:  # the coding already holds the value range
        settings = dataclasses.replace(settings, value_range=())
    return [PIL.__version__, cut, str(source.coding), *(getattr(settings, name) for name in names)]
