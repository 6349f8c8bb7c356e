"""Each model's step, by XLA's compiler for an H100 that is not there: table.py JAX_PYTHON [MODEL...]

JAX_PYTHON is the Python of an environment with jax[cuda13].
"""

import mmap
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from lowering import lower, tf

CASES: dict[str, dict[str, Any]] = {
    "dcgan": dict(preset="radford"),
    "projected": dict(image_size=256, channels=3, batch_size=64),
    "cyclegan": dict(preset="paper"),
    "pix2pix": dict(preset="paper"),
    "stylegan2": dict(preset="paper256", batch_size=8, conditional=False),
    "r3gan": dict(preset="ffhq256", batch_size=8, conditional=False),
    "biggan": dict(preset="paper", image_size=128, channels=3, batch_size=32, group_size=32),
    "style-alae": dict(image_size=256, channels=3, latent_size=512, width=32, most_width=512, mapping_layers=8)
    | dict(design="separate", style_mixing=0.9),
}


def h100() -> bytes:
    """XLA's description of the card, which TensorFlow's library carries as text."""
    with Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2").open("rb") as file:
        texts = re.findall(rb"gpu_device_info \{[^\0]*", mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return next(text for text in texts if b"H100 80GB HBM3" in text)


with tempfile.TemporaryDirectory() as scratch:
    target, program = Path(scratch, "target.txt"), Path(scratch, "step.stablehlo")
    target.write_bytes(h100())
    print("| model | batch | state, MiB | kernels | peak memory, MiB |\n" + "| --- " * 5 + "|")
    for name in sys.argv[2:] or CASES:
        lowered = lower(model=name, precision="bfloat16", max_images=64, **CASES[name])
        program.write_bytes(lowered.stablehlo())
        command: list[Any] = [sys.argv[1], Path(__file__).with_name("compile_for.py"), target, program]
        figures = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
        state = sum(value.nbytes for value in lowered.state.values()) / 2**20
        print(f"| `{name}` | {len(lowered.batch[0])} | {state:,.0f} | {figures} |", flush=True)
