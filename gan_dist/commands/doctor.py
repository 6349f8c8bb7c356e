"""Check this machine or, under a launcher, every rank: versions, devices, Horovod's build and an all-reduce."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gan_dist import cli
from gan_dist.runtime.quiet import import_tensorflow
from gan_dist.settings.flags import parse


@dataclass(frozen=True, kw_only=True)
class Options:
    comm: Literal["auto", "horovod", "mpi", "tf"] = "auto"
    """The library to try, as for `train`."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """cpu ignores GPUs; gpu without one is an error."""
    train: bool = False
    """Also train for a few seconds: compare the gradient with a CPU's, and time the step and the all-reduce."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, "doctor", argv)
    import_tensorflow(lean=True)
    from gan_dist.distributed.supervision.checkup import check_up
    from gan_dist.job.trial import try_training

    return check_up(options.comm, options.device, [try_training] if options.train else [])


if __name__ == "__main__":
    cli.run(main)
