"""StyleGAN2 in PyTorch, with its lazy penalties and ADA's augmentations."""

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, conv2d, conv_transpose2d, grid_sample, leaky_relu, linear, pad, softplus

LAST = torch.channels_last
Penalty = tuple[int, int, Callable[[Tensor], Tensor]]
"""Whose it is (0 for G), every how many steps, and the loss."""
_SYM6 = [0.0154041, 0.0034907, -0.1179901, -0.0483117, 0.4910559, 0.7876411]
_SYM6 += [0.3379294, -0.0726375, -0.0210603, 0.0447249, 0.0017677, -0.0078007]


def augmented(x: Tensor, p: float = 0.2) -> Tensor:
    """A random affine warp at twice the size, through the wavelet, and a random colour matrix. Any p costs the same."""
    count, device = len(x), x.device

    def sometimes(scale: float) -> Tensor:
        return scale * torch.randn(count, device=device) * (torch.rand(count, device=device) < p)

    with torch.autocast(device.type, enabled=False):
        angle, zoom, aspect = sometimes(math.pi), sometimes(0.2).exp2(), sometimes(0.2).exp2()
        cos, sin, wide, high = angle.cos(), angle.sin(), zoom * aspect, zoom / aspect
        theta = torch.stack([wide * cos, -high * sin, sometimes(0.25), wide * sin, high * cos, sometimes(0.25)], 1)
        across = torch.tensor(_SYM6, device=device).expand(3, 1, 1, 12)
        x = conv_transpose2d(pad(x.float(), [5] * 4, "reflect"), across, None, (1, 2), (0, 10), groups=3)
        x = conv_transpose2d(x, across.mT, None, (2, 1), (10, 0), groups=3)
        x = grid_sample(x, affine_grid(theta.view(-1, 2, 3), list(x.shape), False), "bilinear", "reflection", False)
        x = conv2d(conv2d(x, across, None, (1, 2), groups=3), across.mT, None, (2, 1), groups=3)
        colours = torch.eye(3, device=device) * sometimes(0.5).exp2()[:, None, None] + sometimes(0.2)[:, None, None]
        x = torch.einsum("nij,njhw->nihw", colours, x) + sometimes(0.2)[:, None, None, None]
    return x.contiguous(memory_format=LAST)


def stylegan2(ada: bool) -> tuple[nn.Module, nn.Module, Callable[[Tensor], tuple[Tensor, Tensor]], list[Penalty]]:
    """At 32 pixels, with --base 2048 --most-width 128 --latent-size 64. `ada` adds penalties and ADA."""
    widths, gain = {4: 128, 8: 128, 16: 128, 32: 64}, 2**0.5
    taps = torch.tensor([1.0, 3, 3, 1]).outer(torch.tensor([1.0, 3, 3, 1])) / 64

    def blur(x: Tensor, margin: int) -> Tensor:
        return conv2d(x, taps.to(x.device).expand(x.shape[1], 1, 4, 4), padding=margin, groups=x.shape[1])

    class Weights(nn.Module):
        def __init__(self, *shape: int, rate: float = 1.0, factor: float = 1.0) -> None:
            super().__init__()
            self.kernel, self.shift = nn.Parameter(torch.randn(shape) / rate), nn.Parameter(torch.zeros(shape[0]))
            self.factor, self.root = rate * factor, self.kernel[0].numel() ** -0.5

        def forward(self) -> tuple[Tensor, Tensor]:
            return self.kernel * (self.factor * self.root), self.shift * self.factor

    class Modulated(nn.Module):
        def __init__(self, a: int, b: int, size: int, up: bool = False) -> None:
            super().__init__()
            self.style, self.own, self.up = Weights(a, 64), Weights(b, a, size, size), up
            self.noise = nn.Parameter(torch.zeros(1)) if size > 1 else None

        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            (kernel, bias), scales = self.own(), 1 + linear(w, *self.style())
            x = x * scales[:, :, None, None]
            if self.noise is None:
                return conv2d(x, kernel, bias)
            x = (
                blur(conv_transpose2d(x, 4 * kernel.transpose(0, 1), stride=2), 1)
                if self.up
                else conv2d(x, kernel, padding=1)
            )
            factors = gain * (scales.square() @ kernel.square().sum((2, 3)).T + 1e-8).rsqrt()
            shifts = (
                torch.randn_like(x[:, :1]) * (gain * self.noise).to(x.dtype) + (gain * bias).to(x.dtype)[:, None, None]
            )
            return leaky_relu(torch.addcmul(shifts, x, factors.to(x.dtype)[:, :, None, None]), 0.2, True)

    g = nn.ModuleDict({f"map{n}": Weights(64, 64, rate=0.01, factor=gain) for n in range(2)})
    d = nn.ModuleDict({"colours": Weights(64, 3, 1, 1, factor=gain), "conv4": Weights(128, 129, 3, 3, factor=gain)})
    d.update({"summary": Weights(128, 2048, factor=gain), "logit": Weights(1, 128)})
    g.constant = nn.Parameter(torch.randn(1, 128, 4, 4))
    for size, b in widths.items():
        g.update({f"conv{size}": Modulated(b, b, 3), f"colours{size}": Modulated(b, 3, 1)})
        if a := widths.get(size // 2):
            g[f"up{size}"], d[f"conv{size}"] = Modulated(a, b, 3, up=True), Weights(b, b, 3, 3, factor=gain)
            d.update({f"down{size}": Weights(a, b, 3, 3), f"skip{size}": Weights(a, b, 1, 1, factor=1 / gain)})

    def styles(count: int, device: torch.device) -> Tensor:
        w = torch.randn(2 * count, 64, device=device)
        w = w * (w.square().mean(1, keepdim=True) + 1e-8).rsqrt()
        for n in range(2):
            w = leaky_relu(linear(w, *g[f"map{n}"]()), 0.2)
        cut = random.randrange(1, 8)
        return torch.stack([w[:count]] * cut + [w[count:]] * (8 - cut))

    def draw(styles: Tensor) -> Tensor:
        ws, count, device = styles.unbind(), styles.shape[1], styles.device
        x = g["conv4"](g.constant.to(styles.dtype).expand(count, -1, -1, -1).contiguous(memory_format=LAST), ws[0])
        image = g["colours4"](x, ws[1]).float()
        for level, size in enumerate((8, 16, 32), start=1):
            x = g[f"conv{size}"](g[f"up{size}"](x, ws[2 * level - 1]), ws[2 * level])
            image = conv_transpose2d(image, 4 * taps.to(device).expand(3, 1, 4, 4), None, 2, 1, groups=3)
            image = image + g[f"colours{size}"](x, ws[2 * level + 1])
        return image

    def judge(x: Tensor) -> Tensor:
        x = leaky_relu(conv2d(augmented(x) if ada else x, *d["colours"]()), 0.2, True)
        for size in (32, 16, 8):
            y = leaky_relu(conv2d(x, *d[f"conv{size}"](), padding=1), 0.2, True)
            y = leaky_relu(conv2d(blur(y, 2), *d[f"down{size}"](), stride=2), 0.2, True)
            x = y + conv2d(blur(x, 1), *d[f"skip{size}"](), stride=2)
        deviation = (x.float().reshape(-1, 4, 2048).var(1, correction=0) + 1e-8).sqrt().mean(1).repeat_interleave(4)
        x = torch.cat([x, deviation.to(x.dtype)[:, None, None, None].expand(-1, 1, 4, 4)], 1)
        x = leaky_relu(conv2d(x.contiguous(memory_format=LAST), *d["conv4"](), padding=1), 0.2, True)
        return linear(leaky_relu(linear(x.permute(0, 2, 3, 1).flatten(1), *d["summary"]()), 0.2), *d["logit"]()).float()

    def losses(images: Tensor) -> tuple[Tensor, Tensor]:
        real, fake = judge(images), judge(draw(styles(len(images), images.device)))
        return softplus(-fake).mean(), (softplus(-real) + softplus(fake)).mean()

    def r1(images: Tensor) -> Tensor:
        images = images.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(judge(images).sum(), images, create_graph=True)
        return 0.08 * gradient.square().sum((1, 2, 3)).mean()

    def path(images: Tensor) -> Tensor:
        ws = styles(len(images), images.device)
        (gradient,) = torch.autograd.grad((draw(ws) * torch.randn_like(images)).sum() / 32, ws, create_graph=True)
        lengths = gradient.float().square().sum(2).mean(0).sqrt()
        return 2 * (lengths - lengths.detach().mean()).square().mean()

    return g, d, losses, [(1, 16, r1), (0, 4, path)] if ada else []
