"""What --backup costs: a run that uploads to MinIO, against the same run without it.

backup.py [flags of train]; by default the demo.

The cost is less than the noise between two timed runs. So both train at once, on a core each, and swap cores five
times a second. MinIO has no core of its own, and slows both alike.
"""

import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import HERE, TRAIN, rate

from gan_dist.run_storage.logs import read_metrics

ROUNDS = 5
CORES = sorted(os.sched_getaffinity(0))[:2]
FLAGS = ["--device=cpu", "--steps=850", "--checkpoint-every=250", *sys.argv[1:]]


def pin(process: psutil.Process, core: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {core})


def side_by_side(work: Path, url: str) -> float:
    """The speed with the backup over the speed without."""
    outs = {work / "with": [f"--backup={url}"], work / "without": []}
    with (work / "log").open("w") as log:
        jobs = [
            psutil.Popen(["taskset", "-c", str(core), sys.executable, *TRAIN, *FLAGS, *more, "--out", out], stdout=log)
            for core, (out, more) in zip(CORES, outs.items(), strict=True)
        ]
    cores = itertools.cycle([CORES, CORES[::-1]])
    while running := [job for job in jobs if job.poll() is None]:
        for job, core in zip(running, next(cores), strict=False):
            pin(job, core)
        time.sleep(0.2)
    if any(job.returncode for job in jobs):
        sys.exit("A run failed.")
    backed_up, plain = (rate(read_metrics(out / "metrics.jsonl")) for out in outs)
    return backed_up / plain


def main() -> None:
    sys.path.append(str(HERE.parent / "tests"))
    import s3

    ratios = []
    with tempfile.TemporaryDirectory() as scratch, s3.Minio(Path(scratch) / "minio") as server:
        os.environ.update(server.env)
        for number in range(ROUNDS):
            (work := Path(scratch) / f"round-{number}").mkdir()
            bucket = server.upload(work, work.name)
            ratios.append(side_by_side(work, f"{bucket}/run"))
            print(f"round {number}: {ratios[-1]:.3f}", flush=True)
    print(f"with --backup / without: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
