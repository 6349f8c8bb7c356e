"""Checkpoints of rosinality's stylegan2-pytorch, renamed to the state dicts of NVIDIA's PyTorch code."""

import re

import numpy as np

from gan_dist.pickles.unwrapping import Unwrapped
from gan_dist.run_storage.published import stylegan2
from gan_dist.run_storage.published.layout import Tensors, Unfit, Weights, averaged_and_live

GENERATOR, _DISCRIMINATOR = r"to_rgb1\.conv\.weight", r"final_linear\.1\.weight"
_HEADS = ("style.", "input.", "conv1.", "convs.", "to_rgb1.", "to_rgbs.", "noises.")
_ROLES = {
    "conv.weight": "weight",
    "conv.modulation.weight": "affine.weight",
    "conv.modulation.bias": "affine.bias",
    "activate.bias": "bias",
    "noise.weight": "noise_strength",
    "conv.blur.kernel": "resample_filter",
    "upsample.kernel": "resample_filter",
}
_FIXED_NAMES = {
    "final_conv.0.weight": "b4.conv.weight",
    "final_conv.1.bias": "b4.conv.bias",
    "final_linear.0.weight": "b4.fc.weight",
    "final_linear.0.bias": "b4.fc.bias",
    "final_linear.1.weight": "b4.out.weight",
    "final_linear.1.bias": "b4.out.bias",
}
_MEAN_OF = 4096


def read(file: Unwrapped, for_training: bool) -> Weights:
    average, live = averaged_and_live(file.prefixes(GENERATOR))
    discriminator = next(iter(file.prefixes(_DISCRIMINATOR)), None)

    def network(prefix: str) -> stylegan2.Network:
        if prefix == discriminator:
            state = _discriminator(file.under(prefix, "convs.", "final_").tensors)
        else:
            state = _generator(file.under(prefix, *_HEADS).tensors, file.tensors.get("latent_avg"))
        return stylegan2.Network(stylegan2.without_filters(state))

    return stylegan2.converted({"G": live, "D": discriminator, "G_ema": average}, network, for_training)


def _layer(number: int) -> str:
    """The convolutions are numbered through all blocks."""
    level, place = divmod(number + 5, 2)
    return f"synthesis.b{2 ** min(level, 30)}.conv{place}"


def _generator(theirs: Tensors, mean: np.ndarray | None) -> Tensors:
    """A tensor that is unknown keeps its name, under which it is refused later."""
    if "conv1.conv.weight" not in theirs or "style.1.weight" not in theirs or "input.input" not in theirs:
        raise Unfit("is of an architecture that we lack: it differs from rosinality's StyleGAN2.")
    state = {}
    for name, value in theirs.items():
        if match := re.fullmatch(r"style\.(\d+)\.(\w+)", name):
            name = f"mapping.fc{int(match[1]) - 1}.{match[2]}"
        elif match := re.fullmatch(r"noises\.noise_(\d+)", name):
            name, value = f"{_layer(int(match[1]))}.noise_const", value[0, 0]
        elif match := re.fullmatch(r"(conv|to_rgb)(?:1|s\.(\d+))\.(.+)", name):
            number, role = int(match[2] or -1) + 1, _ROLES.get(match[3], match[3])
            layer = _layer(number) if match[1] == "conv" else f"synthesis.b{4 << min(number, 30)}.torgb"
            shapes = {"weight": value.shape[1:], "bias": (-1,), "noise_strength": ()}
            name, value = f"{layer}.{role}", value.reshape(shapes.get(role, value.shape))
            value = value / 4 if role == "resample_filter" else value
        elif name == "input.input":
            name, value = "synthesis.b4.const", value[0]
        state[name] = value
    _add_noise(state)
    length = len(state["mapping.fc0.bias"])
    return state | {"mapping.w_avg": _mean_style(state) if mean is None else mean.reshape(-1, length)[0]}


def _add_noise(state: Tensors) -> None:
    """Early checkpoints have no noise maps."""
    corner, random = state["synthesis.b4.const"].shape[1:], np.random.default_rng(0)
    for number in range(17):
        if f"{(layer := _layer(number))}.weight" in state and f"{layer}.noise_const" not in state and max(corner) <= 8:
            state[f"{layer}.noise_const"] = random.standard_normal([side << (number + 1) // 2 for side in corner], "f4")


def _mean_style(state: Tensors) -> np.ndarray:
    """Training stores no mean w, and that code's generate.py takes it from as many draws."""
    x = np.random.default_rng(0).standard_normal((_MEAN_OF, state["mapping.fc0.weight"].shape[1]), np.float32)
    x /= np.sqrt(np.mean(x * x, axis=1, keepdims=True))
    for index in range(stylegan2.mapping_depth(state)):
        weight, bias = (state[f"mapping.fc{index}.{role}"].astype(np.float32) for role in ("weight", "bias"))
        x = stylegan2.MAPPING_RATE * (x @ weight.T / x.shape[1] ** 0.5 + bias)
        x = np.maximum(x, 0.2 * x) * 2**0.5
    return x.mean(axis=0)


def _discriminator(theirs: Tensors) -> Tensors:
    """Its blocks are numbered from the finest, and their layers by their position in a Sequential."""
    top, state = 4 << min(30, sum(name.endswith(".conv1.0.weight") for name in theirs)), {}
    for name, value in theirs.items():
        if match := re.fullmatch(r"convs\.(\d+)\.(?:(conv1|conv2|skip)\.)?\d\.(weight|bias|kernel)", name):
            layer = {None: "fromrgb", "conv1": "conv0", "conv2": "conv1", "skip": "skip"}[match[2]]
            name = f"b{top >> max(0, int(match[1]) - 1)}.{layer}.{match[3].replace('kernel', 'resample_filter')}"
        state[_FIXED_NAMES.get(name, name)] = value
    return state
