"""Build Horovod into this environment: fetch the source, check its hash, patch it, compile it and prove it."""

from collections.abc import Sequence
from dataclasses import dataclass

from gan_dist import cli, console
from gan_dist.install.horovod import install
from gan_dist.settings.flags import parse


@dataclass(frozen=True)
class Options:
    nccl: bool | None = None
    """Build for NVIDIA GPUs, and prove it on them. Needs nvcc and NCCL. By default, as the installed Horovod was."""
    force: bool = False
    """Build even if the installed Horovod works."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, "install-horovod", argv)
    install(options.nccl, options.force, console.say)


if __name__ == "__main__":
    cli.run(main)
