"""Choose a colour under transparent pixels on which the shapes can be seen."""

import functools
from collections.abc import Sequence

import numpy as np

from gan_dist.data.guesses import probing
from gan_dist.data.images.values import Values
from gan_dist.data.sources.base import Source

_NEAR, _NEARLY_ALL, _MANY = 0.1, 0.9, 0.25


def background_for(sources: Sequence[Source]) -> str:
    """White, unless many of the transparent images would vanish on it."""
    lost = [probing.remembered(source, "background", functools.partial(_lost_on, source)) for source in sources]
    on_white, on_black = (any(one[colour] for one in lost) for colour in ("white", "black"))
    return "white" if not on_white else "gray" if on_black else "black"


def _lost_on(source: Source) -> dict[str, bool]:
    indices = probing.sample(source)
    is_opaque = source.reads_in_order or len(probing.jpegs(source, indices)) == len(indices)
    shares = [] if is_opaque else list(probing.each(source, indices, _shares))
    lost = np.mean(np.array(shares) > _NEARLY_ALL, axis=0) >= _MANY if shares else (False, False)
    return {"white": bool(lost[0]), "black": bool(lost[1])}


def _shares(values: Values) -> tuple[float, float] | None:
    """How much of what can be seen of a transparent image is nearly white, and nearly black."""
    colours, alpha = values.in_colours().colours, values.alpha
    if alpha is None or not alpha.any() or alpha.min() == alpha.max():
        return None
    unit = colours / (np.iinfo(colours.dtype).max if colours.dtype.kind == "u" else 1)
    light, dark = unit.min(axis=-1) > 1 - _NEAR, unit.max(axis=-1) < _NEAR
    return float(np.average(light, weights=alpha)), float(np.average(dark, weights=alpha))
