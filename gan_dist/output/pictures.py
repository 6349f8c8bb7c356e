"""Arrays as PNG files, grids and animations."""

import contextlib
import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from gan_dist.data.images.coding import Coding, Mask
from gan_dist.data.images.decode import to_8_bits, to_array, to_image, with_channels
from gan_dist.files import replacing

MOST_SAMPLE_PIXELS = 80 * 256**2
"""The limit for the images of a sample grid together: ten rows of eight, at 256 pixels."""
SHAREABLE = "shareable"
"""A sample grid's note: the fraction of its rows, from the top, that show nothing of the training images."""
_GAP, _GAP_GREY = 2, 127
_LEAST_CELL = 48
_PNG_HEADER = 33
_MOST_FRAMES, _WIDEST_FRAME = 60, 640


def grid(rows: Sequence[np.ndarray | Sequence[np.ndarray]], most_pixels: float = math.inf) -> np.ndarray:
    """Join rows of images into one 8-bit image. Small images are enlarged by a whole factor, to keep pixels sharp.

    Large ones are shrunk by a whole factor, until together they have at most `most_pixels`.
    """
    height, width, channels = np.max([image.shape for row in rows for image in row], axis=0)
    zoom = math.ceil(_LEAST_CELL / max(height, width))
    shrink = math.ceil(math.sqrt(len(rows) * max(map(len, rows)) * height * width / most_pixels)) or 1
    height, width = (max(1, side * zoom // shrink) for side in (height, width))
    resampling = Image.Resampling.BOX if shrink > 1 else Image.Resampling.NEAREST
    down, across = height + _GAP, width + _GAP
    sheet = np.full((len(rows) * down + _GAP, max(map(len, rows)) * across + _GAP, channels), _GAP_GREY, np.uint8)
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            cell = to_image(with_channels(to_8_bits(image), channels)).resize((width, height), resampling)
            sheet[y * down + _GAP : (y + 1) * down, x * across + _GAP : (x + 1) * across] = to_array(cell)
    return sheet


def square_grid(
    images: np.ndarray | Sequence[np.ndarray], most_pixels: float = math.inf, together: int = 1
) -> np.ndarray:
    """Each run of `together` images stays in one row."""
    columns = together * math.ceil(math.sqrt(len(images)) / together)
    return grid([images[start : start + columns] for start in range(0, len(images), columns)], most_pixels)


def save_png(path: Path, pixels: np.ndarray, palette: np.ndarray | None = None, **notes: str) -> None:
    """Save uint8 or uint16 pixels, with `notes` as text chunks."""
    if pixels.dtype == np.uint16:  # Pillow cannot write 16-bit colour
        save_tagged(path, pixels, {}, **notes)
        return
    with replacing(path) as scratch, scratch.open("wb") as file:
        image = to_image(pixels)
        if palette is not None:
            image.putpalette(palette.tobytes())
        image.save(file, "PNG", pnginfo=_text(notes))


def save_tagged(path: Path, pixels: np.ndarray, chunks: Mapping[bytes, bytes], **notes: str) -> None:
    """Save a PNG of 1 to 4 channels, with these chunks. Unlike Pillow, this makes no copy of a large image."""
    import imagecodecs

    # On enlarged photos this takes a ninth of the default's time, and gives a smaller file.
    options = dict(level=1, strategy=imagecodecs.PNG.STRATEGY.RLE, filter=imagecodecs.PNG.FILTER.PAETH)
    pixels = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    encoded = memoryview(imagecodecs.png_encode(pixels, **options))
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(encoded[:_PNG_HEADER])
        for kind, content in [*chunks.items(), *(chunk[:2] for chunk in _text(notes).chunks)]:
            PngImagePlugin.putchunk(file, kind, content)
        file.write(encoded[_PNG_HEADER:])


def _text(notes: Mapping[str, str]) -> PngImagePlugin.PngInfo:
    text = PngImagePlugin.PngInfo()
    for name, note in notes.items():
        text.add_text(name, note)
    return text


def native_suffix(coding: Coding) -> str:
    return ".png" if coding.to_native(np.zeros(1, coding.level_type)).dtype in (np.uint8, np.uint16) else ".tif"


def save_native(path: Path, levels: np.ndarray, coding: Coding, **notes: str) -> None:
    """Save in the training files' type and unit, or with their classes. `path` must have the `native_suffix`."""
    values = coding.to_native(levels)
    if path.suffix == ".png":
        save_png(path, values, coding.palette if isinstance(coding, Mask) else None, **notes)
        return
    import tifffile

    is_grey = values.shape[2] == 1
    with replacing(path) as scratch:
        tifffile.imwrite(
            scratch, values[..., 0] if is_grey else values, photometric=None if is_grey else "rgb", metadata=notes
        )


def notes_of(path: Path) -> dict[str, Any]:
    """The notes that an image file was saved with. Empty for a file that cannot be read."""
    import tifffile

    with contextlib.suppress(OSError, ValueError, struct.error, SyntaxError):
        if path.suffix == ".png":
            with PngImagePlugin.PngImageFile(path) as image:  # `Image.open` would refuse a very large one
                return {str(name): note for name, note in image.info.items()}
        with tifffile.TiffFile(path) as tiff:
            return (tiff.shaped_metadata or [{}])[0]
    return {}


def save_gif(path: Path, frames: Sequence[Image.Image], milliseconds: int | list[int], comment: str = "") -> None:
    with replacing(path) as scratch:
        frames[0].save(
            scratch,
            "GIF",
            save_all=True,
            append_images=frames[1:],
            disposal=2 if frames[0].mode == "RGBA" else 0,
            duration=milliseconds,
            loop=0,
            comment=comment,
        )


def thinned(paths: dict[int, Path], most: int = _MOST_FRAMES) -> dict[int, Image.Image]:
    """Up to `most` of a run's sample grids, evenly spaced from the first to the last, shrunk to fit a screen."""
    steps = list(paths)
    frames = {}
    for index in np.unique(np.linspace(0, len(steps) - 1, min(most, len(steps))).round().astype(int)):
        with contextlib.suppress(OSError), Image.open(paths[steps[index]]) as image:
            image.thumbnail((_WIDEST_FRAME, 2 * _WIDEST_FRAME))
            frames[steps[index]] = image.copy()
    return frames


def shareable_part(grid: Image.Image, without_note: float) -> Image.Image | None:
    height = math.floor(grid.height * float(grid.info.get(SHAREABLE, without_note)))
    return grid.crop((0, 0, grid.width, height)) if height else None


def save_progress(path: Path, samples: dict[int, Path]) -> None:
    if frames := list(thinned(samples).values()):
        save_gif(path, [frame.resize(frames[-1].size) for frame in frames], [200] * (len(frames) - 1) + [2000])
