"""The exchange on shaped links between two namespaces (needs root), a model of it, and a projection from that."""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import HERE, call, train

sys.path.insert(0, str(HERE.parent / "tests"))
from namespaces import two_hosts

LINKS = {"100mbit": 100e6, "1gbit": 1e9}
ACROSS = (
    "env",
    "TF_NUM_INTRAOP_THREADS=1",
    "horovodrun",
    "-np",
    2,
    "-H",
    "alpha:1,beta:1",
    "--network-interface=eth0",
    "python",
)
RADFORD_BYTES = 4 * 6.34e6
BATCH, GPU_IMAGES_PER_SECOND = 8192, 6400
"""Assumed for the projection. The batch is the least that gives each of 256 GPUs a group of radford's."""


def measure(work: Path) -> np.ndarray:
    """Train on each link. Returns, for bare all-reduces, rows of the seconds at the nominal rate and those measured."""
    rows = []
    print("link     compress  exchange ms  images/s")
    with two_hosts(work) as hosts:
        launcher = hosts[0].command(*ACROSS)
        for link, bits in LINKS.items():
            for host in hosts:
                host.shape(link)
            for compress in ("none", "float16"):
                flags = f"--compress {compress} --steps 121 --log-every 60 --profile"
                line = train(launcher, flags, work / f"{link}-{compress}")[1]
                print(f"{link:<9}{compress:<10}{1000 * line['profile/exchange']:<13.1f}{line['images_per_second']:.0f}")
            timings = re.findall(r"allreduce (\d+) (\S+)", call(*launcher, HERE / "allreduce.py"))
            rows += [(8 * int(size) / bits, float(seconds)) for size, seconds in timings]
    return np.array(rows)


def fit(nominal: np.ndarray, measured: np.ndarray) -> tuple[float, float]:
    """measured = latency + slowdown * nominal, with the least relative errors."""
    terms = np.stack([np.ones_like(nominal), nominal], axis=1) / measured[:, None]
    latency, slowdown = np.linalg.lstsq(terms, np.ones(len(terms)))[0]
    errors = np.abs(terms @ (latency, slowdown) - 1)
    print("\nbare all-reduce: ms at the nominal rate, and measured")
    np.savetxt(sys.stdout, 1000 * np.c_[nominal, measured], "%8.2f")
    print(f"fit: {1000 * latency:.2f} ms, and {1 / slowdown:.0%} of the nominal rate")
    print(f"its error: median {np.median(errors):.0%}, worst {errors.max():.0%}")
    return latency, slowdown


def project(latency: float, slowdown: float) -> None:
    """Recursive halving and doubling: log2(n) times the latency of two ranks, and 2 (n - 1) / n times the data."""
    counts, alone = 2 ** np.arange(3, 9), BATCH / GPU_IMAGES_PER_SECOND
    print(f"\nProjection: speed-up over one GPU, radford at batch {BATCH}")
    print(f"{'link':<12}" + "".join(f"{count:<7}" for count in counts))
    for gigabits in (1, 10, 100):
        wire = 2 * (counts - 1) / counts * 8 * RADFORD_BYTES / (gigabits * 1e9) * slowdown
        step = alone / counts + np.log2(counts) * latency + wire
        print(f"{f'{gigabits} Gbit/s':<12}" + "".join(f"{value:<7.1f}" for value in alone / step))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        project(*fit(*measure(Path(scratch)).T))
