"""Translate pictures with a run that does so: a PNG for each, in the same tree. A rerun skips what is done."""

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
    """From which domain to which. Default: a2b, or what a run has learnt from pairs."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, "translate", argv, ["run", "input"])
    from gan_dist.data.decode import to_array
    from gan_dist.inference.folders import convert_all, open_inputs

    run, out = options.load(), Path(options.out).expanduser()
    run.require("translate")
    run.check_outside_data(out)
    source = open_inputs(options.input, out, options.reading(run))
    recipe = f"translate {run.direction(options.direction)} {run.checkpoint.checksum}"
    return convert_all(
        source, out, recipe, lambda image: run.translate(to_array(image), options.direction), run.takes_alpha
    )


if __name__ == "__main__":
    cli.run(main)
