"""Which square of a picture is kept."""

import functools
import importlib.util
import threading
from typing import Any

import numpy as np
from PIL import Image

from gan_dist.data.decode import LeftOut
from gan_dist.errors import UsageError

FACE_MARGIN = 1.4
FACE_CONFIDENCE = 0.9
_DETECT_AT = 640
_detecting = threading.Lock()


def check_rule(rule: str) -> None:
    if rule not in ("center", "face") and not (rule.isdecimal() and int(rule) > 0):
        raise UsageError(f"--crop cannot be {rule!r}. Give center, face or a number of pixels.")
    if rule == "face" and not importlib.util.find_spec("mtcnn"):
        raise UsageError("--crop face needs the mtcnn extra: pip install mtcnn")


def square(image: Image.Image, rule: str, size: int) -> tuple[Image.Image, int]:
    """The picture cropped by the rule and brought to `size` with Lanczos, and the side of the crop."""
    centre, side = (image.width / 2, image.height / 2), min(image.size)
    if rule == "face":
        centre, side = _face(image)
    elif rule != "center":
        side = int(rule)
    side = max(1, min(side, *image.size))
    left, top = (
        min(max(0, int(middle - side / 2)), end - side) for middle, end in zip(centre, image.size, strict=True)
    )
    image = image.crop((left, top, left + side, top + side))
    return image.resize((size, size), Image.Resampling.LANCZOS), side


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
