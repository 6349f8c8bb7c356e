"""Convert from a file's ICC profile to sRGB. As in a viewer, a broken profile or one for other channels is ignored."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms


def image_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """For images of Pillow's modes L, RGB and CMYK."""
    if image.mode == "L":
        return image.point(np.rint(_grey_curve(profile)[::257] / 257).astype(int).tolist())
    transform = _transform(profile, image.mode)
    return transform.apply(image) if transform else image


def levels_to_srgb(levels: np.ndarray, profile: bytes) -> np.ndarray:
    """For uint16 [height, width, 1 or 3], which Pillow cannot convert."""
    if levels.shape[2] == 1:
        return _grey_curve(profile)[levels]
    converted = _converted(np.ascontiguousarray(levels), profile, "rgb")
    return levels if converted is None else converted


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # NOCACHE turns off the transform's cache of the last pixel, so that threads can share the transform.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None


@functools.lru_cache(maxsize=16)
def _grey_curve(profile: bytes) -> np.ndarray:
    every = np.arange(65536, dtype=np.uint16)
    # Without NOOPTIMIZE, the curve would be approximated by a table of 33 points.
    converted = _converted(every.reshape(256, 256), profile, "gray", int(ImageCms.Flags.NOOPTIMIZE))
    return every if converted is None else converted[..., 1].ravel()


def _converted(levels: np.ndarray, profile: bytes, space: str, flags: int = 0) -> np.ndarray | None:
    import imagecodecs

    try:
        srgb = imagecodecs.cms_profile("srgb")
        return imagecodecs.cms_transform(levels, profile, srgb, colorspace=space, outcolorspace="rgb", flags=flags)
    except imagecodecs.CmsError:
        return None
