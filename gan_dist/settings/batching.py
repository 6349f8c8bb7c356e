"""Defaults for the batch size and the group size, and the check that every worker gets a group."""

import math

from gan_dist.errors import UsageError

_LARGEST_DEFAULT_GROUP = 16
_SMALLEST_FITTED_GROUP = 4
"""Batch norm over fewer samples trains badly, so the batch grows rather than a group shrinking below this size."""


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def default_group(batch_size: int) -> int:
    return max(size for size in divisors(batch_size) if size <= max(1, min(_LARGEST_DEFAULT_GROUP, batch_size // 4)))


def fitted(batch_size: int, group_size: int, workers: int) -> tuple[int, int]:
    """A batch size and group size near these that give every worker a group. Unchanged if there are enough groups."""
    if batch_size // group_size >= workers:
        return batch_size, group_size
    even = 2 * math.ceil(batch_size / workers / 2)  # even, so that a resume on more workers can halve the group
    size = min(group_size, max(_SMALLEST_FITTED_GROUP, even))
    return size * workers, size


def check_workers(batch_size: int, group_size: int, workers: int, resuming: bool = False) -> None:
    groups = batch_size // group_size
    if workers <= groups:
        return
    remedies = [f"use at most {groups} workers"]
    if not resuming:
        remedies.append(f"pass --batch-size {workers * group_size} --group-size {group_size}")
    if sizes := [size for size in divisors(group_size if resuming else batch_size) if batch_size // size >= workers]:
        effect = f", after which {regrouping(group_size, sizes[-1])}" if resuming else ""
        remedies.append(f"pass --group-size {sizes[-1]}{effect}")
    elif resuming:
        remedies.append(
            f"start a new --out from these weights, with --init-from and --batch-size {workers * group_size}"
        )
    raise UsageError(
        f"There are {workers} workers, and --batch-size {batch_size} has only {groups} groups of {group_size}. "
        f"Each worker needs a group: {', or '.join(remedies)}."
    )


def regrouping(old: int, new: int) -> str:
    """Describe the effect of resuming a run with smaller groups."""
    return (
        f"batch norm and other layers that mix samples see {new} at a time instead of {old}; the batch stays the same"
    )
