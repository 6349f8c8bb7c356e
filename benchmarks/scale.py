"""From 20,000 to 200,000 image files: time to start, a rank's private memory, and waiting for input."""

import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from common import TRAIN, horovodrun
from PIL import Image

from gan_dist.data.sources.arrays.named import SAMPLE
from gan_dist.run_storage.logs import read_metrics


def write_files(folder: Path, count: int) -> None:
    encoded = []
    for pixels in np.load(SAMPLE)["images"][:2000]:
        encoded.append(buffer := io.BytesIO())
        Image.fromarray(pixels).save(buffer, "JPEG")
    for index in range(count):
        (folder / str(index % 10)).mkdir(parents=True, exist_ok=True)
        (folder / str(index % 10) / f"{index:06d}.jpg").write_bytes(encoded[index % len(encoded)].getvalue())


def watch(flags: list[str], out: Path) -> tuple[float, dict[int, float]]:
    """Seconds from the launch to the first logged step, and a rank's most private MB by the step last logged."""
    began, first, memory = time.monotonic(), 0.0, dict[int, float]()
    job = psutil.Popen([*horovodrun(2), *TRAIN, *flags, "--out", str(out)], stdout=subprocess.DEVNULL)
    while job.poll() is None:
        try:
            # Resident and not shared: mapped files, such as the libraries and the cache, do not count.
            most = max(
                (info.rss - info.shared for info in map(psutil.Process.memory_info, job.children(True))), default=0
            )
        except psutil.Error:
            continue
        step = lines[-1]["step"] if (lines := read_metrics(out / "metrics.jsonl")) else 0
        first = first or (time.monotonic() - began if step else 0.0)
        memory[step] = max(memory.get(step, 0), most / 1e6)
        time.sleep(1 if first else 0.1)
    assert job.returncode == 0
    return first, memory


def main(work: Path) -> None:
    os.environ["GAN_DIST_CACHE"] = str(work / "cache")
    print("images    cache  seconds to step 1  private MB  waiting for input")
    for count in (0, 20_000, 200_000):
        write_files(work / str(count), count)
        for state in ("cold", "warm"):
            out = work / f"run-{count}-{state}"
            data = ["--data", str(work / str(count))] if count else []
            seconds, memory = watch([*data, "--steps=100", "--log-every=1", "--profile"], out)
            lines = read_metrics(out / "metrics.jsonl")
            waiting = sum(line["profile/input"] for line in lines[1:]) / (lines[-1]["seconds"] - lines[0]["seconds"])
            print(
                f"{count or 'bundled':<10}{state:<7}{seconds:<19.1f}{max(memory.values()):<12.0f}{waiting:.1%}",
                flush=True,
            )


def endurance(out: Path, flags: list[str]) -> None:
    memory = watch(["--steps=10000", *flags], out)[1]
    for end in range(2000, 10_001, 2000):
        print(
            f"steps {end - 2000} to {end}: {max(mb for step, mb in memory.items() if end - 2000 <= step < end):.0f} MB"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:  # scale.py RUN [flags]: the memory of the demo over 10,000 steps instead
        endurance(Path(sys.argv[1]), sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
