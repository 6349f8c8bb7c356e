"""Encode images and draw them again, whole by an autoencoder, and by StyleALAE cropped and resized as in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gan_dist import cli
from gan_dist.inference.options import PictureOptions
from gan_dist.settings.flags import parse

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, kw_only=True)
class Options(PictureOptions):
    crop: str | None = None
    """center, pad, stretch, face or a number of pixels. Default: as in training, and by an autoencoder none."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, "reconstruct", argv, ["run", "input"])
    run = options.load()
    from gan_dist.data.images import crop
    from gan_dist.inference.folders import convert_all, fitted, written_as

    run.require("reconstruct")
    rule, domain = options.crop or run.settings.crop, run.model.data_spec.domains[-1]
    crop.check_rule(rule)
    is_whole = "encode" in run.model.abilities and not options.crop
    source = options.inputs(run, -1, rule, written := written_as(run.coding, options.native))

    def redraw(index: int) -> "np.ndarray":
        return run.reconstruct(
            source.read(index, alpha=domain.has_alpha).array if is_whole else fitted(source, domain, index)
        )

    recipe = f"reconstruct {'whole' if is_whole else rule} {run.checkpoint.checksum}"
    return convert_all(source, Path(options.out).expanduser(), recipe, redraw, written, as_clips=True)


if __name__ == "__main__":
    cli.run(main)
