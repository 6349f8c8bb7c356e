"""Which image sizes a model takes, and the nearest to one that it does not."""

import itertools
import math
from collections.abc import Iterator

from gan_dist.errors import UsageError
from gan_dist.protocol.model import Model
from gan_dist.settings.schema import Size, sides_of, size_of


def nearest(model_class: type[Model], height: int, width: int) -> Iterator[Size]:
    """The sizes that the model supports, nearest first."""

    def near(side: int) -> set[int]:
        others = sorted(model_class.image_sizes, key=lambda other: abs(math.log(other / side)))
        return {other for other in range(side // 2 + 1, 2 * side) if other < 128 or other % 16 == 0} | set(others[:4])

    heights, widths = near(height), near(width)
    options = {*itertools.product(heights, widths), *((side, side) for side in heights | widths)}
    taken = [option for option in options if model_class.takes_size(*option)]
    taken.sort(key=lambda option: (math.hypot(math.log(option[0] / height), math.log(option[1] / width)), option))
    return (size_of(*option) for option in taken)


def check_size(model_class: type[Model], size: Size) -> None:
    height, width = sides_of(size)
    if model_class.takes_size(height, width):
        return
    sizes = model_class.image_sizes
    listed = ", ".join(map(str, [*sizes[:2], "...", sizes[-1]] if len(sizes) > 10 else sizes))
    found = ", ".join(map(str, itertools.islice(nearest(model_class, height, width), 3)))
    raise UsageError(f"This model cannot reach --image-size {size}. The nearest are {found}. Its squares are {listed}.")
