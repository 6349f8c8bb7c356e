"""What the Makefile asks about this machine before there is an environment."""

import argparse
import importlib.util
import sys

from gan_dist.errors import Failure, UsageError
from gan_dist.install import cuda
from gan_dist.install.gpus import visible_gpus
from gan_dist.install.tools import check_tools


def check_venv() -> None:
    if not (importlib.util.find_spec("venv") and importlib.util.find_spec("ensurepip")):
        raise UsageError(
            f"{sys.executable} lacks the venv module, or the pip that comes with it. "
            f"Install it (Debian: apt install python3.{sys.version_info.minor}-venv)."
        )


def check_build(gpu: bool, nccl: bool) -> None:
    """Check the build's requirements, and report everything that is missing at once."""
    gpus = visible_gpus(_note) if gpu else []
    if gpus:
        _note(f"Setting up for {len(gpus)} x {gpus[0].name}, {'with' if nccl else 'without'} NCCL.")
    problems = []
    checks = [check_venv, check_tools, lambda: cuda.check_driver(gpus)]
    if nccl:
        checks += [lambda: cuda.check_nvcc(gpus), cuda.check_chosen_nccl]
    for check in checks:
        try:
            check()
        except UsageError as problem:
            problems.append(str(problem))
    if problems:
        raise UsageError("\nerror: ".join(dict.fromkeys(problems)))


def _note(message: str) -> None:
    print(message, file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=["count-gpus", "check-venv", "check-build"])
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--nccl", action=argparse.BooleanOptionalAction, default=False)
    options = parser.parse_args()
    try:
        if options.question == "count-gpus":
            print(len(visible_gpus(_note)))
        elif options.question == "check-venv":
            check_venv()
        else:
            check_build(options.gpu, options.nccl)
    except Failure as failure:
        _note(f"error: {failure}")
        return failure.status
    return 0


if __name__ == "__main__":
    sys.exit(main())
