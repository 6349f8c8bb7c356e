"""Write a generator under the names and in the layout of its official PyTorch code."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gan_dist import ownership
from gan_dist.errors import UsageError
from gan_dist.files import check_writable, replacing
from gan_dist.pickles.writing import save_torch
from gan_dist.protocol import registry
from gan_dist.run_storage.checkpoint import Checkpoint
from gan_dist.run_storage.published import stylegan2, translators, upscalers


def write_state_dict(checkpoint: Checkpoint, settings: Any, inputs: int, direction: str, out: Path) -> str:
    """Write the state dict, and return the official call that builds its network. `inputs` is the input channels."""
    tensors, record = checkpoint.tensors, checkpoint.record
    if settings.model == "stylegan2":
        state, network = stylegan2.state_dict(settings, len(record.classes), tensors)
    elif settings.model in ("cyclegan", "pix2pix"):
        name = direction if settings.model == "cyclegan" else "generator"
        state, network = translators.state_dict(settings, inputs, name, tensors, record.step)
    elif settings.model == "upscaler":
        if out.suffix not in (".safetensors", ".pth"):
            raise UsageError(f"spandrel goes by a file's suffix. Give --out {out}.safetensors, or .pth.")
        state, network = upscalers.state_dict(settings, tensors)
    elif settings.model == "autoencoder":
        raise UsageError("PyTorch takes an autoencoder through diffusers. Give --format diffusers.")
    else:
        raise UsageError(
            f"--format torch is for stylegan2, cyclegan, pix2pix and upscaler, and this run is a "
            f"{registry.short_name(settings.model)}. PyTorch's tools can take --format onnx."
        )
    check_writable(out.parent, str(out))
    ownership.claim([out], "export")
    state = {name: np.asarray(value, order="C") for name, value in state.items()}  # safetensors needs C order
    metadata = {"format": "pt", "network": network, "comment": ownership.mark("export")}
    with replacing(out) as scratch:
        if settings.model == "upscaler" and out.suffix == ".pth":
            save_torch(scratch, "params", state, metadata["comment"])
        else:
            scratch.write_bytes(safetensors.numpy.save(state, metadata))
    return network
