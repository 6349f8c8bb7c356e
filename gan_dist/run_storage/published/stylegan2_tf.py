"""Pickles of NVIDIA's TensorFlow StyleGAN2 and StyleGAN2-ADA, renamed to the state dicts of its PyTorch code."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gan_dist.pickles.arrays import array_of, plain
from gan_dist.run_storage.published import stylegan2
from gan_dist.run_storage.published.layout import Tensors, Unfit, Weights

_LAYERS = {
    r"mapping/LabelEmbed|LabelEmbed": "mapping.embed",
    r"(?:mapping/Dense|Mapping)(\d+)": r"mapping.fc\1",
    r"synthesis/(\d+)x\d+/Conv0_up": r"synthesis.b\1.conv0",
    r"synthesis/(\d+)x\d+/Conv1?": r"synthesis.b\1.conv1",
    r"synthesis/(\d+)x\d+/ToRGB": r"synthesis.b\1.torgb",
    r"(\d+)x\d+/FromRGB": r"b\1.fromrgb",
    r"(\d+)x\d+/Conv(\d)(?:_down)?": r"b\1.conv\2",
    r"(\d+)x\d+/Skip": r"b\1.skip",
    "4x4/Conv": "b4.conv",
    "4x4/Dense0": "b4.fc",
    "Output": "b4.out",
}
_USUAL = dict(nonlinearity="lrelu", mapping_nonlinearity="lrelu", normalize_latents=True, resample_kernel=[1, 3, 3, 1])
"""The only values that we support, of options that change the result but cannot be seen in the tensors."""


def read(networks: Sequence[Any], for_training: bool) -> Weights:
    """`networks` are G, D and Gs, which is the EMA; or one generator."""
    g, d, average = networks if len(networks) == 3 else (*networks, None, *networks)
    return stylegan2.converted({"G": g, "D": d, "G_ema": average}, _network, for_training)


def _network(node: Any) -> stylegan2.Network:
    variables = {name: array_of(value) for name, value in node.state["variables"]}
    components = node.state.get("components", {})
    for part in components.keys() & {"mapping", "synthesis"}:
        variables |= {f"{part}/{name}": array_of(value) for name, value in components[part].state["variables"]}
    if node.state["version"] < 4 or any("StyleMod" in name for name in variables):
        raise Unfit("is a StyleGAN of 2018, which gan_dist does not have. It opens StyleGAN2 and StyleGAN2-ADA.")
    if any("_lod" in name for name in variables):
        raise Unfit("grows progressively (StyleGAN2's configurations b to d). Only e and f can be opened.")
    if "mapping/LabelConcat/weight" in variables:
        raise Unfit("takes its classes as the StyleGAN2 of 2019 did. Only those of StyleGAN2-ADA can be opened.")
    options = {name: plain(value) for name, value in node.state["static_kwargs"].items()}
    for name, usual in _USUAL.items():
        value = options.get(name, usual)
        if (list(value) if isinstance(value, tuple) else value) != usual:
            raise Unfit(f"is of an architecture that we lack: its {name} is {reprlib.repr(value)}.")
    return stylegan2.Network(
        _state_dict(variables),
        clamp=float(options.get("conv_clamp") or 0),
        base=2 * int(options.get("fmap_base", 16384)),
        mapping_rate=float(options.get("mapping_lrmul", stylegan2.MAPPING_RATE if components else 0.1)),
    )


def _state_dict(variables: Tensors) -> Tensors:
    """Rename and rearrange variables for PyTorch. An unknown one keeps its name, under which it is refused later."""
    state = {}
    for name, value in variables.items():
        if name == "dlatent_avg":
            state["mapping.w_avg"] = value
        elif name == "synthesis/4x4/Const/const":
            state["synthesis.b4.const"] = value[0]
        elif match := re.fullmatch(r"synthesis/noise(\d\d?)", name):
            level, place = divmod(int(match[1]) + 5, 2)
            state[f"synthesis.b{2**level}.conv{place}.noise_const"] = value[0, 0]
        elif name != "lod":
            layer, _, role = name.rpartition("/")
            matches = ((re.fullmatch(pattern, layer), module) for pattern, module in _LAYERS.items())
            module = next((match.expand(module) for match, module in matches if match), layer)
            state[f"{module}.{role.replace('mod_', 'affine.')}"] = _rearranged(layer, role, value)
    return state


def _rearranged(layer: str, role: str, value: np.ndarray) -> np.ndarray:
    if value.ndim == 4:
        return (value[::-1, ::-1] if layer.endswith("Conv0_up") else value).transpose(3, 2, 0, 1)
    return value + 1 if role == "mod_bias" else value.T
