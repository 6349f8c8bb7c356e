"""From images to the features that a score compares."""

import contextlib
import hashlib
import io
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist import console, hub
from gan_dist.data.images.coding import from_pixels
from gan_dist.data.images.decode import with_channels
from gan_dist.errors import UsageError, suggest
from gan_dist.metrics import builtin, dinov2, fid
from gan_dist.pickles.files import read_state_dict
from gan_dist.runtime.chunked import MOST_PICTURES, Chunked, block_of

_INCEPTION_FILE = "inception_v3_weights_tf_dim_ordering_tf_kernels_notop.h5"
_PRETRAINED_CHUNK = 8
_FOR_PHOTOS = "dinov2-98"
"""No built-in model is trained against DINOv2. docs/evaluation.md has the measurement behind this side."""


@dataclass(frozen=True)
class Extractor:
    name: str
    weights: str
    """Identifies the version of the network's weights."""
    network: Callable[[Any], Any]
    """Maps float32 images [count, height, width, channels] in [-1, 1] to features."""
    size: tuple[int, int] | None
    channels: int = 3
    smooth: bool = True
    """Whether it resizes with antialiasing."""

    @property
    def protocol(self) -> dict[str, Any]:
        method = "bicubic with antialiasing" if self.smooth else "bilinear without antialiasing"
        resize = "{}x{}, {}".format(*self.size, method) if self.size else "none"
        return {"features": self.name, "weights": self.weights, "resize": resize}

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        images = tf.constant(from_pixels(with_channels(pixels, min(self.channels, pixels.shape[-1]))))
        if self.size and self.size != pixels.shape[1:3]:
            images = tf.image.resize(images, self.size, "bicubic" if self.smooth else "bilinear", antialias=self.smooth)
            images = tf.clip_by_value(images, -1, 1)
        images = tf.concat([images] * (self.channels // images.shape[-1]), axis=-1)
        return np.asarray(self.network(images), np.float32).reshape(len(pixels), -1)

    def seconds_an_image(self, shape: tuple[int, int, int]) -> float:
        blank = np.zeros((min(MOST_PICTURES, block_of(shape[0] * shape[1])), *shape), np.uint8)
        self(blank[:1])  # the first call traces
        began = time.perf_counter()
        self(blank)
        return (time.perf_counter() - began) / len(blank)


def features_for(name: str, shape: tuple[int, int, int]) -> str:
    """What `name` stands for on images of this height, width and channels."""
    if name != "auto":
        return name
    return _FOR_PHOTOS if hub.suits_pretrained_networks(min(shape[:2]), shape[2] == 1) else "builtin"


def load_extractor(name: str, weights: str | None = None) -> Extractor:
    if name == "fid":
        return _fid(weights)
    if name == "builtin":
        return Extractor(name, builtin.VERSION, Chunked(builtin.network()), (builtin.SIZE, builtin.SIZE))
    if match := re.fullmatch(r"dinov2(?:-([0-9]{1,9}))?", name):
        return _dinov2(name, int(match[1] or dinov2.SIZE))
    if name == "inception":
        return Extractor(name, "Keras's ImageNet InceptionV3, not the FID weights", _inception(), (299, 299))
    path = hub.local_path(name)
    if path.suffix not in (".onnx", ".keras"):
        known = ("auto", "builtin", "dinov2", "fid", "inception")
        raise UsageError(f"There are no features {name!r}. {suggest(name, known)} A file must end in .onnx or .keras.")
    if not path.is_file():
        raise UsageError(f"The feature network {name} does not exist.")
    try:
        own, shape = _onnx(path) if path.suffix == ".onnx" else _keras(path)
        _, height, width, channels = (length if isinstance(length, int) else None for length in shape)
        extractor = Extractor(
            path.stem, _digest(path), own, (height, width) if height and width else None, channels or 3
        )
        extractor(np.zeros((2, 64, 64, 3), np.uint8))
    except ImportError:
        raise UsageError("An ONNX feature network needs the onnx extra: pip install onnxruntime") from None
    except Exception as error:  # each runtime has its own exception types
        raise UsageError(f"{name} is not a network from a batch of images to features: {error}") from None
    return extractor


def _dinov2(name: str, side: int) -> Extractor:
    if side % dinov2.PATCH or not 2 * dinov2.PATCH <= side <= dinov2.SIZE:
        raise UsageError(f"The side in --features {name} must be a multiple of {dinov2.PATCH}, from 28 to 224.")
    path = dinov2.download()
    most = min(MOST_PICTURES, _PRETRAINED_CHUNK * (dinov2.SIZE // side) ** 2)
    network = Chunked(dinov2.network(path, side), most=most)
    return Extractor(name, f"{dinov2.REPOSITORY} {_digest(path)}", network, (side, side))


def _fid(weights: str | None) -> Extractor:
    """pytorch-fid's Inception. Scores are called FID only if the weights are the standard ones."""
    if not weights or not (path := hub.local_path(weights)).is_file():
        missing = f"{weights} does not exist. " if weights else ""
        raise UsageError(
            f"{missing}--features fid needs --feature-weights {fid.STANDARD_FILE}, the file of pytorch-fid."
        )
    digest = _digest(path)
    try:
        network = Chunked(fid.network(read_state_dict(path)), most=_PRETRAINED_CHUNK)
        network.size(tf.TensorSpec([None, fid.SIZE, fid.SIZE, 3]))  # tracing finds a weight that is missing
    except Exception as error:  # unpickling can raise any exception
        raise UsageError(f"{weights} does not hold the weights of pytorch-fid's Inception: {error!r:.200}") from None
    if digest != fid.STANDARD_DIGEST:
        console.warn(
            f"{weights} is not the standard {fid.STANDARD_FILE}, so its scores are not comparable with papers'."
        )
    name = "fid" if digest == fid.STANDARD_DIGEST else "custom-inception"
    return Extractor(name, digest, network, (fid.SIZE, fid.SIZE), smooth=False)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _inception() -> Callable[[Any], Any]:
    cached = Path(os.environ.get("KERAS_HOME") or Path.home() / ".keras", "models", _INCEPTION_FILE)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            weights = str(cached) if cached.exists() else "imagenet"
            network = keras.applications.InceptionV3(include_top=False, weights=weights, pooling="avg")
            return Chunked(network, most=_PRETRAINED_CHUNK)
    except Exception as error:  # Keras raises a plain Exception
        raise UsageError(
            f"Inception's weights could not be had ({error}). Put them at {cached}, or use --features builtin."
        ) from None


def _keras(path: Path) -> tuple[Callable[[Any], Any], tuple[Any, ...]]:
    model = keras.saving.load_model(path, compile=False)
    return Chunked(model), model.inputs[0].shape


def _onnx(path: Path) -> tuple[Callable[[Any], Any], tuple[Any, ...]]:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    (port,) = session.get_inputs()
    order = (0, 3, 1, 2) if port.shape[1] in (1, 3) and port.shape[3] not in (1, 3) else (0, 1, 2, 3)

    def network(images: Any) -> np.ndarray:
        batch = np.transpose(images, order)
        parts = batch[:, None] if port.shape[0] == 1 else [batch]  # exporters often fix the batch at one
        return np.concatenate([session.run(None, {port.name: part})[0] for part in parts])

    return network, tuple(port.shape[axis] for axis in np.argsort(order))
