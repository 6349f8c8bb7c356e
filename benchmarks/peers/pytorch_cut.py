"""CUT's step in PyTorch, under the official names. As in ours, one pass translates a source and taps it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class Down(nn.Module):
    filt: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        taps = torch.tensor([1.0, 2, 1])
        self.register_buffer("filt", (torch.outer(taps, taps) / 16).repeat(width, 1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(functional.pad(x, [1] * 4, "reflect"), self.filt, stride=2, groups=len(self.filt))


def _normed(inputs: int, outputs: int, size: int = 3, padding: int = 1) -> list[nn.Module]:
    """InstanceNorm2d would leave channels-last."""
    return [nn.Conv2d(inputs, outputs, size, padding=padding), nn.GroupNorm(outputs, outputs, affine=False)]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        first, second = ([nn.ReflectionPad2d(1), *_normed(width, width, padding=0)] for _ in range(2))
        self.conv_block = nn.Sequential(*first, nn.ReLU(), *second)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv_block(x)


def networks(width: int = 64) -> tuple[nn.Sequential, nn.ModuleDict, nn.Sequential]:
    generator = nn.Sequential(nn.ReflectionPad2d(3), *_normed(3, width, 7, 0), nn.ReLU())
    for wide in (2 * width, 4 * width):
        generator.extend([*_normed(wide // 2, wide), nn.ReLU(), Down(wide)])
    generator.extend(Block(4 * width) for _ in range(9))
    for wide in (2 * width, width):
        generator.extend([nn.Upsample(scale_factor=2, mode="bilinear"), *_normed(2 * wide, wide), nn.ReLU()])
    generator.extend([nn.ReflectionPad2d(3), nn.Conv2d(width, 3, 7), nn.Tanh()])
    heads = nn.ModuleDict()
    for index, inputs in enumerate([3, 2 * width, *[4 * width] * 3]):
        heads[f"mlp_{index}"] = nn.Sequential(nn.Linear(inputs, 4 * width), nn.ReLU(), nn.Linear(4 * width, 4 * width))
    critic = nn.Sequential(nn.Conv2d(3, width, 4, padding=1), nn.LeakyReLU(0.2))
    for wide in (width, 2 * width, 4 * width):
        critic.extend([Down(wide), *_normed(wide, 2 * wide, 4), nn.LeakyReLU(0.2)])
    return generator, heads, critic.append(nn.Conv2d(8 * width, 1, 4, padding=1))


def tapped(generator: nn.Sequential, x: Tensor, layers: int | None = None) -> tuple[Tensor, list[Tensor]]:
    taps = []
    for index, layer in enumerate(list(generator)[:layers]):
        x = layer(x)
        taps += [x] if index in (0, 4, 8, 12, 16) else []
    return x, taps


def patch_nce(heads: nn.ModuleDict, sources: list[Tensor], outputs: list[Tensor], positions: int = 256) -> Tensor:
    total = torch.zeros(())
    for head, source, output in zip(heads.values(), sources, outputs, strict=True):
        places = torch.randperm(source[0, 0].numel(), device=source.device)[:positions]
        keys, queries = (
            functional.normalize(head(x.flatten(2).mT[:, places]).float(), dim=2) for x in (source, output)
        )
        total = total - (queries @ keys.detach().mT / 0.07).float().log_softmax(2).diagonal(0, 1, 2).mean()
    return total / len(heads)


def cut() -> tuple[nn.Module, nn.Module, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    generator, heads, critic = networks()

    def losses(images: Tensor) -> tuple[Tensor, Tensor]:
        made, sources = tapped(generator, torch.cat([images, images]))
        fake, nce = critic(made[: len(images)]).float(), patch_nce(heads, sources, tapped(generator, made, 17)[1])
        return (fake - 1).square().mean() + nce, (
            (critic(images).float() - 1).square().mean() + fake.square().mean()
        ) / 2

    return nn.ModuleList([generator, heads]), critic, losses
