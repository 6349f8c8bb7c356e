"""Translate images and clips: a result for each, in the same tree. A rerun skips what is done."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from gan_dist import cli
from gan_dist.inference.options import PictureOptions
from gan_dist.settings.flags import parse

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, kw_only=True)
class Options(PictureOptions):
    direction: Literal["a2b", "b2a"] | None = None
    """From which domain to which. Default: a2b, or what a run has learnt from pairs. Of a .pth: its own."""
    own_statistics: bool | None = None
    """Batch norm uses each image's statistics, not the running ones. Default: for published weights."""
    halves: bool | None = None
    """The images are pairs side by side: take the input's half. Default: those that are shaped like the run's."""
    resize: bool | None = None
    """First bring each image to the scale that training would give it. Nothing is cropped. Default: if
    training resized its files in the same way."""
    clips: bool = True
    """A video or an animation gives one of its kind, with its sound. --no-clips writes an image for each frame."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, "translate", argv, ["run", "input"])
    run = options.load()
    from gan_dist.inference.folders import convert_all, written_as
    from gan_dist.inference.inputs import Inputs
    from gan_dist.inference.restoring import Tagged, restored_file

    run.require("translate")
    direction = run.direction(options.direction)
    domain, written = (
        0 if direction == "a2b" else -1,
        written_as(run.model.data_spec.sides(direction)[1].coding, options.native),
    )
    source = options.inputs(run, domain, run.settings.crop, written)
    inputs, recipe = (
        Inputs(source, run, domain, options.halves, options.resize),
        f"translate {direction} {run.checkpoint.checksum}",
    )
    if run.own_statistics if options.own_statistics is None else options.own_statistics:
        recipe += " own statistics"
    if options.halves is not None or inputs.may_resize:
        recipe += f" halves {options.halves} resize {options.resize}"

    apply = functools.partial(run.translate, direction=options.direction, own_statistics=options.own_statistics)
    is_whole = run.keeps_kind and not (
        options.resize or options.halves or (run.settings.halves and options.halves is None)
    )
    recipe += " in 8 bits" * (is_whole and not options.native)

    def translate(index: int) -> "np.ndarray | Tagged":
        return restored_file(apply, source, index, options.native) if is_whole else apply(inputs.read(index))

    status = convert_all(source, Path(options.out).expanduser(), recipe, translate, written, options.clips)
    inputs.tell()
    return status


if __name__ == "__main__":
    cli.run(main)
