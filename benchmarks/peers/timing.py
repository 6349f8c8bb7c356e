"""How every peer is timed. Their real images already lie in memory, which favours them."""

import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path

BATCHES = {"mnist": 128, "radford": 128, "cyclegan": 2, "stylegan2": 32, "stylegan2-ada": 32, "compact": 8, "rrdb": 4}
SHAPES = {"mnist": (28, 28, 1), "radford": (64, 64, 3), "cyclegan": (128, 128, 3)}
SHAPES |= dict.fromkeys(["stylegan2", "stylegan2-ada"], (32, 32, 3))
BATCHES |= {"autoencoder": 4, "cut": 2}
SHAPES |= {"autoencoder": (64, 64, 3), "cut": (128, 128, 3)}
SHAPES |= {"compact": (192, 192, 3), "rrdb": (128, 128, 3)}
WARM_UP = 3


def report(
    step: Callable[[], object], case: str, steps: int, rank: int, out: str | None, wait: Callable[[], object] = bool
) -> None:
    """Print the speed over so many steps; or with `out`, log there after every so many, for ever.

    `wait` returns when the steps are done.
    """
    for _ in range(WARM_UP):
        step()
    wait()
    began = time.perf_counter()
    for line in itertools.count(1) if out else [1]:
        for _ in range(steps):
            step()
        wait()
        images, seconds = line * steps * BATCHES[case], time.perf_counter() - began
        if rank == 0 and out:
            Path(out).mkdir(exist_ok=True)
            with Path(out, "metrics.jsonl").open("a") as file:
                print(json.dumps({"images": images, "seconds": seconds}), file=file)
        elif rank == 0:
            print(f"images_per_second {images / seconds}", flush=True)
