"""State dicts of pytorch-CycleGAN-and-pix2pix. A generator's fellow networks lie in its file, or beside it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gan_dist import console
from gan_dist.errors import UsageError
from gan_dist.pickles.unwrapping import Unwrapped, unwrap
from gan_dist.run_storage.published.layout import Tensors, Unfit, Weights, averaged_and_live, give, take
from gan_dist.run_storage.published.translator_slots import COUNT, Generator, discriminator_slots, generator_slots

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_DISCRIMINATORS = {"pix2pix": {"D": "discriminator"}, "cyclegan": {"D_A": "critic_b", "D_B": "critic_a"}}
"""Official names to ours. The official D_A discriminates the output of G_A, which is domain B."""


Fellows = dict[str, tuple[str, Callable[[], Tensors]]]
"""By their official names: where each network is, and a function that reads it."""


def generators_in(file: Unwrapped) -> list[str]:
    """Their prefixes. A ResNet begins with a kernel of 7x7, and a U-Net has its nested blocks between two kernels."""
    resnets = [x for x in file.prefixes(r"model\.1\.weight") if file.tensors[f"{x}model.1.weight"].shape[2:] == (7, 7)]
    unets = file.prefixes(r"model\.model\.1\.model\.1\.weight")
    return resnets + [prefix for prefix in unets if f"{prefix}model.model.0.weight" in file.tensors]


def read(file: Unwrapped, path: Path, model: str | None, for_training: bool) -> Weights:
    """Convert a generator and its fellows. `model` is the one the user asked for, if any."""
    inside = {_role_of(prefix): prefix for prefix in file.prefixes(r"model\.(model\.)?[01]\.weight")}
    if {"G_A", "G_B"} <= inside.keys():
        side: str | None = "A"
        state, beside = _state(file, inside["G_A"]), Fellows()
    else:
        state, (side, beside) = _state(file, averaged_and_live(generators_in(file))[0]), _neighbours(path)
    beside |= {role: (f"{role} in {path}", functools.partial(_state, file, x)) for role, x in inside.items() if role}
    shape = _generator_of(state)
    if shape.inputs != shape.outputs:  # the domains of our CycleGAN have the same channels
        model = "pix2pix"
    elif model not in _DISCRIMINATORS:
        model = "cyclegan" if side or not (shape.depth or "D" in beside) else "pix2pix"
    own, other, opposite = ("b2a", "a2b", "G_A") if side == "B" else ("a2b", "b2a", "G_B")
    network = own if model == "cyclegan" else "generator"
    weights = Weights(_settings(shape, model, own), _generator(state, shape, network))
    if model == "cyclegan":
        weights.directions.append(own)
        if side and opposite in beside:
            with left_out_if_unfit(beside[opposite][0]):
                weights.tensors.update(_generator(beside[opposite][1](), shape, other))
                weights.directions.append(other)
    seen = shape.outputs + (shape.inputs if model == "pix2pix" else 0)
    for theirs, ours in _DISCRIMINATORS[model].items():
        if for_training and theirs in beside:
            with left_out_if_unfit(beside[theirs][0]):
                own_weights = read_patch_gan(beside[theirs][1](), seen, shape.norm, f"network/{ours}", weights.settings)
                weights.tensors.update(own_weights.tensors)
                weights.settings.update(own_weights.settings)
    return weights


def read_patch_gan(state: Tensors, inputs: int, norm: str, prefix: str, known: Mapping[str, Any]) -> Weights:
    """`known` may hold the sizes that it must have."""
    sizes = {name: known.get(name, size) for name, size in _discriminator_of(state).items()}
    taken = take(state, discriminator_slots(inputs, norm, **sizes), prefix)
    return Weights(sizes, {name: x for name, x in taken.items() if not name.endswith(COUNT)})


def _role_of(prefix: str) -> str | None:
    match = re.search(r"(?:^|\.)(?:net_?)?([GD](?:_[AB])?)\.$", prefix)
    return match[1] if match else None


def _neighbours(path: Path) -> tuple[str | None, Fellows]:
    """For latest_net_G_A.pth: "A", and whichever of latest_net_G_B.pth, latest_net_D_A.pth and so on exist."""
    side, names = names_beside(path.name)
    options = {network: path.with_name(name) for network, name in names.items()}
    return side, {name: (str(x), functools.partial(_alone_in, x)) for name, x in options.items() if x.is_file()}


def names_beside(name: str) -> tuple[str | None, dict[str, str]]:
    """The side in a generator's file name, and the name that the file of each other network would have."""
    if not (match := re.fullmatch(r"(.*)G(?:_([AB]))?(\.[\w.]+)", name)):
        return None, {}
    return match[2], {network: match[1] + network + match[3] for network in ("G_A", "G_B", "D", "D_A", "D_B", "F")}


def _alone_in(path: Path) -> Tensors:
    file = unwrap(path)
    return _state(file, averaged_and_live(generators_in(file) or file.prefixes(r"(model|net)\.0\.weight"))[0])


@contextlib.contextmanager
def left_out_if_unfit(path: str) -> Iterator[None]:
    """Turn a failure to load a neighbouring file into a warning, since the requested file is still valid."""
    try:
        yield
    except Unfit as problem:
        console.warn(f"{path} is left out. It {problem}")
    except Exception:  # a damaged pickle can raise any exception
        console.warn(f"{path} is left out. It is damaged, or holds no network that we know.")


def _generator(state: Tensors, shape: Generator, network: str) -> Tensors:
    """The official code keeps no EMA, so the same weights serve as the trained and the EMA generator."""
    taken = take(state, generator_slots(shape), network)
    live = {f"network/{name}": x for name, x in taken.items() if not name.endswith(COUNT)}
    return live | {f"ema/{name}": x for name, x in taken.items()}


def state_dict(
    settings: Any, inputs: int, network: str, tensors: Mapping[str, np.ndarray], step: int
) -> tuple[Tensors, str]:
    """The official state dict of the EMA generator `network`, and the official call that builds a network for it."""
    s = settings
    if s.model == "cyclegan" and not s.design.startswith("official"):
        raise UsageError(
            f"The official CycleGAN has no generator of the design {s.design}. Train with --design official-resnet."
        )
    is_resnet, norm = s.design == "official-resnet", s.norm if s.design.startswith("official") else "batch"
    if not is_resnet and s.depth < 5:
        raise UsageError(f"The official U-Net halves its image at least 5 times, and this run has --depth {s.depth}.")
    shape = Generator(inputs, s.channels, s.width, norm, 0 if is_resnet else s.depth, s.blocks, s.dropout > 0)
    slots, prefix = list(generator_slots(shape)), f"ema/{network}"
    counts = {f"{prefix}/{slot.ours}": np.array(step, np.int64) for slot in slots if slot.ours.endswith(COUNT)}
    size = f"n_blocks={s.blocks}" if is_resnet else f"num_downs={s.depth}"
    call = (
        f"networks.{'Resnet' if is_resnet else 'Unet'}Generator({inputs}, {s.channels}, ngf={s.width}, {size}, "
        f"norm_layer=networks.get_norm_layer('{norm}'), use_dropout={shape.has_dropout})"
    )
    return give({**counts, **tensors}, slots, prefix), call


def _state(file: Unwrapped, prefix: str) -> Tensors:
    """The state dict in current PyTorch's form. Old versions kept instance-norm statistics, and no batch counts."""
    state = file.under(prefix, "model.").tensors
    for name in [name for name in state if name.endswith(".running_mean")]:
        state.setdefault(name.replace(".running_mean", ".num_batches_tracked"), np.array(0, np.int64))
    layers = {name: name.rpartition(".") for name in state}
    return {
        name: state[name]
        for name, (layer, _, role) in layers.items()
        if role not in _STATISTICS or f"{layer}.weight" in state
    }


def _generator_of(state: Tensors) -> Generator:
    kernels = {name.removesuffix(".weight"): x.shape for name, x in state.items() if x.ndim == 4}
    has_statistics = any(name.endswith("running_mean") for name in state)

    def norm(first: str) -> str:
        return "batch" if has_statistics else "instance" if f"{first}.bias" in state else "none"

    if "model.model.0" in kernels and "model.model.3" in kernels:
        width, inputs, _, _ = kernels["model.model.0"]
        return Generator(inputs, kernels["model.model.3"][1], width, norm("model.model.0"), depth=len(kernels) // 2)
    if "model.1" in kernels:
        width, inputs, _, _ = kernels["model.1"]
        blocks = sum(name.endswith("conv_block.1") for name in kernels)
        outputs = kernels.get(f"model.{blocks + 17}", (inputs,))[0]
        return Generator(inputs, outputs, width, norm("model.1"), 0, blocks, "model.10.conv_block.6" in kernels)
    raise Unfit("holds no generator of pytorch-CycleGAN-and-pix2pix.")


def _discriminator_of(state: Tensors) -> dict[str, int]:
    if "model.0.weight" not in state:
        raise Unfit("is not a PatchGAN (--netD basic or n_layers).")
    return dict(d_width=len(state["model.0.weight"]), d_depth=max(1, sum(x.ndim == 4 for x in state.values()) - 2))


def _settings(shape: Generator, model: str, direction: str) -> dict[str, Any]:
    settings = dict(model=model, width=shape.width, channels=shape.outputs, norm=shape.norm)
    if shape.depth:  # a U-Net's tensors do not show its dropout, so assume the official default
        settings |= dict(design="official-unet", depth=shape.depth, image_size=2 ** min(shape.depth, 30))
        settings["dropout"] = 0.5 if model == "pix2pix" else 0.0
    else:
        settings |= dict(design="official-resnet", blocks=shape.blocks, image_size=256)
        settings["dropout"] = 0.5 if shape.has_dropout else 0.0
    return settings | (dict(input_channels=shape.inputs, direction=direction) if model == "pix2pix" else {})
