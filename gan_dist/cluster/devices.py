"""This rank's share of its machine: cores, a GPU, and the precision that they do fastest."""

import contextlib
import math
import os
import shutil
import subprocess
from pathlib import Path

import tensorflow as tf

from gan_dist.cluster.launcher import Launch
from gan_dist.errors import UsageError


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


def claim_threads(launch: Launch, bitwise: bool) -> None:
    """How a sum is split over threads changes its rounding, so `bitwise` pins them to one."""
    threads = 1 if bitwise else int(os.environ.get("TF_NUM_INTRAOP_THREADS") or thread_share(launch.local_size))
    with contextlib.suppress(RuntimeError):  # the user's program has started TensorFlow, and its choice stands
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(min(2, threads))


def make_deterministic() -> None:
    if threads() != 1:
        raise UsageError(
            "--bitwise needs TensorFlow on one thread, and it has already started on more. Pass "
            "--bitwise when resuming "
            "too; in Python, call fit before anything else uses TensorFlow."
        )
    if on_gpu():
        tf.config.experimental.enable_op_determinism()


def threads() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or len(os.sched_getaffinity(0))


def claim_gpus(device: str, launch: Launch, every: bool) -> None:
    """Leave visible one GPU for this rank or, with `every`, its whole share of the host's."""
    gpus = [] if device == "cpu" else tf.config.list_physical_devices("GPU")
    if device == "gpu" and not gpus:
        raise UsageError(f"--device gpu, but TensorFlow sees no GPU. {hidden_gpus() or 'Use --device cpu.'}")
    # A scheduler that hands each task its own GPU shows each just one.
    if 1 < len(gpus) < launch.local_size or (len(gpus) == 1 < launch.local_size and launch.name != "srun"):
        gpus_are_split = len(gpus) == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
        if not gpus_are_split:
            raise UsageError(
                f"This host has {launch.local_size} ranks and {len(gpus)} GPUs. Start one rank a GPU, "
                "or use --device cpu."
            )
    mine = gpus[launch.local_rank % len(gpus) :: launch.local_size] if gpus else []
    with contextlib.suppress(RuntimeError):  # as above
        tf.config.set_visible_devices(mine if every else mine[:1], "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)


def on_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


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


def describe() -> str:
    if gpus := tf.config.get_visible_devices("GPU"):
        return " + ".join(tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus)
    return f"CPU, {threads()} thread{'s' * (threads() > 1)}"


def fast_precisions() -> set[str]:
    """The narrow types for which this rank has hardware."""
    if gpus := tf.config.get_visible_devices("GPU"):
        major = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0))[0]
        return {name for name, least in (("bfloat16", 8), ("float16", 7)) if major >= least}
    with contextlib.suppress(OSError):
        flags = set(Path("/proc/cpuinfo").read_text().split())
        if flags & {"avx512_bf16", "amx_bf16"} and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0":
            return {"bfloat16"}
    return set()
