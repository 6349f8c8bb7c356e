"""Pretrained weights from Hugging Face. Its cache has a lock, so a host's ranks fetch a file once."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from gan_dist.errors import UsageError

BACKBONE = "timm/resnet18.a1_in1k"
_FILE = "model.safetensors"


def fetch_weights(repository: str, revision: str | None, otherwise: str) -> Path:
    """Download a repository's weights, or find them in the cache. `otherwise` ends the error's advice if offline."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, _FILE, revision=revision))
    except Exception as error:  # from huggingface_hub, its HTTP client or the disk
        raise UsageError(
            f"The weights of {repository} could not be had ({str(error).strip().splitlines()[0]}). On a connected "
            f"machine, run `hf download {repository} {_FILE} --revision {revision or 'main'}`, and {otherwise}."
        ) from None


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """Load and check the weights: safetensors has no checksum, and an interrupted download may be padded with zeros."""
    stored = safetensors.numpy.load_file(path)
    for name, values in stored.items():
        is_kernel = values.squeeze().ndim > 1  # a bias or a single token may well be zero
        is_blank = (is_kernel or name.endswith("running_var")) and not values.any()
        if is_blank or not np.isfinite(values).all():
            problem = "all zeros" if is_blank else "not finite"
            raise UsageError(f"{path} is damaged: {name} is {problem}. Remove the file, and download it again.")
    return stored
