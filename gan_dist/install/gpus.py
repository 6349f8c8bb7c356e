"""The NVIDIA GPUs that a process would see, according to the driver."""

import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

_QUERY = ("nvidia-smi", "--query-gpu=uuid,name,compute_cap,driver_version", "--format=csv,noheader")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    capability: int
    """70 for compute capability 7.0."""
    driver: int


def visible_gpus(say: Callable[[str], None]) -> list[Gpu]:
    """The visible GPUs. If nvidia-smi fails, `say` reports that and the list is empty."""
    try:
        answer = subprocess.run(_QUERY, capture_output=True, text=True, timeout=60)
    except FileNotFoundError:
        return []
    except (OSError, subprocess.TimeoutExpired) as error:
        say(f"No GPU is used, because nvidia-smi failed: {error}")
        return []
    rows = re.findall(r"^(\S+), (.+), (\d+)\.(\d), (\d+)\.", answer.stdout, re.MULTILINE)
    if not rows:
        say(f"No GPU is used, because nvidia-smi says: {(answer.stdout + answer.stderr).strip()}")
    gpus = [Gpu(uuid, name, int(major + minor), int(driver)) for uuid, name, major, minor, driver in rows]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if chosen is None else _select(gpus, chosen)


def _select(gpus: list[Gpu], chosen: str) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES, which nvidia-smi ignores. CUDA reads it up to the first entry that names no GPU."""
    if chosen.startswith("MIG-"):  # a process gets one slice, however many are listed
        return gpus[:1]
    selected: list[Gpu] = []
    for entry in map(str.strip, chosen.split(",")):
        named = [gpu for index, gpu in enumerate(gpus) if entry == str(index) or (entry and gpu.uuid.startswith(entry))]
        if len(named) != 1:
            break
        selected += named
    return selected
