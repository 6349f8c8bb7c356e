"""A looping walk through the latent space."""

import numpy as np
from PIL import Image

from gan_dist.data.decode import to_image
from gan_dist.inference.trained import Trained


def interpolate(run: Trained, seeds: range, frames: int, label: str | None, truncation: float) -> list[Image.Image]:
    """From each seed's picture to the next one's, and back to the first. A single seed goes to its successor."""
    seeds = range(seeds.start, max(seeds.stop, seeds.start + 2))
    latents = run.model.seeded_latents(seeds).numpy()
    # A straight line between two normal vectors passes through short ones, whose pictures are dull. An arc does not.
    angles = np.arange(frames, dtype=np.float32) / frames * (np.pi / 2)
    return [
        to_image(run.draw(seed, label, truncation, z=(np.cos(angle) * start + np.sin(angle) * end)[None]))
        for seed, start, end in zip(seeds, latents, np.roll(latents, -1, axis=0), strict=True)
        for angle in angles
    ]
