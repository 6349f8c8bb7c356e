"""What the commands that use a trained run have in common."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from gan_dist.runtime.launcher import detect
from gan_dist.runtime.quiet import import_tensorflow

if TYPE_CHECKING:
    from gan_dist.inference.trained import Trained


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    run: str
    """A run folder, or one checkpoint file."""
    checkpoint: str = "last"
    """last, best or a step."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto takes a GPU if there is one, and only as much of its memory as it needs."""

    def load(self) -> "Trained":
        import_tensorflow(lean=True)
        from gan_dist.inference.trained import open_trained
        from gan_dist.runtime import devices

        devices.claim_gpus(self.device, detect(), every=False)
        return open_trained(self.run, self.checkpoint, device=self.device)


@dataclass(frozen=True, kw_only=True)
class PictureOptions(RunOptions):
    input: str
    """A picture, a folder tree or a zip."""
    out: str
    """The folder for the results."""
    background: str | None = None
    """The colour under transparent pixels. Default: as in training."""
