"""How every peer is timed."""

import time
from collections.abc import Callable

BATCHES = {"mnist": 128, "radford": 128, "cyclegan": 2, "stylegan2": 32}
SHAPES = {"mnist": (28, 28, 1), "radford": (64, 64, 3), "cyclegan": (128, 128, 3), "stylegan2": (32, 32, 3)}
WARM_UP = 3


def report(step: Callable[[], object], case: str, steps: int, rank: int, wait: Callable[[], object] = bool) -> None:
    """`wait` returns when the steps are done. The peers' real images already lie in memory, which favours them."""
    for _ in range(WARM_UP):
        step()
    wait()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    if rank == 0:
        print(f"images_per_second {steps * BATCHES[case] / (time.perf_counter() - began)}", flush=True)
