"""The tensor names and shapes of pytorch-CycleGAN-and-pix2pix, which names its layers by their position."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gan_dist.run_storage.published.layout import KERNEL, Form, Slot

COUNT = "batches"
"""Batch norm's `num_batches_tracked`. We do not use it, and keep it only so that an export has it."""
_SWAPPED = Form(  # the official U-Net concatenates (skip, up), and ours (up, skip)
    lambda x: KERNEL.to_ours(np.roll(x, len(x) // 2, axis=0)),
    lambda x: np.roll(KERNEL.to_theirs(x), x.shape[-1] // 2, axis=0),
)


@dataclass(frozen=True)
class Generator:
    inputs: int
    outputs: int
    width: int
    norm: str
    depth: int = 0
    """The depth of a U-Net, or 0 for a ResNet."""
    blocks: int = 0
    has_dropout: bool = False
    """A ResNet's tensor names show whether it has dropout. A U-Net's do not."""


def _conv(theirs: str, ours: str, shape: tuple[int, ...], bias: int, form: Form = KERNEL) -> Iterator[Slot]:
    """`bias` is the length of the bias, or 0 for none."""
    yield Slot(f"{theirs}.weight", f"{ours}/kernel", shape, form)
    if bias:
        yield Slot(f"{theirs}.bias", f"{ours}/bias", (bias,))


def _normalised(
    stem: str, index: int, ours: str, shape: tuple[int, ...], width: int, norm: str, form: Form = KERNEL
) -> Iterator[Slot]:
    """The slots of a convolution with `width` outputs at `index` of a Sequential, and of the norm that follows it."""
    yield from _conv(f"{stem}.{index}", ours, shape, width if norm == "instance" else 0, form)
    if norm == "batch":
        roles = dict(weight="gamma", bias="beta", running_mean="moving_mean", running_var="moving_variance")
        for theirs, role in roles.items():
            yield Slot(f"{stem}.{index + 1}.{theirs}", f"{ours}_norm/{role}", (width,))
        yield Slot(f"{stem}.{index + 1}.num_batches_tracked", f"{ours}_norm/{COUNT}", ())


def generator_slots(shape: Generator) -> Iterator[Slot]:
    return _unet_slots(shape) if shape.depth else _resnet_slots(shape)


def _resnet_slots(shape: Generator) -> Iterator[Slot]:
    width, norm = shape.width, shape.norm
    yield from _normalised("model", 1, "first", (width, shape.inputs, 7, 7), width, norm)
    for level in (1, 2):
        wide = width * 2**level
        yield from _normalised("model", 1 + 3 * level, f"down{level}", (wide, wide // 2, 3, 3), wide, norm)
    for block, (half, index) in itertools.product(range(shape.blocks), (("a", 1), ("b", 5 + shape.has_dropout))):
        stem = f"model.{10 + block}.conv_block"
        yield from _normalised(stem, index, f"block{block}{half}", (4 * width, 4 * width, 3, 3), 4 * width, norm)
    for level in (1, 0):
        wide = width * 2**level
        yield from _normalised("model", shape.blocks + 13 - 3 * level, f"up{level}", (2 * wide, wide, 3, 3), wide, norm)
    yield from _conv(f"model.{shape.blocks + 17}", "last", (shape.outputs, width, 7, 7), shape.outputs)


def _unet_slots(shape: Generator) -> Iterator[Slot]:
    """The official U-Net's blocks are nested, with the finest outermost."""
    widths, norm = [shape.width * min(8, 2**level) for level in range(max(2, shape.depth))], shape.norm
    yield from _conv("model.model.0", "down0", (widths[0], shape.inputs, 4, 4), widths[0] if norm == "instance" else 0)
    yield from _conv("model.model.3", "to_image", (2 * widths[0], shape.outputs, 4, 4), shape.outputs, _SWAPPED)
    stem = "model.model.1.model"
    for level, (outer, inner) in enumerate(itertools.pairwise(widths), start=1):
        down, up = f"down{level}", f"up{level - 1}"
        if level < len(widths) - 1:
            yield from _normalised(stem, 1, down, (inner, outer, 4, 4), inner, norm)
            yield from _normalised(stem, 5, up, (2 * inner, outer, 4, 4), outer, norm, _SWAPPED)
        else:
            yield from _conv(f"{stem}.1", down, (inner, outer, 4, 4), inner if norm == "instance" else 0)
            yield from _normalised(stem, 3, up, (inner, outer, 4, 4), outer, norm)
        stem += ".3.model"


def discriminator_slots(inputs: int, norm: str, d_width: int, d_depth: int) -> Iterator[Slot]:
    widths = [d_width * min(8, 2**level) for level in range(d_depth + 1)]
    yield from _conv("model.0", "down0", (d_width, inputs, 4, 4), d_width)
    for level, (outer, inner) in enumerate(itertools.pairwise(widths), start=1):
        yield from _normalised("model", 3 * level - 1, f"down{level}", (inner, outer, 4, 4), inner, norm)
    yield from _conv(f"model.{3 * d_depth + 2}", "logits", (1, widths[-1], 4, 4), 1)
