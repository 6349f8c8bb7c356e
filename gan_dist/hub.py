"""Pretrained weights from Hugging Face. Its cache has a lock, so a host's ranks fetch a file once."""

from pathlib import Path

from gan_dist.errors import UsageError

_FILE = "model.safetensors"


def fetch_weights(repository: str, revision: str | None, otherwise: str) -> Path:
    """`otherwise` completes the advice for a machine that is offline."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, _FILE, revision=revision))
    except Exception as error:  # the hub's, its HTTP client's or the disk's
        raise UsageError(
            f"The weights of {repository} could not be had ({str(error).strip().splitlines()[0]}). On a connected "
            f"machine, run `hf download {repository} {_FILE} --revision {revision or 'main'}`, and {otherwise}."
        ) from None
