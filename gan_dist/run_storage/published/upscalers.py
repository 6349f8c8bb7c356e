"""State dicts of upscalers, as BasicSR trains them and spandrel loads them: RRDB, Compact, SPAN, and the U-Net."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gan_dist.pickles.unwrapping import Unwrapped
from gan_dist.run_storage.published.layout import (
    KERNEL,
    SAME,
    Form,
    Slot,
    Tensors,
    Unfit,
    Weights,
    averaged_and_live,
    conv,
    give,
    permuted,
    take,
)

_GROWTH = 32
_ANCHOR = (
    r"(?:body\.0\.rdb1\.conv1|RRDB_trunk\.0\.RDB1\.conv1|model\.1\.sub\.0\.RDB1\.conv1\.0"
    r"|block_1\.c1_r\.(?:eval_conv|sk))\.weight"
)
_SPAN_CONVS = {f"block_{block}.c{at}_r": f"block_{block}_c{at}" for block in range(1, 7) for at in (1, 2, 3)}
_SPAN_CONVS |= {"conv_1": "head", "conv_2": "tail"}
_BRANCHES = ("conv.0", "conv.1", "conv.2", "sk")
_OF_THE_ESRGAN_REPOSITORY = {
    r"^RRDB_trunk\.(\d+)\.RDB": r"body.\1.rdb",
    r"^trunk_conv": "conv_body",
    r"^upconv": "conv_up",
    r"^HRconv": "conv_hr",
}


def generators_in(file: Unwrapped) -> list[str]:
    """Their prefixes. Compact has no name of its own: it is a kernel and then a row of slopes."""
    compact = [x for x in file.prefixes(r"body\.1\.weight") if file.tensors[f"{x}body.1.weight"].ndim == 1]
    return file.prefixes(_ANCHOR) + [x for x in compact if f"{x}body.0.weight" in file.tensors]


def read(file: Unwrapped) -> Weights:
    """Training goes on from the EMA, as in BasicSR's own second stage."""
    state = file.under(averaged_and_live(generators_in(file))[0]).tensors
    state = {name: value for name, value in state.items() if name not in ("step", "initted")}  # counters of an EMA
    if "body.1.weight" in state:
        settings = _compact_of(state)
    elif "upsampler.0.weight" in state:
        settings = _span_of(state)
        state = _folded(state)
    else:
        settings = _rrdb_of(state := _in_basicsr_names(state))
    taken = take(state, _slots(**settings), "generator")
    settings |= dict(model="upscaler", input_channels=settings["channels"], image_size=48 * settings["scale"])
    tensors = {f"{kind}/{name}": value for kind in ("network", "ema") for name, value in taken.items()}
    return Weights(settings | dict(gan_weight=0.0), tensors)


def state_dict(settings: Any, tensors: Mapping[str, np.ndarray]) -> tuple[Tensors, str]:
    """The state dict of the EMA generator, and the call that builds a network for it."""
    s = settings
    state = give(tensors, _slots(s.design, s.channels, s.scale, s.width, s.blocks, s.unshuffle), "ema/generator")
    ends = f"num_in_ch={s.channels}, num_out_ch={s.channels}"
    if s.design == "compact":
        return state, f"SRVGGNetCompact({ends}, num_feat={s.width}, num_conv={s.blocks}, upscale={s.scale})"
    if s.design == "span":
        state |= _as_branches(state) | ({} if s.span_norm else {"no_norm": np.zeros(1, np.float32)})
        return state, f"SPAN({ends}, feature_channels={s.width}, upscale={s.scale}, norm={s.span_norm})"
    if s.scale * s.unshuffle == 4:
        return state, f"RRDBNet({ends}, scale={s.scale}, num_feat={s.width}, num_block={s.blocks})"
    old = _old_names(s.blocks, int(math.log2(s.scale * s.unshuffle)))
    return _renamed(state, old), f"the first ESRGAN's RRDBNet, of {s.blocks} blocks at scale {s.scale}"


def discriminator_beside(name: str) -> list[str]:
    """The names under which BasicSR and Real-ESRGAN keep the discriminator of the generator in this file."""
    stem, suffix = Path(name).stem, Path(name).suffix
    return [x for x in (re.sub(r"net_g_(ema_)?", "net_d_", name), f"{stem}_netD{suffix}") if x != name]


def discriminators_in(file: Unwrapped) -> list[str]:
    return [x for x in file.prefixes(r"conv9\.weight") if f"{x}conv0.weight" in file.tensors]


def read_discriminator(file: Unwrapped, channels: int) -> Weights:
    """PyTorch has had two ways to store spectral norm. The second singular vector follows from the first."""
    if not (prefixes := discriminators_in(file)):
        raise Unfit("is not Real-ESRGAN's discriminator, the U-Net with spectral norm.")
    newer = {r"parametrizations\.weight\.original": "weight_orig", r"parametrizations\.weight\.0\.": "weight"}
    state = Tensors()
    for name, value in file.under(prefixes[0]).tensors.items():
        for pattern, older in newer.items():
            name = re.sub(pattern, older, name)
        state |= {} if name.endswith("weight_v") else {name: value}
    width = len(state["conv0.weight"])
    slots = [*conv("conv0", channels, width), *conv("conv9", width, 1)]
    widths = [width * factor for factor in (1, 2, 4, 8, 4, 2, 1, 1, 1)]
    for number, (inputs, outputs) in enumerate(itertools.pairwise(widths), start=1):
        name, size = f"conv{number}", 4 if number <= 3 else 3
        slots.append(Slot(f"{name}.weight_orig", f"{name}/kernel", (outputs, inputs, size, size), KERNEL))
        slots.append(Slot(f"{name}.weight_u", f"{name}/vector", (outputs,), Form(np.atleast_2d, np.ravel)))
    return Weights({"d_width": width}, take(state, slots, "network/discriminator"))


def _shuffled(form: Form, axis: int, channels: int, factor: int) -> Form:
    """Along this axis of our layout, PyTorch has the colour outermost, and we have it innermost."""
    order = np.arange(channels * factor**2).reshape(channels, -1).T.ravel()
    return Form(lambda x: form.to_ours(x).take(order, axis), lambda x: form.to_theirs(x.take(np.argsort(order), axis)))


def _before_shuffle(theirs: str, ours: str, inputs: int, channels: int, scale: int) -> list[Slot]:
    kernel, bias = conv(theirs, inputs, channels * scale**2, ours)
    return [slot._replace(form=_shuffled(form, -1, channels, scale)) for slot, form in ((kernel, KERNEL), (bias, SAME))]


def _slots(
    design: str, channels: int, scale: int, width: int, blocks: int = 0, unshuffle: int = 1, **_: Any
) -> Iterator[Slot]:
    if design == "compact":
        for index in range(blocks + 1):
            yield from conv(f"body.{2 * index}", width if index else channels, width, f"body{index}")
            yield Slot(f"body.{2 * index + 1}.weight", f"body{index}_slope/slope", (width,))
        yield from _before_shuffle(f"body.{2 * blocks + 2}", "to_pixels", width, channels, scale)
    elif design == "span":
        for theirs, ours in _SPAN_CONVS.items():
            yield from conv(f"{theirs}.eval_conv", channels if theirs == "conv_1" else width, width, ours)
        yield from conv("conv_cat", 4 * width, width, size=1)
        yield from _before_shuffle("upsampler.0", "upsampler", width, channels, scale)
    else:
        yield from conv("conv_first", channels * unshuffle**2, width, form=_shuffled(KERNEL, 2, channels, unshuffle))
        for block, unit, at in itertools.product(range(blocks), (1, 2, 3), range(1, 6)):
            inputs, outputs = width + (at - 1) * _GROWTH, _GROWTH if at < 5 else width
            yield from conv(f"body.{block}.rdb{unit}.conv{at}", inputs, outputs, f"block{block}_rdb{unit}_conv{at}")
        for stage in range(int(math.log2(scale * unshuffle))):
            yield from conv(f"conv_up{stage + 1}", width, width, form=permuted(2, 3, 0, 1))
        yield from [*conv("conv_body", width, width), *conv("conv_hr", width, width)]
        yield from conv("conv_last", width, channels)


def _shuffling(design: str, first: np.ndarray, last: np.ndarray) -> dict[str, Any]:
    width, channels = first.shape[:2]
    return dict(design=design, width=width, channels=channels, scale=math.isqrt(len(last) // channels))


def _compact_of(state: Tensors) -> dict[str, Any]:
    blocks = sum(value.ndim == 4 for value in state.values()) - 2
    return _shuffling("compact", state["body.0.weight"], state[f"body.{2 * blocks + 2}.weight"]) | dict(blocks=blocks)


def _span_of(state: Tensors) -> dict[str, Any]:
    first = state.get("conv_1.sk.weight", state.get("conv_1.eval_conv.weight"))
    assert first is not None
    return _shuffling("span", first, state["upsampler.0.weight"]) | dict(span_norm="no_norm" not in state)


def _rrdb_of(state: Tensors) -> dict[str, Any]:
    (width, inputs), channels = state["conv_first.weight"].shape[:2], len(state["conv_last.weight"])
    unshuffle, stages = max(1, math.isqrt(inputs // channels)), sum(f"conv_up{n}.weight" in state for n in range(1, 6))
    blocks = sum(name.endswith("rdb1.conv1.weight") for name in state)
    scale = max(1, 2**stages // unshuffle)
    return dict(design="rrdb", width=width, channels=channels, scale=scale, blocks=blocks, unshuffle=unshuffle)


def _old_names(blocks: int, stages: int) -> dict[str, str]:
    """For each layer's name in BasicSR, the one that it had in the first ESRGAN."""
    names = {"conv_first": "model.0", "conv_body": f"model.1.sub.{blocks}"}
    names |= {f"conv_up{stage}": f"model.{3 * stage}" for stage in range(1, stages + 1)}
    names |= {"conv_hr": f"model.{3 * stages + 2}", "conv_last": f"model.{3 * stages + 4}"}
    for block, unit, at in itertools.product(range(blocks), (1, 2, 3), range(1, 6)):
        names[f"body.{block}.rdb{unit}.conv{at}"] = f"model.1.sub.{block}.RDB{unit}.conv{at}.0"
    return names


def _renamed(state: Tensors, layers: Mapping[str, str]) -> Tensors:
    parts = ((*name.rpartition("."), value) for name, value in state.items())
    return {layers.get(layer, layer) + dot + role: value for layer, dot, role, value in parts}


def _in_basicsr_names(state: Tensors) -> Tensors:
    if "model.0.weight" in state:
        blocks = sum(name.endswith("RDB1.conv1.0.weight") for name in state)
        stages = sum(bool(re.fullmatch(r"model\.\d+\.weight", name)) for name in state) - 3
        return _renamed(state, {old: new for new, old in _old_names(blocks, stages).items()})
    for pattern, new in _OF_THE_ESRGAN_REPOSITORY.items():
        state = {re.sub(pattern, new, name): value for name, value in state.items()}
    return state


def _folded(state: Tensors) -> Tensors:
    """SPAN trains a 1x1 kernel beside a chain of three. Their sum replaces the stored one, which may be stale."""
    state = {name: value for name, value in state.items() if name != "no_norm"}
    for name in (name for name in _SPAN_CONVS if f"{name}.sk.weight" in state):
        first, middle, last, skip = (state.pop(f"{name}.{part}.weight").astype(float) for part in _BRANCHES)
        biases = [state.pop(f"{name}.{part}.bias").astype(float) for part in _BRANCHES]
        kernel = np.einsum("om,mnyx,ni->oiyx", last[..., 0, 0], middle, first[..., 0, 0], optimize=True)
        kernel[..., 1, 1] += skip[..., 0, 0]
        bias = last[..., 0, 0] @ (middle.sum(axis=(2, 3)) @ biases[0] + biases[1]) + biases[2] + biases[3]
        state |= {f"{name}.eval_conv.weight": kernel, f"{name}.eval_conv.bias": bias}
    return state


def _as_branches(state: Tensors) -> Tensors:
    """Branches that fold into each kernel exactly, since spandrel opens no SPAN without them."""
    found = {}
    for name in _SPAN_CONVS:
        kernel, bias = state[f"{name}.eval_conv.weight"], state[f"{name}.eval_conv.bias"]
        outputs, inputs = kernel.shape[:2]
        middle = np.pad(kernel, [(0, outputs), (0, inputs), (0, 0), (0, 0)])
        first, last, skip = np.eye(2 * inputs, inputs), np.eye(outputs, 2 * outputs), np.zeros((outputs, inputs))
        for part, weight in zip(_BRANCHES, (first, middle, last, skip), strict=True):
            found[f"{name}.{part}.weight"] = (weight if part == "conv.1" else weight[..., None, None]).astype(
                np.float32
            )
            found[f"{name}.{part}.bias"] = bias if part == "sk" else np.zeros(len(weight), np.float32)
    return found
