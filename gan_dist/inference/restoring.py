"""Restore an image, and keep what the network knows nothing of: grey, alpha, 16 bits and the colour space."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from gan_dist.data.images.coding import Deep
from gan_dist.data.images.decode import to_8_bits, with_channels
from gan_dist.data.sources.files import FileSource


class Tagged(NamedTuple):
    pixels: np.ndarray
    """uint8 or uint16 [height, width, 1 to 4]. With 2 or 4 channels, the last is alpha."""
    chunks: dict[bytes, bytes]
    """The PNG chunks that say what colours the values are."""


def restored(translate: Callable[[np.ndarray], np.ndarray], channels: int, image: np.ndarray) -> np.ndarray:
    """`translate` is a network of `channels`, whose result has the type and the channels of its argument."""
    has_alpha = image.shape[2] % 2 == 0
    colours = _bled(image[..., :-1], image[..., -1]) if has_alpha else image
    made = [translate(part) for part in np.split(colours, colours.shape[2] if channels == 1 else 1, axis=2)]
    if has_alpha:  # a network would leave the opaque and the clear parts a little off
        alpha = Image.fromarray(image[..., -1]).resize(made[0].shape[1::-1], Image.Resampling.BICUBIC)
        made.append(np.asarray(alpha)[..., None])
    return np.dstack(made) if len(made) > 1 else made[0]


def _bled(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Give each clear pixel the colour of the nearest visible one, or what a file hides there would leave a fringe."""
    from scipy.ndimage import distance_transform_edt

    if alpha.all() or not alpha.any():
        return colours
    return colours[tuple(distance_transform_edt(alpha == 0, return_distances=False, return_indices=True))]


def restored_file(restore: Callable[[np.ndarray], np.ndarray], source: FileSource, index: int, deep: bool) -> Tagged:
    """An image is restored in its own colour space. `deep` keeps more than 8 bits."""
    values = source.values(index).in_colours()
    colours, alpha, space = values.colours, values.alpha, (values.profile or b"")[16:20]
    if space == b"CMYK":  # PNG has none
        return Tagged(restore(source.read(index, alpha=True).array), {})
    chunks = {b"gAMA": round(1e5 * values.gamma).to_bytes(4)} if values.gamma else {}
    if values.profile and space == (b"GRAY", b"RGB ")[colours.shape[2] == 3 or space == b"RGB "]:
        chunks = {b"iCCP": b"ICC profile\0\0" + zlib.compress(values.profile)}
        colours = with_channels(colours, 3) if space == b"RGB " else colours
    if colours.dtype == np.int32 and 0 <= colours.min() <= colours.max() < 2**16:  # how Pillow holds a 16-bit PGM
        colours = colours.astype(np.uint16)
    coding = None
    if colours.dtype != np.uint8:
        coding = Deep(colours.dtype.name, *source.range_of(colours.dtype.name))
        colours = coding.of_values(values._replace(colours=colours, alpha=None, profile=None), source.background)
    if alpha is not None and (cover := values.cover()).min() < 1:
        colours = np.dstack([colours, np.rint(cover * np.iinfo(colours.dtype).max).astype(colours.dtype)])
    made = restore(colours)
    if coding and deep and coding.dtype == "uint16" and (coding.black, coding.white) != (0, 65535):
        shown = slice(1 if made.shape[2] < 3 else 3)
        made[..., shown] = coding.to_native(made[..., shown])
    return Tagged(made if deep else to_8_bits(made), chunks)
