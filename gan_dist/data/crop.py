"""Which part of a picture is kept."""

import functools
import importlib.util
import threading
from typing import Any

import numpy as np
from PIL import Image

from gan_dist.data.decode import Colour, LeftOut, cleared
from gan_dist.errors import UsageError

FACE_MARGIN = 1.4
FACE_CONFIDENCE = 0.9
_DETECT_AT = 640
_LONGEST = 32
"""Random crops are drawn from at most so many times their length."""
_detecting = threading.Lock()


def check_rule(rule: str) -> None:
    if rule not in ("center", "random", "pad", "face") and not (rule.isdecimal() and int(rule) > 0):
        raise UsageError(f"--crop cannot be {rule!r}. Give center, random, pad, face or a number of pixels.")
    if rule == "face" and not importlib.util.find_spec("mtcnn"):
        raise UsageError("--crop face needs the mtcnn extra: pip install mtcnn")


def fit(
    image: Image.Image, rule: str, shape: tuple[int, int], background: Colour, alpha: bool
) -> tuple[Image.Image, int]:
    """The picture cut by the rule and brought to this height and width with Lanczos, and how high the cut was."""
    height, width = shape
    if rule == "pad":
        return _padded(image, shape, background, alpha)
    centre, scale = (image.width / 2, image.height / 2), min(image.width / width, image.height / height)
    if rule == "face":
        centre, side = _face(image)
        scale = min(scale, side / min(shape))
    elif rule.isdecimal():
        scale = min(scale, int(rule) / min(shape))
    box = [max(1, round(scale * side)) for side in (width, height)]
    left, top = (
        min(max(0, int(middle - side / 2)), end - side)
        for middle, side, end in zip(centre, box, image.size, strict=True)
    )
    return _resized(image.crop((left, top, left + box[0], top + box[1])), shape, background), box[1]


def covering(image: Image.Image, shape: tuple[int, int], background: Colour, slack: float) -> Image.Image:
    """What --crop random draws from: the picture at the least size that covers `shape`.

    It stays `slack` times larger if it has the pixels, so that a picture of that very shape moves too.
    """
    cover = max(shape[0] / image.height, shape[1] / image.width)
    scale = max(cover, min(1, cover * slack))
    height, width = (round(min(scale * own, _LONGEST * max(shape))) for own in (image.height, image.width))
    top, left = max(0, (image.height - height / scale) / 2), max(0, (image.width - width / scale) / 2)
    middle = image.crop((round(left), round(top), image.width - round(left), image.height - round(top)))
    return _resized(middle, (max(height, shape[0]), max(width, shape[1])), background)


def _resized(image: Image.Image, shape: tuple[int, int], background: Colour) -> Image.Image:
    return cleared(image.resize(shape[::-1], Image.Resampling.LANCZOS), background)


def _padded(image: Image.Image, shape: tuple[int, int], background: Colour, alpha: bool) -> tuple[Image.Image, int]:
    scale = min(shape[0] / image.height, shape[1] / image.width)
    inner = _resized(image, (max(1, round(image.height * scale)), max(1, round(image.width * scale))), background)
    canvas = Image.new("RGBA" if alpha else "RGB", shape[::-1], (*background, 0)[: 3 + alpha])
    canvas.paste(inner.convert(canvas.mode), ((shape[1] - inner.width) // 2, (shape[0] - inner.height) // 2))
    is_grey = image.mode == "L" and len(set(background)) == 1 and not alpha
    return canvas.convert("L") if is_grey else canvas, round(shape[0] / scale)


def _face(image: Image.Image) -> tuple[tuple[float, float], int]:
    small = image.convert("RGB")
    small.thumbnail((_DETECT_AT, _DETECT_AT))
    with _detecting:
        faces = _detector().detect_faces(np.asarray(small)) if min(small.size) >= 24 else []
    boxes = [face["box"] for face in faces if face["confidence"] >= FACE_CONFIDENCE]
    if not boxes:
        raise LeftOut("no face was found")
    x, y, width, height = np.array(max(boxes, key=lambda box: box[2] * box[3])) * image.width / small.width
    return (x + width / 2, y + height / 2), round(FACE_MARGIN * max(width, height))


@functools.cache
def _detector() -> Any:
    from gan_dist.runtime.quiet import import_tensorflow

    import_tensorflow()
    import mtcnn

    return mtcnn.MTCNN()
