"""How pixels are converted between a data set's files and the networks: as 8-bit images, with more bits, or as masks.

The form in between, which the cache holds, is called `levels`: uint8 or uint16 from black to white, or a class index.
"""

import colorsys
import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gan_dist.data.images.decode import Colour, Unreadable, with_channels
from gan_dist.data.images.values import Values
from gan_dist.errors import UsageError

MOST_CLASSES = 256
_DEEP_TYPES = ("uint16", "int16", "uint32", "int32", "float32")


def to_pixels(images: Any, dtype: type = np.uint8) -> np.ndarray:
    """Convert floats in [-1, 1] to integers that span the range of `dtype`."""
    half = np.iinfo(dtype).max / 2
    return np.rint((np.nan_to_num(np.asarray(images, np.float32)).clip(-1, 1) + 1) * half).astype(dtype)


def from_pixels(pixels: np.ndarray) -> np.ndarray:
    return pixels.astype(np.float32) / (np.iinfo(pixels.dtype).max / 2) - 1


@dataclass(frozen=True)
class Coding:
    """The coding of 8-bit images, and the base of the other codings. `str` gives the text that a run records."""

    level_type: ClassVar[type[np.unsignedinteger]] = np.uint8

    def __str__(self) -> str:
        return "uint8"

    def describe(self) -> str:
        return "8-bit images"

    def of_values(self, values: Values, background: Colour) -> np.ndarray:
        """Convert a file's stored values to levels. 8-bit images come through `Source.read` instead."""
        raise NotImplementedError

    def is_far_outside(self, values: Values) -> bool:
        return False

    def check_range(self, values: Values, what: str) -> None:
        if self.is_far_outside(values):
            raise UsageError(
                f"{what} has values from {values.colours.min():g} to {values.colours.max():g}, and the run has learnt "
                f"{self.describe()}. Give their black and white as --value-range, or the run's own to clip them."
            )

    def kept_channels(self, channels: int) -> int:
        """How many channels the levels have, for a network that takes `channels`."""
        return channels

    def to_floats(self, levels: np.ndarray, channels: int) -> np.ndarray:
        return from_pixels(with_channels(levels, channels))

    def of_floats(self, images: Any) -> np.ndarray:
        return to_pixels(images, self.level_type)

    def to_picture(self, levels: np.ndarray) -> np.ndarray:
        """The levels as an image to show and to score: uint8 or uint16."""
        return levels

    def to_native(self, levels: np.ndarray) -> np.ndarray:
        """The levels in the dtype and the unit of the training files."""
        return levels

    def about(self, channels: int) -> dict[str, Any]:
        """What a network's values stand for, for the model card of an export."""
        return {}


PLAIN = Coding()


@dataclass(frozen=True)
class Deep(Coding):
    dtype: str
    """The files' dtype. Empty if the user has given a range that applies to whatever dtype they hold."""
    black: float
    white: float

    level_type: ClassVar[type[np.unsignedinteger]] = np.uint16

    def __str__(self) -> str:
        return f"{self.dtype} {_number(self.black)} {_number(self.white)}"

    def describe(self) -> str:
        return f"{self.dtype or 'deep'} values from {self.black:g} to {self.white:g}, kept in 16 bits"

    def of_values(self, values: Values, background: Colour) -> np.ndarray:
        values = values.in_colours()
        if (dtype := values.colours.dtype) in (np.uint8, np.bool_):
            return values.laid_on(background, 0, 255 if dtype == np.uint8 else 1)
        if self.dtype and (dtype.kind == "f") != self.dtype.startswith("float"):
            raise Unreadable(
                f"it holds {dtype.name} values, and the run's are {self.dtype}. Convert it, or give --value-range"
            )
        return values.laid_on(background, self.black, self.white)

    def is_far_outside(self, values: Values) -> bool:
        """Whether more than a hundredth of them are, by more than half of the range."""
        middle, span, own = (self.black + self.white) / 2, self.white - self.black, values.colours
        return own.dtype.itemsize > 1 and bool(np.mean((own < middle - span) | (own > middle + span)) > 0.01)

    def to_native(self, levels: np.ndarray) -> np.ndarray:
        values = self.black + levels * ((self.white - self.black) / 65535)
        if self.dtype.startswith("float"):
            return values.astype(self.dtype)
        return np.rint(values).clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max).astype(self.dtype)

    def about(self, channels: int) -> dict[str, Any]:
        return {"stands_for": {"dtype": self.dtype, "range": [self.black, self.white]}}


@dataclass(frozen=True)
class Mask(Coding):
    """A segmentation mask. Its classes are numbers in grey files, colours in RGB files, and both in palette files."""

    numbers: tuple[int, ...]
    colours: tuple[int, ...]
    """As 0xRRGGBB."""

    def __len__(self) -> int:
        return max(len(self.numbers), len(self.colours))

    @property
    def names(self) -> list[str]:
        numbers, colours = self.numbers or [""] * len(self), [f"#{colour:06x}" for colour in self.colours]
        return [f"{number}{colour}" for number, colour in zip(numbers, colours or [""] * len(self), strict=True)]

    def __str__(self) -> str:
        return " ".join(["mask", *self.names])

    def describe(self) -> str:
        names = [str(number) for number in self.numbers] or self.names
        return f"masks of {len(self)} classes ({', '.join(names if len(self) <= 8 else [*names[:8], '...'])})"

    @property
    def channels(self) -> int:
        """Enough channels to tell the classes apart."""
        return 3 if len(self) > 2 else 1

    def of_values(self, values: Values, background: Colour) -> np.ndarray:
        numbers, colours, places = values.classes(background)
        # PNG optimisers reorder the palette, so matching by colour is preferred to matching by number.
        is_by_colour = len(set(self.colours)) == len(self) and set(colours) <= set(self.colours)
        is_by_colour = is_by_colour and (values.palette is not None or not set(numbers) <= set(self.numbers))
        found, known = (numbers, self.numbers)
        if is_by_colour or not (numbers and self.numbers):
            found, known = colours, self.colours
        if unknown := [value for value in found if value not in known]:
            name = f"#{unknown[0]:06x}" if found is colours else unknown[0]
            raise Unreadable(f"it holds the value {name}, which is not in the run's {self.describe()}")
        return np.array([known.index(value) for value in found], np.uint8)[places][..., None]

    def kept_channels(self, channels: int) -> int:
        return 1

    def table(self, channels: int) -> np.ndarray:
        """A network's input for each class: one-hot if it has a channel for each, or else a colour or a grey."""
        if channels == len(self):
            return 2 * np.eye(channels, dtype=np.float32) - 1
        if channels == 1:
            return np.linspace(-1, 1, len(self), dtype=np.float32)[:, None]
        return from_pixels(with_channels(self._shown, channels))

    def to_floats(self, levels: np.ndarray, channels: int) -> np.ndarray:
        return self.table(channels)[levels[..., 0]]

    def of_floats(self, images: Any) -> np.ndarray:
        """For each pixel, the class whose row of `table` is nearest."""
        table = self.table((images := np.asarray(images, np.float32)).shape[-1])
        return (images @ table.T - np.square(table).sum(axis=1) / 2).argmax(axis=-1, keepdims=True).astype(np.uint8)

    def to_picture(self, levels: np.ndarray) -> np.ndarray:
        return self._shown[levels[..., 0]]

    def to_native(self, levels: np.ndarray) -> np.ndarray:
        if not self.numbers:
            return self.to_picture(levels)
        return np.array(self.numbers, np.result_type(*map(np.min_scalar_type, self.numbers)))[levels]

    @property
    def palette(self) -> np.ndarray | None:
        """uint8 [256, 3], if the training files had one."""
        if not (self.numbers and self.colours):
            return None
        palette = np.zeros((256, 3), np.uint8)
        palette[list(self.numbers)] = _unpacked(self.colours)
        return palette

    def about(self, channels: int) -> dict[str, Any]:
        return {"stands_for": {"classes": dict(zip(self.names, self.table(channels).tolist(), strict=True))}}

    @functools.cached_property
    def _shown(self) -> np.ndarray:
        """A display colour for each class: the files' own if they all differ, or else colours spread over the hues."""
        if len(set(self.colours)) == len(self):
            return _unpacked(self.colours)
        made = [colorsys.hsv_to_rgb(n * 0.618034 % 1, 1 - 0.4 * (n // 8 % 2), 1 - 0.25 * (n % 3)) for n in range(255)]
        return np.rint(255 * np.array([(0, 0, 0), *made][: len(self)])).astype(np.uint8)


@functools.cache
def parse(text: str) -> Coding:
    kind, *words = text.split() or [""]
    try:
        if kind == "uint8" and not words:
            return PLAIN
        if kind in _DEEP_TYPES and len(words) == 2 and 0 < float(words[1]) - float(words[0]) < np.inf:
            return Deep(kind, float(words[0]), float(words[1]))
        parts = [word.partition("#") for word in words]
        mask = Mask(tuple(int(n) for n, _, _ in parts if n), tuple(int(c, 16) for _, _, c in parts if c))
        fits = all(0 <= colour < 2**24 for colour in mask.colours) and len(mask) <= MOST_CLASSES
        if kind == "mask" and words and fits and len(set(mask.names)) == len(words):
            return mask
    except ValueError:
        pass
    raise UsageError(f"--pixel-types cannot hold {text!r}. Give uint8, or such as 'uint16 0 4095' or 'mask 0 7 26'.")


def sides_of_domains(settings: Any, paired: bool, count: int) -> range:
    """For each of a model's domains, 0 if it is side A of the data, and 1 for side B."""
    return range(count)[:: -1 if paired and getattr(settings, "direction", None) == "b2a" else 1]


def codings_of(settings: Any, paired: bool, count: int) -> list[Coding]:
    """The coding that the settings record for each of a model's domains."""
    recorded = settings.pixel_types
    return [parse(recorded[at]) if at < len(recorded) else PLAIN for at in sides_of_domains(settings, paired, count)]


def _number(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def _unpacked(colours: tuple[int, ...]) -> np.ndarray:
    return (np.array(colours)[:, None] >> np.array([16, 8, 0]) & 255).astype(np.uint8)
