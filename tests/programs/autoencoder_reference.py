"""Record what diffusers, and CUT's networks in PyTorch, give: python THIS GAN_DIST OUT.npz

GAN_DIST is the path of the gan-dist command. Each autoencoder is also exported by that, and must then give the same
output in diffusers. This needs those libraries, so its results are a fixture.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import torch

sys.path.extend([str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "benchmarks/peers")])
import pytorch_cut
import seeded

_SHAPE = dict(down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2)
_SHAPE |= dict(block_out_channels=[32, 64], layers_per_block=1)
_FLUX = dict(latent_channels=16, use_quant_conv=False, use_post_quant_conv=False, scaling_factor=0.36, shift_factor=0.1)
NETWORKS = {
    "kl": diffusers.AutoencoderKL(**_SHAPE),
    "kl-16": diffusers.AutoencoderKL(**_SHAPE, **_FLUX),
    "vq": diffusers.VQModel(**_SHAPE, norm_num_groups=8, vq_embed_dim=2, num_vq_embeddings=16),
}


def planes(*arguments, **options):
    return torch.from_numpy(seeded.image(*arguments, **options) / np.float32(127.5) - 1).permute(2, 0, 1)[None]


def pixels(tensor):
    return tensor[0].permute(1, 2, 0).numpy()


def seed(network):
    shapes = {name: list(x.shape) for name, x in network.state_dict().items()}
    weights = {name: torch.from_numpy(x) for name, x in seeded.weights(shapes).items() if "filt" not in name}
    network.load_state_dict(weights, strict=False)
    return shapes


def autoencoder(case, network, command, folder):
    shapes, image = seed(network), planes(8, 12)
    network.save_pretrained(folder / case)
    subprocess.run([command, "export", folder / case, "--format", "diffusers", "--out", folder / "ours"], check=True)
    expected, ours = network(image).sample, type(network).from_pretrained(folder / "ours")
    assert (
        ours(image).sample - expected
    ).abs().max() < 1e-5 and ours.config.scaling_factor == network.config.scaling_factor
    encoded = network.encode(image)
    latents = (
        network.quantize(encoded.latents)[2][2].reshape(4, 6, 1).numpy() if case == "vq" else pixels(encoded[0].mean)
    )
    about = {"shapes": shapes, "config": json.loads((folder / case / "config.json").read_text())}
    return {case: pixels(expected), f"{case}/latents": latents, f"{case}.json": json.dumps(about)}


def cut():
    generator, heads, critic = pytorch_cut.networks(2)
    files = {"G": torch.nn.ModuleDict({"model": generator}), "F": heads, "D": torch.nn.ModuleDict({"model": critic})}
    found = {"cut.json": json.dumps({role: seed(network) for role, network in files.items()})}
    a, b = planes(32, 32), planes(32, 32, seed=1)
    (made, sources), (same, targets) = (pytorch_cut.tapped(generator, x) for x in (a, b))
    nce = [
        pytorch_cut.patch_nce(heads, x, pytorch_cut.tapped(generator, y)[1], 2000)
        for x, y in ((sources, made), (targets, same))
    ]
    g, d = (
        (critic(made) - 1).square().mean() + sum(nce) / 2,
        ((critic(b) - 1).square() + critic(made).square()).mean() / 2,
    )
    return found | {"cut": pixels(made), "cut/losses": np.array([g, d, *nce])}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    recorded = cut()
    with tempfile.TemporaryDirectory() as scratch:
        for case, network in NETWORKS.items():
            recorded |= autoencoder(case, network, sys.argv[1], Path(scratch))
    np.savez_compressed(sys.argv[2], **recorded)
