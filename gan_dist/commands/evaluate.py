"""Score a run, or a folder of images, against real images. Under a launcher the ranks share the work."""

import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gan_dist import cli, console
from gan_dist.inference.options import ScoreOptions, TrustOptions
from gan_dist.runtime.quiet import import_tensorflow
from gan_dist.settings.flags import Parser
from gan_dist.settings.schema import Size, check


@dataclass(frozen=True, kw_only=True)
class Options(TrustOptions, ScoreOptions):
    _section = "flags"

    subject: str
    """A run, a checkpoint file, a published .pkl or .pth, hf://OWNER/NAME, or anything that --data takes."""
    checkpoint: str = "last"
    """last, best or a step."""
    image_size: Size | None = None
    """For a folder: the size at which both sides are compared. Default: the smaller of theirs, up to 256, and
    square unless both have the same proportions. For an autoencoder: a size in place of its own."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto takes a GPU if there is one, and only as much of its memory as it needs."""
    json: bool = False
    """Print one JSON object, and everything else to standard error."""


def main(argv: Sequence[str]) -> None:
    given = check(Options, Parser("evaluate", __doc__, Options, ["subject"]).given(argv))
    options = Options(**given)
    import_tensorflow(lean=True)
    from gan_dist.inference.scoring import evaluate

    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        score = evaluate(options, given)
    if options.json:
        console.say(json.dumps(score.as_json()))
    else:
        console.say("\n".join(f"{name:<20} {value:.5g}" for name, value in score.named().items()))
        console.say(f"{'protocol':<20} {json.dumps(score.protocol)}")


if __name__ == "__main__":
    cli.run(main)
