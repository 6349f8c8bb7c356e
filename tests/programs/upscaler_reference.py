"""Record what spandrel, lpips, PyTorch and OpenCV give: python THIS GAN_DIST OUT.npz

GAN_DIST is the path of the gan-dist command. Each network is also exported by that, and must then give the same output
in spandrel. This needs those libraries, so its results are a fixture.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import lpips
import numpy as np
import spandrel
import torch
from spandrel.architectures import ESRGAN, SPAN, Compact
from torch import nn
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parent.parent))
import seeded

_RRDB = dict(num_filters=4, num_blocks=2)
NETWORKS = {
    "compact-x4": Compact.Compact(num_feat=5, num_conv=2, upscale=4),
    "compact-x3-grey": Compact.Compact(num_in_ch=1, num_out_ch=1, num_feat=4, num_conv=1, upscale=3),
    "compact-x1": Compact.Compact(num_feat=4, num_conv=1, upscale=1),
    "span-x2": SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=4, upscale=2, norm=False),
    "span-x4-norm": SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=4, upscale=4),
    "old-x1": ESRGAN.ESRGAN(scale=1, **_RRDB),
    "old-x2": ESRGAN.ESRGAN(scale=2, **_RRDB),
    "old-x8": ESRGAN.ESRGAN(scale=8, **_RRDB),
    "later-x4": ESRGAN.ESRGAN(scale=4, **_RRDB),
    "basicsr-x4": ESRGAN.ESRGAN(scale=4, **_RRDB),
    "basicsr-x2": ESRGAN.ESRGAN(in_nc=12, scale=4, **_RRDB),
    "basicsr-x1": ESRGAN.ESRGAN(in_nc=48, scale=4, **_RRDB),
}
_OLD = (r"1\.sub\.(\d)\.RDB(\d)\.(conv\d)\.0", r"1\.sub\.2", "0", "3", "6", "8", "10")
_NEWER = {
    "basicsr": (r"body.\1.rdb\2.\3", "conv_body", "conv_first", "conv_up1", "conv_up2", "conv_hr", "conv_last"),
    "later": (r"RRDB_trunk.\1.RDB\2.\3", "trunk_conv", "conv_first", "upconv1", "upconv2", "HRconv", "conv_last"),
}


def planes(image):
    return torch.from_numpy(image / np.float32(255)).permute(2, 0, 1)[None]


def pixels(tensor):
    return tensor[0].permute(1, 2, 0).numpy()


def in_spandrel(path):
    model = spandrel.ModelLoader().load_from_file(path).eval()
    return pixels(model.model(planes(seeded.image(8, 12, model.input_channels))))


def generator(case, network, command, folder):
    shapes = {}
    for name, tensor in network.state_dict().items():
        for old, new in zip(_OLD, _NEWER.get(case.partition("-")[0], ()), strict=False):
            name = re.sub(rf"^model\.{old}(?=\.[wb])", new, name)
        shapes[name] = list(tensor.shape)
    state = seeded.weights(shapes, 0.3 if "norm" in case else 0.8)
    torch.save({"params": {name: torch.from_numpy(x) for name, x in state.items()}}, theirs := folder / f"{case}.pth")
    expected = in_spandrel(theirs)
    for ours in (folder / f"{case}-ours.pth", folder / f"{case}-ours.safetensors"):
        subprocess.run([command, "export", theirs, "--format", "torch", "--out", ours], check=True)
        print(case, difference := np.abs(in_spandrel(ours) - expected).max(), "of", np.abs(expected).max())
        assert difference < 1e-4
    exported = sorted(torch.load(ours.with_suffix(".pth"))["params"])
    return {case: expected, f"{case}.json": json.dumps({"shapes": shapes, "exported": exported})}


def discriminator(width=2):
    network, widths = nn.ModuleDict(), [3, *(width * n for n in (1, 2, 4, 8, 4, 2, 1, 1, 1)), 1]
    for n in range(10):
        conv = nn.Conv2d(widths[n], widths[n + 1], *((4, 2) if n in (1, 2, 3) else (3, 1)), 1, bias=n in (0, 9))
        network[f"conv{n}"] = conv if n in (0, 9) else nn.utils.spectral_norm(conv, n_power_iterations=200)
    shapes = {name: list(x.shape) for name, x in network.state_dict().items()}
    network.load_state_dict({name: torch.from_numpy(x) for name, x in seeded.weights(shapes).items()})
    x, skips = planes(seeded.image(16, 16)), []
    for n in range(9):
        x = functional.interpolate(x, scale_factor=2, mode="bilinear") if n in (4, 5, 6) else x
        x = functional.leaky_relu(network[f"conv{n}"](x), 0.2) + (skips[6 - n] if n in (4, 5, 6) else 0)
        skips.append(x)
    vectors = {f"u/{name}": x.numpy() for name, x in network.state_dict().items() if name.endswith("_u")}
    return {"unet": pixels(network["conv9"](x)), "unet.json": json.dumps({"shapes": shapes}), **vectors}


def others():
    judge, vgg = lpips.LPIPS(net="vgg", pnet_rand=True), seeded.vgg()
    judge.net.load_state_dict(
        {n: torch.from_numpy(vgg["features." + n.partition(".")[2]]) for n in judge.net.state_dict()}
    )
    found = {"lpips": judge(*(planes(seeded.image(37, 50, seed=seed)) for seed in (0, 1)), normalize=True).item()}
    image = planes(seeded.image(11, 14))
    for mode in ("area", "bilinear", "bicubic"):
        found[mode] = pixels(functional.interpolate(image, (4, 19), mode=mode))
    x = seeded.image(30, 32) / np.float32(255)
    detail = x - cv2.GaussianBlur(x, (51, 51), 0)
    mask = cv2.GaussianBlur(np.float32(255 * np.abs(detail) > 10), (51, 51), 0)
    return found | {"sharpened": mask * (x + detail / 2).clip(0, 1) + (1 - mask) * x}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    recorded = discriminator() | others()
    with tempfile.TemporaryDirectory() as scratch:
        for case, network in NETWORKS.items():
            recorded |= generator(case, network, sys.argv[1], Path(scratch))
    np.savez_compressed(sys.argv[2], **recorded)
