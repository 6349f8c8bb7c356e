"""Translate pictures with a run that does so: a PNG for each, in the same tree. A rerun skips what is done."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gan_dist import cli
from gan_dist.inference.options import PictureOptions
from gan_dist.settings.flags import parse


@dataclass(frozen=True, kw_only=True)
class Options(PictureOptions):
    direction: Literal["a2b", "b2a"] | None = None
    """From which domain to which. Default: a2b, or what a run has learnt from pairs. Of a .pth: its own."""
    own_statistics: bool = False
    """Batch norm uses each picture's statistics, not the running ones: the official pix2pix without --eval."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, "translate", argv, ["run", "input"])
    from gan_dist.data.decode import to_array
    from gan_dist.inference.folders import convert_all, open_inputs

    run, out = options.load(), Path(options.out).expanduser()
    run.require("translate")
    run.check_outside_data(out)
    source = open_inputs(options.input, out, options.reading(run))
    recipe = f"translate {run.direction(options.direction)} {run.checkpoint.checksum}"
    if options.own_statistics:
        recipe += " own statistics"
    translate = functools.partial(run.translate, direction=options.direction, own_statistics=options.own_statistics)
    return convert_all(source, out, recipe, lambda image: translate(to_array(image)), run.takes_alpha)


if __name__ == "__main__":
    cli.run(main)
