"""Find out whether a set holds 8-bit images, values of more bits, or masks of classes."""

import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np

from gan_dist import console
from gan_dist.data.guesses import probing
from gan_dist.data.images import axes, high_bit_depth
from gan_dist.data.images.coding import MOST_CLASSES, PLAIN, Coding, Deep, Mask, parse
from gan_dist.data.images.decode import Unreadable
from gan_dist.data.images.values import Values
from gan_dist.data.sources.base import Source
from gan_dist.errors import UsageError

_FEW_VALUES = 64
_FLAT, _PERHAPS_FLAT = 0.7, 0.4
"""Shares of pixels that equal their neighbour, above which images of few values count as masks, or get a warning."""
_VOID = 255


class CodingOptions(NamedTuple):
    mask: bool | None = None
    """Whether the images are masks. None decides from their content."""
    flag: str = "--masks all"
    """The flag that declares this data set to be masks, for messages."""
    earlier: Coding = PLAIN
    """The coding of the run whose weights this run starts from."""
    deep: bool = True
    is_paired: bool = False
    """Flat areas of a few colours are then a map of labels, and no drawing."""
    any_range: bool = False
    """Whether the minimum and maximum may serve as black and white, since outputs are converted back to that unit."""


def find_coding(source: Source, options: CodingOptions) -> Coding:
    """Detect the source's coding. Warns if data that may be masks is treated as ordinary images."""
    warnings = list[str]()
    key = (options, source.settings.value_range)
    found = probing.remembered(
        source, key, lambda: {"coding": str(_find(source, options, warnings)), "warnings": warnings}
    )
    for warning in found["warnings"]:
        console.warn(warning)
    return parse(found["coding"])


def is_clipped(source: Source, coding: Coding) -> bool:
    """Whether the range is a window, which leaves out much of the data's own values."""
    return isinstance(coding, Deep) and any(probing.each(source, probing.sample(source), coding.is_far_outside))


def _find(source: Source, options: CodingOptions, warnings: list[str]) -> Coding:
    lossy = probing.jpegs(source, indices := probing.sample(source))
    if options.mask and lossy:
        raise UsageError(f"{lossy[0]} of {source.label} is a JPEG, which blurs a mask's classes. Save masks as PNG.")
    if 2 * len(lossy) >= len(indices) or not (probes := list(probing.each(source, indices, lambda values: values))):
        return PLAIN
    if options.mask or (options.mask is None and _are_masks(source, probes, options, warnings)):
        is_guess = not (options.mask or isinstance(options.earlier, Mask))
        with contextlib.suppress(UsageError) if is_guess else contextlib.nullcontext():
            return _mask(source, options)
    return _deep(source, probes, options.any_range) if options.deep else PLAIN


def _are_masks(source: Source, probes: list[Values], options: CodingOptions, warnings: list[str]) -> bool:
    repeats = ((one.colours[:, 1:] == one.colours[:, :-1]).all(axis=-1) for one in probes)
    if (flat := np.mean([own.mean() if own.size else 1 for own in repeats])) < _PERHAPS_FLAT:
        return False
    try:
        found = [one.classes(source.background) for one in probes]
    except Unreadable:
        return False
    keys = [numbers or colours for numbers, colours, _ in found]
    if len(values := set().union(*keys)) > _FEW_VALUES or max(map(len, keys)) < 2:
        return False
    are_grey = all(numbers and one.palette is None for (numbers, _, _), one in zip(found, probes, strict=True))
    has_no_white = not source.settings.value_range and all(one.colours.dtype.kind in "iu" for one in probes)
    marks = [0 < value < _FEW_VALUES for value in values - {0, _VOID}]
    do_recur = sum(map(len, keys)) >= 3 * len(values)
    are_numbers = are_grey and ((1 in values and do_recur) or 2 * sum(marks) > len(marks))  # they look nearly black
    is_line_art = values in ({0, 1}, {0, _VOID}, {0, 0xFFFFFF}) and not (are_numbers and has_no_white)
    are_labels = options.is_paired and has_no_white and not (are_grey or is_line_art) and do_recur
    is_clear = (are_numbers and has_no_white) or _share_a_palette(probes) or are_labels
    if (is_clear and flat >= _FLAT) or isinstance(options.earlier, Mask):
        return True
    if not is_line_art:
        warnings.append(
            f"The images of {source.label} have only {len(values)} values. If they are masks of classes, pass "
            f"{options.flag}, or resizing will blend the classes. --masks none ends this warning."
        )
    return False


def _share_a_palette(probes: list[Values]) -> bool:
    """A tool that only saves space gives each image a palette of its own."""
    are_indexed = len(probes) > 1 and all(one.palette is not None and one.alpha is None for one in probes)
    return are_indexed and all(np.array_equal(one.palette, probes[0].palette) for one in probes)  # type: ignore[arg-type]


def _mask(source: Source, options: CodingOptions) -> Mask:
    def classes_of(values: Values) -> set[tuple[int | None, int]]:
        numbers, colours, _ = values.classes(source.background)
        return set(itertools.zip_longest(numbers, colours))

    classes: set[tuple[Any, int]] = set()
    for own in probing.each(source, np.arange(len(source)), classes_of):
        classes |= own
        if len({colour if colour >= 0 else number for number, colour in classes}) > MOST_CLASSES:
            raise UsageError(
                f"{source.label} has more than {MOST_CLASSES} values, which is too many for masks of classes. "
                "If they were resized with blending, use the originals. Or pass --masks none."
            )
    if not classes:
        raise UsageError(f"{source.label} holds no masks of whole numbers. Leave out {options.flag}.")
    colour_of, earlier = dict(classes), options.earlier if isinstance(options.earlier, Mask) else Mask((), ())
    if None in colour_of or len(colour_of) < len(classes):  # colours, or palettes that are in different orders
        return Mask((), tuple(dict.fromkeys([*earlier.colours, *sorted({colour for _, colour in classes})])))
    numbers = tuple(dict.fromkeys([*earlier.numbers, *sorted(colour_of)]))
    if all(colour in (-1, number * 0x010101) for number, colour in classes):
        return Mask(numbers, ())
    colour_of = dict(zip(earlier.numbers, earlier.colours, strict=False)) | colour_of
    return Mask(numbers, tuple(colour_of.get(number, 0) for number in numbers))


def _deep(source: Source, probes: list[Values], any_range: bool) -> Coding:
    given = source.settings.value_range and axes.given_range(source.settings.value_range)
    arrays = [one.colours for one in probes if one.colours.dtype.itemsize > 1]
    if 2 * len(arrays) <= len(probes) or len({array.dtype.kind == "f" for array in arrays}) > 1:
        return PLAIN
    dtype = np.result_type(*arrays)
    if dtype.kind == "f" and _are_8_bit(arrays, given):
        return PLAIN
    black, white = given or _range(source, dtype, any_range)
    if dtype.kind != "f" and black >= 0 and white <= 255:
        return PLAIN
    return Deep("float32" if dtype.kind == "f" else "int32" if dtype.itemsize > 4 else dtype.name, black, white)


def _range(source: Source, dtype: np.dtype, any_range: bool) -> tuple[float, float]:
    def ends_of(values: Values) -> list[float]:
        own = values.colours
        if own.dtype.itemsize == 1 or (own.dtype.kind == "f") != (dtype.kind == "f"):
            return []
        return [own.min().item(), own.max().item(), *([2**values.bits - 1] if values.bits else [])]

    ends: list[float] = []
    for own in probing.each(source, np.arange(len(source)), ends_of):
        ends = [min(ends + own), max(ends + own)] if own else ends
    try:
        return high_bit_depth.range_of(np.array(ends).astype(dtype), source.label, beside_8_bits=False)
    except UsageError:
        if not any_range or ends[0] == ends[1]:
            raise
        return ends[0], ends[1]


def _are_8_bit(arrays: list[np.ndarray], given: tuple[float, ...]) -> bool:
    """Whether these floats are only 8-bit images, rescaled."""

    def are_on_levels(black: float, white: float) -> bool:
        levels = ((array.astype(np.float64) - black) * (255 / (white - black)) for array in arrays)
        return all(np.abs(own - np.rint(own).clip(0, 255)).max() < 0.1 for own in levels)

    return any(are_on_levels(*ends) for ends in ([given] if given else [(0, 1), (-1, 1), (0, 255)]))
