"""What the commands that use a trained run have in common."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gan_dist.cluster.quiet import import_tensorflow

if TYPE_CHECKING:
    from gan_dist.inference.run import Run


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    run: str
    """A run folder, or one checkpoint file."""
    checkpoint: str = "last"
    """last, best or a step."""

    def load(self) -> "Run":
        import_tensorflow(lean=True)
        from gan_dist.inference.run import load_run

        return load_run(self.run, self.checkpoint)


@dataclass(frozen=True, kw_only=True)
class PictureOptions(RunOptions):
    input: str
    """A picture, a folder tree or a zip."""
    out: str
    """The folder for the results."""
    background: str | None = None
    """The colour under transparent pixels. Default: as in training."""
