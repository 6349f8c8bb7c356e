"""Write a folder that replays a DCGAN's step on a machine that has only JAX: bundle.py FOLDER [PRESET] [PRECISION]"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from lowering import job_of, lower

from gan_dist.protocol.variables import read
from gan_dist.step.state import Kind

HERE = Path(__file__).resolve().parent
KEPT = 1024
"""Of each tensor after the step, about so many evenly spaced values are kept."""


def write_bundle(folder: Path, **settings: Any) -> None:
    """The expected values are those of the ordinary step on this CPU, which XLA has no part in."""
    lowered, job = lower(**settings), job_of(**settings)
    job.trainer.take_step([job.trainer.to_device(reals) for reals in job.feed.read(0)])
    (outcome,) = job.trainer.reports(wait=True)[0].outcomes
    after = read(job.state.variables(Kind.SAVED))
    strides = [max(1, value.size // KEPT) for value in lowered.state.values()]
    folder.mkdir(parents=True)
    (folder / "step.stablehlo").write_bytes(lowered.stablehlo())
    np.savez_compressed(folder / "inputs.npz", *lowered.state.values(), *lowered.batch)
    kept = [after[name].ravel()[::stride] for name, stride in zip(lowered.state, strides, strict=True)]
    np.savez_compressed(folder / "outputs.npz", *kept)
    about = {name: getattr(job.settings, name) for name in ("preset", "precision", "batch_size")}
    about |= {"names": list(lowered.state), "strides": strides, "losses": list(outcome.losses.values())}
    (folder / "about.json").write_text(json.dumps(about))
    for script in (HERE / "replay.py", HERE.parent / "peers/pytorch.py", HERE.parent / "peers/timing.py"):
        shutil.copy(script, folder)


def main(folder: str, preset: str = "radford", precision: str = "bfloat16") -> None:
    if Path(folder).exists():
        sys.exit(f"{folder} exists. Give a new folder.")
    write_bundle(
        Path(folder), preset=preset, precision=precision, batch_size=128, updates="simultaneous", max_images=128
    )
    print(f"Copy {folder} to the machine, and run: python {folder}/replay.py")


if __name__ == "__main__":
    main(*sys.argv[1:])
