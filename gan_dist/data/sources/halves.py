"""Pairs that lie side by side in one picture."""

import enum

import numpy as np
from PIL import Image

from gan_dist.data.images.values import Values


class Middle(enum.Enum):
    """What a picture looks like where its halves meet."""

    SEAM = enum.auto()
    CONTINUOUS = enum.auto()
    UNCLEAR = enum.auto()


def columns(width: int, side: int) -> slice:
    half = max(1, width // 2)
    return slice(width - half, width) if side else slice(0, half)


def of_image(image: Image.Image, side: int) -> Image.Image:
    part = columns(image.width, side)
    return image.crop((part.start, 0, part.stop, image.height))


def of_values(values: Values, side: int) -> Values:
    return values.columns(columns(values.colours.shape[1], side))


def middle_of(values: Values) -> Middle:
    pixels = values.in_colours().colours
    if (half := pixels.shape[1] // 2) < 2:
        return Middle.UNCLEAR
    before, left, right, after = (pixels[:, at].astype(np.float64) for at in (half - 2, half - 1, -half, 1 - half))
    across, within = np.abs(left - right).mean(), (np.abs(before - left).mean() + np.abs(right - after).mean()) / 2
    unrelated = np.abs(left - np.roll(right, len(right) // 2, axis=0)).mean()
    slack = (float(pixels.max()) - float(pixels.min())) / 50  # JPEG's blocks leave a faint seam too
    if across > 3 * within + slack:
        return Middle.SEAM
    return Middle.CONTINUOUS if across < unrelated / 2 and across <= 2 * within + slack else Middle.UNCLEAR
