"""Every built-in model learns something that can be checked in seconds. For pix2pix, see test_pairs.py."""

import numpy as np
import pytest
from helpers import ROOT, write_resnet

import gan_dist
from gan_dist.protocol import registry

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
QUIET = dict(precision="float32", sample_every=0, batch_size=16, group_size=16, ema_half_life=200)
GENERATORS = {
    "dcgan": dict(image_size=16, width=8, r1=1, updates="alternating", steps=800),
    "biggan": dict(image_size=32, width=4, most_width=8, latent_size=16, attention=0, lr_g=4e-3, lr_d=4e-3, steps=400),
    "projected": dict(image_size=32, width=2, d_width=8, flip=False, augment="none", updates="alternating", steps=400),
    "r3gan": dict(image_size=8, most_width=8, steps=800),
    "style-alae": dict(image_size=8, width=8, most_width=8, latent_size=16, steps=600),
    "stylegan2": dict(image_size=8, most_width=8, latent_size=16, augment="none", path_weight=0, steps=400),
}


def halves(size):
    """1 on the left and -1 on the right; and the same from top to bottom."""
    across = np.tile(np.where(np.arange(size) < size // 2, 1.0, -1.0), (size, 1))
    return across, across.T


def test_every_model_has_a_test():
    assert {*GENERATORS, "cyclegan", "pix2pix", "cut", "upscaler", "autoencoder"} == registry.built_in().keys()


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_learns_what_the_pictures_share_and_how_they_vary(name, tmp_path):
    settings, (across, down) = GENERATORS[name], halves(GENERATORS[name]["image_size"])
    if name == "projected":
        settings = settings | dict(backbone=write_resnet(tmp_path / "net.safetensors"))
    tilts = np.linspace(-50, 50, 100)
    data = np.uint8(128 + 60 * across + tilts[:, None, None] * down)
    run = gan_dist.fit(name, data=data, **QUIET, **settings, out=tmp_path / "run")
    rest = gan_dist.load(run).generate(60)[..., 0] - (128 + 60 * across)
    found = (rest * down).mean(axis=(1, 2))
    error = np.abs(rest - found[:, None, None] * down).mean()
    assert error < 20 and 0.4 < found.std() / tilts.std() < 2, (error, found.std())  # a grey image's error is 60


def blocks():
    return np.random.default_rng(0).integers(0, 2, (72, 4, 4, 1)).repeat(4, axis=1).repeat(4, axis=2)


def test_cyclegan_learns_to_recolour_without_pairs(tmp_path):
    red, blue = (np.uint8(30 + blocks() * colour) for colour in ([200, 0, 0], [0, 60, 200]))
    small = dict(image_size=16, width=4, blocks=1, d_depth=1, jitter=1, identity_weight=0, lr=3e-3, steps=400)
    run = gan_dist.fit("cyclegan", data_a=red[:32], data_b=blue[32:64], **small, precision="float32", out=tmp_path)
    translated = np.array([gan_dist.load(run).translate(image) for image in red[64:66]], float)
    assert np.abs(translated - blue[64:66]).mean() < 0.3 * np.abs(red[64:66] - np.float32(blue[64:66])).mean()


def test_cut_learns_to_recolour_clothes(tmp_path):
    """Not blocks: with no cycle to keep, CUT may as well invert those."""
    clothes = np.load(ROOT / "gan_dist/data/sample/fashion-mnist.npz")["images"][:420].reshape(-1, 28, 28, 1)
    grey, coloured = clothes.repeat(3, axis=-1), np.uint8([10, 30, 120] + clothes / 255 * [245, 120, -100])
    small = dict(width=8, blocks=1, positions=16, seed=2, steps=700, precision="float32", sample_every=0)
    run = gan_dist.load(gan_dist.fit("cut", data_a=grey[:200], data_b=coloured[200:400], **small, out=tmp_path))
    wanted = np.float32(coloured[400:])
    assert np.abs(list(map(run.translate, grey[400:])) - wanted).mean() < 0.7 * np.abs(grey[400:] - wanted).mean()


def test_an_upscaler_learns_sharp_edges(tmp_path):
    data = np.uint8(30 + 200 * blocks())
    small = dict(image_size=16, scale=2, width=8, blocks=1, gan_weight=0, perceptual_weight=0, lr=5e-3, steps=300)
    run = gan_dist.load(gan_dist.fit("upscaler", data=data[:64], **QUIET, **small, out=tmp_path))
    (given,), target = gan_dist.nn.BicubicDegradation(2)(data[64:65], np.zeros(1, np.uint64)), np.float32(data[64])
    repeated = given.repeat(2, axis=0).repeat(2, axis=1)
    assert np.abs(run.translate(given) - target).mean() < 0.6 * np.abs(repeated - target).mean()


def test_an_autoencoder_learns_to_reconstruct_through_its_codes(tmp_path):
    data = np.uint8(30 + 200 * blocks())
    small = dict(latent="vq", codes=16, width=8, gan_weight=0, lpips_weight=0, lr=3e-3, steps=150)
    run = gan_dist.load(gan_dist.fit("autoencoder", data=data[:64], **QUIET, **small, out=tmp_path))
    assert np.abs(run.reconstruct(data[64]) - np.float32(data[64])).mean() < 20  # a grey image's error is 100
