"""The three ways to synchronise, on the demo's data and networks: quality and speed, and speed with a slow rank."""

import tempfile
from pathlib import Path

from common import HERE, horovodrun, rate, train

print("sync        fd-builtin  images/s  with one rank 3x slower")
for sync in ("sync-sgd", "sma", "async-sgd"):
    with tempfile.TemporaryDirectory() as even, tempfile.TemporaryDirectory() as uneven:
        lines = train(horovodrun(2), f"--sync {sync} --steps 2000 --eval-every 2000", Path(even))
        slowed = train(horovodrun(2), f"--sync {sync} --steps 300", Path(uneven), [HERE / "slow_rank.py"])
    print(f"{sync:<12}{lines[-1]['eval/builtin/fd']:<12.2f}{rate(lines):<10.0f}{rate(slowed):.0f}", flush=True)
