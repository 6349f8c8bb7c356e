"""How long `default` takes to reach the score that `mnist` has after 15 minutes: race.py DATA."""

import sys
import tempfile
from pathlib import Path

from common import horovodrun, train

SCORE = "eval/builtin/fd"


def scores(name: str, flags: str) -> list[tuple[float, float]]:
    """Seconds in the training loop, scoring included, and the score."""
    with tempfile.TemporaryDirectory() as out:
        lines = train(horovodrun(2), f"--data {sys.argv[1]} --preset {name} {flags}", Path(out))
    found = [(line["seconds"], line[SCORE]) for line in lines if SCORE in line]
    print(name, *(f"{seconds:.0f} s: {score:.2f}" for seconds, score in found), sep="\n  ", flush=True)
    return found


allowed, goal = scores("mnist", "--batch-size 128 --epochs 1000 --minutes 15 --eval-every 500")[-1]
reached = [seconds for seconds, score in scores("default", "--steps 10000 --eval-every 500") if score <= goal]
verdict = f"after {reached[0]:.0f} s, {reached[0] / allowed:.2f} of the time" if reached else "not in 10,000 steps"
print(f"mnist has {goal:.2f} after {allowed:.0f} s; default reaches that {verdict}")
