"""Share work outside the step among the ranks. All ranks call these functions together."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from gan_dist import console
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.errors import Failure, cause_of

T = TypeVar("T")
_ROUND = 64
"""The number of blocks that each rank computes between two all-gathers, which bounds the size of a message."""


def everywhere(cluster: Cluster, action: Callable[[], T]) -> T:
    """Like `Cluster.together`, for any exception, so that the ranks can go on in step after one of them has failed."""

    def attempt() -> T:
        try:
            return action()
        except Exception as error:
            if cluster.size == 1 or isinstance(error, Failure):
                raise
            raise Failure(cause_of(error)) from error

    return cluster.together(attempt)


def share_out(cluster: Cluster, title: str, count: int, size: int, function: Callable[[range], T]) -> list[T]:
    """Map `function` over blocks of `size` rows. No block, and so no result, depends on the number of ranks."""
    blocks = [range(start, min(start + size, count)) for start in range(0, count, size)]
    ranks, results = cluster.size, list[T]()
    with console.progress(title, count, brief=True) as report:

        def compute(own: Sequence[range]) -> list[T]:
            found = []
            for rows in own:
                found.append(function(rows))
                report(rows.stop, "")
            return found

        for start in range(0, len(blocks), _ROUND * ranks):
            current = blocks[start : start + _ROUND * ranks]
            shares = cluster.gather(everywhere(cluster, functools.partial(compute, current[cluster.rank :: ranks])))
            results += [shares[index % ranks][index // ranks] for index in range(len(current))]
    return results
