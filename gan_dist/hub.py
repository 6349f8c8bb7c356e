"""Pretrained weights and shared runs from Hugging Face. Its cache has a lock, so a host's ranks fetch a file once."""

import glob
import re
import urllib.parse
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import safetensors

from gan_dist import urls
from gan_dist.errors import UsageError
from gan_dist.pickles import files
from gan_dist.pickles.unwrapping import unwrap
from gan_dist.settings.training import VGG16

BACKBONE = "timm/resnet18.a1_in1k"
REVISIONS = {
    BACKBONE: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    VGG16: "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
_FILE = "model.safetensors"
_LEAST_PHOTO, _LEAST_GREY_PHOTO = 32, 64
_URL = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/pr/\d+|[^/]+))?((?:/(?!\.\.?(?:/|$))[^/?]+)*)/?")
_CODE = ("model.py", "modules/*")
_OF_A_RUN = ("checkpoints/step-*.safetensors", "config.toml", "*.jsonl", "samples/*.png", *_CODE)
_OF_DIFFUSERS = ("config.json", "diffusion_pytorch_model.safetensors")
_WEIGHTS = (".pkl", ".pth", ".pt", ".ckpt", ".safetensors", ".bin")


def suits_pretrained_networks(side: int, is_grey: bool) -> bool:
    """Whether images are large enough for a network that has learnt from photos to be of use."""
    return side >= (_LEAST_GREY_PHOTO if is_grey else _LEAST_PHOTO)


def local_path(place: str | Path, beside: Callable[[str], Iterable[str]] = lambda name: ()) -> Path:
    """A path as it is, or the download of hf://OWNER/NAME[@REVISION][/PATH]: a run's folder, or else one file.

    `beside` gives the names of the files that belong with a file. Nothing that is downloaded is executed here.
    """
    if not urls.is_hub(url := str(place)):
        return Path(place).expanduser()
    if not (match := _URL.fullmatch(url)):
        raise UsageError(f"{urls.public(url)} is not of the form hf://OWNER/NAME[@REVISION][/FILE].")
    import huggingface_hub

    repository, revision, inner = match[1], match[2] and urllib.parse.unquote(match[2]), match[3].lstrip("/")

    def download(name: str) -> Path:
        fellows = [name, *map(Path(name).with_name, beside(Path(name).name))] if name else []
        own = [glob.escape(str(each)) for each in fellows]
        patterns = own + [str(Path(glob.escape(name), pattern)) for pattern in (*_OF_A_RUN, *_OF_DIFFUSERS)]
        if Path(name).parent.name == "checkpoints":
            patterns += [str(Path(glob.escape(name)).parent.parent / pattern) for pattern in _CODE]
        patterns.append(".gitattributes")  # every repository has it, and the client warns if nothing matches
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns), name)

    try:
        if (path := download(inner)).is_file() or (path / "checkpoints").is_dir() or (path / _OF_DIFFUSERS[1]).exists():
            return path
        names = huggingface_hub.list_repo_files(repository, revision=revision)
        if f"vae/{_OF_DIFFUSERS[1]}" in names and not inner:
            return download("vae")
        if len(weights := sorted(name for name in names if name.endswith(_WEIGHTS))) == 1 and not inner:
            return download(weights[0])
    except Exception as error:  # from huggingface_hub, its HTTP client or the disk
        raise UsageError(
            f"{url} could not be had ({_first_line(error)}). Check the name. A private one needs `hf auth login`. "
            f"Or give the folder that `hf download {repository} --local-dir FOLDER` writes on a connected machine."
        ) from None
    choices = f" Add /FILE to the repository, with one of: {', '.join(weights[:12])}." if weights else ""
    raise UsageError(f"{url} is no run, and no single file of weights.{choices}")


def _first_line(error: Exception) -> str:
    return urls.scrubbed(str(error).strip().partition("\n")[0]) or type(error).__name__


def pretrained_weights(source: str) -> dict[str, np.ndarray]:
    """The tensors of a .safetensors or .pth file, or of a model on Hugging Face, whose name may end in @REVISION."""
    return read_weights(locate(source))


def is_repository(source: str) -> bool:
    """Whether it looks like OWNER/NAME, and not like a file."""
    return bool(re.fullmatch(r"(hf://)?\w[\w.-]*/[\w.-]+(@[^/]+)?", source)) and not source.endswith(_WEIGHTS)


def locate(source: str) -> Path:
    source = source.removeprefix("hf://") if is_repository(source) else source
    if (path := local_path(source)).is_file():
        return path
    if not is_repository(source) or path.exists():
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
            f"The weights of {repository} could not be had ({_first_line(error)}). On a connected "
            f"machine, run `hf download {repository} {_FILE} --revision {revision or 'main'}`, and {otherwise}."
        ) from None


def read_weights(path: Path, prefix: str = "") -> dict[str, np.ndarray]:
    """Load and check the weights: safetensors has no checksum, and an interrupted download may be padded with zeros.

    Only those whose names start with `prefix` are read.
    """
    try:
        if files.container_of(path) in (files.ZIP, files.PICKLE):
            stored = {name: x.copy() for name, x in unwrap(path).tensors.items() if name.startswith(prefix)}
        else:
            with safetensors.safe_open(path, "numpy") as file:
                stored = {name: file.get_tensor(name) for name in file.keys() if name.startswith(prefix)}  # noqa: SIM118
    except Exception as error:  # a damaged pickle can raise any exception
        raise UsageError(f"{path} is not a whole .safetensors or .pth file of NumPy's types ({error}).") from None
    for name, values in stored.items():
        is_kernel = values.squeeze().ndim > 1  # a bias or a single token may well be zero
        is_blank = (is_kernel or name.endswith("running_var")) and not values.any()
        if is_blank or not np.isfinite(values).all():
            problem = "all zeros" if is_blank else "not finite"
            raise UsageError(f"{path} is damaged: {name} is {problem}. Remove the file, and download it again.")
    return stored
