"""The same networks in PyTorch: Gloo, channels-last, fused Adam, and one flat all-reduce a step.

pytorch.py mnist|radford|cyclegan|stylegan2 float32|bfloat16 cpu|cuda STEPS, alone or under torchrun
"""

import itertools
import os
import random
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from timing import BATCHES, SHAPES, report
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, l1_loss, leaky_relu, linear, softplus

LAST = torch.channels_last
Game = tuple[nn.Module, nn.Module, Callable[[Tensor], tuple[Tensor, Tensor]]]


class ToMaps(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: Tensor) -> Tensor:
        return x.view(len(x), self.side, self.side, -1).permute(0, 3, 1, 2)  # channels-last without a copy


class ToRows(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def dcgan(case: str) -> Game:
    if case == "mnist":
        g = [nn.Linear(100, 12544, bias=False), nn.BatchNorm1d(12544), nn.LeakyReLU(0.3, True), ToMaps(7)]
        for a, b, stride in ((256, 128, 1), (128, 64, 2)):
            g += [
                nn.ConvTranspose2d(a, b, 5, stride, 2, stride - 1, bias=False),
                nn.BatchNorm2d(b),
                nn.LeakyReLU(0.3, True),
            ]
        g += [nn.ConvTranspose2d(64, 1, 5, 2, 2, 1, bias=False)]
        d = [
            x
            for a, b in ((1, 64), (64, 128))
            for x in (nn.Conv2d(a, b, 5, 2, 2), nn.LeakyReLU(0.3, True), nn.Dropout(0.3))
        ]
    else:
        g, d = [nn.Linear(100, 8192, bias=False), ToMaps(4)], []
        for a, b in itertools.pairwise((512, 256, 128, 64, 3)):
            g += [nn.BatchNorm2d(a), nn.ReLU(True), nn.ConvTranspose2d(a, b, 4, 2, 1, bias=False)]
            d = [nn.Conv2d(b, a, 4, 2, 1, bias=False), *[nn.BatchNorm2d(a)] * (b > 3), nn.LeakyReLU(0.2, True), *d]
    generator = nn.Sequential(*g, nn.Tanh())
    discriminator = nn.Sequential(*d, ToRows(), nn.Linear(6272 if case == "mnist" else 8192, 1))

    def losses(images: Tensor) -> tuple[Tensor, Tensor]:
        z = torch.randn(len(images), 100, device=images.device)
        real, fake = discriminator(images).float(), discriminator(generator(z)).float()
        return softplus(-fake).mean(), (softplus(-real) + softplus(fake)).mean()

    return generator, discriminator, losses


def cyclegan() -> Game:
    def norm(channels: int) -> nn.Module:
        return nn.GroupNorm(channels, channels, affine=False)  # InstanceNorm2d would leave channels-last

    def mirrored(a: int, b: int, size: int) -> nn.Module:
        return nn.Conv2d(a, b, size, padding=size // 2, padding_mode="reflect")

    def translator() -> nn.Module:
        parts = [mirrored(3, 64, 7), norm(64), nn.ReLU(True)]
        parts += [x for a in (64, 128) for x in (nn.Conv2d(a, 2 * a, 3, 2, 1), norm(2 * a), nn.ReLU(True))]
        parts += [
            Residual(mirrored(256, 256, 3), norm(256), nn.ReLU(True), mirrored(256, 256, 3), norm(256))
            for _ in range(6)
        ]
        parts += [x for b in (128, 64) for x in (nn.ConvTranspose2d(2 * b, b, 3, 2, 1, 1), norm(b), nn.ReLU(True))]
        return nn.Sequential(*parts, mirrored(64, 3, 7), nn.Tanh())

    def critic() -> nn.Module:
        parts = [nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2, True)]
        for a, stride in ((64, 2), (128, 2), (256, 1)):
            parts += [nn.Conv2d(a, 2 * a, 4, stride, 1), norm(2 * a), nn.LeakyReLU(0.2, True)]
        return nn.Sequential(*parts, nn.Conv2d(512, 1, 4, 1, 1))

    translators, critics = nn.ModuleList([translator(), translator()]), nn.ModuleList([critic(), critic()])
    pools: list[list[Tensor]] = [[], []]

    def losses(images: Tensor) -> tuple[Tensor, Tensor]:
        g = d = torch.zeros(())
        for there, back, judge, pool in zip(translators, translators[::-1], critics, pools, strict=True):
            fake = there(images)
            g = g + (judge(fake).float() - 1).square().mean() + 10 * l1_loss(back(fake).float(), images)
            g = g + 5 * l1_loss(there(images).float(), images)
            pool[:] = [*pool[-24:], fake.detach()]
            d = (
                d
                + ((judge(images).float() - 1).square().mean() + judge(random.choice(pool)).float().square().mean()) / 2
            )
        return g, d

    return translators, critics, losses


def stylegan2() -> Game:
    """At 32 pixels, with --base 2048 --most-width 128 --latent-size 64, and neither penalties nor augmentation."""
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

    def draw(count: int, device: torch.device) -> Tensor:
        w = torch.randn(2 * count, 64, device=device)
        w = w * (w.square().mean(1, keepdim=True) + 1e-8).rsqrt()
        for n in range(2):
            w = leaky_relu(linear(w, *g[f"map{n}"]()), 0.2)
        cut = random.randrange(1, 8)
        ws = [w[:count]] * cut + [w[count:]] * (8 - cut)
        x = g["conv4"](g.constant.to(w.dtype).expand(count, -1, -1, -1).contiguous(memory_format=LAST), ws[0])
        image = g["colours4"](x, ws[1]).float()
        for level, size in enumerate((8, 16, 32), start=1):
            x = g[f"conv{size}"](g[f"up{size}"](x, ws[2 * level - 1]), ws[2 * level])
            image = conv_transpose2d(image, 4 * taps.to(device).expand(3, 1, 4, 4), None, 2, 1, groups=3)
            image = image + g[f"colours{size}"](x, ws[2 * level + 1])
        return image

    def judge(x: Tensor) -> Tensor:
        x = leaky_relu(conv2d(x, *d["colours"]()), 0.2, True)
        for size in (32, 16, 8):
            y = leaky_relu(conv2d(x, *d[f"conv{size}"](), padding=1), 0.2, True)
            y = leaky_relu(conv2d(blur(y, 2), *d[f"down{size}"](), stride=2), 0.2, True)
            x = y + conv2d(blur(x, 1), *d[f"skip{size}"](), stride=2)
        deviation = (x.float().reshape(-1, 4, 2048).var(1, correction=0) + 1e-8).sqrt().mean(1).repeat_interleave(4)
        x = torch.cat([x, deviation.to(x.dtype)[:, None, None, None].expand(-1, 1, 4, 4)], 1)
        x = leaky_relu(conv2d(x.contiguous(memory_format=LAST), *d["conv4"](), padding=1), 0.2, True)
        return linear(leaky_relu(linear(ToRows()(x), *d["summary"]()), 0.2), *d["logit"]()).float()

    def losses(images: Tensor) -> tuple[Tensor, Tensor]:
        real, fake = judge(images), judge(draw(len(images), images.device))
        return softplus(-fake).mean(), (softplus(-real) + softplus(fake)).mean()

    return g, d, losses


def main(case: str, precision: str, device: str, steps: int) -> None:
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        dist.init_process_group("gloo")
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    generator, discriminator, losses = {"cyclegan": cyclegan, "stylegan2": stylegan2}.get(case, lambda: dcgan(case))()
    sides = [list(network.to(device, memory_format=LAST).parameters()) for network in (generator, discriminator)]
    parameters = sides[0] + sides[1]
    optimizer = torch.optim.Adam(parameters, 2e-4, (0.5, 0.999), fused=True)
    # DistributedDataParallel cannot take two backward passes through one forward pass, so this is its bucket by hand.
    flat = torch.zeros(sum(p.numel() for p in parameters), device=device)
    for p, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        p.grad = part.as_strided(p.shape, p.stride())
    images = (torch.rand(BATCHES[case] // ranks, *SHAPES[case], device=device) * 2 - 1).permute(0, 3, 1, 2)

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            g, d = losses(images)
        gradients = [
            *torch.autograd.grad(g / ranks, sides[0], retain_graph=True),
            *torch.autograd.grad(d / ranks, sides[1]),
        ]
        torch._foreach_copy_([p.grad for p in parameters], gradients)
        if ranks > 1:
            dist.all_reduce(flat)
        optimizer.step()

    report(step, case, steps, int(os.environ.get("RANK", 0)), getattr(torch, device).synchronize)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
