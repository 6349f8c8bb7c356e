"""The exchange on shaped links between two namespaces (needs root), a model of it, and a projection from that."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import HERE, train

sys.path.insert(0, str(HERE.parent / "tests"))
from namespaces import two_hosts

LINKS = {"100mbit": 100e6, "1gbit": 1e9}
RADFORD_BYTES, GPU_STEP_SECONDS = 4 * 6.34e6, 0.02
"""Assumed for the projection: what one GPU would need for the whole of a global batch of 128."""


def values_of(run: Path) -> int:
    from gan_dist.output.folder import open_checkpoint

    return sum(value.size for name, value in open_checkpoint(run).tensors.items() if name.startswith("network/"))


def measure(work: Path) -> np.ndarray:
    """Rows of: collectives a step, seconds on the wire at the link's nominal rate, and measured seconds."""
    rows = []
    print("link     compress  MB     exchange ms  images/s")
    with two_hosts(work) as hosts:
        launcher = hosts[0].command(
            "horovodrun", "-np", 2, "-H", "alpha:1,beta:1", "--network-interface=eth0", "python"
        )
        for link, bits in LINKS.items():
            for host in hosts:
                host.shape(link)
            for compress, width, collectives in (("none", 4, 1), ("float16", 2, 2)):
                out = work / f"{link}-{compress}"
                line = train(launcher, f"--compress {compress} --steps 61 --log-every 30 --profile", out)[1]
                size, seconds = values_of(out) * width, line["profile/exchange"]
                print(
                    f"{link:<9}{compress:<10}{size / 1e6:<7.2f}{1000 * seconds:<13.1f}{line['images_per_second']:.0f}"
                )
                rows.append((collectives, 8 * size / bits, seconds))
    return np.array(rows)


def project(latency: float, slowdown: float) -> None:
    """A ring: 2 (n - 1) hops, each of 1/n of the data. On two ranks that is the measured collective."""
    counts = np.array([8, 16, 32, 64, 128, 256])
    print(
        "\nProjection: speed-up over one GPU, radford, 128 images a GPU\nlink        "
        + "".join(f"{n:<7}" for n in counts)
    )
    for gigabits in (1, 10, 100):
        wire = 2 * (counts - 1) / counts * 8 * RADFORD_BYTES / (gigabits * 1e9) * slowdown
        step = GPU_STEP_SECONDS + (counts - 1) * latency + wire
        print(f"{f'{gigabits} Gbit/s':<12}" + "".join(f"{value:<7.1f}" for value in counts * GPU_STEP_SECONDS / step))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        table = measure(Path(scratch))
    (latency, slowdown), *_ = np.linalg.lstsq(table[:, :2] / table[:, 2:], np.ones(len(table)))  # relative errors
    worst = np.abs(table[:, :2] @ (latency, slowdown) / table[:, 2] - 1).max()
    print(
        f"\nfit: {1000 * latency:.2f} ms a collective, {1 / slowdown:.0%} of the nominal rate; worst error {worst:.0%}"
    )
    project(max(latency, 0), slowdown)
