"""Smooth images, masks and depth maps, and a pix2pix that trains on them in a moment."""

import struct

import imagecodecs
import numpy as np
import tifffile
from helpers import job_for
from PIL import Image

PIX = dict(model="pix2pix", width=2, d_depth=1, precision="float32", eager=True, sample_every=0)
CLASSES = [0, 7, 26]


def photo(seed, width=32, height=32):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def mask(seed, width=32, height=32):
    return np.take(np.uint8(CLASSES), photo(seed, width, height).argmax(axis=-1))


def ramp(low, high, turns=0, dtype=np.uint16):
    """32x32, with 1,024 levels if the range has them."""
    values = np.linspace(low, high, 1024).reshape(32, 32)
    return np.rot90(values if np.dtype(dtype).kind == "f" else values.round(), turns).astype(dtype)


def save(folder, pattern, images, **options):
    for index, image in enumerate(images):
        path = folder / pattern.format(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".tif":
            tifffile.imwrite(path, image, **options)
        elif isinstance(image, np.ndarray) and image.dtype == np.uint16:
            path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(image)))
        else:
            (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return folder


def sides(**settings):
    """What training holds of each side."""
    return [d.take(np.arange(len(d)), d.channels) for d in job_for(**PIX | settings).datasets]


def linear_grey_profile():
    white = struct.pack(">3i", 63190, 65536, 54061)
    tags = {b"wtpt": b"XYZ " + bytes(4) + white, b"kTRC": b"curv" + bytes(4) + struct.pack(">IH2x", 1, 256)}
    places = (156, 176)
    table = b"".join(
        name + struct.pack(">2I", at, len(tag)) for (name, tag), at in zip(tags.items(), places, strict=True)
    )
    header = struct.pack(">I4xI12s12x4s28x", 192, 0x02100000, b"mntrGRAYXYZ ", b"acsp") + white
    return header.ljust(128, b"\0") + struct.pack(">I", 2) + table + b"".join(tags.values())
