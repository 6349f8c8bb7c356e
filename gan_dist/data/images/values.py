"""An image as it is stored, before anything decides what its numbers mean."""

import zlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from gan_dist.data.images import axes, decode, profiles

ORIENTATION = 0x0112


class Values(NamedTuple):
    colours: np.ndarray
    """[height, width, 1 or 3]"""
    alpha: np.ndarray | None = None
    inverted: bool = False
    bits: int = 0
    """The bit depth, if the file says that it uses only this many bits. Otherwise 0."""
    profile: bytes | None = None
    orientation: int = 1
    palette: np.ndarray | None = None
    """uint8 [256, 3], if `colours` holds indices into a palette."""
    gamma: float | None = None
    """That of a PNG which names no other colour space."""

    @classmethod
    def of_array(cls, array: np.ndarray) -> "Values":
        """From an array [height, width, 1, 3 or 4]."""
        return cls(array[..., :3], array[..., 3] if array.shape[2] == 4 else None)

    @classmethod
    def of_image(cls, image: Image.Image) -> "Values":
        image, profile = decode.upright(image), image.info.get("icc_profile")
        alpha = np.asarray(image.convert("RGBA"))[..., 3] if image.has_transparency_data else None
        gamma = decode.gamma_of(image)
        if image.mode == "P":
            palette, entries = np.zeros((256, 3), np.uint8), image.getpalette() or []
            palette.flat[: len(entries)] = entries
            values = cls(decode.to_array(image), alpha, profile=profile, palette=palette, gamma=gamma)
            return values.in_colours() if (palette == palette[:, :1]).all() else values
        if image.mode[0] not in "IF":
            image = image.convert("L" if image.mode in decode.GREY_MODES else "RGB")
        return cls(decode.to_array(image), alpha, profile=profile, gamma=gamma)

    def upright(self) -> "Values":
        def turned(array: np.ndarray) -> np.ndarray:
            """Undo `orientation`, which is one of the eight of EXIF."""
            array = array.swapaxes(0, 1) if self.orientation > 4 else array
            down, across = ((1, 1), (1, -1), (-1, -1), (-1, 1))[(self.orientation - 1) % 4]
            return array[::down, ::across]

        if self.orientation not in range(2, 9):
            return self
        alpha = None if self.alpha is None else turned(self.alpha)
        return self._replace(colours=turned(self.colours), alpha=alpha, orientation=1)

    def half(self, side: int) -> "Values":
        part = decode.half_of(self.colours.shape[1], side)
        return self._replace(colours=self.colours[:, part], alpha=None if self.alpha is None else self.alpha[:, part])

    def in_colours(self) -> "Values":
        if self.palette is None:
            return self
        is_grey = (self.palette == self.palette[:, :1]).all()
        return self._replace(colours=self.palette[self.colours[..., 0], : 1 if is_grey else 3], palette=None)

    def shown(self, black: float, white: float, background: decode.Colour, alpha: bool) -> decode.Picture:
        """Convert to an 8-bit image."""
        profile = self.profile
        if profile and self.colours.shape[2] == 1:  # dark linear values need all 16 bits, so it is applied here
            profile = None
            pixels = decode.to_8_bits(self._levels(black, white))
        else:
            pixels = axes.to_uint8(self.colours, *((white, black) if self.inverted else (black, white)))
        image = decode.to_image(pixels)
        if self.alpha is not None:
            image.putalpha(Image.fromarray(axes.to_uint8(self.alpha, 0, _opaque(self.alpha))))
        image.info["icc_profile"], image.getexif()[ORIENTATION] = profile, self.orientation
        flat = decode.flatten(image, background, alpha)
        return decode.Picture(flat.image, True, zlib.crc32(self.colours.tobytes()))

    def laid_on(self, background: decode.Colour, black: float, white: float) -> np.ndarray:
        """Levels in sRGB, composited over the background: uint16 [height, width, 1 or 3]."""
        levels = self._levels(black, white)
        if self.alpha is None:
            return levels
        cover = self.cover()[..., None]
        return np.rint(cover * levels + (1 - cover) * 257 * _fewest(background).astype(float)).astype(np.uint16)

    def cover(self) -> np.ndarray:
        """The alpha, from 0 to 1."""
        assert self.alpha is not None
        return (self.alpha / _opaque(self.alpha)).clip(0, 1)

    def classes(self, background: decode.Colour) -> tuple[list[int], list[int], np.ndarray]:
        """For a mask: the number and the colour of each class that occurs, and each pixel's index into those lists.

        An RGB file has no numbers, unless it is grey. A colour is 0xRRGGBB, or -1 for a number that is no grey.
        """
        pixels = self.colours
        if pixels.dtype.kind == "f" and (pixels != np.rint(pixels)).any():
            raise decode.Unreadable("a mask holds whole numbers, and this one has fractions")
        if self.alpha is not None and self.palette is None:
            pixels = np.where(self.alpha[..., None] > 0, pixels, _fewest(background))
        if (pixels != pixels[..., :1]).any():
            colours, places = _distinct(pixels.astype(np.int64) @ [2**16, 2**8, 1])
            if pixels.max() > 255 or pixels.min() < 0:
                raise decode.Unreadable("a mask in colour has 8 bits, and this one has more")
            return [], colours, places
        numbers, places = _distinct(pixels[..., 0].astype(np.int64))
        if self.palette is None:
            return numbers, [n * 0x010101 if 0 <= n < 256 else -1 for n in numbers], places
        return numbers, (self.palette[numbers].astype(np.int64) @ [2**16, 2**8, 1]).tolist(), places

    def _levels(self, black: float, white: float) -> np.ndarray:
        unit = ((self.colours.astype(np.float64) - black) / (white - black)).clip(0, 1)
        levels = np.rint(65535 * (1 - unit if self.inverted else unit)).astype(np.uint16)
        return profiles.levels_to_srgb(levels, self.profile) if self.profile else levels


def _opaque(alpha: np.ndarray) -> int:
    return np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1


def _fewest(colour: decode.Colour) -> np.ndarray:
    """The colour with one channel if it is a grey, or else with three."""
    return np.array(colour[: 1 if len(set(colour)) == 1 else 3], np.uint8)


def _distinct(keys: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The distinct keys and each pixel's index among them. For speed, only the first pixel of each run is sorted."""
    found = np.unique(np.concatenate([keys[:, 0], keys[:, 1:][keys[:, 1:] != keys[:, :-1]]]))
    return found.tolist(), np.searchsorted(found, keys)
