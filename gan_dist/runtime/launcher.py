"""What the launcher says about this process. Nothing here imports TensorFlow or MPI."""

import contextlib
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from gan_dist.errors import UsageError

_LAUNCHERS = {"prterun", "prted", "mpirun", "mpiexec", "orted", "horovodrun", "slurmstepd"}


@dataclass(frozen=True)
class Launch:
    name: str | None = None
    """horovodrun, horovodrun --gloo, mpirun, srun or TF_CONFIG; None is a plain process."""
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def detect() -> Launch:
    env = os.environ

    def launch(name: str, rank: str, size: str, local_rank: str, local_size: str) -> Launch:
        return Launch(name, int(env[rank]), int(env[size]), int(env.get(local_rank, 0)), int(env.get(local_size, 1)))

    if "HOROVOD_RANK" in env and "HOROVOD_SIZE" in env:
        return launch("horovodrun --gloo", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE")
    if "OMPI_COMM_WORLD_RANK" in env and "OMPI_COMM_WORLD_SIZE" in env:
        # horovodrun can be recognised only by the two options that it always passes to mpirun.
        by_horovod = env.get("OMPI_MCA_pml") == "ob1" and "^openib" in env.get("OMPI_MCA_btl", "")
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        return launch("horovodrun" if by_horovod else "mpirun", *names)
    # A batch script has SLURM_PROCID too, but no step. The shell of salloc is a step with a reserved number.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env and int(env.get("SLURM_STEP_ID", 0)) < 0xFFFFFFF0:
        rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        return Launch("srun", rank, size, int(env.get("SLURM_LOCALID", 0)), _slurm_local_size())
    if "PMI_RANK" in env and "PMI_SIZE" in env:  # MPICH and Intel MPI
        return launch("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    return _from_tf_config(env["TF_CONFIG"]) if "TF_CONFIG" in env else Launch()


def refuse_pytorch_launchers(launch: Launch) -> None:
    """torchrun, accelerate and Kubeflow's PyTorchJob set these. Each of their processes would train alone."""
    size = os.environ.get("WORLD_SIZE", "")
    is_set = size.isdecimal() and int(size) > 1 and os.environ.keys() & {"RANK", "LOCAL_RANK", "NODE_RANK"}
    if is_set and (launch.name is None or (launch.name == "srun" and launch.size != int(size))):
        raise UsageError(
            f"WORLD_SIZE is {size}, as under torchrun, whose processes cannot train together here. Launch with "
            "horovodrun, mpirun or srun, or unset WORLD_SIZE and use --workers."
        )


def python() -> list[str]:
    """This interpreter, for a child process. The working folder may be a download, so nothing is imported from it."""
    is_checkout = Path.cwd() == Path(__file__).parents[2]
    return [sys.executable, *([] if is_checkout else ["-P"])]


def launcher_process() -> psutil.Process | None:
    """The nearest ancestor of this process that is a launcher."""
    with contextlib.suppress(psutil.Error):
        if detect().name not in (None, "TF_CONFIG"):
            return next((parent for parent in psutil.Process().parents() if parent.name() in _LAUNCHERS), None)
    return None


def launchers_terminal() -> BinaryIO | None:
    """The terminal to which the launcher passes this rank's output, if it is on this host."""
    with contextlib.suppress(OSError):
        if (launcher := launcher_process()) and os.environ.get("TERM") != "dumb":
            output = os.readlink(f"/proc/{launcher.pid}/fd/1")
            if output.startswith(("/dev/pts/", "/dev/tty")):
                return os.fdopen(os.open(output, os.O_WRONLY | os.O_NOCTTY), "wb", buffering=0)
    return None


def _slurm_local_size() -> int:
    """SLURM writes the tasks of each node like 2(x3),1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[min(int(os.environ.get("SLURM_NODEID", 0)), len(counts) - 1)]


def _from_tf_config(text: str) -> Launch:
    try:
        config = json.loads(text)
        chiefs, workers = config["cluster"].get("chief", []), config["cluster"].get("worker", [])
        rank = int(config["task"]["index"]) + (len(chiefs) if config["task"]["type"] == "worker" else 0)
        hosts = [address.rpartition(":")[0] for address in chiefs + workers]
        return Launch("TF_CONFIG", rank, len(hosts), hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank]))
    except (ValueError, LookupError, TypeError, AttributeError):
        return Launch()  # `join` refuses the bad TF_CONFIG later, where the error can be reported
