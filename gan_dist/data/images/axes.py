"""What the axes and the values of an array of images mean."""

import math
from collections.abc import Iterable

import numpy as np

from gan_dist.errors import UsageError

_CHANNELS = (1, 3, 4)
_SLACK = 0.02
"""How far float values may lie outside their range, since resizing overshoots a little."""


def choose_layout(shape: tuple[int, ...], given: str | None, name: str) -> str:
    """The order of the axes, such as NHWC. NP means that each square grey image is flattened to one row of pixels."""
    if 0 in shape:
        raise UsageError(f"No images in {name}: its shape is {shape}.")
    if given:
        layout = given.upper()
        fits = sorted(layout) in (sorted("NHWC"), sorted("NHW")) and len(layout) == len(shape)
        if not fits or ("C" in layout and shape[layout.index("C")] not in _CHANNELS):
            raise UsageError(
                f"--layout {given} does not fit {name}, of shape {shape}. "
                "Give one letter an axis: N, H, W and, for an axis of 1, 3 or 4 channels, C."
            )
        return layout
    found = []
    if len(shape) == 4:
        found = [layout for layout in ("NHWC", "NCHW", "HWCN") if shape[layout.index("C")] in _CHANNELS]
        if len(found) > 1:  # prefer the layouts whose height and width are too large to be channels
            found = [layout for layout in found if min(shape[layout.index(a)] for a in "HW") > 4] or found
    elif len(shape) == 3 and shape[2] not in (3, 4):  # a last axis of 3 or 4 may mean a single colour image
        found = ["NHW", "HWN"] if shape[0] == shape[1] != shape[2] else ["NHW"]
    elif len(shape) == 2 and math.isqrt(shape[1]) ** 2 == shape[1]:
        found = ["NP"]
    if len(found) == 1:
        return found[0]
    if found:
        raise UsageError(f"The shape {shape} of {name} reads as {' or '.join(found)}. Say which with --layout.")
    raise UsageError(
        f"The shape {shape} of {name} is not that of a stack of images. "
        "Save it as [count, height, width, channels], or name its axes with --layout."
    )


def height_and_width(shape: tuple[int, ...], layout: str) -> tuple[int, int]:
    if layout == "NP":
        return math.isqrt(shape[1]), math.isqrt(shape[1])
    return shape[layout.index("H")], shape[layout.index("W")]


def as_nhwc(array: np.ndarray, layout: str) -> np.ndarray:
    if layout == "NP":
        return array.reshape(-1, *height_and_width(array.shape, layout), 1)
    if "C" not in layout:
        array, layout = array[..., None], layout + "C"
    return array.transpose([layout.index(axis) for axis in "NHWC"])


def choose_range(array: np.ndarray, given: tuple[float, ...], name: str) -> tuple[float, float]:
    """The values that stand for black and for white."""
    if array.dtype.kind not in "buif":
        raise UsageError(f"{name} holds {array.dtype}, not numbers. Save the images as uint8 or as floats.")
    low, high = float(array.min()), float(array.max())
    if not math.isfinite(high - low):
        raise UsageError(f"{name} holds NaN or infinity. Remove those images.")
    if given:
        return given_range(given)
    if array.dtype.kind == "b":
        return 0, 1
    if array.dtype.kind == "f":
        for black, white in ((0, 1), (-1, 1)):
            if black - _SLACK <= low and high <= white + _SLACK:
                return black, white
        if low >= 0 and 16 < high <= 255 + _SLACK:
            return 0, 255
    elif low >= 0 and high != 1:  # zeros and ones may be a mask, or may be very dark
        if high <= 255:
            return 0, 255
        if array.dtype.itemsize == 2 and array.dtype.kind == "u" and high >= 2**14:  # too large for 10, 12 or 14 bits
            return 0, 65535
    raise UsageError(
        f"The values of {name} run from {low:g} to {high:g}, which leaves black and white in doubt. "
        f"Give them, as in --value-range {low:g},{high:g}."
    )


def range_of_blocks(blocks: Iterable[np.ndarray], given: tuple[float, ...], name: str) -> tuple[float, float]:
    """`choose_range` for an array that comes in blocks. It stops reading once no later block can change the answer."""
    ends: list[np.ndarray] = []
    for block in blocks:
        if block.dtype.kind not in "buif":
            return choose_range(block, given, name)
        ends += [block.min(), block.max()]
        if block.dtype.kind == "b" or (block.dtype.kind != "f" and given) or (block.dtype == np.uint8 and ends[-1] > 1):
            break
    return choose_range(np.array(ends), given, name)


def given_range(given: tuple[float, ...]) -> tuple[float, float]:
    if len(given) != 2 or given[0] >= given[1]:
        raise UsageError("--value-range takes the values of black and of white, such as -1,1.")
    return given[0], given[1]


def to_uint8(values: np.ndarray, black: float, white: float) -> np.ndarray:
    if values.dtype == np.uint8 and (black, white) == (0, 255):
        return np.ascontiguousarray(values)
    return np.rint((values.astype(np.float64) - black) * (255 / (white - black))).clip(0, 255).astype(np.uint8)


def read_labels(labels: np.ndarray, count: int, name: str) -> np.ndarray:
    """One label for each image, from a vector, a column or a one-hot table."""
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.size != count:
        raise UsageError(f"{name} has {count} images and labels of shape {labels.shape}. Save one label an image.")
    return np.asarray(labels).reshape(count)
