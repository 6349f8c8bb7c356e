"""Interpolation between latents: a looping walk, and a style-mixing grid."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gan_dist.inference.trained import Latent, Trained
from gan_dist.output.pictures import grid

_MOST_MIXED = 16
_CATMULL_ROM = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]], np.float32) / 2


def interpolate(run: Trained, keys: Sequence[Latent], frames: int) -> Iterator[np.ndarray]:
    """The frames of a loop through the key latents, on a Catmull-Rom spline so that the motion is smooth at each key.

    The keys must have been through `Trained.settle`.
    """
    parts = np.arange(1, frames, dtype=np.float32) / frames
    for leg, start in enumerate(keys):
        around = np.array([keys[(leg + offset) % len(keys)].vector for offset in (-1, 0, 1, 2)])
        end, between = keys[(leg + 1) % len(keys)], functools.partial(_between, around, start.is_styles)
        path = itertools.chain([start], (start._replace(vector=between(part)) for part in parts))
        pictures = map(run.shown, run.draw_all(path))
        yield next(pictures)
        if start[1:] == end[1:]:
            yield from pictures
            continue
        # Labels cannot be interpolated, so cross-fade the two classes' images.
        others = map(run.shown, run.draw_all(end._replace(vector=between(part)) for part in parts))
        for part, picture, other in zip(parts, pictures, others, strict=True):
            yield np.rint((1 - part) * picture + part * other).astype(np.uint8)


def _between(around: np.ndarray, is_styles: bool, part: float) -> np.ndarray:
    weights = part ** np.arange(4, dtype=np.float32) @ _CATMULL_ROM
    vector = np.tensordot(weights, around, 1)
    if not is_styles:  # interpolated z is shorter than Gaussian draws, which gives dull images
        vector *= weights @ np.linalg.norm(around, axis=1) / max(np.linalg.norm(vector), 1e-6)
    return vector


def mix(run: Trained, keys: Sequence[Latent]) -> np.ndarray:
    """A style-mixing grid. Each image takes its coarse half of styles from its row, and the rest from its column."""
    styles = [key.vector for key in keys[:_MOST_MIXED]]
    tops, lefts, half = styles[: len(styles) // 2], styles[len(styles) // 2 :], len(styles[0]) // 2

    def draw(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
        mixed = (Latent(np.concatenate([coarse[:half], fine[half:]])) for coarse, fine in pairs)
        return list(map(run.shown, run.draw_all(mixed)))

    first, rows = draw((top, top) for top in tops), [draw((left, top) for top in (left, *tops)) for left in lefts]
    return grid([np.array(row) for row in ([np.full_like(first[0], 127), *first], *rows)])
