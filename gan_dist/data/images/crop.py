"""Which part of an image is kept."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from gan_dist.data.images.decode import Colour, LeftOut, Picture, cleared, to_8_bits, to_image, with_channels
from gan_dist.errors import UsageError, require

ALIGNED = ("center", "random", "patch", "pad", "stretch")
"""The rules that cut both sides of a pair alike."""
FACE_MARGIN = 1.4
FACE_CONFIDENCE = 0.9
_DETECT_AT = 640
_LONGEST = 32
"""The region that random crops are drawn from is at most this many times as long as a crop's longer side."""
_detecting = threading.Lock()


def check_rule(rule: str) -> None:
    if rule not in (*ALIGNED, "face") and not (rule.isdecimal() and int(rule) > 0):
        raise UsageError(f"--crop cannot be {rule!r}. Give {', '.join(ALIGNED)}, face or a number of pixels.")
    if rule == "face":
        require("--crop face", "mtcnn", "mtcnn")


def fit(picture: Picture, rule: str, shape: tuple[int, int], background: Colour, alpha: bool) -> tuple[Picture, int]:
    """Crop the image by `rule` and resize it to `shape` with Lanczos. Also returns its height between the two steps."""
    if rule == "patch":
        return _middle_tile(picture, shape), shape[0]
    if rule == "pad":
        inner = resized(picture, scaled_shape(picture, rule, shape), background)
        return _padded(inner, shape, background, alpha), round(shape[0] / min(np.divide(shape, picture.shape)))
    part = picture.crop(*_box(picture, rule, shape))
    return resized(part, shape, background), part.shape[0]


def _middle_tile(picture: Picture, shape: tuple[int, int]) -> Picture:
    """The patch that stands for an image outside training. Unlike the centre, a tile lines up across any pair."""
    if picture.shape[0] < shape[0] or picture.shape[1] < shape[1]:
        raise LeftOut(f"it is smaller than the patch of {shape[1]}x{shape[0]}, which --image-size sets")
    top, left = ((own // side - 1) // 2 * side for own, side in zip(picture.shape, shape, strict=True))
    return picture.holding(picture.crop(left, top, left + shape[1], top + shape[0]).array.copy())


def scaled_shape(picture: Picture, rule: str, shape: tuple[int, int]) -> tuple[int, int]:
    """The height and width of the whole image, at the scale that `fit` gives it."""
    height, width = picture.shape
    if rule == "patch":
        return height, width
    if rule == "pad":
        down = across = min(shape[0] / height, shape[1] / width)
    else:
        left, top, right, bottom = _box(picture, rule, shape)
        down, across = shape[0] / (bottom - top), shape[1] / (right - left)
    return max(1, round(height * down)), max(1, round(width * across))


def _box(picture: Picture, rule: str, shape: tuple[int, int]) -> tuple[int, int, int, int]:
    height, width = picture.shape
    if rule == "stretch":
        return 0, 0, width, height
    centre, scale = (width / 2, height / 2), min(width / shape[1], height / shape[0])
    if rule == "face":
        centre, side = _face(picture.image if picture.is_8_bit else to_image(to_8_bits(picture.array)))
        scale = min(scale, side / min(shape))
    elif rule.isdecimal():
        scale = min(scale, int(rule) / min(shape))
    down, across = (max(1, round(scale * side)) for side in shape)
    left = min(max(0, int(centre[0] - across / 2)), width - across)
    top = min(max(0, int(centre[1] - down / 2)), height - down)
    return left, top, left + across, top + down


def covering(picture: Picture, shape: tuple[int, int], background: Colour, slack: float) -> Picture:
    """The image that --crop random draws its crops from, resized to the smallest size that covers `shape`.

    It stays up to `slack` times larger if it has the pixels, so that crops vary even if the aspect ratios are equal.
    """
    height, width = picture.shape
    cover = max(shape[0] / height, shape[1] / width)
    scale = max(cover, min(1, cover * slack))
    down, across = (round(min(scale * own, _LONGEST * max(shape))) for own in (height, width))
    top, left = round(max(0, (height - down / scale) / 2)), round(max(0, (width - across / scale) / 2))
    middle = picture.crop(left, top, width - left, height - top)
    return resized(middle, (max(down, shape[0]), max(across, shape[1])), background)


def resized(picture: Picture, shape: tuple[int, int], background: Colour) -> Picture:
    method = Image.Resampling.NEAREST if picture.is_mask else Image.Resampling.LANCZOS
    if picture.is_8_bit:
        return picture.holding(cleared(picture.image.resize(shape[::-1], method), background))
    planes = map(Image.fromarray, picture.array.astype(np.float32).transpose(2, 0, 1))
    stacked = np.stack([np.asarray(plane.resize(shape[::-1], method)) for plane in planes], axis=-1)
    return picture.holding(np.rint(stacked).clip(0, 65535).astype(picture.array.dtype))


def _padded(inner: Picture, shape: tuple[int, int], background: Colour, alpha: bool) -> Picture:
    """A mask is padded with its first class."""
    levels, (height, width) = inner.array, inner.shape
    fill = [value * (1 if inner.is_8_bit else 257) for value in background]
    if inner.is_mask:
        fill = [0]
    elif alpha and inner.is_8_bit:
        fill, levels = [*fill, 0], with_channels(levels, 4)
    elif len(set(fill)) == 1:
        fill = fill[:1]
    canvas = np.full((*shape, max(len(fill), levels.shape[2])), fill, levels.dtype)
    top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
    canvas[top : top + height, left : left + width] = levels
    return inner.holding(canvas)


def _face(image: Image.Image) -> tuple[tuple[float, float], int]:
    small = image.convert("RGB")
    small.thumbnail((_DETECT_AT, _DETECT_AT))
    with _detecting:
        faces = _detector()(np.asarray(small)) if min(small.size) >= 24 else []
    boxes = [face["box"] for face in faces if face["confidence"] >= FACE_CONFIDENCE]
    if not boxes:
        raise LeftOut("no face was found")
    x, y, width, height = np.array(max(boxes, key=lambda box: box[2] * box[3])) * image.width / small.width
    return (x + width / 2, y + height / 2), round(FACE_MARGIN * max(width, height))


@functools.cache
def _detector() -> Callable[[np.ndarray], list[dict[str, Any]]]:
    from gan_dist.runtime.quiet import import_tensorflow

    import_tensorflow()
    import mtcnn

    from gan_dist.runtime import hardware

    detector = mtcnn.MTCNN()
    # On AVX2, oneDNN convolves one image hundreds of times more slowly than two.
    return lambda pixels: detector.detect_faces([pixels, pixels] if hardware.has_only_avx2() else [pixels])[0]
