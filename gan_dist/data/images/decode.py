"""Decode one file to the image that a viewer would show, or raise the reason why it cannot be used."""

import contextlib
import enum
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageColor, ImageOps

from gan_dist.data.images import jpeg, profiles, tones
from gan_dist.data.images.axes import choose_range, to_uint8
from gan_dist.errors import UsageError

MAX_PIXELS = 150_000_000
# Not every format that Pillow knows: some run other programs, and some take any bytes for an image.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "ICO", "QOI", "PSD", "HEIF")
_SUFFIXES = set(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm "  # noqa: SIM905
    ".avif .jp2 .j2k .ico .qoi .psd .heic .heif".split()
)
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
GREY_MODES = {"1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"}
HEAD = 1024
Colour = tuple[int, int, int]

warnings.filterwarnings("ignore", module=r"PIL\.")  # odd metadata, and a size warning that MAX_PIXELS replaces


class Hint(enum.IntEnum):
    """What the first bytes of a file show, so that it need not be opened again to find out."""

    UNKNOWN = 0
    FOREIGN = 1
    """Not an image."""
    PLAIN = 2
    """A JPEG, or a PNG of at most 8 bits."""
    GREY = 3
    """As `PLAIN`, and grey."""


class Unreadable(Exception):
    """A file that should be an image and is not."""


class LeftOut(Exception):
    """A valid file that cannot be used."""


@dataclass(frozen=True)
class Picture:
    content: Image.Image | np.ndarray
    """Upright levels: a mask's classes, or sRGB in 8 or 16 bits. It has alpha only if that is asked for and used."""
    converted: bool = False
    """Whether the file held anything but upright 8-bit grey or RGB, and so had to be converted."""
    origin: int = 0
    """A checksum of what was stored, which no decoder's version can change."""
    is_mask: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width."""
        return self.content.shape[:2] if isinstance(self.content, np.ndarray) else self.content.size[::-1]

    @property
    def is_8_bit(self) -> bool:
        """Whether Pillow has a mode for it."""
        return not self.is_mask and getattr(self.content, "dtype", np.uint8) == np.uint8

    @property
    def array(self) -> np.ndarray:
        """[height, width, channels]"""
        return self.content if isinstance(self.content, np.ndarray) else to_array(self.content)

    def holding(self, content: Image.Image | np.ndarray) -> "Picture":
        return Picture(content, self.converted, self.origin, self.is_mask)

    def crop(self, left: int, top: int, right: int, bottom: int) -> "Picture":
        if isinstance(self.content, np.ndarray):
            return self.holding(self.content[top:bottom, left:right])
        return self.holding(self.content.crop((left, top, right, bottom)))

    def half(self, side: int) -> "Picture":
        columns = half_of(self.shape[1], side)
        return self.crop(columns.start, 0, columns.stop, self.shape[0])

    @functools.cached_property
    def image(self) -> Image.Image:
        return to_image(self.content) if isinstance(self.content, np.ndarray) else self.content


def half_of(width: int, side: int) -> slice:
    """The columns of the left (0) or the right (1) one of two images that lie side by side."""
    half = max(1, width // 2)
    return slice(width - half, width) if side else slice(0, half)


def parse_colour(text: str) -> Colour:
    try:
        red, green, blue = ImageColor.getrgb(text)[:3]
    except ValueError:
        raise UsageError(f"--background cannot be {text!r}. Give a name such as black, or '#rrggbb'.") from None
    return red, green, blue


@functools.cache
def formats() -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError:
        pass
    else:
        pillow_heif.register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def named_like_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _SUFFIXES


def hint_of(head: bytes) -> Hint:
    """Classify a file from its first `HEAD` bytes."""
    if head.startswith(b"\xff\xd8\xff"):
        at = 2
        while at + 9 < len(head) and head[at] == 0xFF and head[at + 1] not in jpeg.FRAMES:
            at += 2 + int.from_bytes(head[at + 2 : at + 4])
        return Hint.GREY if at + 9 < len(head) and head[at] == 0xFF and head[at + 9] == 1 else Hint.PLAIN
    if head.startswith(b"\x89PNG") and len(head) > 25 and head[24] < 16:
        return Hint.GREY if head[25] in (0, 4) else Hint.PLAIN
    is_odd = head[128:132] == b"DICM" or head[4:8] == b"ftyp" or head.startswith(b"\x93NUMPY")
    return Hint.UNKNOWN if is_odd or _is_accepted(head[:16]) else Hint.FOREIGN


@functools.lru_cache(maxsize=4096)
def _is_accepted(head: bytes) -> bool:
    checks = (Image.OPEN[name][1] for name in formats())
    return any(check is None or check(head.ljust(16)) for check in checks)


def looks_like_image(file: BinaryIO) -> bool:
    head = file.read(16)
    return _is_heic(head) or head.startswith((b"\xff\xd8\xff", b"\x89PNG")) or header_of(file) is not None


def header_of(file: BinaryIO) -> tuple[int, int, bool] | None:
    """The width, the height, and whether it is grey."""
    try:
        image = Image.open(file, formats=formats())
        return image.width, image.height, image.mode in GREY_MODES
    except Exception:  # Pillow can raise any exception
        return None


def decode(file: BinaryIO, background: Colour, least_side: int | None = None, alpha: bool = False) -> Picture:
    with loaded(file, least_side) as image:
        return flatten(image, background, alpha)


@contextlib.contextmanager
def loaded(file: BinaryIO, least_side: int | None = None) -> Iterator[Image.Image]:
    """The first frame of a file. With `least_side`, a JPEG may be decoded smaller, with no side shorter than that."""
    head = file.read(16)
    if not head:
        raise Unreadable("the file is empty")
    try:
        image = Image.open(file, formats=formats())
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.format == "PNG":
            image.verify()  # decoding alone ignores the checksums of the pixels
            image = Image.open(file, formats=["PNG"])
        if least_side:
            image.draft(None, (least_side, least_side))
        _scale_transparent_colour(image)
        image.load()
        yield image
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        if _is_heic(head) and "HEIF" not in formats():
            raise LeftOut("HEIC needs the heic extra (pip install pillow-heif)") from None
        raise Unreadable("its header is damaged, or it is no known kind of image") from None
    except MemoryError:
        raise
    except (OSError, SyntaxError, ValueError) as error:
        raise Unreadable(str(error)) from None
    except Exception as error:  # Pillow can raise any exception
        raise Unreadable(f"it is damaged ({error!r})") from None


def flatten(image: Image.Image, background: Colour, keep_alpha: bool = False) -> Picture:
    """Apply what a viewer applies: orientation, depth, colour profile or gamma, and transparency."""
    plain = image.mode in ("L", "RGB") and not image.has_transparency_data
    profile = image.info.get("icc_profile")
    palette = np.array(image.getpalette() or []).reshape(-1, 3) if image.mode in ("P", "PA") else None
    grey = image.mode in GREY_MODES or (palette is not None and bool((palette == palette[:, :1]).all()))
    gamma = None if image.mode[0] in "IF" else gamma_of(image)
    curve, turned = tones.of_gamma(gamma) if gamma else None, upright(image)
    converted = not plain or turned is not image or curve is not None
    image = _from_deep_grey(turned, image.format) if turned.mode[0] in "IF" else turned
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if profile:
        image = profiles.image_to_srgb(
            image if image.mode == "CMYK" else image.convert("L" if grey else "RGB"), profile
        )
    elif curve:
        image = image.convert("L").point(curve) if grey else image.convert("RGB").point(3 * curve)
    if alpha is not None and alpha.getextrema()[0] != 255:
        if keep_alpha:
            image = image.convert("RGB")
            image.putalpha(alpha)
            return Picture(cleared(image, background), converted)
        image = Image.composite(image.convert("RGB"), Image.new("RGB", image.size, background), alpha)
        grey = grey and len(set(background)) == 1
    mode = "L" if grey else "RGB"
    return Picture(image if image.mode == mode else image.convert(mode), converted)


def gamma_of(image: Image.Image) -> float | None:
    return None if image.info.get("icc_profile") or "srgb" in image.info else image.info.get("gamma")


def cleared(image: Image.Image, background: Colour) -> Image.Image:
    """Give all fully transparent pixels the background colour, since no viewer shows what a file stores there."""
    if image.mode != "RGBA":
        return image
    shown = image.getchannel("A").point(lambda value: 255 * (value > 0))
    return Image.composite(image, Image.new("RGBA", image.size, (*background, 0)), shown)


def _is_heic(head: bytes) -> bool:
    return head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS


def upright(image: Image.Image) -> Image.Image:
    try:
        turned = image.getexif().get(0x0112, 1) in range(2, 9)
        return ImageOps.exif_transpose(image) if turned else image
    except Exception:  # a viewer shows the pixels whatever is wrong with the metadata
        return image


def _scale_transparent_colour(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, and leaves its one transparent colour at the file's depth."""
    colour = image.info.get("transparency")
    if image.format != "PNG" or colour is None:
        return
    stored_as = getattr(image, "tile", [[None]])[0][-1]
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in colour)
    elif stored_as in ("L;2", "L;4") and colour < (levels := 2 ** int(stored_as[-1])):
        image.info["transparency"] = colour * 255 // (levels - 1)


def _from_deep_grey(image: Image.Image, kind: str | None) -> Image.Image:
    """Convert grey of more than 8 bits to 8 bits. Pillow's own conversion would clip the values at 255."""
    values = np.asarray(image)
    black, white = 0.0, 65535.0
    if image.mode == "F" or (image.mode == "I" and kind == "TIFF"):  # 32 bits, with no agreed white
        try:
            black, white = choose_range(values, (), "this image")
        except UsageError:
            raise ValueError(f"its values run from {values.min()} to {values.max()}, so white is unknown") from None
    result = Image.fromarray(to_uint8(values, black, white))
    if "transparency" in image.info:
        result.putalpha(Image.fromarray((values != image.info["transparency"]).astype(np.uint8) * 255))
    return result


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """[..., 1, 3 or 4] to [..., channels], with Pillow's weights for grey. Alpha is composited over white."""
    if images.shape[-1] == channels:
        return images
    if channels == 4:
        return np.concatenate([with_channels(images, 3), np.full_like(images[..., :1], 255)], axis=-1)
    if images.shape[-1] == 4:
        ink = (255 - images[..., :3]).astype(np.uint16) * images[..., 3:]
        return with_channels((255 - (ink + 127) // 255).astype(np.uint8), channels)
    if channels == 3:
        return np.repeat(images, 3, axis=-1)
    return ((images @ np.array([19595, 38470, 7471], np.uint32) + 0x8000) >> 16).astype(images.dtype)[..., None]


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.dtype == np.uint8 else to_uint8(pixels, 0, 65535)


def to_array(image: Image.Image) -> np.ndarray:
    """uint8 [height, width, channels]."""
    return np.asarray(image).reshape(image.height, image.width, -1)


def to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
