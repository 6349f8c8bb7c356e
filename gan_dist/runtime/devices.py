"""Which GPUs this rank computes on."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any
from uuid import UUID

import tensorflow as tf

from gan_dist.errors import Failure, UsageError
from gan_dist.runtime.launcher import Launch, detect
from gan_dist.runtime.threads import claim_threads, require_one_thread

_most_gpus: int | None = None
"""How many of the visible GPUs this rank computes on. None until `claim_gpus` is called."""


def claim_gpus(device: str, launch: Launch, every: bool) -> None:
    """Take one GPU for this rank or, with `every`, its whole share of the visible GPUs."""
    global _most_gpus
    gpus = [] if device == "cpu" else tf.config.list_physical_devices("GPU")
    _require(device, gpus)
    _most_gpus = 0 if device == "cpu" else len(gpus) if every else 1
    mine = gpus[launch.local_rank % len(gpus) :: launch.local_size] if gpus else []
    with contextlib.suppress(RuntimeError):  # the user's program has started TensorFlow, so keep its devices
        tf.config.set_visible_devices(mine[:_most_gpus], "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)


def for_inference(device: str) -> str:
    """The name of the device for inference. No GPU is hidden that a later `fit` in this process could need."""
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
    """Turn off TF32. From Ampere on, TensorFlow would otherwise multiply float32 with a 10-bit mantissa."""
    tf.config.experimental.enable_tensor_float_32_execution(False)


def gpus_in_use() -> list[Any]:
    return tf.config.get_visible_devices("GPU")[:_most_gpus]


def on_gpu() -> bool:
    return bool(gpus_in_use())


def placement() -> contextlib.AbstractContextManager[Any]:
    """A context that forces the CPU if TensorFlow had started before its GPUs could be hidden."""
    return tf.device("CPU:0") if tf.config.get_visible_devices("GPU") and not on_gpu() else contextlib.nullcontext()


def gpu_uuids() -> list[str]:
    """The UUIDs of the GPUs in use. Each rank numbers its GPUs in its own way, so only a UUID identifies one."""
    # Unlike the first version of this function, the second tells MIG instances apart.
    answers = (_ask_driver(gpu, "cuDeviceGetUuid_v2", 16) for gpu in gpus_in_use())
    return [f"GPU-{UUID(bytes=answer)}" for answer in answers]


def gpu_memory() -> int:
    """The bytes of the smallest GPU in use."""
    return min(int.from_bytes(_ask_driver(gpu, "cuDeviceTotalMem_v2", 8), sys.byteorder) for gpu in gpus_in_use())


def _ask_driver(gpu: Any, function: str, length: int) -> bytes:
    driver, handle, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(length)
    ordinal = int(gpu.name.rpartition(":")[2])
    if status := (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(handle), ordinal)
        or getattr(driver, function)(answer, handle)
    ):
        raise Failure(f"NVIDIA's driver does not identify GPU {ordinal} (error {status}). Check nvidia-smi.")
    return answer.raw


def check_gpu_count(device: str, ranks: int) -> None:
    """Refuse more ranks than GPUs, assuming that every rank will see the GPUs that this process sees."""
    if device != "cpu" and 0 < (count := len(tf.config.list_physical_devices("GPU"))) < ranks:
        raise UsageError(f"This host has {count} GPUs for {ranks} ranks. Start one rank a GPU, or use --device cpu.")


def hidden_gpus() -> str | None:
    """A message if the driver has a GPU that TensorFlow cannot use."""
    if tf.config.list_physical_devices("GPU") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    if "GPU 0" not in listing:
        return None
    return (
        f"THE GPU IS NOT USED. The driver sees {listing.splitlines()[0].partition(' (')[0]}, and TensorFlow does not. "
        "Install its CUDA libraries with: pip install 'tensorflow[and-cuda]' 'nvidia-cudnn-cu12<9.11'"
    )


def make_deterministic() -> None:
    require_one_thread()
    if on_gpu():
        tf.config.experimental.enable_op_determinism()
