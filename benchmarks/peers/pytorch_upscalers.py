"""The upscaler's generators in PyTorch, with the pixel loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _leaky(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, 0.2, inplace=True)


class Compact(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            *(part for inputs in [3] + [64] * 16 for part in (_conv(inputs, 64), nn.PReLU(64))), _conv(64, 48)
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.pixel_shuffle(super().forward(x).float(), 4) + functional.interpolate(x, scale_factor=4)


class DenseUnit(nn.ModuleList):
    def __init__(self) -> None:
        super().__init__(_conv(64 + 32 * at, 32 if at < 4 else 64) for at in range(5))

    def forward(self, x: Tensor) -> Tensor:
        *growing, last = self
        seen = x
        for conv in growing:
            seen = torch.cat([seen, _leaky(conv(seen))], 1)
        return x.add(last(seen), alpha=0.2)


class RRDB(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(DenseUnit(), DenseUnit(), DenseUnit()) for _ in range(23))
        self.first, self.body, self.up1, self.up2, self.large = (_conv(inputs, 64) for inputs in (3, 64, 64, 64, 64))
        self.last = _conv(64, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = first = self.first(x)
        for block in self.blocks:
            x = x.add(block(x), alpha=0.2)
        x = first + self.body(x)
        for conv in (self.up1, self.up2):
            x = _leaky(conv(functional.interpolate(x, scale_factor=2)))
        return self.last(_leaky(self.large(x)))


def upscaler(case: str) -> tuple[nn.Module, Callable[[Tensor], tuple[Tensor, ...]]]:
    """The inputs are every fourth pixel, which costs nothing."""
    network = Compact() if case == "compact" else RRDB()

    def losses(images: Tensor) -> tuple[Tensor, ...]:
        inputs = images[..., ::4, ::4].contiguous(memory_format=torch.channels_last)
        return (functional.l1_loss(network(inputs).float(), images),)

    return network, losses
