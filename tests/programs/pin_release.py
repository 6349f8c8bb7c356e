"""Store tiny runs with what the installed release gives from them: PYTHONPATH=tests python pin_release.py FOLDER

The folder's name is a key of COMMANDS. Only the public API is used, so this runs on any release. The runs record
where their files were, so run it in a working folder whose name may be published.

After a recipe has been mended, `--next-steps FOLDER/RUN...` pins only the next steps of those runs anew.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from helpers import write_resnet
from PIL import Image

import gan_dist

STORED, LATER = 4, 6
_COMMON = dict(steps=8, batch_size=8, group_size=2, max_images=40, precision="float32")
_DCGAN = _COMMON | dict(image_size=16, width=2, latent_size=8)
_CYCLEGAN = _COMMON | dict(model="cyclegan", image_size=16, width=2, d_width=2, blocks=1, d_depth=1, batch_size=4)
_FIRST = {
    "dcgan": _DCGAN | dict(flip=True, augment="color,translation,cutout"),
    "dcgan-bitwise": _DCGAN | dict(design="mnist", loss="dragan", bitwise=True, ema_decay=0.5),
    "dcgan-penalties": _DCGAN
    | dict(design="celeba", loss="wgan-gp", n_critic=2, r1=1, r2=1, lazy_every=2, spectral_norm=True, clip_norm=1),
    "dcgan-float16": _DCGAN | dict(precision="float16", loss="lsgan"),
    "biggan": _COMMON
    | dict(model="biggan", data="photos", image_size=32, width=2, most_width=4, embedding=4, latent_size=8),
    "cyclegan": _CYCLEGAN | dict(pool_size=6),
    "cyclegan-tensorlayer": _CYCLEGAN | dict(design="tensorlayer", pool_size=0, identity_weight=0),
    # The first of the two steps is in a fade, and the second begins a stage.
    "style-alae": _COMMON
    | dict(model="style-alae", steps=10, image_size=8, width=4, most_width=4, latent_size=8, mapping_layers=2),
    "own-model": _COMMON | dict(model="my_gan.py", image_size=8, hidden=8),
}
_STYLEGAN2 = _COMMON | dict(model="stylegan2", image_size=8, most_width=4, latent_size=8, lazy_every=4, path_every=2)
_SECOND = {
    "dcgan": _DCGAN | dict(image_size="24x16", upsampling="resize", augment="ada", ada_images=80, ada_target=0),
    "biggan": _FIRST["biggan"] | dict(data=None),
    "cyclegan": _CYCLEGAN | dict(pool_size=6),
    "cyclegan-residual": _CYCLEGAN | dict(design="residual", pool_size=0, identity_weight=0),
    "pix2pix": _COMMON | dict(model="pix2pix", image_size=64, depth=6, width=1, d_depth=2, jitter=1.1, flip=True),
    "projected": _COMMON
    | dict(model="projected", backbone="resnet.safetensors", image_size=32, width=1, d_width=2, latent_size=8),
    "style-alae": _FIRST["style-alae"],
    "stylegan2": _STYLEGAN2 | dict(ada_images=80, ada_target=0),
    "stylegan2-cifar": _STYLEGAN2 | dict(preset="cifar", channels=1, augment="none"),
    "stylegan2-photos": _STYLEGAN2 | dict(data="photos", augment="none"),
}
_THIRD = {
    "r3gan": _COMMON
    | dict(model="r3gan", image_size=8, most_width=16, base=32, latent_size=8, ramp_images=64)
    | dict(augment="ada", ada_p=0.8, ada_color=0.5, ada_cutout=True),
    "pix2pix": _COMMON | dict(model="pix2pix", image_size=32, width=1, augment="color,translation"),
    "cyclegan": _CYCLEGAN | dict(design="official-resnet", augment="ada", ada_p=0.5, pool_size=0),
    # The second level joins at the first of the two steps. With seed 0, AVX2 and AVX-512 give gradients 1% apart.
    "projected": _SECOND["projected"] | dict(image_size=64, base_size=32, batch_size=4, lr_g=0.02, seed=1),
}
_FOURTH = {
    "dcgan": _DCGAN | dict(eval_every=2, eval_count=16, keep_checkpoints=1),
    "biggan": _SECOND["biggan"],
    "cyclegan": _CYCLEGAN | dict(pool_size=6, seed=1),
    "pix2pix": _THIRD["pix2pix"] | dict(augment="none"),
    "projected": _SECOND["projected"],
    "r3gan": _THIRD["r3gan"] | dict(augment="none", ada_p=None, seed=1),
    "style-alae": _FIRST["style-alae"],
    "stylegan2": _SECOND["stylegan2"],
    "stylegan2-tuned": _SECOND["stylegan2"] | dict(init_from="stylegan2", freeze_d=1, augment="none"),
}
_AUTOENCODER = _COMMON | dict(model="autoencoder", image_size=16, width=4, multipliers="1,1", d_width=2, d_depth=1)
_AUTOENCODER |= dict(d_start=2, lpips_weight=0)
_FIFTH = {
    "upscaler": _COMMON
    | dict(model="upscaler", image_size=16, width=2, blocks=1, d_width=1, pixel_steps=2, perceptual_weight=0)
    | dict(degrade="real", patches_per_image=2, eval_every=2, eval_count=2, lpips="none", keep_checkpoints=1),
    "autoencoder": _AUTOENCODER,
    "autoencoder-vq": _AUTOENCODER | dict(latent="vq", codes=8),
    "cut": _CYCLEGAN | dict(model="cut", flip_equivariance=True),
}
COMMANDS = {"release-1": _FIRST, "release-2": _SECOND, "release-3": _THIRD, "release-4": _FOURTH, "release-5": _FIFTH}


def pictures(folder, **options):
    """What a run draws, by every ability that it has."""
    run = gan_dist.load(folder, **options)
    image = ((np.indices(run.settings.height_and_width) ** 2).sum(axis=0) * 7 % 256).astype(np.uint8)
    if run.settings.model == "cyclegan":
        return {direction: run.translate(image, direction) for direction in ("a2b", "b2a")}
    if run.settings.model in ("pix2pix", "upscaler", "cut"):
        return {"a2b": run.translate(image)}
    if run.settings.model == "autoencoder":
        return {"reconstructed": run.reconstruct(image)}
    drawn = {"seeds": run.generate(3, seed=3), "truncated": run.generate(2, seed=3, truncation=0.5)}
    return drawn | ({"reconstructed": run.reconstruct(image)} if run.settings.model == "style-alae" else {})


def main(out):
    for number, name in enumerate(["train/a.png", "train/b.png", "train/c.png", "test/d.png", "test/e.png"]):
        path = Path("photos", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(number).integers(0, 256, (5, 6, 3), dtype=np.uint8)
        Image.fromarray(coarse.repeat(8, axis=0).repeat(8, axis=1)).save(path)
    if any("data" in settings for settings in COMMANDS[out.name].values()):
        shutil.copytree("photos", out / "photos")
    shutil.copy(Path(__file__).parents[2] / "examples/my_gan.py", ".")
    if any("backbone" in settings for settings in COMMANDS[out.name].values()):
        shutil.copy(write_resnet("resnet.safetensors"), out)
    for name, settings in COMMANDS[out.name].items():
        run = gan_dist.fit(**settings, stop_at=STORED, out=name)
        unneeded = shutil.ignore_patterns("samples", "tensorboard", "progress.gif", "report.html", ".lock")
        shutil.copytree(run, out / name / "run", ignore=unneeded)
        (out / name / "command.json").write_text(json.dumps(settings) + "\n")
        np.savez_compressed(out / name / "pictures.npz", **pictures(run))
        pin_next_steps(out / name)


def pin_next_steps(pinned):
    settings = json.loads((pinned / "command.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        run = gan_dist.fit(**settings, stop_at=LATER, out=shutil.copytree(pinned / "run", Path(scratch, "run")))
        shutil.copy(run / f"checkpoints/step-{LATER:08d}.safetensors", pinned / "later.safetensors")


if __name__ == "__main__":
    if sys.argv[1] == "--next-steps":
        for folder in sys.argv[2:]:
            pin_next_steps(Path(folder))
    else:
        main(Path(sys.argv[1]))
