"""Open any source of weights: a run folder, its backup, a checkpoint, a file of published weights, or the hub."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gan_dist import console, hub, urls
from gan_dist.errors import UsageError
from gan_dist.pickles import files
from gan_dist.pickles.reader import Forbidden, Instance
from gan_dist.pickles.unwrapping import Unwrapped, unwrap
from gan_dist.protocol import registry
from gan_dist.protocol.building import completed
from gan_dist.protocol.sizes import check_size
from gan_dist.run_storage.backup.fetching import open_backup
from gan_dist.run_storage.checkpoint import Checkpoint, Record, is_foreign
from gan_dist.run_storage.folder import RunFolder, open_checkpoint
from gan_dist.run_storage.published import (
    autoencoders,
    cut,
    other_upscalers,
    stylegan2,
    stylegan2_rosinality,
    stylegan2_tf,
    translators,
    upscalers,
)
from gan_dist.run_storage.published.layout import Unfit, Weights
from gan_dist.run_storage.published.suffixes import has_suffix
from gan_dist.settings.layers import Layers, merge, storable
from gan_dist.settings.schema import check

_KNOWN = (
    "gan_dist opens NVIDIA's and rosinality's StyleGAN2, pytorch-CycleGAN-and-pix2pix, CUT, "
    "the autoencoders of latent diffusion, and the upscalers RRDB (ESRGAN), Compact and SPAN."
)
_BY_NAME = {"tfutil.Network": "a Progressive GAN", "network.Network": "a Progressive GAN"}
"""Unsupported families, recognised by the first class that their pickles try to import."""


@dataclass(frozen=True)
class Published(Checkpoint):
    """Published weights as a checkpoint: at step 0, without optimizer state, and perhaps without some networks."""

    @property
    def directions(self) -> list[str]:
        return self.record.published_directions or []


def open_weights(
    run: str | Path, which: str | int = "last", *, model: str | None = None, for_training: bool = False
) -> Checkpoint:
    """`model` chooses for a published file that suits several models. Only `for_training` loads more than its EMA."""
    if urls.is_hub(str(run)):
        run = local_path(run)
    elif urls.is_url(str(run)):
        return open_backup(str(run), which)
    path = Path(run).expanduser()
    if (inside := autoencoders.file_in(path)) and not RunFolder(path).checkpoints():  # a run may hold its own export
        path = inside
    if not (path.is_file() or has_suffix(path)) or path.is_dir():
        return open_checkpoint(run, which)
    try:
        container = files.container_of(path)
    except OSError as error:
        raise UsageError(f"Cannot read {run}: {error.strerror}.") from None
    if not is_foreign(path) if container == files.SAFETENSORS else not (container or has_suffix(path)):
        return open_checkpoint(run, which)
    weights = _read(path, lambda file: _of_its_family(file, path, model, for_training))
    classes = [str(number) for number in range(weights.classes)]
    record = Record(0, _settings(weights, path), classes=classes, published_directions=weights.directions)
    found = Published(path, record, weights.tensors, _checksum(weights))
    if for_training and weights.settings["model"] == "upscaler":
        for beside in filter(Path.is_file, map(path.with_name, upscalers.discriminator_beside(path.name))):
            try:
                return with_discriminator(found, beside)
            except UsageError as problem:
                console.warn(f"The discriminator is left out. {problem}")
    return found


def with_discriminator(source: Checkpoint, place: str | Path) -> Checkpoint:
    """An upscaler's weights, with the discriminator in this file in place of any that they have."""
    if not (path := hub.local_path(place)).is_file():
        raise UsageError(f"--init-d {place} is no file.")
    settings = source.record.settings
    own = _read(path, lambda file: upscalers.read_discriminator(file, settings["channels"]))
    record = replace(source.record, settings=settings | own.settings)
    return replace(source, record=record, tensors=source.tensors | own.tensors)


def local_path(run: str | Path) -> Path:
    return hub.local_path(
        run,
        lambda name: [
            *translators.names_beside(name)[1].values(),
            *upscalers.discriminator_beside(name),
            autoencoders.CONFIG,
        ],
    )


def _read(path: Path, convert: Callable[[Unwrapped], Weights]) -> Weights:
    file = None
    try:
        return convert(file := unwrap(path))
    except Unfit as problem:
        raise UsageError(f"{path} {problem}") from None
    except Forbidden as problem:
        raise UsageError(f"{path} is refused: {problem}. {_KNOWN}") from None
    except files.OtherZip:
        raise UsageError(f"{path} is a zip of other files. Unpack it, and give the file of weights.") from None
    except Exception:  # a damaged pickle can raise any exception, and none is more informative than these messages
        if file:
            raise UsageError(f"{path} is of an architecture that we lack. {_KNOWN}") from None
        if files.container_of(path):
            raise UsageError(f"{path} is cut short or damaged. Download it again.") from None
        with path.open("rb") as opened:
            raise UsageError(
                f"{path} is not a file of weights: it starts with {opened.read(9)!r}. "
                "A download may have saved a web page."
            ) from None


def _of_its_family(file: Unwrapped, path: Path, model: str | None, for_training: bool) -> Weights:
    networks = file.content if isinstance(file.content, tuple | list) else [file.content]
    if len(networks) in (1, 3) and all(_is(network, files.TF_NETWORK) for network in networks):
        return stylegan2_tf.read(networks, for_training)
    if file.prefixes(stylegan2.GENERATOR):
        return stylegan2.read(file, for_training)
    if file.prefixes(stylegan2_rosinality.GENERATOR):
        return stylegan2_rosinality.read(file, for_training)
    if cut.generators_in(file):
        return cut.read(file, path, for_training)
    if translators.generators_in(file):
        return translators.read(file, path, model, for_training)
    if other := other_upscalers.name_of(file.tensors):
        raise Unfit(f"is of an architecture that we lack: {other}. {_KNOWN}")
    if autoencoders.found_in(file):
        return autoencoders.read(file, path, for_training)
    if upscalers.generators_in(file):
        return upscalers.read(file)
    if upscalers.discriminators_in(file):
        raise Unfit("is a discriminator. Give its generator, and with --init-from this file as --init-d.")
    if file.prefixes(r"(model|net)\.0\.weight"):
        raise Unfit("is a discriminator. Give the generator beside it, such as latest_net_G.pth.")
    if file.foreign and file.foreign[0] in _BY_NAME:
        raise Unfit(f"is {_BY_NAME[file.foreign[0]]}. {_KNOWN}")
    if file.foreign and not file.tensors:
        raise Forbidden(file.foreign[0])
    raise Unfit(f"holds no generator that we know. {_KNOWN}")


def _is(node: Any, name: str) -> bool:
    return isinstance(node, Instance) and node.name == name


def _settings(weights: Weights, path: Path) -> dict[str, Any]:
    """The settings of a new run that has these networks."""
    model_class = registry.find(weights.settings["model"])
    try:
        given = check(model_class.Settings, weights.settings)
        check_size(model_class, given["image_size"])
        draft = merge(model_class.Settings, model_class.presets, Layers(flags=given))
        return storable(completed(model_class, draft, weights.classes, accelerated=True))
    except UsageError as problem:
        raise UsageError(f"{path} has networks that {weights.settings['model']} cannot take: {problem}") from None


def _checksum(weights: Weights) -> str:
    digest = hashlib.sha256(json.dumps(weights.settings, sort_keys=True).encode())
    for _, value in sorted(weights.tensors.items()):
        digest.update(np.ascontiguousarray(value).data)
    return digest.hexdigest()
