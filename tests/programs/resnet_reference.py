"""Writes tests/fixtures/resnet: the first three stages of ResNets, as timm computes them.

It needs timm and safetensors, and no gan_dist: python resnet_reference.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from timm.models.resnet import BasicBlock, Bottleneck, ResNet

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
torch.set_grad_enabled(False)
networks = {"pretrained": timm.create_model("resnet18.a1_in1k", pretrained=True)}
for name, block in dict(basic=BasicBlock, bottleneck=Bottleneck).items():
    networks[name] = ResNet(block, (2, 2, 2, 1), channels=(3, 4, 5, 1), zero_init_last=False)
    for key, value in networks[name].state_dict().items():
        if value.ndim == 1:
            value.uniform_(0.5, 1.5).sub_(int(key.endswith(("bias", "running_mean"))))
        value.copy_(value.half())
    used = {key: value.half() for key, value in networks[name].state_dict().items() if not key.startswith("fc")}
    save_file(used, folder / f"{name}.safetensors")

images = np.random.default_rng(0).uniform(-1, 1, (1, 32, 48, 3)).astype(np.float32)
mean, deviation = (np.float32(networks["pretrained"].pretrained_cfg[key]) for key in ("mean", "std"))
given = torch.from_numpy((images / 2 + 0.5 - mean) / deviation).permute(0, 3, 1, 2)
stages = {
    f"{name}{index}": stage.permute(0, 2, 3, 1).numpy()
    for name, network in networks.items()
    for index, stage in enumerate(
        network.eval().forward_intermediates(given, indices=[1, 2, 3], intermediates_only=True)
    )
}
np.savez_compressed(folder / "stages.npz", images=images, **stages)
