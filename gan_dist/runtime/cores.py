"""The cores that a process may run on."""

import psutil


def cores_of(pid: int | None = None) -> set[int]:
    """`pid` defaults to this process. macOS has no CPU affinity, so there the result is all cores."""
    process = psutil.Process(pid)
    return set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count() or 1))
