"""gan_dist against its peers, against fewer workers, and against earlier commits, in many short interleaved rounds."""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import HERE, TRAIN, call, horovodrun
from turns import Ended, Launch, started, take_turn


class Case(NamedTuple):
    flags: str
    every: int
    """Steps between two lines of the log."""
    intervals: int
    """Of those, in one turn. Where there are lazy penalties, a turn is a whole number of their periods."""
    has_peer: bool = True
    is_large: bool = False
    """Whether only the contenders of one precision fit in memory together."""


_STYLE = "--model stylegan2 --channels 3 --no-conditional --base 2048 --most-width 128 --batch-size 32"
_UPSCALER = "--model upscaler --data {photos} --gan-weight 0 --perceptual-weight 0"
_AUTOENCODER = "--model autoencoder --preset kl-f8 --data {photos} --d-start 0 --d-depth 3"
_TINY = "--image-size 16 --width 1 --depth 1 --latent-size 2 --batch-size 2"
CASES = {
    "mnist": Case("--preset mnist --batch-size 128", 6, 2),
    "radford": Case("--preset radford --updates simultaneous --max-images 1000", 1, 2),
    "cyclegan": Case("--model cyclegan --preset paper --image-size 128 --batch-size 2 --max-images 100", 1, 1),
    "stylegan2": Case(f"{_STYLE} --augment none --r1 0 --lazy-every 1 --path-weight 0", 1, 5),
    "stylegan2-ada": Case(f"{_STYLE} --path-every 4", 4, 4),
    "compact": Case(f"{_UPSCALER} --width 64 --blocks 16 --image-size 192 --batch-size 8", 4, 2),
    "rrdb": Case(f"{_UPSCALER} --design rrdb --image-size 128 --batch-size 4", 1, 2),
    "autoencoder": Case(f"{_AUTOENCODER} --image-size 64 --batch-size 4 --group-size 2", 1, 1, is_large=True),
    "cut": Case("--model cut --preset paper --image-size 128 --blocks 9 --batch-size 2 --max-images 100", 1, 1),
    "default-dcgan": Case("", 40, 1, has_peer=False),
    "default-stylegan2": Case("--model stylegan2", 16, 2, has_peer=False),
    "default-projected": Case("--model projected", 16, 1, has_peer=False),
    "tiny": Case(f"{_TINY} --updates alternating", 100, 2, has_peer=False),
}
CPU = Path("/proc/cpuinfo").read_text()
PRECISIONS = ["bfloat16", "float32"] if re.search(r"avx512_bf16|amx_bf16", CPU) else ["float32"]
CORES = sorted(os.sched_getaffinity(0))[:2]
FASTEST = f"2 ranks, {PRECISIONS[0]}"
RATIOS = [
    *((f"2 ranks, {precision}", f"PyTorch, {precision}") for precision in PRECISIONS),
    ("2 ranks, float32", "plain Horovod"),
    ("2 ranks, float32", "MultiWorker"),
    ("--bitwise", "2 ranks, float32"),
    (FASTEST, "2 halves that exchange nothing"),
    (FASTEST, "1 process"),
    ("2 independent processes", "1 process"),
    ("4 ranks", FASTEST),
]
Contenders = dict[str, Sequence[Launch]]


def photos(work: Path) -> Path:
    """Noise, which takes as long to cut and to reduce as photos do."""
    if not (path := work / "photos.npy").exists():
        np.save(path, np.random.default_rng(0).integers(0, 256, (16, 512, 512, 3), np.uint8))
    return path


def ours(name: str, code: Path, work: Path) -> Contenders:
    """The real `train` command, from the source in this folder."""
    case = CASES[name]
    flags = case.flags.format(photos=photos(work))
    flags += f" --device cpu --steps 1000000 --log-every {case.every} --sample-every 0 --checkpoint-every 0"

    def launch(launcher: Sequence[object], more: str = "") -> Launch:
        return Launch([*launcher, *TRAIN, *f"{flags} --timeout 0 {more}".split(), "--out"], code)

    def alone(cores: Sequence[int], more: str = "") -> list[Launch]:
        return [launch(["taskset", "-c", core, sys.executable], more) for core in cores]

    if not case.has_peer:
        found: Contenders = {FASTEST: [launch(horovodrun(2))], "1 process": alone(CORES[:1])}
        return (
            found
            | ({"4 ranks": [launch(horovodrun(4))]} if name == "default-dcgan" else {})
            | ({"2 independent processes": alone(CORES)} if code == HERE.parent else {})
        )
    found = {f"2 ranks, {precision}": [launch(horovodrun(2), f"--precision {precision}")] for precision in PRECISIONS}
    if name == "mnist":
        found["2 halves that exchange nothing"] = alone(CORES, "--batch-size 64")
        found["--bitwise"] = [launch(horovodrun(2), "--bitwise")]
    return found


def peers(name: str) -> Contenders:
    every, found = CASES[name].every, Contenders()
    torchrun = [HERE.parent / ".venv-torch/bin/torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    for number, precision in enumerate(PRECISIONS if CASES[name].has_peer else ()):
        command = [
            *torchrun,
            f"--master-port={29500 + number}",
            HERE / "peers/pytorch.py",
            name,
            precision,
            "cpu",
            every,
        ]
        found[f"PyTorch, {precision}"] = [Launch(["env", "GLOO_SOCKET_IFNAME=lo", *command])]
    for title, kind in {"plain Horovod": "horovod", "MultiWorker": "multi-worker"}.items() if name == "mnist" else ():
        found[title] = [Launch([*horovodrun(2), HERE / "peers/stock_keras.py", kind, every])]
    return found


def checked_out(commit: str, folder: Path) -> Path:
    """Its source runs on this environment's libraries."""
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit, "gan_dist", "models"], cwd=HERE.parent, capture_output=True)
    if archive.returncode:
        sys.exit(archive.stderr.decode())
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    (folder / "gan_dist/models").unlink(missing_ok=True)
    (folder / "models").rename(folder / "gan_dist/models")
    return folder


def speeds(name: str, commits: dict[str, Path], rounds: int, work: Path, only: str) -> dict[str, list[float]]:
    """Images a second in each round, of the contenders with `only` in their title.

    Every other round goes backwards, so that a drift favours nobody.
    """
    contenders, intervals, jobs = ours(name, HERE.parent, work) | peers(name), CASES[name].intervals, {}
    for commit, code in commits.items():
        contenders |= {f"{title} at {commit}": launches for title, launches in ours(name, code, work).items()}
    rates = defaultdict(list)
    with contextlib.ExitStack() as stack:
        for number, (title, launches) in enumerate(sorted(contenders.items())):
            if only not in title:
                continue
            try:
                jobs[title] = stack.enter_context(started(launches, work / f"{name}-{number}", intervals))
            except Ended as error:
                if " at " not in title:
                    sys.exit(f"{name}, {title}: {error}")
                print(f"{name}: {title} does not run: {re.findall('error.*|$', str(error))[0]}")
        for number in range(rounds):
            for title in list(jobs)[:: -1 if number % 2 else 1]:
                rates[title].append(take_turn(jobs[title], intervals))
    return rates


def empty_calls(commits: dict[str, Path], rounds: int) -> dict[str, list[float]]:
    found = defaultdict(list)
    for _ in range(rounds):
        for title, code in ({"": HERE.parent} | {f" at {commit}": code for commit, code in commits.items()}).items():
            text = call("env", f"PYTHONPATH={code}", "taskset", "-c", CORES[0], sys.executable, HERE / "overhead.py")
            found[f"empty calls a step{title}"].append(float(text.split()[-1]))
    return found


def with_ratios(rates: dict[str, list[float]], commits: Sequence[str]) -> dict[str, list[float]]:
    """A ratio is taken within each round."""
    suffixes = ["", *(f" at {commit}" for commit in commits)]
    pairs = [(top + suffix, bottom + suffix) for suffix in suffixes for top, bottom in RATIOS]
    pairs += [(title, title + suffix) for suffix in suffixes[1:] for title in rates]
    ratios = {
        f"{top} / {bottom}": [one / other for one, other in zip(rates[top], rates[bottom], strict=True)]
        for top, bottom in pairs
        if top in rates and bottom in rates
    }
    return {f"{title}: images/s": own for title, own in rates.items()} | ratios


def main() -> None:
    cases = [*CASES, "overhead"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cases", nargs="+", default=cases, choices=cases)
    parser.add_argument("--against", nargs="+", default=[], metavar="COMMIT", help="run these commits' code too")
    options = parser.parse_args()
    os.sched_setaffinity(0, CORES)
    print(*re.findall(r"model name\s*: (.*)", CPU)[:1], f"in {' and '.join(PRECISIONS)}: median (least to most)")
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        commits = {commit: checked_out(commit, work / f"code-{at}") for at, commit in enumerate(options.against)}
        for name in options.cases:
            if name == "overhead":
                rows = empty_calls(commits, options.rounds)
            else:
                rows = {}
                for only in PRECISIONS if CASES[name].is_large else [""]:
                    rows |= with_ratios(speeds(name, commits, options.rounds, work, only), options.against)
            for title, values in rows.items():
                spread = f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
                print(f"{name:<19}{title:<76}{spread}", flush=True)


if __name__ == "__main__":
    main()
