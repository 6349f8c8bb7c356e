"""The same networks in PyTorch: Gloo, channels-last, fused Adam, and one flat all-reduce a step.

pytorch.py CASE float32|bfloat16 cpu|cuda STEPS [OUT], alone or under torchrun. timing.py lists the cases.
"""

import itertools
import os
import random
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from pytorch_autoencoder import autoencoder
from pytorch_cut import cut
from pytorch_stylegan2 import LAST, Penalty, stylegan2
from pytorch_upscalers import upscaler
from timing import BATCHES, SHAPES, report
from torch import Tensor, nn
from torch.nn.functional import l1_loss, softplus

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
            norm = [nn.BatchNorm2d(a)] if b > 3 else []
            d = [nn.Conv2d(b, a, 4, 2, 1, bias=False), *norm, nn.LeakyReLU(0.2, True), *d]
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


def main(case: str, precision: str, device: str, steps: int, out: str | None = None) -> None:
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        dist.init_process_group("gloo")
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    penalties: list[Penalty] = []
    losses: Callable[[Tensor], tuple[Tensor, ...]]
    if case.startswith("stylegan2"):
        *networks, losses, penalties = stylegan2(ada=case.endswith("ada"))
    elif case in ("compact", "rrdb"):
        *networks, losses = upscaler(case)
    else:
        others = {"cyclegan": cyclegan, "autoencoder": autoencoder, "cut": cut}
        *networks, losses = others[case]() if case in others else dcgan(case)
    sides = [list(network.to(device, memory_format=LAST).parameters()) for network in networks]
    parameters = list(itertools.chain(*sides))
    optimizers = [torch.optim.Adam(side, 2e-4, (0.5, 0.999), fused=True) for side in sides]
    # DistributedDataParallel cannot take two backward passes through one forward pass, so this is its bucket by hand.
    flat = torch.zeros(sum(p.numel() for p in parameters), device=device)
    for p, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        p.grad = part.as_strided(p.shape, p.stride())
    halves = flat.split([sum(p.numel() for p in side) for side in sides])
    images = (torch.rand(BATCHES[case] // ranks, *SHAPES[case], device=device) * 2 - 1).permute(0, 3, 1, 2)
    autocast, counts = torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"), itertools.count()

    def update(own: dict[int, Tensor]) -> None:
        """`own` is a loss for either side, or for both."""
        for side, loss in own.items():
            found = torch.autograd.grad(loss / ranks, sides[side], retain_graph=side < max(own), materialize_grads=True)
            torch._foreach_copy_([p.grad for p in sides[side]], found)
        if ranks > 1:
            dist.all_reduce(flat if len(own) > 1 else halves[min(own)])
        for side in own:
            optimizers[side].step()

    def step() -> None:
        with autocast:
            both = losses(images)
        update(dict(enumerate(both)))
        count = next(counts)
        for side, every, penalty in penalties:
            if count % every == 0:
                with autocast:
                    loss = every * penalty(images)
                update({side: loss})

    report(step, case, steps, int(os.environ.get("RANK", 0)), out, getattr(torch, device).synchronize)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]), *sys.argv[5:])
