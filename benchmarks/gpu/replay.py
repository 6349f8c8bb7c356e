"""Check and time the step in this folder with JAX, on a GPU if there is one, and then PyTorch's: replay.py [STEPS]"""

import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("JAX_PLATFORMS", "cuda" if Path("/dev/nvidiactl").exists() else "cpu")
os.environ |= {"JAX_ENABLE_X64": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "NVIDIA_TF32_OVERRIDE": "0"}

import jax
import numpy as np
from jax.extend.backend import get_compile_options

HERE = Path(__file__).resolve().parent
TOLERANCES = {"float32": 1e-2, "bfloat16": 0.25}
"""Of a gradient. Rounding turns some activations on or off, which moves it far more than it does a loss."""
KINDS = {"gradients": "/momentum", "weights": "/kernel", "statistics": "/moving_variance"}

about = json.loads((HERE / "about.json").read_text())
device = jax.devices()[0]


def on_device(name: str) -> list[jax.Array]:
    return [jax.device_put(value, device) for value in np.load(HERE / name).values()]


def compiled(count: int) -> Any:
    text = (HERE / f"step-{count}.stablehlo").read_bytes()
    return device.client.compile_and_load(text, [device], get_compile_options(1, 1))


programs = {count: (compiled(count), on_device(f"batch-{count}.npz")) for count in set(about["cycle"])}
state = dict(zip(about["names"]["0"], on_device("state.npz"), strict=True))


def step(number: int) -> jax.Array:
    count = about["cycle"][number % len(about["cycle"])]
    (program, batch), names = programs[count], about["names"][str(count)]
    *after, report = program.execute([*(state[name] for name in names), *batch])
    state.update(zip(names, after, strict=True))
    return report


def error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


errors = {"losses": error(np.asarray(step(0))[1 : 1 + len(about["losses"])], np.array(about["losses"]))}
tensors = list(zip(state, about["strides"], state.values(), np.load(HERE / "outputs.npz").values(), strict=True))
for kind, suffix in KINDS.items():
    pairs = [(np.ravel(new)[::stride], kept) for name, stride, new, kept in tensors if name.endswith(suffix)]
    if pairs:
        errors[kind] = error(*map(np.concatenate, zip(*pairs, strict=True)))
print(f"{about['case']} in {about['precision']} on {device.device_kind}")
print(
    "relative difference from TensorFlow's float32 on a CPU:",
    ", ".join(f"{k} {value:.1e}" for k, value in errors.items()),
)
tolerance = TOLERANCES[about["precision"]]
if not all(value < (tolerance if kind == "gradients" else tolerance / 10) for kind, value in errors.items()):
    sys.exit("That is too much.")

on_gpu = device.platform == "gpu"
steps = int(sys.argv[1]) if sys.argv[1:] else 512 if on_gpu else max(3, len(about["cycle"]))
began = time.perf_counter()
[step(number) for number in range(1, steps + 1)][-1].block_until_ready()
print(f"gan_dist images_per_second {steps * about['batch_size'] / (time.perf_counter() - began)}", flush=True)
if importlib.util.find_spec("torch"):
    print("PyTorch", end=" ", flush=True)
    peer = [HERE / "pytorch.py", about["case"], about["precision"], "cuda" if on_gpu else "cpu", str(steps)]
    subprocess.run([sys.executable, *peer], check=True)
else:
    print("PyTorch is not installed, so there is no peer.")
