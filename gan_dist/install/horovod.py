"""Fetch, patch, build and prove Horovod in the running environment."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from gan_dist.errors import Failure, UsageError
from gan_dist.install.patches import apply_patches

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# CMake 4 refuses the old policy versions in Horovod's bundled libraries.
BUILD_TOOLS = ("cmake>=3.13,<4", "setuptools", "wheel", "cloudpickle", "psutil", "pyyaml", "packaging")
WITHOUT_HOROVOD = "Without Horovod, `mpirun -np 4 python -m gan_dist.train` and `gan-dist train` still work."

PROOF = """
import sys, tensorflow as tf, horovod.tensorflow as hvd
tf.config.set_visible_devices([], "GPU")
hvd.init()
total = float(hvd.allreduce(tf.constant(hvd.rank() + 1.0), op=hvd.Sum))
sys.exit(0 if (hvd.size(), total) == (2, 3.0) and (hvd.nccl_built() or sys.argv[1] == "cpu") else 1)
"""


def install(nccl: bool, force: bool, say: Callable[[str], None]) -> None:
    """Leave a working Horovod in this environment, or raise with the reason."""
    env = _environment()
    prove = ["horovodrun", "-np", "2", sys.executable, "-c", PROOF, "nccl" if nccl else "cpu"]
    if not force and importlib.util.find_spec("horovod"):
        try:
            _run("Checking the installed Horovod", prove, env, say)
        except Failure:
            say("It does not work as asked, so it is built again.")
        else:
            say("Horovod is installed and a two-rank all-reduce works. --force builds it again.")
            return
    _check_tools(env, nccl)
    pip = [sys.executable, "-m", "pip"]
    if not importlib.util.find_spec("pip"):
        _run("Installing pip", [sys.executable, "-m", "ensurepip"], env, say)
    with tempfile.TemporaryDirectory(prefix="horovod-build-") as scratch:
        work = Path(scratch)
        _run("Installing the build tools", [*pip, "install", *BUILD_TOOLS], env, say)
        (work / "source.txt").write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
        plain = ["--no-deps", "--no-build-isolation", "--no-cache-dir"]
        fetch = [*pip, "download", *plain, "--no-binary=horovod", "--require-hashes"]
        fetch += ["-r", str(work / "source.txt"), "-d", scratch]
        _run(f"Fetching Horovod {VERSION} and checking its hash", fetch, env, say)
        with tarfile.open(work / f"horovod-{VERSION}.tar.gz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(work)
        source = work / f"horovod-{VERSION}"
        apply_patches(source, with_mpi="HOROVOD_WITH_MPI" in env)
        if nccl:
            env |= _nccl_environment()
        build = [*pip, "install", "--verbose", "--force-reinstall", *plain, str(source)]
        _run("Compiling, which takes a few minutes", build, env, say)
    _run("Proving it with an all-reduce on two ranks", prove, env, say)
    say(f"Horovod {VERSION} is installed and works.")


def _environment() -> dict[str, str]:
    env = dict(os.environ)
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", "")])
    with_mpi = shutil.which("mpicxx", path=env["PATH"]) is not None
    for wanted in ("WITH_TENSORFLOW", "WITH_GLOO", "WITHOUT_PYTORCH", "WITHOUT_MXNET"):
        env[f"HOROVOD_{wanted}"] = "1"
    env["HOROVOD_WITH_MPI" if with_mpi else "HOROVOD_WITHOUT_MPI"] = "1"
    env["MAKEFLAGS"] = f"-j{min(8, len(os.sched_getaffinity(0)))}"
    return env


def _check_tools(env: dict[str, str], nccl: bool) -> None:
    def found(*names: str) -> bool:
        return any(shutil.which(name, path=env["PATH"]) for name in names)

    if not found(*(env["CXX"].split()[:1] if env.get("CXX") else ["c++", "g++", "clang++"])):
        raise UsageError(
            "Building Horovod needs a C++ compiler, and none was found. "
            f"Install one (Debian: apt install g++) or name it in CXX. {WITHOUT_HOROVOD}"
        )
    if not found("make"):
        raise UsageError(f"Building Horovod needs make (Debian: apt install make). {WITHOUT_HOROVOD}")
    if nccl and not found("nvcc", f"{env.get('HOROVOD_CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"):
        raise UsageError("--nccl needs the CUDA toolkit. Put nvcc on PATH or set HOROVOD_CUDA_HOME.")


def _nccl_environment() -> dict[str, str]:
    env = {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_LINK": "SHARED"}
    wheel = Path(sysconfig.get_path("purelib"), "nvidia", "nccl")
    if "HOROVOD_NCCL_HOME" in os.environ or not (wheel / "lib/libnccl.so.2").exists():
        return env  # CMake looks for the system's NCCL
    # The linker wants a name that NCCL's wheel lacks. The link stays: the result's RUNPATH names this folder.
    if not (wheel / "lib/libnccl.so").exists():
        (wheel / "lib/libnccl.so").symlink_to("libnccl.so.2")
    return env | {"HOROVOD_NCCL_HOME": str(wheel)}


def _run(title: str, command: Sequence[str], env: dict[str, str], say: Callable[[str], None]) -> None:
    """Run a command, passing on CMake's percentages and keeping the rest for a failure."""
    say(f"{title} ...")
    lines, shown = [], 0
    try:
        process = subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise Failure(f"{title} failed: {error}") from None
    with process:
        for line in process.stdout or ():
            lines.append(line)
            if (percent := re.match(r"\s*\[ *(\d+)%\]", line)) and int(percent[1]) >= shown + 10:
                shown = int(percent[1])
                say(f"  {shown}%")
    if process.returncode:
        with tempfile.NamedTemporaryFile("w", prefix="horovod-", suffix=".log", delete=False) as log:
            log.writelines(lines)
        raise Failure(f"{title} failed:\n{''.join(lines[-15:])}The whole output is in {log.name}. {WITHOUT_HOROVOD}")
