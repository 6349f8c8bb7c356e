"""The cores that a process may run on."""

import psutil


def cores_of(pid: int | None = None) -> set[int]:
    """By default this process. macOS binds none, so there it is all of them."""
    process = psutil.Process(pid)
    return set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count() or 1))
