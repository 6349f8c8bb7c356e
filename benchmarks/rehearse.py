"""Run each published preset at its real size, from random weights, through every stage of a run's life.

A batch that takes more than two passes is cut to two. The peak is that of one pass, so it stays the same.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import snapshots
from measuring import Measured, measure
from PIL import Image

GIB = 2**30
TOLERANCE = 0.3
"""How far the plan's estimate may be from the measured peak."""
STAGES = ("plan", "train", "resume", "score", "draw", "export")


class Case(NamedTuple):
    flags: str
    side: int
    """That of the images in its data."""
    classes: int = 0
    sides: str = "a"
    """Its sets of images."""
    translates: bool = False


def _preset(model: str, preset: str, side: int, more: str = "", classes: int = 0) -> tuple[str, Case]:
    flags = f"--model {model} --preset {preset} {more}"
    has_two = model in ("cyclegan", "pix2pix", "cut")
    return f"{model}/{preset}", Case(flags, side, classes, "ab" if has_two else "a", has_two or model == "upscaler")


CASES = dict(
    [
        _preset("dcgan", "mnist", 28),
        _preset("dcgan", "celeba", 178),
        _preset("dcgan", "radford", 64),
        _preset("style-alae", "base", 4),
        _preset("projected", "default", 256, "--image-size 256 --grow-from 256 --batch-size 64"),
        _preset("pix2pix", "paper", 256),
        _preset("cyclegan", "paper", 256),
        _preset("cyclegan", "tensorlayer", 256),
        _preset("cyclegan", "photos", 256, "--image-size 256"),
        _preset("stylegan2", "cifar", 32, classes=10),
        _preset("stylegan2", "paper256", 256),
        _preset("stylegan2", "auto", 512, "--image-size 512"),
        _preset("r3gan", "cifar", 32, classes=10),
        _preset("r3gan", "ffhq64", 64),
        _preset("r3gan", "ffhq256", 256),
        _preset("biggan", "small-batch", 128, "--image-size 128", classes=1000),
        _preset("biggan", "paper", 128, "--image-size 128", classes=1000),
        _preset("upscaler", "esrgan", 512, "--pixel-steps 1"),
        _preset("upscaler", "real-esrgan", 512, "--pixel-steps 1"),
        _preset("cut", "paper", 256),
        _preset("cut", "fastcut", 256),
        *(_preset("autoencoder", f"kl-f{factor}", 256) for factor in (4, 8, 16, 32)),
        *(_preset("autoencoder", f"vq-f{factor}", 256) for factor in (4, 8, 16)),
        ("stylegan2/ffhq.pkl", Case("--init-from {snapshot}", 1024)),
    ]
)


def write_data(case: Case, folder: Path) -> list[object]:
    """Blurred noise. Returns the flags that name it."""
    random = np.random.default_rng(0)
    for side in case.sides:
        for number in range(max(16, case.classes)):
            path = folder / side / (f"{number % case.classes:04d}" if case.classes else "") / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
            coarse.resize((case.side, case.side), Image.Resampling.BICUBIC).save(path)
    return ["--data-a", folder / "a", "--data-b", folder / "b"] if "b" in case.sides else ["--data", folder / "a"]


def rehearse(case: Case, folder: Path, cap: float) -> list[str]:
    """The cells of its row. Raises RuntimeError if a stage fails."""
    run, env = folder / "run", {"GAN_DIST_MEMORY": f"{cap / GIB:.2f}", "GAN_DIST_CACHE": str(folder / "cache")}

    def stage(*words: object) -> Measured:
        found = measure([sys.executable, "-m", "gan_dist", *words], cap, env)
        if found.problem or "Training is not affected" in found.output:
            raise RuntimeError(f"{words[0]}: {found.problem or 'a part of it failed'}\n{found.output}")
        return found

    snapshot = snapshots.write(case.side, folder / "ffhq.pkl") if "{snapshot}" in case.flags else None
    train = ["train", *case.flags.format(snapshot=snapshot).split(), *write_data(case, folder), "--out", run]
    train += ["--steps", 3, "--sample-every", 1, "--checkpoint-every", 1, "--eval-every", 2, "--eval-count", 16]
    plan = stage(*train, "--dry-run")
    groups, group = _numbers(r"as (\d+) groups of (\d+)", plan.output)
    (at_once,) = _numbers(r"--micro-batch (\d+)", plan.output) or [groups * group]
    if groups * group > 2 * at_once:
        train += ["--batch-size", int(2 * at_once), "--group-size", int(group)]
    draw = ["translate", run, folder / "a/0.png"] if case.translates else ["generate", run, "--count", 4]
    export = ["--format", "onnx", "--out", folder / "generator.onnx"]
    if "autoencoder" in case.flags:
        draw = ["reconstruct", run, folder / "a/0.png"]
        export = ["--format", "diffusers" if "kl-f8" in case.flags else "run", "--out", folder / "export"]
    stages = [
        plan,
        stage(*train, "--stop-at", 2),
        stage(*train),
        stage("evaluate", run, "--count", 16),
        stage(*draw, "--out", folder / "drawn"),
        stage("export", run, *export),
    ]
    (planned,), peak = _numbers(r"memory +about ([\d.]+) GiB", stages[1].output), stages[1].peak / GIB
    cells = [f"{groups * group:.0f}, {at_once:.0f}, {group:.0f}", f"{planned:.1f} ({planned / peak - 1:+.0%})"]
    cells += [f"{each.seconds:.0f} s, {each.peak / GIB:.1f}" for each in stages]
    if abs(planned / peak - 1) > TOLERANCE:
        raise RuntimeError(f"the plan is too far from the peak: {' | '.join(cells)}\n{stages[1].output}")
    return cells


def _numbers(pattern: str, text: str) -> list[float]:
    return [float(number) for number in match.groups()] if (match := re.search(pattern, text)) else []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="models, or single presets such as r3gan/ffhq64. Default: all")
    parser.add_argument("--cap", type=float, help="GiB. Default: nine tenths of this machine's memory")
    options = parser.parse_args()
    cap = options.cap * GIB if options.cap else 0.9 * psutil.virtual_memory().total
    if unknown := set(options.cases) - {part for name in CASES for part in (name, name.partition("/")[0])}:
        parser.error(f"there is no case {unknown.pop()}. Choose from: {', '.join(CASES)}")
    print(f"Under a cap of {cap / GIB:.1f} GiB. Each stage has its time, and its peak in GiB.\n")
    print(f"| preset | batch, at once, group | planned | {' | '.join(STAGES)} |\n{'| --- ' * (3 + len(STAGES))}|")
    failures = 0
    for name, case in CASES.items():
        if not options.cases or {name, name.partition("/")[0]} & set(options.cases):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    print(f"| `{name}` | {' | '.join(rehearse(case, Path(folder), cap))} |", flush=True)
                except RuntimeError as error:
                    failures += 1
                    print(f"{name} FAILED in {error}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
