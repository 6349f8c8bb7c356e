"""This rank's share of its machine's cores."""

import contextlib
import math
import os
from pathlib import Path

import psutil
import tensorflow as tf

from gan_dist.errors import UsageError
from gan_dist.runtime.cores import cores_of
from gan_dist.runtime.launcher import Launch


def thread_share(local_size: int) -> int:
    """The host's cores divided among its ranks, but no more than the cores that the launcher has bound this rank to."""
    own = cores_of()
    shared = set(own)
    with contextlib.suppress(psutil.Error):
        shared |= cores_of(os.getppid()) if local_size > 1 else set()
    return max(1, min(len(own), int(min(len(shared), _cpu_quota())) // local_size))


def _cpu_quota() -> float:
    """A container's CPU limit in cores, which the affinity mask does not show."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return math.inf


def thread_count(local_size: int, bitwise: bool) -> int:
    """How a sum is split over threads changes its rounding, so `bitwise` uses one thread."""
    return 1 if bitwise else int(os.environ.get("TF_NUM_INTRAOP_THREADS") or thread_share(local_size))


def claim_threads(launch: Launch, bitwise: bool) -> None:
    count = thread_count(launch.local_size, bitwise)
    with contextlib.suppress(RuntimeError):  # the user's program has started TensorFlow, so keep its threads
        tf.config.threading.set_intra_op_parallelism_threads(count)
        tf.config.threading.set_inter_op_parallelism_threads(min(2, count))


def require_one_thread() -> None:
    if threads_in_use() != 1:
        raise UsageError(
            "--bitwise needs TensorFlow on one thread, and it has already started on more. Pass --bitwise when "
            "resuming too. In Python, call fit first, or set TF_NUM_INTRAOP_THREADS=1 before load."
        )


def threads_in_use() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or len(cores_of())
