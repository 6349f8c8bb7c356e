"""The KL autoencoder's step in PyTorch, with LPIPS, the PatchGAN and the adaptive weight. The VGG is untrained."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


def _conv(inputs: int, outputs: int, size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2)


def _activation(width: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, width, 1e-6), nn.SiLU(inplace=True)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *_activation(inputs), _conv(inputs, outputs), *_activation(outputs), _conv(outputs, outputs)
        )
        self.shortcut = nn.Identity() if inputs == outputs else _conv(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.path(x) + self.shortcut(x)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.GroupNorm(32, width, 1e-6),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x).flatten(2).mT[:, None]).chunk(3, -1)
        return x + self.out(functional.scaled_dot_product_attention(q, k, v))[:, 0].mT.reshape(x.shape)


def _networks(widths: list[int]) -> tuple[nn.Sequential, nn.Sequential]:
    def middle() -> list[nn.Module]:
        return [Block(widths[-1], widths[-1]), Attention(widths[-1]), Block(widths[-1], widths[-1])]

    down, up = nn.Sequential(_conv(3, widths[0])), nn.Sequential(_conv(4, 4, 1), _conv(4, widths[-1]), *middle())
    for level, (before, width) in enumerate(itertools.pairwise([widths[0], *widths]), start=1):
        down.extend([Block(before, width), Block(width, width)])
        down.extend([nn.Conv2d(width, width, 3, 2, 1)] if level < len(widths) else [])
    for level, (before, width) in enumerate(itertools.pairwise([widths[-1], *widths[::-1]]), start=1):
        up.extend([Block(before, width), Block(width, width), Block(width, width)])
        up.extend([nn.Upsample(scale_factor=2), _conv(width, width)] if level < len(widths) else [])
    down.extend([*middle(), *_activation(widths[-1]), _conv(widths[-1], 8), _conv(8, 8, 1)])
    return down, up.extend([*_activation(widths[0]), _conv(widths[0], 3)])


def _lpips() -> Callable[[Tensor, Tensor], Tensor]:
    blocks, inputs = nn.ModuleList(), 3
    for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        parts = [
            part for own in [inputs] + [width] * (count - 1) for part in (_conv(own, width), nn.ReLU(inplace=True))
        ]
        blocks.append(nn.Sequential(*[nn.MaxPool2d(2)] * (inputs > 3), *parts))
        inputs = width
    blocks.requires_grad_(False).to(memory_format=torch.channels_last)

    def distance(a: Tensor, b: Tensor) -> Tensor:
        total = torch.zeros(())
        for block in blocks.to(a.device):
            a, b = block(a), block(b)
            total = total + (functional.normalize(a.float()) - functional.normalize(b.float())).square().mean()
        return total

    return distance


def autoencoder() -> tuple[nn.Module, nn.Module, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    (encoder, decoder), lpips = _networks([128, 256, 512, 512]), _lpips()
    critic = nn.Sequential(nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2, True))
    for width, stride in ((128, 2), (256, 2), (512, 1)):
        critic.extend(
            [nn.Conv2d(width // 2, width, 4, stride, 1, bias=False), nn.BatchNorm2d(width), nn.LeakyReLU(0.2, True)]
        )
    critic.append(nn.Conv2d(512, 1, 4, 1, 1))

    def losses(images: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = encoder(images).float().chunk(2, 1)
        made = decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean)).float()
        kl, fake = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2, critic(made).float()
        terms = [functional.l1_loss(made, images) + lpips(made, images), -fake.mean()]
        norms = [torch.autograd.grad(x, decoder[-1].weight, retain_graph=True)[0].norm() for x in terms]
        g = terms[0] + 1e-6 * kl / images.numel() + 0.5 * norms[0] / (norms[1] + 1e-4) * terms[1]
        return g, ((1 - critic(images).float()).relu().mean() + (1 + fake).relu().mean()) / 2

    return nn.ModuleList([encoder, decoder]), critic, losses
