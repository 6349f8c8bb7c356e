"""Which part of a picture is kept."""

import functools
import importlib.util
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from gan_dist.data.images.decode import Colour, LeftOut, cleared, to_8_bits, to_image
from gan_dist.errors import UsageError

FACE_MARGIN = 1.4
FACE_CONFIDENCE = 0.9
_DETECT_AT = 640
_LONGEST = 32
"""The region that random crops are drawn from is at most this many times as long as a crop's longer side."""
_detecting = threading.Lock()


class Levels(NamedTuple):
    """Pixels that Pillow has no mode for, with the part of its `Image` interface that cropping and resizing need."""

    array: np.ndarray
    """[height, width, channels]: uint16, or the uint8 classes of a mask."""

    @property
    def height(self) -> int:
        return self.array.shape[0]

    @property
    def width(self) -> int:
        return self.array.shape[1]

    @property
    def is_mask(self) -> bool:
        return self.array.dtype == np.uint8

    def crop(self, box: tuple[int, int, int, int]) -> "Levels":
        return Levels(self.array[box[1] : box[3], box[0] : box[2]])

    def resized(self, shape: tuple[int, int]) -> "Levels":
        method = Image.Resampling.NEAREST if self.is_mask else Image.Resampling.LANCZOS
        planes = map(Image.fromarray, self.array.astype(np.float32).transpose(2, 0, 1))
        stacked = np.stack([np.asarray(plane.resize(shape[::-1], method)) for plane in planes], axis=-1)
        return Levels(np.rint(stacked).clip(0, 65535).astype(self.array.dtype))

    def padded(self, shape: tuple[int, int], background: Colour) -> "Levels":
        """A mask is padded with its first class."""
        fill = [0] if self.is_mask else [257 * value for value in background[: 1 if len(set(background)) == 1 else 3]]
        canvas = np.full((*shape, max(len(fill), self.array.shape[2])), fill, self.array.dtype)
        top, left = (shape[0] - self.height) // 2, (shape[1] - self.width) // 2
        canvas[top : top + self.height, left : left + self.width] = self.array
        return Levels(canvas)


Raster = TypeVar("Raster", Image.Image, Levels)


def check_rule(rule: str) -> None:
    if rule not in ("center", "random", "pad", "stretch", "face") and not (rule.isdecimal() and int(rule) > 0):
        raise UsageError(f"--crop cannot be {rule!r}. Give center, random, pad, stretch, face or a number of pixels.")
    if rule == "face" and not importlib.util.find_spec("mtcnn"):
        raise UsageError("--crop face needs the mtcnn extra: pip install mtcnn")


def fit(image: Raster, rule: str, shape: tuple[int, int], background: Colour, alpha: bool) -> tuple[Raster, int]:
    """Crop the image by `rule` and resize it to `shape` with Lanczos. Also returns its height between the two steps."""
    if rule == "pad":
        return _padded(image, shape, background, alpha)
    part = image.crop(_box(image, rule, shape))
    return resized(part, shape, background), part.height


def scaled_shape(image: Raster, rule: str, shape: tuple[int, int]) -> tuple[int, int]:
    """The height and width of the whole picture, at the scale that `fit` gives it."""
    if rule == "pad":
        down = across = min(shape[0] / image.height, shape[1] / image.width)
    else:
        left, top, right, bottom = _box(image, rule, shape)
        down, across = shape[0] / (bottom - top), shape[1] / (right - left)
    return max(1, round(image.height * down)), max(1, round(image.width * across))


def _box(image: Raster, rule: str, shape: tuple[int, int]) -> tuple[int, int, int, int]:
    if rule == "stretch":
        return 0, 0, image.width, image.height
    height, width = shape
    centre, scale = (image.width / 2, image.height / 2), min(image.width / width, image.height / height)
    if rule == "face":
        centre, side = _face(to_image(to_8_bits(image.array)) if isinstance(image, Levels) else image)
        scale = min(scale, side / min(shape))
    elif rule.isdecimal():
        scale = min(scale, int(rule) / min(shape))
    box = [max(1, round(scale * side)) for side in (width, height)]
    left, top = (
        min(max(0, int(middle - side / 2)), end - side)
        for middle, side, end in zip(centre, box, (image.width, image.height), strict=True)
    )
    return left, top, left + box[0], top + box[1]


def covering(image: Raster, shape: tuple[int, int], background: Colour, slack: float) -> Raster:
    """The image that --crop random draws its crops from, resized to the smallest size that covers `shape`.

    It stays up to `slack` times larger if it has the pixels, so that crops vary even if the aspect ratios are equal.
    """
    cover = max(shape[0] / image.height, shape[1] / image.width)
    scale = max(cover, min(1, cover * slack))
    height, width = (round(min(scale * own, _LONGEST * max(shape))) for own in (image.height, image.width))
    top, left = max(0, (image.height - height / scale) / 2), max(0, (image.width - width / scale) / 2)
    middle = image.crop((round(left), round(top), image.width - round(left), image.height - round(top)))
    return resized(middle, (max(height, shape[0]), max(width, shape[1])), background)


def resized(image: Raster, shape: tuple[int, int], background: Colour) -> Raster:
    if isinstance(image, Levels):
        return image.resized(shape)
    return cleared(image.resize(shape[::-1], Image.Resampling.LANCZOS), background)


def _padded(image: Raster, shape: tuple[int, int], background: Colour, alpha: bool) -> tuple[Raster, int]:
    scale = min(shape[0] / image.height, shape[1] / image.width)
    inner = resized(image, scaled_shape(image, "pad", shape), background)
    if isinstance(inner, Levels):
        return inner.padded(shape, background), round(shape[0] / scale)
    canvas = Image.new("RGBA" if alpha else "RGB", shape[::-1], (*background, 0)[: 3 + alpha])
    canvas.paste(inner.convert(canvas.mode), ((shape[1] - inner.width) // 2, (shape[0] - inner.height) // 2))
    is_grey = inner.mode == "L" and len(set(background)) == 1 and not alpha
    return canvas.convert("L") if is_grey else canvas, round(shape[0] / scale)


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
