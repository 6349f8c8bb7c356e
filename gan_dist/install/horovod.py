"""Fetch, patch, build and test Horovod in the running environment."""

import importlib.util
import os
import shutil
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from gan_dist.errors import Failure
from gan_dist.install import cuda
from gan_dist.install.gpus import Gpu, visible_gpus
from gan_dist.install.patches import apply_patches
from gan_dist.install.steps import Say, run_step
from gan_dist.install.tools import CMAKE, WITHOUT_HOROVOD, check_tools

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
BUILD_TOOLS = (CMAKE, "setuptools", "wheel", "cloudpickle", "psutil", "pyyaml", "packaging")

_PROOF_SECONDS = 300
_PIP_REMEDY = f"Check that pip reaches its index, and that the disk has room. {WITHOUT_HOROVOD}"
_COMPILER_REMEDY = (
    "Try GCC 11 to 15, named as in CC=gcc-13 CXX=g++-13, and the TensorFlow of constraints.txt. "
    "If the compiler was killed for lack of memory, set CMAKE_BUILD_PARALLEL_LEVEL=1."
)
_CPU_REMEDY = (
    "Check that mpirun and mpicxx come from one MPI. With a compiler that is newer than the system's, "
    f"put the folder of its libstdc++ in LD_LIBRARY_PATH. {WITHOUT_HOROVOD}"
)
_GPU_REMEDY = (
    f"Check that the cuda extra is installed and that the GPUs are free. The proof has {_PROOF_SECONDS} seconds; "
    f"if it hangs, try NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO adds NCCL's account to the log. {cuda.WITHOUT_NCCL}"
)


def install(nccl: bool | None, force: bool, say: Say) -> None:
    """Leave a working Horovod in this environment, or raise with the reason. `nccl=None` keeps the present choice."""
    installed = _installed_library()
    # Search the library's bytes, since a build for another TensorFlow cannot be imported.
    had_nccl = installed is not None and b"ncclAllReduce" in installed.read_bytes()
    nccl = had_nccl if nccl is None else nccl
    gpus = visible_gpus(say) if nccl else []
    cuda.check_driver(gpus)
    cuda.check_cudnn(gpus)
    if installed and not force and nccl == had_nccl and _works(say):
        say("Horovod is installed and a two-rank all-reduce works. --force builds it again.")
    else:
        _build(nccl, gpus, say)
        _prove("Proving it with an all-reduce on two ranks", "CPU", 2, _CPU_REMEDY, say)
        say(f"Horovod {VERSION} is installed and works on the CPU.")
    if gpus:
        _prove(f"Proving NCCL and cuDNN on {len(gpus)} x {gpus[0].name}", "GPU", len(gpus), _GPU_REMEDY, say)
        say("It works on the GPUs.")
    elif nccl:
        say("NCCL is built in but NOT PROVEN: no GPU is visible. Run `gan-dist install-horovod --nccl` where one is.")


def _installed_library() -> Path | None:
    spec = importlib.util.find_spec("horovod")
    return next(Path(spec.origin).parent.glob("tensorflow/mpi_lib*.so"), None) if spec and spec.origin else None


def _works(say: Say) -> bool:
    try:
        _prove("Checking the installed Horovod", "CPU", 2, "", say)
    except Failure:
        say("It does not work, so it is built again.")
        return False
    return True


def _prove(title: str, kind: str, ranks: int, remedy: str, say: Say) -> None:
    job = ["horovodrun", "-np", str(ranks), sys.executable, "-m", "gan_dist.install.proof", kind, str(ranks)]
    limit = ["timeout", "--foreground", "--verbose", "--kill-after=10", str(_PROOF_SECONDS)]
    run_step(title, [*limit, *job], remedy, _environment(), say)


def _build(nccl: bool, gpus: list[Gpu], say: Say) -> None:
    env = _environment()
    check_tools()
    if nccl:
        cuda.check_nvcc(gpus)
        env |= cuda.nccl_environment(env["PATH"])
    pip = [sys.executable, "-m", "pip"]
    if not importlib.util.find_spec("pip"):
        run_step("Installing pip", [sys.executable, "-m", "ensurepip"], "Install pip into this environment.", env, say)
    run_step("Installing CMake and the other build tools", [*pip, "install", *BUILD_TOOLS], _PIP_REMEDY, env, say)
    with tempfile.TemporaryDirectory(prefix="horovod-build-") as scratch:
        work = Path(scratch)
        (work / "source.txt").write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
        plain = ["--no-deps", "--no-build-isolation", "--no-cache-dir"]
        fetch = [*pip, "download", *plain, "--no-binary=horovod", "--require-hashes"]
        fetch += ["-r", str(work / "source.txt"), "-d", scratch]
        run_step(f"Fetching Horovod {VERSION} and checking its hash", fetch, _PIP_REMEDY, env, say)
        with tarfile.open(work / f"horovod-{VERSION}.tar.gz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(work)
        source = work / f"horovod-{VERSION}"
        apply_patches(source, with_mpi="HOROVOD_WITH_MPI" in env)
        build = [*pip, "install", "--verbose", "--force-reinstall", *plain, str(source)]
        remedy = f"{_COMPILER_REMEDY} {cuda.WITHOUT_NCCL if nccl else WITHOUT_HOROVOD}"
        run_step(f"Compiling Horovod{' with NCCL' if nccl else ''} (a few minutes)", build, remedy, env, say)


def _environment() -> dict[str, str]:
    env = dict(os.environ)
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", "")])
    with_mpi = shutil.which("mpicxx", path=env["PATH"]) is not None
    for wanted in ("WITH_TENSORFLOW", "WITH_GLOO", "WITHOUT_PYTORCH", "WITHOUT_MXNET"):
        env[f"HOROVOD_{wanted}"] = "1"
    env["HOROVOD_WITH_MPI" if with_mpi else "HOROVOD_WITHOUT_MPI"] = "1"
    env["MAKEFLAGS"] = f"-j{min(8, len(os.sched_getaffinity(0)))}"
    return env
