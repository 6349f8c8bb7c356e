"""The networks and state dicts of NVIDIA's stylegan2-ada-pytorch."""

import dataclasses
import itertools
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gan_dist import console
from gan_dist.errors import UsageError
from gan_dist.pickles.arrays import plain
from gan_dist.pickles.unwrapping import Unwrapped
from gan_dist.run_storage.published.layout import (
    KERNEL,
    Form,
    Slot,
    Tensors,
    Unfit,
    Weights,
    averaged_and_live,
    give,
    permuted,
    take,
)
from gan_dist.settings.schema import sides_of, size_of

GENERATOR, _DISCRIMINATOR = r"synthesis\.(b4|input)\..+", r"b4\.out\.weight"
MAPPING_RATE = 0.01
_USUAL_CLAMP = 256.0
_MEAN = "state/mean_style/value"
_TAPS = np.array([1, 3, 3, 1], np.float32) / 8
_FILTER = np.outer(_TAPS, _TAPS)

_DENSE = permuted(1, 0)
_STRENGTH = Form(lambda x: x.reshape(1), lambda x: x.reshape(()))
_NOISE = Form(lambda x: x[..., None], lambda x: x[..., 0])
_LESS_ONE = Form(lambda x: x.astype(np.float64) - 1, lambda x: x + 1)  # float64 makes the round trip exact


@dataclass
class Network:
    """G or D: its state dict, and the options that cannot be inferred from its tensors."""

    state: Tensors = field(default_factory=dict)
    clamp: float = 0.0
    base: int = 32768
    """`channel_base`, which cannot be inferred from the widths when all are at their maximum."""
    mapping_rate: float = MAPPING_RATE


@dataclass(frozen=True)
class Shape:
    """The settings that determine the architecture of both networks, under our names."""

    image_size: Any
    channels: int
    latent_size: int
    style_size: int
    base: int
    most_width: int
    mapping_layers: int
    classes: int
    first_side: int = 4

    @property
    def sizes(self) -> list[int]:
        return [2**level for level in range(2, (min(sides_of(self.image_size)) * 4 // self.first_side).bit_length())]

    def width(self, size: int) -> int:
        return max(1, min(self.most_width, self.base // size))

    def sides(self, size: int) -> tuple[int, ...]:
        return tuple(side * size // self.sizes[-1] for side in sides_of(self.image_size))


def read(file: Unwrapped, for_training: bool) -> Weights:
    """Convert a snapshot. It may lack D, or have only one of G and its EMA, as some shared ones do."""
    average, live = averaged_and_live(file.prefixes(GENERATOR))
    discriminator = next(iter(file.prefixes(_DISCRIMINATOR)), None)

    def network(prefix: str) -> Network:
        return _network(file.under(prefix, "mapping.", "b" if prefix == discriminator else "synthesis."))

    return converted({"G": live, "D": discriminator, "G_ema": average}, network, for_training)


def converted(nodes: Mapping[str, Any], network_of: Callable[[Any], Network], for_training: bool) -> Weights:
    """Convert a snapshot's networks. `nodes` maps G, D and G_ema to what `network_of` reads. D may be None."""
    average = network_of(nodes["G_ema"])
    shape = _shape_of(average)
    drawing = _generator(average, shape)
    mean = drawing.pop("generator/mean")
    settings = {name: value for name, value in vars(shape).items() if name != "classes"}
    settings |= dict(model="stylegan2", seeding="numpy", clamp=average.clamp, conditional=shape.classes > 0)
    tensors = {f"ema/{name}": x for name, x in drawing.items()} | {_MEAN: np.append(mean, np.float32(1))}
    weights = Weights(settings | ({"class_gain": 1.0} if shape.classes else {}), tensors, shape.classes)
    if not for_training:
        return weights
    live = _generator(network_of(nodes["G"]), shape)
    # Training draws its own noise, so a run keeps only the EMA's noise maps.
    tensors |= {f"network/{name}": x if name.endswith("/fixed") else live[name] for name, x in drawing.items()}
    try:
        if nodes["D"] is not None:
            d = network_of(nodes["D"])
            skips, depth = "b8.skip.weight" in d.state, mapping_depth(d.state)
            tensors |= take(_at_our_rate(d), _discriminator_slots(shape, skips, depth), "network/discriminator")
            weights.settings.update(d_skips=skips, d_mapping_layers=depth if shape.classes else None)
    except Unfit as problem:
        console.warn(f"The discriminator is left out. It {problem}")
    return weights


def state_dict(settings: Any, classes: int, tensors: Mapping[str, np.ndarray]) -> tuple[Tensors, str]:
    """The EMA generator's official state dict, and the official code's call that builds a network for it."""
    s = settings
    if not isinstance(s.image_size, int):
        raise UsageError(f"The official StyleGAN2 draws only squares, and this run is {s.image_size}.")
    if s.first_side != 4:
        raise UsageError(f"The official StyleGAN2 begins at 4 pixels, and this run has --first-side {s.first_side}.")
    sizes = (s.latent_size, s.style_size or s.latent_size, s.base, s.most_width, s.mapping_layers)
    shape = Shape(s.image_size, s.channels, *sizes, classes if s.conditional else 0)
    mean = tensors[_MEAN][:-1] / max(tensors[_MEAN][-1], 1e-8)
    state = give({**tensors, "ema/generator/mean": mean}, _generator_slots(shape), "ema/generator")
    state["mapping.fc0.weight"][:, shape.latent_size :] *= s.class_gain
    filtering = [name.removesuffix("noise_const") for name in state if name.endswith("noise_const")]
    filtering += [f"synthesis.b{size}." for size in shape.sizes]
    state |= {f"{module}resample_filter": _FILTER for module in filtering}
    call = (
        f"training.networks.Generator(z_dim={shape.latent_size}, c_dim={shape.classes}, w_dim={shape.style_size}, "
        f"img_resolution={s.image_size}, img_channels={s.channels}, "
        f"mapping_kwargs=dict(num_layers={s.mapping_layers}), "
        f"synthesis_kwargs=dict(channel_base={s.base}, channel_max={s.most_width}, conv_clamp={s.clamp or None}))"
    )
    return state, call


def _network(part: Unwrapped) -> Network:
    """A state dict does not say its options, which are then the official defaults."""
    if any(name.startswith("synthesis.input.") for name in part.tensors):
        raise Unfit("is a StyleGAN3, which gan_dist does not have. It opens StyleGAN2 and StyleGAN2-ADA.")
    network, modules = Network(without_filters(part.tensors), 0.0 if part.modules else _USUAL_CLAMP), part.modules
    for module in modules.values():
        if (activation := module.get("activation", "linear")) not in ("linear", "lrelu"):
            raise Unfit(f"is of an architecture that we lack: it has the activation {reprlib.repr(activation)}.")
        network.clamp = float(plain(module.get("conv_clamp")) or network.clamp)
    network.mapping_rate = float(plain(modules.get("mapping.fc0.", {}).get("bias_gain", MAPPING_RATE)))
    network.base = int(plain(modules.get("synthesis.", {}).get("_init_kwargs", {}).get("channel_base", network.base)))
    return network


def without_filters(state: Tensors) -> Tensors:
    if not all(np.array_equal(x, _FILTER) for name, x in state.items() if name.endswith("resample_filter")):
        raise Unfit("is of an architecture that we lack: it resamples with another filter than [1, 3, 3, 1].")
    return {name: x for name, x in state.items() if not name.endswith("resample_filter")}


def mapping_depth(state: Tensors) -> int:
    return next(index for index in itertools.count() if f"mapping.fc{index}.weight" not in state)


def _shape_of(generator: Network) -> Shape:
    state = generator.state
    if "synthesis.b8.conv1.weight" not in state or "mapping.fc0.weight" not in state:
        raise Unfit("holds no StyleGAN2 generator of 8 pixels or more.")
    if "synthesis.b4.torgb.weight" not in state:
        raise Unfit("has a generator of the architecture resnet or orig. Only skip, the usual one, can be opened.")
    sizes = [2**level for level in range(2, 14) if f"synthesis.b{2**level}.conv1.weight" in state]
    widths = {size: len(state[f"synthesis.b{size}.conv1.weight"]) for size in sizes}
    embedding, classes = state["mapping.embed.weight"].shape if "mapping.embed.weight" in state else (0, 0)
    channels, _, _, _ = state["synthesis.b4.torgb.weight"].shape
    shape = Shape(
        image_size=size_of(*(side * sizes[-1] // 4 for side in state["synthesis.b4.const"].shape[1:])),
        channels=channels,
        latent_size=state["mapping.fc0.weight"].shape[1] - embedding,
        style_size=state["synthesis.b4.conv1.affine.weight"].shape[1],
        base=generator.base,
        most_width=widths[4],
        mapping_layers=mapping_depth(state),
        classes=classes,
        first_side=min(4, *state["synthesis.b4.const"].shape[1:]),
    )
    if any(shape.width(size) != width for size, width in widths.items()):
        return dataclasses.replace(shape, base=max(size * width for size, width in widths.items()))
    return shape


def _generator(network: Network, shape: Shape) -> Tensors:
    return take(_at_our_rate(network), _generator_slots(shape), "generator")


def _at_our_rate(network: Network) -> Tensors:
    """The state dict with the mapping layers rescaled from the file's learning-rate multiplier to ours."""
    if (factor := network.mapping_rate / MAPPING_RATE) == 1:
        return network.state
    with np.errstate(all="ignore"):
        return {name: x * factor if name.startswith("mapping.fc") else x for name, x in network.state.items()}


def _dense(theirs: str, ours: str, inputs: int, outputs: int) -> list[Slot]:
    return [
        Slot(f"{theirs}.weight", f"{ours}/kernel", (outputs, inputs), _DENSE),
        Slot(f"{theirs}.bias", f"{ours}/bias", (outputs,)),
    ]


def _conv(theirs: str, ours: str, inputs: int, outputs: int, size: int) -> list[Slot]:
    return [
        Slot(f"{theirs}.weight", f"{ours}/kernel", (outputs, inputs, size, size), KERNEL),
        Slot(f"{theirs}.bias", f"{ours}/bias", (outputs,)),
    ]


def _mapping_slots(latent: int, classes: int, depth: int, size: int) -> Iterator[Slot]:
    if classes:
        yield from _dense("mapping.embed", "mapping/embedding", classes, size)
    for index in range(depth):
        inputs = size if index else latent + (size if classes else 0)
        yield from _dense(f"mapping.fc{index}", f"mapping/layer{index}", inputs, size)


def _generator_slots(shape: Shape) -> Iterator[Slot]:
    def modulated(theirs: str, ours: str, inputs: int, outputs: int, size: int) -> list[Slot]:
        weight, bias = _dense(f"{theirs}.affine", f"{ours}_style", shape.style_size, inputs)
        return [*_conv(theirs, ours, inputs, outputs, size), weight, bias._replace(form=_LESS_ONE)]

    yield from _mapping_slots(shape.latent_size, shape.classes, shape.mapping_layers, shape.style_size)
    yield Slot("mapping.w_avg", "mean", (shape.style_size,))
    yield Slot("synthesis.b4.const", "synthesis/constant/value", (shape.width(4), *shape.sides(4)), permuted(1, 2, 0))
    for size in shape.sizes:
        block, width = f"synthesis.b{size}", shape.width(size)
        convolutions = [("conv0", "up", shape.width(size // 2))] if size > 4 else []
        for layer, role, inputs in (*convolutions, ("conv1", "conv", width)):
            theirs, ours = f"{block}.{layer}", f"synthesis/{role}{size}"
            yield from modulated(theirs, ours, inputs, width, 3)
            yield Slot(f"{theirs}.noise_strength", f"{ours}_noise/strength", (), _STRENGTH)
            yield Slot(f"{theirs}.noise_const", f"{ours}_noise/fixed", shape.sides(size), _NOISE)
        yield from modulated(f"{block}.torgb", f"synthesis/colours{size}", width, shape.channels, 1)


def _discriminator_slots(shape: Shape, skips: bool, depth: int) -> Iterator[Slot]:
    top, last, corner = shape.sizes[-1], shape.width(4), shape.sides(4)
    yield from _conv(f"b{top}.fromrgb", f"colours{top}", shape.channels, shape.width(top), 1)
    for size in shape.sizes[1:]:
        width, below = shape.width(size), shape.width(size // 2)
        yield from _conv(f"b{size}.conv0", f"conv{size}", width, width, 3)
        yield from _conv(f"b{size}.conv1", f"down{size}", width, below, 3)
        if skips:
            yield _conv(f"b{size}.skip", f"skip{size}", width, below, 1)[0]
    yield from _conv("b4.conv", "conv4", last + 1, last, 3)
    flattened = Form(  # the official code flattens feature maps with the channels first
        lambda x: x.reshape(last, last, -1).transpose(2, 1, 0).reshape(-1, last),
        lambda x: x.reshape(-1, last, last).transpose(2, 1, 0).reshape(last, -1),
    )
    weight, bias = _dense("b4.fc", "summary", last * math.prod(corner), last)
    yield from (weight._replace(form=flattened), bias)
    yield from _dense("b4.out", "logit", last, last if shape.classes else 1)
    yield from _mapping_slots(0, shape.classes, depth, last)
