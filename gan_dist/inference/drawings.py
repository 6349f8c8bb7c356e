"""The files that `generate` writes: an image for each latent, and optionally the latents and a grid."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gan_dist import console, ownership
from gan_dist.data.images.coding import PLAIN
from gan_dist.errors import UsageError
from gan_dist.inference import latents
from gan_dist.inference.folders import digest, written_as
from gan_dist.inference.trained import Latent, Trained
from gan_dist.output import pictures

_COMMAND, _GRID = "generate", "grid.png"
_MARK = ownership.mark(_COMMAND)
_CLASS = re.compile(rb"Class [0-9a-f]{16}\.")


class Painter:
    """Saves generated images, each with a note of its class."""

    def __init__(self, run: Trained, native: bool) -> None:
        self._run, self.written = run, written_as(run.coding, native)
        self.suffix = pictures.native_suffix(self.written)

    def save(self, path: Path, label: int, levels: np.ndarray, note: str = "") -> None:
        levels = self._run.shown(levels) if self.written == PLAIN else levels
        text = " ".join(filter(None, [_MARK, self._class_note(label), note]))
        pictures.save_native(path, levels, self.written, Software=text)

    def check_class(self, path: Path, label: int) -> None:
        """A name holds only the seed, so it does not keep the images of two classes apart."""
        found = self._run.model.conditional and path.is_file() and _CLASS.search(ownership.ends_of(path))
        if found and found[0].decode() != self._class_note(label):
            raise UsageError(
                f"{path} shows another class, and would be lost. Give each class an --out of its own, "
                "or use --per-class for all of them."
            )

    def _class_note(self, label: int) -> str:
        return f"Class {digest(self._run.classes[label])}." if self._run.model.conditional else ""


class Drawings:
    def __init__(self, run: Trained, out: Path, names: Sequence[str], chosen: Sequence[Latent], native: bool) -> None:
        self._run, self._grid, self._painter = run, out / _GRID, Painter(run, native)
        paths = [out / f"{name}{self._painter.suffix}" for name in names]
        self._latents = dict(zip(paths, chosen, strict=True))

    def write(self, with_grid: bool, with_latents: bool) -> None:
        run, kept = self._run, []
        ownership.claim([*self._latents, self._grid] if with_grid else self._latents, _COMMAND)
        if with_latents:
            ownership.claim((path.with_suffix(".npz") for path in self._latents), _COMMAND)
        for path, latent in self._latents.items():
            self._painter.check_class(path, latent.label)
        drawn = console.counted("drawing", run.draw_all(self._latents.values()), len(self._latents))
        settled = run.settle(self._latents.values())
        for (path, latent), levels in zip(self._latents.items(), drawn, strict=True):
            self._painter.save(path, latent.label, levels)
            if with_latents:
                latents.save(run, path.with_suffix(".npz"), next(settled), _MARK)
            if with_grid:
                kept.append(run.shown(levels))
        if with_grid:
            pictures.save_png(self._grid, pictures.square_grid(np.array(kept)), Software=_MARK)
