"""Pretrained weights from Hugging Face. Its cache has a lock, so a host's ranks fetch a file once."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from gan_dist.errors import UsageError

BACKBONE = "timm/resnet18.a1_in1k"
REVISIONS = {
    BACKBONE: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
_FILE = "model.safetensors"


def pretrained_weights(source: str) -> dict[str, np.ndarray]:
    """The tensors of a .safetensors file, or of a model on Hugging Face, whose name may end in @REVISION."""
    return read_weights(locate(source))


def locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if source.count("/") != 1 or source.endswith((".safetensors", ".pth", ".pt", ".bin")) or path.exists():
        raise UsageError(f"{source} is not a file of weights, nor a name such as {BACKBONE}.")
    name, _, revision = source.partition("@")
    return fetch_weights(name, revision or REVISIONS.get(name), "give that file here in place of the name")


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
    try:
        stored = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError, OSError) as error:
        raise UsageError(f"{path} is not a whole .safetensors file of NumPy's types ({error}).") from None
    for name, values in stored.items():
        is_kernel = values.squeeze().ndim > 1  # a bias or a single token may well be zero
        is_blank = (is_kernel or name.endswith("running_var")) and not values.any()
        if is_blank or not np.isfinite(values).all():
            problem = "all zeros" if is_blank else "not finite"
            raise UsageError(f"{path} is damaged: {name} is {problem}. Remove the file, and download it again.")
    return stored
