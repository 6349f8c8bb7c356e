"""Export a generator that needs no gan_dist, and verify it by loading it where gan_dist cannot be imported."""

import contextlib
import functools
import hashlib
import io
import json
import math
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from gan_dist import __version__, ownership
from gan_dist.errors import FULL, Failure, UsageError, require
from gan_dist.files import check_writable, write_text, writing
from gan_dist.inference.trained import Trained
from gan_dist.nn.portable import to_stock
from gan_dist.protocol.model import seeded_labels
from gan_dist.runtime.launcher import python
from gan_dist.runtime.quiet import UNNEEDED, hushed
from gan_dist.settings.layers import storable
from gan_dist.settings.sharing import without_paths

TOLERANCE = 1e-4
CARD = "card.json"
_SAVED_MODEL = (
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-00000-of-00001",
)
_ONNX_OPTIMIZERS = ("optimize_transpose", "fold_constants", "remove_identity")
"""Each of tf2onnx's optimizers leaks a copy of all weights, so the others are left to the runtime. That for reshapes
would also leave an extra axis on an output of one channel."""
_RELOAD = f"""
import gc, io, os, sys
gc.disable()
sys.modules.update(dict.fromkeys({("gan_dist", *UNNEEDED)}))
import numpy as np
kind, path = sys.argv[1:]
inputs, answer, sys.stdout = dict(np.load(io.BytesIO(sys.stdin.buffer.read()))), sys.stdout.buffer, sys.stderr
if kind == "onnx":
    import onnxruntime
    result = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)[0]
else:
    import keras, tensorflow as tf
    tf.config.set_visible_devices([], "GPU")
    values = list(inputs.values())
    loaded = keras.saving.load_model(path) if kind == "keras" else tf.saved_model.load(path)
    call = tf.function(loaded, autograph=False) if kind == "keras" else loaded.serve
    result = call(values if len(values) > 1 else values[0])
np.save(file := io.BytesIO(), np.asarray(result))
answer.write(file.getvalue())
answer.flush()
os._exit(0)  # TensorFlow takes a second to shut down
"""


def export(run: Trained, kind: str, out: Path, direction: str) -> tuple[Path, float]:
    """Returns the model card's path, and the largest difference between the reloaded file's output and the run's."""
    card = out / CARD if kind == "savedmodel" else Path(f"{out}.json")
    _check_destination(kind, out, card)
    network, examples = _network(run, direction)
    with tf.device("CPU"):
        expected = run.compiled.chunked(lambda *inputs: network(_unwrapped(list(inputs))), most=2)(*examples.values())
    stock = to_stock(network)
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            path = Path(scratch, "generator.keras" if kind == "keras" else "generator")
            with contextlib.redirect_stdout(io.StringIO()), hushed(), _as_os_errors():
                _write(stock, kind, path)
            found = _reloaded(kind, path, examples)
            difference = float(np.abs(found - expected).max()) if found.shape == expected.shape else math.inf
            if not difference <= TOLERANCE:
                raise Failure(f"The reloaded {kind} file differs from the run by {difference:.2g}, so it was not kept.")
            places = {file: out / file.relative_to(path) for file in (path, *path.rglob("*")) if file.is_file()}
            about = _card(run, network, kind, direction)
            about["sha256"] = {os.path.relpath(place, card.parent): _digest(file) for file, place in places.items()}
            for file, place in places.items():
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
            for folder in path.glob("*/"):
                (out / folder.name).mkdir(exist_ok=True)
    write_text(card, json.dumps(about, indent=2) + "\n")
    return card, difference


def _check_destination(kind: str, out: Path, card: Path) -> None:
    check_writable(out if kind == "savedmodel" else out.parent, str(out))
    if kind == "keras" and out.suffix != ".keras":
        raise UsageError(f"Keras loads only files that end in .keras. Give --out {out}.keras")
    about = _read_card(card)
    if kind == "savedmodel" and out.is_dir() and any(out.iterdir()) and not about:
        raise UsageError(f"--out {out} is a folder that holds other files. Give a new path.")

    def is_listed(path: Path) -> bool:
        return bool(about) and (path == card or _digest(path) in about.get("sha256", {}).values())

    files = [out / name for name in _SAVED_MODEL] if kind == "savedmodel" else [out]
    ownership.claim([*files, card], "export", is_listed)
    if kind == "onnx":
        require("--format onnx", "onnx", "tf2onnx", "onnxruntime")


def _read_card(path: Path) -> dict[str, Any]:
    """The model card at `path`, or {} if it is not one that we wrote."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if {"gan_dist", "format", "inputs", "step"} <= set(about := json.loads(path.read_bytes())):
            return dict(about)
    return {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _network(run: Trained, direction: str) -> tuple[keras.Model, dict[str, np.ndarray]]:
    """The generator as one Keras model, and example inputs to test it on."""
    model, channels = run.model, run.model.data_spec.domains[0].channels
    if "generate" not in model.abilities:
        if "encode" in model.abilities:
            raise UsageError("An autoencoder is exported with --format diffusers, or --format run.")
        run.require("translate")
        images = keras.Input([None, None, channels], name="images")
        shape = (
            2,
            *(math.ceil(side / model.tiling[0]) * model.tiling[0] for side in (32, max(48, 2 * model.tiling[0]))),
            channels,
        )
        example = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        return keras.Model(images, model.translate(images, direction), name="translator"), {"images": example}
    inputs = [keras.Input([model.latent_size], name="z"), keras.Input([], dtype="int32", name="labels")]
    examples = {"z": model.seeded_latents(range(3)).numpy(), "labels": seeded_labels(model, range(3)).numpy()}
    used = inputs[: 1 + model.conditional]
    return keras.Model(_unwrapped(used), model.generate(*inputs), name="sampler"), {
        x.name: examples[x.name] for x in used
    }


def _unwrapped(values: list[Any]) -> Any:
    return values if len(values) > 1 else values[0]


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Raise OSError for a full disk, which TensorFlow and HDF5 report only in the text of their own exceptions."""
    try:
        yield
    except (tf.errors.OpError, RuntimeError) as error:
        if code := next((code for code in FULL if os.strerror(code) in str(error)), None):
            raise OSError(code, os.strerror(code)) from None
        raise


def _write(stock: keras.Model, kind: str, path: Path) -> None:
    specs = [tf.TensorSpec(x.shape, x.dtype, name=x.name) for x in stock.inputs]
    if kind == "keras":
        stock.save(path)
    elif kind == "savedmodel":
        stock.export(path, input_signature=[_unwrapped(specs)], verbose=False)
    else:
        _write_onnx(stock, specs, path)


def _write_onnx(stock: keras.Model, specs: list[tf.TensorSpec], path: Path) -> None:
    import tf2onnx.optimizer

    function = tf.function(lambda *inputs: {"output": stock(_unwrapped(list(inputs)))}, autograph=False)
    convert = functools.partial(tf2onnx.convert.from_function, function, specs, opset=17, output_path=str(path))
    optimizers = {name: tf2onnx.optimizer._optimizers[name] for name in _ONNX_OPTIMIZERS}
    with mock.patch.dict(tf2onnx.optimizer._optimizers, optimizers, clear=True):
        # Only to survive an optimizer that fails, tf2onnx copies all weights once more before each.
        with contextlib.suppress(Exception), mock.patch.dict(os.environ, TF2ONNX_CATCH_ERRORS="FALSE"):
            convert()
            return
        convert()


def _reloaded(kind: str, path: Path, inputs: dict[str, Any]) -> np.ndarray:
    np.savez(given := io.BytesIO(), **inputs)
    command = [*python(), "-c", _RELOAD, kind, str(path)]
    result = subprocess.run(command, input=given.getvalue(), capture_output=True, check=False)
    if result.returncode:
        raise Failure(
            f"The {kind} file does not load without gan_dist, so it was not kept. Layers of your own need "
            f"--format savedmodel or onnx. The loader said: {result.stderr.decode(errors='replace').strip()[-400:]}"
        )
    return np.load(io.BytesIO(result.stdout))


def _card(run: Trained, network: keras.Model, kind: str, direction: str) -> dict[str, Any]:
    model = run.model
    given, made = model.data_spec.sides(direction)
    abouts = {"images": given.coding.about(given.channels)}
    meanings = {
        "z": "standard normal" + (f", truncated at {model.latent_limit:g}" if model.latent_limit else ""),
        "labels": "indices into classes",
        "images": f"from -1 to 1; height and width are multiples of {model.tiling[0]}, and at least 16",
    }
    return {
        "format": kind,
        "inputs": [
            {"name": x.name, "shape": x.shape, "dtype": x.dtype, "values": meanings[x.name]} | abouts.get(x.name, {})
            for x in network.inputs
        ],
        "output": {"shape": network.outputs[0].shape, "dtype": "float32", "range": [-1, 1]}
        | made.coding.about(made.channels),
        **({"classes": run.classes} if model.conditional else {}),
        **(
            {}
            if "generate" in model.abilities
            else {"direction": getattr(run.settings, "direction", direction) if model.paired else direction}
        ),
        "step": run.step,
        "gan_dist": __version__,
        "settings": without_paths(storable(run.settings)),
    }
