"""Check the driver, nvcc, NCCL and cuDNN that a build for NVIDIA GPUs needs, and that they support the GPUs."""

import importlib.metadata
import os
import re
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from gan_dist.errors import UsageError
from gan_dist.install.gpus import Gpu
from gan_dist.install.tools import compiler, output_of, trial_error

WITHOUT_NCCL = "Without NCCL the GPUs still train, and all-reduce through the host: `make demo NCCL=0`, or --no-nccl."
_CUDA_EXTRA = "pip install -c constraints.txt '.[cuda]'"
_TOOLKIT = (
    "Install NVIDIA's CUDA 12 toolkit (Debian 13, from non-free: apt install nvidia-cuda-toolkit), "
    f"and put its nvcc on PATH or set HOROVOD_CUDA_HOME. {WITHOUT_NCCL}"
)
_LEAST_DRIVER = {12: 525, 13: 580}
_FIRST_BY_PTX, _LEAST_DRIVER_FOR_PTX = 90, 555
"""From the H100 on, most of TensorFlow's kernels come only as PTX 8.5, which the driver has to compile."""
_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"
_SYSTEM_NCCL = ("/usr", "/usr/local", "/usr/local/cuda")
_KERNEL = "#include <cmath>\n#include <cuda_fp16.h>\n#include <stdexcept>\n__global__ void kernel() {}\n"


def check_driver(gpus: Sequence[Gpu]) -> None:
    for gpu in gpus:
        if gpu.driver < (least := _LEAST_DRIVER_FOR_PTX if gpu.capability >= _FIRST_BY_PTX else _LEAST_DRIVER[12]):
            raise UsageError(
                f"On the {gpu.name}, TensorFlow needs NVIDIA's driver {least} or later, and this machine has "
                f"{gpu.driver}. Upgrade it, or stay on the CPU with `make demo GPU=0`."
            )


def check_nvcc(gpus: Sequence[Gpu]) -> None:
    nvcc = _nvcc()
    release = re.search(r"release ((\d+)\.\d+)", output_of([nvcc, "--version"]))
    if not release or int(release[2]) not in _LEAST_DRIVER:
        raise UsageError(f"{nvcc} is from neither CUDA 12 nor CUDA 13. {_TOOLKIT}")
    named, least_driver = f"{nvcc} (CUDA {release[1]})", _LEAST_DRIVER[int(release[2])]
    oldest = min(map(int, re.findall(r"sm_(\d+)", output_of([nvcc, "--list-gpu-code"]))), default=0)
    for gpu in gpus:
        if gpu.capability < oldest:
            raise UsageError(f"{named} no longer compiles for the {gpu.name}. {_TOOLKIT}")
        if gpu.driver < least_driver:
            raise UsageError(f"{named} needs driver {least_driver}, and this machine has {gpu.driver}. {_TOOLKIT}")
    cxx = compiler()[0]
    if error := trial_error([nvcc, "-ccbin", cxx, "-c"], "trial.cu", _KERNEL):
        raise UsageError(
            f"{named} does not work with {cxx}:\n{error}\n"
            f"Name a compiler that it supports, as in CXX=g++-13, or install a later toolkit. {WITHOUT_NCCL}"
        )


def check_chosen_nccl() -> None:
    """Check HOROVOD_NCCL_HOME, if the user has set it. Otherwise NCCL comes with the cuda extra."""
    if (home := os.environ.get("HOROVOD_NCCL_HOME")) and not _has_nccl(home):
        raise UsageError(
            f"HOROVOD_NCCL_HOME={home} holds no NCCL: include/nccl.h is missing. "
            f"Correct it, or unset it to use the NCCL of the cuda extra: {_CUDA_EXTRA}"
        )


def check_cudnn(gpus: Sequence[Gpu]) -> None:
    """cuDNN 9.11 dropped support for GPUs before Turing, including the V100."""
    for wheel in importlib.metadata.distributions(name="nvidia-cudnn-cu12"):
        for gpu in gpus:
            if gpu.capability < 75 and tuple(map(int, wheel.version.split(".")[:2])) >= (9, 11):
                raise UsageError(
                    f"cuDNN {wheel.version} does not support the {gpu.name}. Run: pip install 'nvidia-cudnn-cu12<9.11'"
                )


def nccl_environment(path: str) -> dict[str, str]:
    """The variables that make Horovod build with NCCL, given the build's PATH."""
    nvcc = _nvcc()
    env = {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_LINK": "SHARED", "CUDACXX": nvcc}
    env["CUDAHOSTCXX"] = compiler()[0]  # CMake would try nvcc with the system's compiler, whatever CXX says
    if shutil.which("nvcc", path=path) != nvcc:  # Horovod asks the first nvcc on PATH which cards to compile for
        env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.path.dirname(nvcc), path])
    check_chosen_nccl()
    if os.environ.get("HOROVOD_NCCL_HOME") or os.environ.get("HOROVOD_NCCL_INCLUDE"):
        return env
    wheel = Path(sysconfig.get_path("purelib"), "nvidia", "nccl")
    if _has_nccl(wheel):
        # The linker needs libnccl.so, which the wheel lacks. Keep the symlink: the build's RUNPATH names this folder.
        if not (wheel / "lib/libnccl.so").exists():
            (wheel / "lib/libnccl.so").symlink_to("libnccl.so.2")
        return env | {"HOROVOD_NCCL_HOME": str(wheel)}
    prefixes = [f"{Path(nvcc).parent}/..", *os.environ.get("CMAKE_PREFIX_PATH", "").split(os.pathsep), *_SYSTEM_NCCL]
    if not any(_has_nccl(prefix) for prefix in prefixes if prefix):
        raise UsageError(
            f"NCCL was not found. It comes with the cuda extra: {_CUDA_EXTRA}. "
            f"Or name another in HOROVOD_NCCL_HOME. {WITHOUT_NCCL}"
        )
    return env


def _has_nccl(home: str | Path) -> bool:
    return Path(home, "include/nccl.h").exists()


def _nvcc() -> str:
    home = os.environ.get("HOROVOD_CUDA_HOME")
    if nvcc := shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which(_USUAL_NVCC):
        return nvcc
    where = f" in HOROVOD_CUDA_HOME={home}" if home else ""
    raise UsageError(f"Building Horovod with NCCL needs nvcc, and none was found{where}. {_TOOLKIT}")
