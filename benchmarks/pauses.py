"""What samples, scores and checkpoints cost a run of StyleGAN2's paper256: in memory, and in time without training."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import TRAIN, horovodrun
from measuring import measure

from gan_dist.run_storage.logs import read_metrics

PAPER = "--model stylegan2 --preset paper256 --no-conditional --max-images 64 --checkpoint-minutes 0"
EVEN_STEPS = "--batch-size 2 --group-size 1 --path-every 1000 --lazy-every 1000 --log-every 1 --sample-every 0"
ONE_CORE = {"TF_NUM_INTRAOP_THREADS": "1"}
STEPS_ALONE = """
import sys, gan_dist.job.loop, gan_dist.job.callbacks.base, gan_dist.train, gan_dist.cli
gan_dist.job.loop.record = gan_dist.job.callbacks.base.Callbacks.on_end = lambda *arguments: None
gan_dist.cli.run(gan_dist.train.main)
"""
Env = dict[str, str]


def run(command: list[object], flags: str, env: Env) -> tuple[int, np.ndarray]:
    """The peak, and the seconds of each step from the second on."""
    with tempfile.TemporaryDirectory() as out:
        found = measure([*command, *f"{PAPER} {flags}".split(), "--out", out], 22 * 2**30, env)
        if found.problem and "cap" not in found.problem:
            sys.exit(f"{found.problem}:\n{found.output}")
        return found.peak, np.diff([line["seconds"] for line in read_metrics(Path(out, "metrics.jsonl"))])


def memory(env: Env) -> float:
    """The peak with samples, scores and checkpoints, over that of the steps alone."""
    flags = "--batch-size 4 --steps 6"
    alone = run([sys.executable, "-c", STEPS_ALONE], flags, env)[0]
    more = "--sample-every 2 --checkpoint-every 2 --eval-every 4 --eval-count 32"
    return run([sys.executable, *TRAIN], f"{flags} {more}", env)[0] / alone


def checkpoint(env: Env, ranks: int = 1, flags: str = "") -> float:
    """The seconds that a checkpoint adds to the steps around it. With one rank, the second core is free."""
    launcher = horovodrun(ranks) if ranks > 1 else [sys.executable]
    seconds = run([*launcher, *TRAIN], f"{EVEN_STEPS} --steps 31 --checkpoint-every 6 {flags}", env | ONE_CORE)[1]
    cycles = seconds[4:28].reshape(4, 6)  # each begins with the step that saves
    return float(np.median(cycles.sum(axis=1) - 6 * np.median(cycles[:, 4:])))


def backup(env: Env) -> float:
    """The same, with a backup to a folder on the same disk."""
    with tempfile.TemporaryDirectory() as store:
        return checkpoint(env, flags=f"--backup file://{store}/run")


def score(env: Env) -> float:
    """The time of a score on one rank over that on two, with a core for each rank."""

    def seconds(ranks: int) -> float:
        flags = f"{EVEN_STEPS} --steps 7 --stop-at 6 --checkpoint-every 0 --eval-every 2 --eval-count 128"
        steps = run([*horovodrun(ranks), *TRAIN], flags, env | ONE_CORE)[1]
        return steps[2] - steps[1]  # the second score, less a plain step

    return seconds(1) / seconds(2)


FIGURES: dict[str, Callable[[Env], float]] = {
    "memory": memory,
    "checkpoint": checkpoint,
    "checkpoint-2-ranks": lambda env: checkpoint(env, 2),
    "backup": backup,
    "score": score,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="*", default=list(FIGURES), help=", ".join(FIGURES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--beside", help="another checkout, to measure in turn with this one")
    options = parser.parse_args()
    versions: dict[str, Env] = {"this": {}} | (
        {"beside": {"PYTHONPATH": options.beside, "PYTHONSAFEPATH": "1"}} if options.beside else {}
    )
    for name in options.figures:
        rounds = []
        for number in range(options.rounds):
            rounds.append([FIGURES[name](env) for env in versions.values()])
            print(f"{name}, round {number + 1}:", *(f"{value:.2f}" for value in rounds[-1]), flush=True)
        for version, values in zip(versions, zip(*rounds, strict=True), strict=True):
            print(
                f"{name}, {version}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})",
                flush=True,
            )
