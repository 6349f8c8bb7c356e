"""A pretrained ResNet, under the names of timm and torchvision, with each batch norm folded into its kernel."""

import itertools
from typing import NamedTuple

import numpy as np

from gan_dist.errors import UsageError
from gan_dist.hub import pretrained_weights


class Folded(NamedTuple):
    kernel: np.ndarray
    """[size, size, in, out]"""
    bias: np.ndarray
    stride: int


class Block(NamedTuple):
    path: list[Folded]
    shortcut: Folded | None


def read(source: str, stages: int) -> tuple[Folded, list[list[Block]]]:
    """The ResNet's stem, and the blocks of its first `stages` stages."""

    stored = pretrained_weights(source)

    def folded(conv: str, norm: str, stride: int) -> Folded:
        kernel, gamma, beta, mean, variance = (
            stored[name].astype(np.float64)
            for name in (f"{conv}.weight", *(f"{norm}.{x}" for x in ("weight", "bias", "running_mean", "running_var")))
        )
        gain = gamma / np.sqrt(variance + 1e-5)
        kernel, bias = kernel.transpose(2, 3, 1, 0) * gain, beta - gain * mean
        return Folded(kernel.astype(np.float32), bias.astype(np.float32), stride)

    def block(name: str, stride: int) -> Block:
        strides = (1, stride, 1) if f"{name}.conv3.weight" in stored else (stride, 1)
        path = [folded(f"{name}.conv{n}", f"{name}.bn{n}", step) for n, step in enumerate(strides, start=1)]
        projects = f"{name}.downsample.0.weight" in stored
        return Block(path, folded(f"{name}.downsample.0", f"{name}.downsample.1", stride) if projects else None)

    def stage(number: int) -> list[Block]:
        names = (f"layer{number}.{index}" for index in itertools.count(1))
        rest = itertools.takewhile(lambda name: f"{name}.conv1.weight" in stored, names)
        return [block(f"layer{number}.0", min(number, 2)), *(block(name, 1) for name in rest)]

    try:
        return folded("conv1", "bn1", 2), [stage(number) for number in range(1, stages + 1)]
    except (KeyError, ValueError) as error:
        raise UsageError(f"{source} is not a ResNet with timm's or torchvision's names ({error!r}).") from None
