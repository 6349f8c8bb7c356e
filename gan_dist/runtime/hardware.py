"""This rank's hardware: its name, what affects its rounding, and the precisions that it computes fast."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil
import tensorflow as tf

from gan_dist.errors import UsageError
from gan_dist.runtime.devices import gpus_in_use, on_gpu
from gan_dist.runtime.threads import threads_in_use

_ROUNDING_SWITCHES = ("TF_ENABLE_ONEDNN_OPTS", "ONEDNN_MAX_CPU_ISA")
_WITHOUT_BFLOAT16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")


def describe(cpu_threads: int | None = None) -> str:
    if gpus := gpus_in_use():
        return " + ".join(tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus)
    count = cpu_threads or threads_in_use()
    return f"CPU, {count} thread{'s' if count > 1 else ''}"


def arithmetic() -> str:
    """Describe the hardware and libraries that determine this rank's rounding, apart from its thread count."""
    libraries = f"TensorFlow {tf.__version__}, Keras {importlib.metadata.version('keras')}"
    if on_gpu():
        return f"{describe()}, {libraries}"
    switches = [f"{name}={os.environ[name]}" for name in _ROUNDING_SWITCHES if name in os.environ]
    return ", ".join([_cpu_info().get("model name", platform.machine()), *_vector_units()[:1], *switches, libraries])


def memory() -> int:
    """This host's RAM in bytes, or less if a container, a scheduler or GAN_DIST_MEMORY limits this process."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if given := os.environ.get("GAN_DIST_MEMORY"):
        if not (re.fullmatch(r"[0-9]+\.?[0-9]*", given) and float(given)):
            raise UsageError(f"GAN_DIST_MEMORY must be a number of GiB, such as 16, not {given!r}.")
        limits.append(int(float(given) * 2**30))
    return min(limits)


def _cgroup_limits(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """The memory limits of this process's control group and of those above it, in both versions of that interface."""
    files = {"": (root, "memory.max"), "memory": (root / "memory", "memory.limit_in_bytes")}
    lines = []
    with contextlib.suppress(OSError):
        lines = groups.read_text().splitlines()
    for _, controller, name in (line.split(":", 2) for line in lines):
        if controller in files:
            (mount, file), own = files[controller], Path(name.lstrip("/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):
                    yield int((mount / group / file).read_text())


def _cpu_info() -> dict[str, str]:
    with contextlib.suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        return {name.strip(): value.strip() for name, _, value in lines}
    return {}


def _vector_units() -> list[str]:
    """The CPU's vector instruction sets, the newest first."""
    flags = _cpu_info().get("flags", "").split()
    return [name for name in ("amx_bf16", "avx512_bf16", "avx512f", "avx2") if name in flags]


@functools.cache
def has_only_avx2() -> bool:
    """Whether oneDNN is enabled, and AVX2 is the newest instruction set that it can use."""
    is_capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith("AVX2")
    return os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and (is_capped or _vector_units() == ["avx2"])


def fast_precisions() -> set[str]:
    """The 16-bit float types that this rank's hardware supports."""
    if gpus := gpus_in_use():
        major = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0))[0]
        return {name for name, least in (("bfloat16", 8), ("float16", 7)) if major >= least}
    return cpu_precisions()


def cpu_precisions() -> set[str]:
    is_capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _WITHOUT_BFLOAT16
    is_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0"
    return {"bfloat16"} if {"avx512_bf16", "amx_bf16"} & set(_vector_units()) and not (is_capped or is_off) else set()


def uses_onednn() -> bool:
    return platform.machine() == "x86_64" and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
