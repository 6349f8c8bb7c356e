"""Run a command, and turn its failures into a message and a status."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from gan_dist import console
from gan_dist.errors import UsageError, explained, suggest

COMMANDS = {
    "train": "train a GAN, alone or under horovodrun, mpirun or srun",
    "generate": "draw images from a run",
    "project": "find the latents that draw your images",
    "directions": "show the main directions of a run's latent space",
    "translate": "translate or upscale images or a clip",
    "reconstruct": "encode and redraw images with an autoencoder or a StyleALAE run",
    "encode": "write an autoencoder's latents for a whole data set",
    "prepare": "see and save your data as training sees it",
    "evaluate": "score a run or a folder against real images",
    "report": "write one HTML page about one or more runs",
    "export": "write a generator that runs without gan_dist",
    "import-tensorlayer": "turn TensorLayer's CycleGAN weights into a run",
    "elastic": "keep a run going as workers fail, come and go",
    "doctor": "check this machine or cluster",
    "install-horovod": "build Horovod into this environment",
}


def run(command: Callable[[Sequence[str]], int | None], argv: Sequence[str] | None = None) -> NoReturn:
    try:
        with explained(), console.delivering():
            status = command(sys.argv[1:] if argv is None else argv)
    except (Exception, KeyboardInterrupt) as error:
        from gan_dist.distributed.supervision.failure import abort, leave

        status = leave(error)
        if isinstance(error, KeyboardInterrupt) and argv is None:  # Python would wait for the threads that write
            abort(None, status)
    sys.exit(status or 0)


def _dispatch(argv: Sequence[str]) -> int | None:
    if argv and argv[0] == "--version":
        from gan_dist import __version__

        console.say(f"gan-dist {__version__}")
        return 0
    if not argv or argv[0] in ("-h", "--help"):
        console.say("usage: gan-dist COMMAND [flags]\n\nTrain GANs on many workers. Each command has --help.\n")
        console.say("\n".join(f"  {name:<20}{purpose}" for name, purpose in COMMANDS.items()))
        return 0 if argv else 2
    name = argv[0].replace("_", "-")
    if name not in COMMANDS:
        raise UsageError(f"There is no command {argv[0]!r}. {suggest(name, COMMANDS)}")
    return importlib.import_module(f"gan_dist.{name.replace('-', '_')}").main(argv[1:])


def main() -> NoReturn:
    run(_dispatch)
