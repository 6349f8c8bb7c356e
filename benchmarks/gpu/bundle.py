"""Write a folder that replays a step on a machine that has only JAX: bundle.py FOLDER [CASE] [PRECISION]"""

import json
import math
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
CASES: dict[str, dict[str, Any]] = {
    "radford": dict(preset="radford", batch_size=128, updates="simultaneous"),
    "stylegan2-ada": dict(model="stylegan2", channels=3, conditional=False, base=2048, most_width=128, latent_size=64)
    | dict(batch_size=32, path_every=4, r1=0.16, lr_g=2e-4, lr_d=2e-4),
}
"""Those of `make bench`, which have a PyTorch peer."""


def write_bundle(folder: Path, case: str, **settings: Any) -> None:
    """The expected values are those of the ordinary first step on this CPU, in float32 and without XLA."""
    job = job_of(**settings | {"precision": "float32"})
    job.trainer.take_step([job.trainer.to_device(reals) for reals in job.feed.read(0)])
    outcome, after = job.trainer.reports(wait=True)[0].outcomes[0], read(job.state.variables(Kind.SAVED))
    intervals = [phase.declared.every for phase in job.trainer.phases()]
    due = [[count % every == 0 for every in intervals] for count in range(math.lcm(*intervals))]
    cycle = [due.index(own) for own in due]  # each step's program is named after the first step with the same phases
    programs = {count: lower(count, **settings) for count in dict.fromkeys(cycle)}
    folder.mkdir(parents=True)
    for count, lowered in programs.items():
        (folder / f"step-{count}.stablehlo").write_bytes(lowered.stablehlo())
        np.savez_compressed(folder / f"batch-{count}.npz", *lowered.batch)
    state = programs[0].state
    strides = [max(1, value.size // KEPT) for value in state.values()]
    np.savez_compressed(folder / "state.npz", *state.values())
    np.savez_compressed(folder / "outputs.npz", *(after[n].ravel()[::s] for n, s in zip(state, strides, strict=True)))
    about = dict(case=case, precision=settings["precision"], batch_size=job.settings.batch_size, cycle=cycle)
    about |= dict(names={count: list(lowered.state) for count, lowered in programs.items()}, strides=strides)
    (folder / "about.json").write_text(json.dumps(about | dict(losses=list(outcome.losses.values()))))
    for script in (HERE / "replay.py", *HERE.parent.glob("peers/pytorch*.py"), HERE.parent / "peers/timing.py"):
        shutil.copy(script, folder)


def main(folder: str, case: str = "radford", precision: str = "bfloat16") -> None:
    if Path(folder).exists() or case not in CASES:
        sys.exit(f"Give a new folder, and one of {', '.join(CASES)}.")
    write_bundle(Path(folder), case, **CASES[case], precision=precision, max_images=128)
    print(f"Copy {folder} to the machine, and run: python {folder}/replay.py")


if __name__ == "__main__":
    main(*sys.argv[1:])
