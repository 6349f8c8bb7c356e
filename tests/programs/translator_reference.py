"""Write tiny networks in the layouts of pytorch-CycleGAN-and-pix2pix, with PyTorch's outputs: python THIS FOLDER

They cover the options that the files from the official code do not. It needs PyTorch, so its results are fixtures.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

NORMS = {"batch": nn.BatchNorm2d, "instance": nn.InstanceNorm2d, "none": nn.Identity}


class Wrapped(nn.Module):
    def __init__(self, attribute, parts, join=lambda x, y: y):
        super().__init__()
        self.add_module(attribute, nn.Sequential(*parts))
        self.join = join

    def forward(self, x):
        return self.join(x, next(self.children())(x))


def normed(norm, kind, inputs, outputs, *shape):
    return [kind(inputs, outputs, *shape, bias=norm == "instance"), NORMS[norm](outputs)]


def resnet(inputs, outputs, norm, dropout, width=2):
    def half():
        return [nn.ReflectionPad2d(1), *normed(norm, nn.Conv2d, 4 * width, 4 * width, 3)]

    parts = [nn.ReflectionPad2d(3), *normed(norm, nn.Conv2d, inputs, width, 7), nn.ReLU()]
    for wide in (width, 2 * width):
        parts += [*normed(norm, nn.Conv2d, wide, 2 * wide, 3, 2, 1), nn.ReLU()]
    for _ in range(2):
        middle = [nn.ReLU(), nn.Dropout()] if dropout else [nn.ReLU()]
        parts.append(Wrapped("conv_block", [*half(), *middle, *half()], torch.add))
    for wide in (2 * width, width):
        parts += [*normed(norm, nn.ConvTranspose2d, 2 * wide, wide, 3, 2, 1, 1), nn.ReLU()]
    return Wrapped("model", [*parts, nn.ReflectionPad2d(3), nn.Conv2d(width, outputs, 7), nn.Tanh()])


def unet(channels, norm):
    inner = None
    for outside, inside in ((8, 8), (4, 8), (2, 4), (1, 2)):
        down, down_norm = normed(norm, nn.Conv2d, outside, inside, 4, 2, 1)
        up = normed(norm, nn.ConvTranspose2d, inside * (2 if inner else 1), outside, 4, 2, 1)
        parts = [nn.LeakyReLU(0.2), down, *([down_norm, inner] if inner else []), nn.ReLU(), *up]
        inner = Wrapped("model", parts, lambda x, y: torch.cat([x, y], 1))
    first = normed(norm, nn.Conv2d, channels, 1, 4, 2, 1)[0]
    network = nn.Module()
    network.model = Wrapped("model", [first, inner, nn.ReLU(), nn.ConvTranspose2d(2, channels, 4, 2, 1), nn.Tanh()])
    network.forward = network.model.forward
    return network


def patches(channels, norm):
    parts = [nn.Conv2d(channels, 3, 4, 2, 1), nn.LeakyReLU(0.2)]
    for wide, stride in ((3, 2), (6, 1)):
        parts += [*normed(norm, nn.Conv2d, wide, 2 * wide, 4, stride, 1), nn.LeakyReLU(0.2)]
    return Wrapped("model", [*parts, nn.Conv2d(12, 1, 4, 1, 1)])


def main(out):
    torch.manual_seed(0)
    networks = {
        "cycle/latest_net_G_A": (unet(3, "instance"), 3),
        "cycle/latest_net_G_B": (unet(3, "instance"), 3),
        "cycle/latest_net_D_A": (patches(3, "instance"), 3),
        "cycle/latest_net_D_B": (patches(3, "instance"), 3),
        "colourise/latest_net_G": (resnet(1, 3, "batch", dropout=True), 1),
        "colourise/latest_net_D": (patches(4, "batch"), 4),
        "plain": (resnet(3, 3, "none", dropout=False), 3),
    }
    expected = {"input": np.random.default_rng(0).integers(0, 256, (32, 32, 4), np.uint8)}
    for name, (network, channels) in networks.items():
        for key, value in network.state_dict().items():
            if value.ndim == 4:
                value *= 2
            elif value.ndim:
                value.copy_(torch.rand(value.shape) + (0.5 if key.endswith(("weight", "var")) else -0.5))
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), out / f"{name}.pth", _use_new_zipfile_serialization="cycle" not in name)
        image = torch.tensor(expected["input"][None, ..., :channels] / 127.5 - 1).float().permute(0, 3, 1, 2)
        expected[name.replace("/", ":")] = network.eval()(image)[0].permute(1, 2, 0).detach().numpy()
    np.savez_compressed(out / "expected.npz", **expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
