"""Files that Pillow alone would misread: more than 8 bits, several pages, or many bands."""

import functools
import struct
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from gan_dist.data.images import axes, decode
from gan_dist.data.images.decode import LeftOut, Unreadable
from gan_dist.data.images.values import ORIENTATION, Values
from gan_dist.errors import UsageError, require

Range = tuple[float, float]


class Page(NamedTuple):
    load: Callable[[], Values | Image.Image]
    is_deep: bool = True


def is_dicom(head: bytes) -> bool:
    return head[128:132] == b"DICM"


def pages_of(file: BinaryIO, name: str) -> list[Page]:
    """The pages of a file, or an empty list for an ordinary image. Loading a page reads `file`, so keep it open."""
    head = file.read(132)
    file.seek(0)
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _tiff_pages(file, name)
    if head.startswith(b"\x89PNG") and head[24:25] == b"\x10":
        return [Page(functools.partial(_png, file, struct.unpack(">2I", head[16:24])))]
    if head.startswith(b"\x93NUMPY"):
        return [Page(functools.partial(_npy, file))]
    return _dicom_pages(file) if is_dicom(head) else []


def load(page: Page) -> Values | Image.Image:
    try:
        loaded = page.load()
    except (LeftOut, Unreadable, MemoryError):
        raise
    except Exception as error:  # the formats' libraries can raise any exception
        raise Unreadable(f"it is damaged ({error})") from None
    if isinstance(loaded, Values) and not np.isfinite(loaded.colours).all():
        raise Unreadable("it holds NaN or infinity")
    return loaded


def ranges_of(pictures: Iterable[Values], label: str, beside_8_bits: bool) -> dict[str, Range]:
    """The values of black and white for each dtype in a data set, from all its images."""
    extremes: dict[str, np.ndarray] = {}
    for picture in pictures:
        values = picture.colours
        seen = [values.min(), values.max(), *extremes.get(values.dtype.name, ())]
        if picture.bits:
            seen.append(2**picture.bits - 1)
        extremes[values.dtype.name] = np.array([min(seen), max(seen)], values.dtype)
    return {kind: range_of(ends, label, beside_8_bits) for kind, ends in extremes.items()}


def range_of(ends: np.ndarray, label: str, beside_8_bits: bool) -> Range:
    """The values of black and white, given a data set's minimum and maximum."""
    if ends.dtype.name != "uint16" or ends[1] <= 1:
        return axes.choose_range(ends, (), label)
    white = next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if ends[1] < 2**bits)
    if beside_8_bits and white < 65535:
        raise UsageError(
            f"The 16-bit files of {label} reach only {ends[1]}: they are dark, or have fewer bits. "
            f"Say which, with --value-range 0,65535 or --value-range 0,{white}."
        )
    return 0, white


def _values(array: np.ndarray, has_alpha: bool, **more: Any) -> Values:
    """Split an array [height, width] or [height, width, bands] into colours and alpha."""
    array = np.atleast_3d(array)
    if array.dtype.kind not in "buif" or array.ndim != 3:
        raise LeftOut(f"it holds {array.dtype} {list(array.shape)}, which is no image")
    if array.shape[2] - has_alpha not in (1, 3):
        raise LeftOut(f"it has {array.shape[2]} bands, and only 1 or 3 can be shown: save those that you want")
    return Values(array[..., : array.shape[2] - has_alpha], array[..., -1] if has_alpha else None, **more)


def _check_size(*sides: int) -> None:
    if np.prod(sides, dtype=float) > decode.MAX_PIXELS:
        raise Unreadable(f"it has more than {decode.MAX_PIXELS:,} pixels")


def _tiff_pages(file: BinaryIO, name: str) -> list[Page]:
    import tifffile

    tifffile.logger().disabled = True
    photometric = tifffile.PHOTOMETRIC
    is_stack = name.lower().endswith((".tif", ".tiff"))  # a camera's raw file is a TIFF of previews
    try:
        stored = (tiff := tifffile.TiffFile(file)).pages
        kept = [page.aspage() for page in (stored if is_stack else stored[:1])]
        frames, is_cut = _frames(tiff) if is_stack else (1, False)
    except Exception:  # Pillow then reads the file, and reports what is wrong with it
        return []
    by_pillow = functools.cache(lambda: Image.open(file, formats=["TIFF"]))

    def shallow(page: Any) -> Image.Image:
        _check_size(page.imagelength, page.imagewidth)
        by_pillow().seek(page.index)
        return by_pillow().copy()

    def deep(page: Any, frame: int = 0) -> Values:
        _check_size(page.imagelength, page.imagewidth, max(1, page.samplesperpixel // 4))
        array = _frame(tiff, page, frame) if frame else page.asarray()
        return _values(
            np.moveaxis(array, 0, -1) if page.axes[0] == "S" else array,
            any(page.extrasamples[-1:]),
            inverted=page.photometric == photometric.MINISWHITE,
            bits=page.bitspersample if page.bitspersample in range(9, 16) else 0,
            profile=page.iccprofile,
            orientation=int(page.tags.valueof(ORIENTATION, 1)),
        )

    def is_deep(page: Any) -> bool:
        bands = page.samplesperpixel - any(page.extrasamples[-1:])
        most = {photometric.MINISBLACK: 1, photometric.MINISWHITE: 1, photometric.RGB: 4}.get(page.photometric)
        return most is not None and (page.dtype not in (np.uint8, np.bool_) or bands > most)

    def later(page: Any, frame: int) -> Image.Image:
        """A later frame of an 8-bit stack, in the mode and with the palette of the first frame."""
        image, array = shallow(page), _frame(tiff, page, frame)
        if page.photometric == photometric.MINISWHITE:
            array = 255 - array
        image.frombytes((np.moveaxis(array, 0, -1) if page.axes[0] == "S" else array).tobytes())
        return image

    def cut() -> Values:
        raise Unreadable("the file is cut short or damaged before this page, and any later ones are lost")

    kept = [page for page in kept if not (page.is_reduced or page.is_mask)]
    pages = [Page(functools.partial(deep if is_deep(page) else shallow, page), is_deep(page)) for page in kept]
    for page in kept[:1]:
        own = functools.partial(deep if is_deep(page) else later, page)
        pages += [Page(functools.partial(own, frame), is_deep(page)) for frame in range(1, frames)]
    if is_cut:
        pages.append(Page(cut, is_deep=False))
    return pages if len(pages) > 1 or any(page.is_deep for page in pages) else []


def _frames(tiff: Any) -> tuple[int, bool]:
    """How many frames share a TIFF's only IFD, as in ImageJ's large stacks, and whether the file is cut short."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    is_cut = tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize)
    first = tiff.pages.first
    if len(tiff.pages) > 1 or is_cut or not first.is_final:
        return 1, is_cut
    stated = (tiff.imagej_metadata or {}).get("images") or tiff.series[0].size // first.size
    whole = (tiff.filehandle.size - first.dataoffsets[0]) // first.nbytes
    return max(1, min(stated, whole)), whole < stated > 1


def _frame(tiff: Any, first: Any, frame: int) -> np.ndarray:
    tiff.filehandle.seek(first.dataoffsets[0] + frame * first.nbytes)
    return tiff.filehandle.read_array(tiff.byteorder + first.dtype.char, first.size).reshape(first.shape)


def _png(file: BinaryIO, size: tuple[int, ...]) -> Values:
    import imagecodecs

    _check_size(*size)
    file.seek(0)
    array = np.atleast_3d(imagecodecs.png_decode(file.read()))
    header = Image.open(file, formats=["PNG"])
    about = dict(profile=header.info.get("icc_profile"), orientation=header.getexif().get(ORIENTATION, 1))
    return _values(array, array.shape[2] in (2, 4), gamma=decode.gamma_of(header), **about)


def _npy(file: BinaryIO) -> Values:
    file.seek(0)
    array = np.load(file)
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = np.moveaxis(array, 0, -1)
    return _values(array, array.shape[2:] == (4,))


def _dicom_pages(file: BinaryIO) -> list[Page]:
    require("Reading DICOM files", "formats", "pydicom")
    import pydicom.pixels

    def frame(index: int) -> Values:
        if isinstance(header, Exception):
            raise header
        if "Rows" not in header:
            raise LeftOut("this DICOM file holds no image")
        _check_size(header.Rows, header.Columns)
        file.seek(0)
        array = pydicom.pixels.pixel_array(file, index=index)
        if header.PhotometricInterpretation == "PALETTE COLOR":
            return _values(pydicom.pixels.apply_color_lut(array, header), False)
        if (header.get("RescaleSlope", 1), header.get("RescaleIntercept", 0)) != (1, 0):
            array = pydicom.pixels.apply_modality_lut(array, header)
        inverted = header.PhotometricInterpretation == "MONOCHROME1"
        return _values(array, False, inverted=inverted, bits=header.BitsStored if array.dtype.kind == "u" else 0)

    header: Any
    try:
        header = pydicom.dcmread(file, stop_before_pixels=True)
        count = int(header.get("NumberOfFrames") or 1)
    except Exception as error:  # the error is raised when the page is loaded
        header, count = error, 1
    return [Page(functools.partial(frame, index)) for index in range(count)]
