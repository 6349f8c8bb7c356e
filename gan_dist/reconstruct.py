"""Encode pictures and draw them again, with a StyleALAE run. They are cropped and resized as its training data was."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gan_dist import cli
from gan_dist.inference.options import PictureOptions
from gan_dist.settings.flags import parse

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image


@dataclass(frozen=True, kw_only=True)
class Options(PictureOptions):
    crop: str | None = None
    """center, pad, face or a number of pixels. Default: as in training."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, "reconstruct", argv, ["run", "input"])
    from gan_dist.data import crop
    from gan_dist.data.decode import to_array
    from gan_dist.inference.folders import convert_all, open_inputs

    run, out = options.load(), Path(options.out).expanduser()
    run.require("reconstruct")
    rule, size = options.crop or run.settings.crop, run.model.data_spec.shape[:2]
    crop.check_rule(rule)
    run.check_outside_data(out)
    source = open_inputs(options.input, out, options.reading(run))
    recipe = f"reconstruct {rule} {run.checkpoint.checksum}"

    def redraw(image: "Image.Image") -> "np.ndarray":
        return run.reconstruct(to_array(crop.fit(image, rule, size, source.background, run.takes_alpha)[0]))

    return convert_all(source, out, recipe, redraw, run.takes_alpha)


if __name__ == "__main__":
    cli.run(main)
