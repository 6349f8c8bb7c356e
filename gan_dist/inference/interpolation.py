"""Pictures between those of seeds: a looping walk, and a sheet of mixed styles."""

import numpy as np
from PIL import Image

from gan_dist.data.decode import to_image
from gan_dist.inference.trained import Trained
from gan_dist.output.pictures import grid

_MOST_MIXED = 8


def interpolate(run: Trained, seeds: range, frames: int, label: str | None, truncation: float) -> list[Image.Image]:
    """From each seed's picture to the next one's, and back to the first. A single seed goes to its successor."""
    seeds = range(seeds.start, max(seeds.stop, seeds.start + 2))
    if "style" in run.model.abilities:  # where a straight line looks even
        styles = np.array([run.styles(seed, label, truncation) for seed in seeds])
        walk = zip(styles, np.roll(styles, -1, axis=0), strict=True)
        between = (a + (b - a) * np.float32(n / frames) for a, b in walk for n in range(frames))
        return [to_image(run.shown(run.draw_styles(own))) for own in between]
    latents = run.model.seeded_latents(seeds).numpy()
    # A straight line between two normal vectors passes through short ones, whose pictures are dull. An arc does not.
    angles = np.arange(frames, dtype=np.float32) / frames * (np.pi / 2)
    return [
        to_image(run.shown(run.draw(seed, label, truncation, z=(np.cos(angle) * start + np.sin(angle) * end)[None])))
        for seed, start, end in zip(seeds, latents, np.roll(latents, -1, axis=0), strict=True)
        for angle in angles
    ]


def mix(run: Trained, seeds: range, label: str | None, truncation: float) -> np.ndarray:
    """Each picture has the coarser half of its styles from the one at the left, and the rest from the one on top."""
    styles = [
        run.styles(seed, label, truncation)
        for seed in range(seeds.start, seeds.start + max(2, min(len(seeds), 2 * _MOST_MIXED)))
    ]
    tops, lefts, half = styles[: len(styles) // 2], styles[len(styles) // 2 :], len(styles[0]) // 2

    def draw(coarse: np.ndarray, fine: np.ndarray) -> np.ndarray:
        return run.shown(run.draw_styles(np.concatenate([coarse[:half], fine[half:]])))

    first, rows = [draw(top, top) for top in tops], [[draw(left, top) for top in (left, *tops)] for left in lefts]
    return grid([np.array(row) for row in ([np.full_like(first[0], 127), *first], *rows)])
