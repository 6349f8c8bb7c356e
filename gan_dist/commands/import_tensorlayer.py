"""Turn the weights of TensorLayer's CycleGAN into a run that translates, and that `train --out RUN` trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gan_dist import cli, console
from gan_dist.runtime.quiet import import_tensorflow
from gan_dist.settings.flags import parse
from gan_dist.settings.schema import Side


@dataclass(frozen=True, kw_only=True)
class Options:
    folder: str
    """It holds Gab.h5 and Gba.h5, and perhaps Da.h5 and Db.h5."""
    out: str
    """The new run folder."""
    image_size: Side = 256
    """The size for further training."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, "import-tensorlayer", argv, ["folder"])
    import_tensorflow(lean=True)
    from gan_dist.inference.tensorlayer import import_weights

    files = import_weights(Path(options.folder).expanduser(), Path(options.out), options.image_size)
    console.say(f"Read {', '.join(files)} into {options.out}")


if __name__ == "__main__":
    cli.run(main)
