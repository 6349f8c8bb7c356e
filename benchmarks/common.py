"""Launching the real `train` command, and reading how it went."""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gan_dist.run_storage.logs import read_metrics

HERE = Path(__file__).resolve().parent
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
TRAIN = ("-m", "gan_dist.train")


def call(*command: object) -> str:
    result = subprocess.run(["timeout", "-k", "10", "3600", *map(str, command)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def horovodrun(ranks: int) -> list[str]:
    return ["horovodrun", "-np", str(ranks), sys.executable]


def train(launcher: Sequence[object], flags: str, out: Path, program: Sequence[object] = TRAIN) -> list[dict[str, Any]]:
    """The lines of the run's log."""
    call(*launcher, *program, "--sample-every=0", "--checkpoint-every=0", *flags.split(), "--out", out)
    return read_metrics(out / "metrics.jsonl")


def rate(lines: Sequence[dict[str, Any]]) -> float:
    """Images a second after the first line, which includes compiling, and before the last, which includes saving."""
    return (lines[-2]["images"] - lines[0]["images"]) / (lines[-2]["seconds"] - lines[0]["seconds"])
