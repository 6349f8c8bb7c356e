"""Interpolation between latents: a looping walk, and a style-mixing grid."""

from collections.abc import Iterator, Sequence

import numpy as np

from gan_dist.inference.latents import Latent
from gan_dist.inference.trained import Trained
from gan_dist.output.pictures import grid

_MOST_MIXED = 16
_CATMULL_ROM = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]], np.float32) / 2


def interpolate(run: Trained, keys: Sequence[Latent], frames: int) -> Iterator[np.ndarray]:
    """The frames of a loop through the key latents, on a Catmull-Rom spline so that the motion is smooth at each key.

    The keys must have been through `Trained.settled`.
    """
    for leg, start in enumerate(keys):
        around = np.array([keys[(leg + offset) % len(keys)].vector for offset in (-1, 0, 1, 2)])
        end = keys[(leg + 1) % len(keys)]
        yield run.shown(run.draw(start))
        for part in np.arange(1, frames, dtype=np.float32) / frames:
            weights = part ** np.arange(4, dtype=np.float32) @ _CATMULL_ROM
            vector = np.tensordot(weights, around, 1)
            if not start.is_styles:  # interpolated z is shorter than Gaussian draws, which gives dull images
                vector *= weights @ np.linalg.norm(around, axis=1) / max(np.linalg.norm(vector), 1e-6)
            picture = run.shown(run.draw(start._replace(vector=vector)))
            if start[1:] != end[1:]:  # labels cannot be interpolated, so cross-fade the two classes' images
                other = run.shown(run.draw(end._replace(vector=vector)))
                picture = np.rint((1 - part) * picture + part * other).astype(np.uint8)
            yield picture


def mix(run: Trained, keys: Sequence[Latent]) -> np.ndarray:
    """A style-mixing grid. Each image takes its coarse half of styles from its row, and the rest from its column."""
    styles = [key.vector for key in keys[:_MOST_MIXED]]
    tops, lefts, half = styles[: len(styles) // 2], styles[len(styles) // 2 :], len(styles[0]) // 2

    def draw(coarse: np.ndarray, fine: np.ndarray) -> np.ndarray:
        return run.shown(run.draw(Latent(np.concatenate([coarse[:half], fine[half:]]))))

    first, rows = [draw(top, top) for top in tops], [[draw(left, top) for top in (left, *tops)] for left in lefts]
    return grid([np.array(row) for row in ([np.full_like(first[0], 127), *first], *rows)])
