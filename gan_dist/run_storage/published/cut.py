"""State dicts of contrastive-unpaired-translation: a generator, and the discriminator and heads beside it."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gan_dist.pickles.unwrapping import Unwrapped, unwrap
from gan_dist.run_storage.published.layout import Slot, Tensors, Weights, averaged_and_live, conv, permuted, take
from gan_dist.run_storage.published.translators import left_out_if_unfit, names_beside


def generators_in(file: Unwrapped) -> list[str]:
    return [x for x in file.prefixes(r"model\.7\.filt") if f"{x}model.1.weight" in file.tensors]


def read(file: Unwrapped, path: Path, for_training: bool) -> Weights:
    state = _without_filters(file.under(averaged_and_live(generators_in(file))[0], "model.").tensors)
    width, channels = state["model.1.weight"].shape[:2]
    blocks = sum(name.endswith("conv_block.1.weight") for name in state)
    taken = take(state, _generator_slots(channels, width, blocks), "generator")
    settings = dict(model="cut", design="paper", image_size=256, channels=channels, width=width, blocks=blocks)
    weights = Weights(settings, {f"{kind}/{name}": x for kind in ("network", "ema") for name, x in taken.items()})
    fellows = {"D": functools.partial(_discriminator, channels), "F": functools.partial(_heads, channels, width)}
    for role, convert in fellows.items():
        if for_training and (name := names_beside(path.name)[1].get(role)) and path.with_name(name).is_file():
            with left_out_if_unfit(str(path.with_name(name))):
                own = convert(_without_filters(unwrap(path.with_name(name)).tensors))
                weights.settings.update(own.settings)
                weights.tensors.update(own.tensors)
    return weights


def _without_filters(state: Tensors) -> Tensors:
    return {name: value for name, value in state.items() if not name.endswith(".filt")}


def _generator_slots(channels: int, width: int, blocks: int) -> Iterator[Slot]:
    yield from conv("model.1", channels, width, "first", 7)
    for level in (1, 2):
        yield from conv(f"model.{4 * level}", width * level, width * 2 * level, f"down{level}")
    for block in range(blocks):
        for at, letter in ((1, "a"), (5, "b")):
            yield from conv(f"model.{12 + block}.conv_block.{at}", 4 * width, 4 * width, f"block{block}{letter}")
    yield from conv(f"model.{blocks + 13}", 4 * width, 2 * width, "up1")
    yield from conv(f"model.{blocks + 17}", 2 * width, width, "up0")
    yield from conv(f"model.{blocks + 21}", width, channels, "last", 7)


def _discriminator(channels: int, state: Tensors) -> Weights:
    width, depth = len(state["model.0.weight"]), len(state) // 2 - 2
    widths, slots = [channels, *(width * min(8, 2**level) for level in range(depth + 1))], list[Slot]()
    for level in range(depth + 1):
        slots += conv(f"model.{max(0, 4 * level - 1)}", widths[level], widths[level + 1], f"down{level}", 4)
    slots += conv(f"model.{4 * depth + 2}", widths[-1], 1, "logits", 4)
    return Weights(dict(d_width=width, d_depth=depth), take(state, slots, "network/discriminator"))


def _heads(channels: int, width: int, state: Tensors) -> Weights:
    length, slots = len(state["mlp_0.0.weight"]), list[Slot]()
    for index, tapped in enumerate([channels, 2 * width, *[4 * width] * 3]):
        for at, letter, inputs in ((0, "a", tapped), (2, "b", length)):
            theirs, ours = f"mlp_{index}.{at}", f"head{index}{letter}"
            slots.append(Slot(f"{theirs}.weight", f"{ours}/kernel", (length, inputs), permuted(1, 0)))
            slots.append(Slot(f"{theirs}.bias", f"{ours}/bias", (length,)))
    settings: dict[str, Any] = dict(head_width=length)
    return Weights(settings, take(state, slots, "network/heads"))
