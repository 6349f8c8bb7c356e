"""Write an autoencoder's latents or codes for a whole data set, as .npz shards. Ranks share the work. It resumes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gan_dist import cli
from gan_dist.inference.options import RunOptions
from gan_dist.runtime.quiet import import_tensorflow
from gan_dist.settings.flags import Parser
from gan_dist.settings.reading import ReadingSettings
from gan_dist.settings.schema import Size, check, sides_of

if TYPE_CHECKING:
    from gan_dist.inference.encoding import Shards


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions, ReadingSettings):
    _section = "flags"

    path: str
    """Whatever `train --data` takes."""
    out: str
    """The folder for the shards."""
    image_size: Size | None = None
    """A side, or width by height as in 96x64. Default: the run's, and for published weights 256."""


def main(argv: Sequence[str]) -> None:
    given = check(Options, Parser("encode", __doc__, Options, ["run", "path"]).given(argv))
    options, out = Options(**given), Path(given["out"]).expanduser()
    import_tensorflow(lean=True)
    from gan_dist.data.sources.opening import open_source
    from gan_dist.distributed.cluster import join
    from gan_dist.inference.encoding import Shards
    from gan_dist.runtime import devices

    def prepared() -> "Shards":
        (run := options.open()).require("encode")
        trained = {name: getattr(run.settings, name) for name in ("crop", "background") if name not in given}
        run.check_outside_data(out, data=options.path)
        source = open_source(options.path, replace(options, **trained))
        source.coding, source.may_lack_labels = run.coding, True
        return Shards(run, source, sides_of(options.image_size or run.settings.image_size), out)

    cluster = join.join(device=options.device)
    devices.use_whole_float32()
    cluster.together(prepared).write(cluster)


if __name__ == "__main__":
    cli.run(main)
