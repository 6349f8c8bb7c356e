"""The files that `generate` writes: an image for each latent, and optionally the latents and a grid."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gan_dist import console, ownership
from gan_dist.data.images.coding import PLAIN
from gan_dist.inference import latents
from gan_dist.inference.folders import written_as
from gan_dist.inference.trained import Latent, Trained
from gan_dist.output import pictures

_COMMAND, _GRID = "generate", "grid.png"


class Drawings:
    def __init__(self, run: Trained, out: Path, names: Sequence[str], chosen: Sequence[Latent], native: bool) -> None:
        self._run, self._grid, self._written = run, out / _GRID, written_as(run.coding, native)
        suffix = pictures.native_suffix(self._written)
        self._latents = {out / f"{name}{suffix}": latent for name, latent in zip(names, chosen, strict=True)}

    def write(self, with_grid: bool, with_latents: bool) -> None:
        run, mark, kept = self._run, ownership.mark(_COMMAND), []
        ownership.claim([*self._latents, self._grid] if with_grid else self._latents, _COMMAND)
        if with_latents:
            ownership.claim((path.with_suffix(".npz") for path in self._latents), _COMMAND)
        drawn = console.counted("drawing", run.draw_all(self._latents.values()), len(self._latents))
        settled = run.settle(self._latents.values())
        for path, levels in zip(self._latents, drawn, strict=True):
            shown = run.shown(levels)
            pictures.save_native(path, shown if self._written == PLAIN else levels, self._written, Software=mark)
            if with_latents:
                latents.save(run, path.with_suffix(".npz"), next(settled), mark)
            if with_grid:
                kept.append(shown)
        if with_grid:
            pictures.save_png(self._grid, pictures.square_grid(np.array(kept)), Software=mark)
