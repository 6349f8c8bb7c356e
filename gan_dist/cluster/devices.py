"""This rank's share of its machine: cores, a GPU, and the precision that they do fastest."""

import contextlib
import ctypes
import importlib.metadata
import math
import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import UUID

import tensorflow as tf

from gan_dist.cluster.launcher import Launch, detect
from gan_dist.errors import Failure, UsageError

_ROUNDING_SWITCHES = ("TF_ENABLE_ONEDNN_OPTS", "ONEDNN_MAX_CPU_ISA")
_most_gpus: int | None = None
"""How many of the visible GPUs this rank computes on. None before the first claim."""


def thread_share(local_size: int) -> int:
    """The host's cores divided among its ranks, and no more than a launcher has bound this one to."""
    own = os.sched_getaffinity(0)
    shared = set(own)
    with contextlib.suppress(OSError):
        shared |= os.sched_getaffinity(os.getppid()) if local_size > 1 else set()
    return max(1, min(len(own), int(min(len(shared), _cpu_quota())) // local_size))


def _cpu_quota() -> float:
    """A container's limit, which the list of cores does not show."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return math.inf


def thread_count(local_size: int, bitwise: bool) -> int:
    """How a sum is split over threads changes its rounding, so `bitwise` pins them to one."""
    return 1 if bitwise else int(os.environ.get("TF_NUM_INTRAOP_THREADS") or thread_share(local_size))


def claim_threads(launch: Launch, bitwise: bool) -> None:
    threads = thread_count(launch.local_size, bitwise)
    with contextlib.suppress(RuntimeError):  # the user's program has started TensorFlow, and its choice stands
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(min(2, threads))


def make_deterministic() -> None:
    if threads() != 1:
        raise UsageError(
            "--bitwise needs TensorFlow on one thread, and it has already started on more. Pass --bitwise when "
            "resuming too. In Python, call fit first, or set TF_NUM_INTRAOP_THREADS=1 before load."
        )
    if on_gpu():
        tf.config.experimental.enable_op_determinism()


def threads() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or len(os.sched_getaffinity(0))


def claim_gpus(device: str, launch: Launch, every: bool) -> None:
    """Take one GPU for this rank or, with `every`, its whole share of those that it sees."""
    global _most_gpus
    gpus = [] if device == "cpu" else tf.config.list_physical_devices("GPU")
    _require(device, gpus)
    _most_gpus = 0 if device == "cpu" else len(gpus) if every else 1
    mine = gpus[launch.local_rank % len(gpus) :: launch.local_size] if gpus else []
    with contextlib.suppress(RuntimeError):  # as above
        tf.config.set_visible_devices(mine[:_most_gpus], "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)


def for_inference(device: str) -> str:
    """The name of the device to draw on. It hides nothing that a later `fit` in this process could need."""
    if device not in ("auto", "cpu", "gpu"):
        raise UsageError(f"device must be auto, cpu or gpu, not {device!r}.")
    if _most_gpus is None:
        claim_threads(detect(), bitwise=False)
        claim_gpus("auto", detect(), every=True)
    use_whole_float32()
    visible = tf.config.get_visible_devices("GPU")
    _require(device, visible)
    return "GPU:0" if visible and device != "cpu" else "CPU:0"


def _require(device: str, gpus: Sequence[Any]) -> None:
    if device == "gpu" and not gpus:
        raise UsageError(f"--device gpu, but TensorFlow sees no GPU. {hidden_gpus() or 'Use --device cpu.'}")


def use_whole_float32() -> None:
    """From Ampere on, TensorFlow would multiply float32 as TF32, with 10 bits."""
    tf.config.experimental.enable_tensor_float_32_execution(False)


def gpus_in_use() -> list[Any]:
    return tf.config.get_visible_devices("GPU")[:_most_gpus]


def on_gpu() -> bool:
    return bool(gpus_in_use())


def placement() -> contextlib.AbstractContextManager[Any]:
    """Keeps to the CPU where TensorFlow had started before a GPU could be hidden."""
    return tf.device("CPU:0") if tf.config.get_visible_devices("GPU") and not on_gpu() else contextlib.nullcontext()


def gpu_uuids() -> list[str]:
    """Of the GPUs in use. Ranks number their GPUs each in their own way, so only these tell two apart."""
    uuids = []
    for gpu in gpus_in_use():
        driver, handle, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
        ordinal = int(gpu.name.rpartition(":")[2])
        if status := (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(handle), ordinal)
            or driver.cuDeviceGetUuid_v2(uuid, handle)  # unlike the first version, it tells MIG instances apart
        ):
            raise Failure(f"NVIDIA's driver does not identify GPU {ordinal} (error {status}). Check nvidia-smi.")
        uuids.append(f"GPU-{UUID(bytes=uuid.raw)}")
    return uuids


def check_gpu_count(device: str, ranks: int) -> None:
    """For ranks that will all see what this process sees."""
    if device != "cpu" and 0 < (count := len(tf.config.list_physical_devices("GPU"))) < ranks:
        raise UsageError(f"This host has {count} GPUs for {ranks} ranks. Start one rank a GPU, or use --device cpu.")


def hidden_gpus() -> str | None:
    """A message if the driver has a GPU that TensorFlow cannot use."""
    if tf.config.list_physical_devices("GPU") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    listing = ""
    if shutil.which("nvidia-smi"):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            listing = subprocess.run(
                ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20, check=False
            ).stdout
    if "GPU 0" not in listing:
        return None
    return (
        f"THE GPU IS NOT USED. The driver sees {listing.splitlines()[0].partition(' (')[0]}, and TensorFlow does not. "
        "Install its CUDA libraries with: pip install 'tensorflow[and-cuda]'"
    )


def describe(cpu_threads: int | None = None) -> str:
    if gpus := gpus_in_use():
        return " + ".join(tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus)
    count = cpu_threads or threads()
    return f"CPU, {count} thread{'s' * (count > 1)}"


def arithmetic() -> str:
    """What decides how this rank rounds, apart from its threads."""
    libraries = f"TensorFlow {tf.__version__}, Keras {importlib.metadata.version('keras')}"
    if on_gpu():
        return f"{describe()}, {libraries}"
    switches = [f"{name}={os.environ[name]}" for name in _ROUNDING_SWITCHES if name in os.environ]
    return ", ".join([_cpu_info().get("model name", platform.machine()), *_vector_units()[:1], *switches, libraries])


def _cpu_info() -> dict[str, str]:
    with contextlib.suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        return {name.strip(): value.strip() for name, _, value in lines}
    return {}


def _vector_units() -> list[str]:
    """The newest first."""
    flags = _cpu_info().get("flags", "").split()
    return [name for name in ("amx_bf16", "avx512_bf16", "avx512f", "avx2") if name in flags]


def fast_precisions() -> set[str]:
    """The narrow types for which this rank has hardware."""
    if gpus := gpus_in_use():
        major = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0))[0]
        return {name for name, least in (("bfloat16", 8), ("float16", 7)) if major >= least}
    if {"avx512_bf16", "amx_bf16"} & set(_vector_units()) and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0":
        return {"bfloat16"}
    return set()
