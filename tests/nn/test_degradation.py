"""Degradations against MATLAB's formula, PyTorch and OpenCV. See programs/upscaler_reference.py."""

import numpy as np
import pytest
import scipy.ndimage
import seeded
from helpers import ROOT
from PIL import Image
from scenes import photo, save

from gan_dist import nn
from gan_dist.nn import degradation
from gan_dist.nn.resampling import convolved, resampled
from gan_dist.settings.restoration import DegradationSettings

RECORDED = np.load(ROOT / "tests/fixtures/upscalers/reference.npz")
MILD = dict(blur_1=(0.01, 0.01), blur_2_chance=0, sinc_chance=0, final_sinc_chance=0, resize_1=(1, 1), resize_2=(1, 1))
MILD |= dict.fromkeys(["noise_1", "noise_2", "poisson_1", "poisson_2"], (0, 0)) | dict(jpeg_1=(99, 99), jpeg_2=(99, 99))


def real(images, seeds, **ranges):
    return nn.RealDegradation(DegradationSettings(**ranges))(images, seeds)


@pytest.mark.parametrize("scale", [2, 3, 4, 8])
def test_bicubic_is_antialiased_with_mirrored_borders(scale):
    """Pillow has the same kernel. It cuts the kernel at a border, so it gets a mirrored image."""
    image = seeded.image(48, 24, 1)
    padded = Image.fromarray(np.pad(image[..., 0], 2 * scale, "symmetric").astype(np.float32))
    expected = np.asarray(padded.resize([side // scale for side in padded.size], Image.Resampling.BICUBIC))[2:-2, 2:-2]
    for dtype, unit in ((np.uint8, 1), (np.uint16, 257)):
        found = nn.BicubicDegradation(scale)(image[None].astype(dtype) * unit)
        assert found.dtype == dtype and np.abs(found[0, ..., 0] - unit * expected.clip(0, 255)).max() < 0.52


@pytest.mark.parametrize("method", ["area", "bilinear", "bicubic"])
def test_resizing_is_pytorchs(method):
    np.testing.assert_allclose(resampled(seeded.image(11, 14), 4, 19, method) / 255, RECORDED[method], atol=1e-5)


def test_blurring_mirrors_the_edges():
    image, kernel = seeded.image(9, 30) / np.float32(255), degradation.sinc_kernel(7, 2.0)
    expected = scipy.ndimage.convolve(image, kernel[..., None], mode="mirror")
    np.testing.assert_allclose(convolved(image, kernel), expected, atol=1e-5)
    response = np.abs(np.fft.fft2(degradation.sinc_kernel(21, np.pi / 2), (64, 64)))[0]
    assert response[:12].min() > 0.85 and response[20:33].max() < 0.1


def test_targets_and_inputs_are_sharpened_as_by_opencv():
    image = seeded.image(30, 32)
    found = nn.sharpen(image[None] / np.float32(127.5) - 1)[0] / 2 + 0.5
    np.testing.assert_allclose(found, RECORDED["sharpened"], atol=1e-3)
    grey = image[None, ..., :1]
    made = real(grey, [0], scale=1, sharpen=True, **MILD)[0] / 255
    assert np.abs(made - RECORDED["sharpened"][..., :1]).mean() < 0.005 < np.abs(made - grey / 255).mean() / 5


@pytest.mark.parametrize(("channels", "dtype"), [(3, np.uint8), (1, np.uint8), (3, np.uint16)])
def test_an_image_is_degraded_by_its_own_seed_alone(channels, dtype):
    images = np.stack([photo(0, 24, 48)[..., :channels]] * 40).astype(dtype) * (np.iinfo(dtype).max // 255)
    made = real(images, range(40), scale=3)
    assert made.shape == (40, 16, 8, channels) and made.dtype == dtype and len(np.unique(made, axis=0)) == 40
    assert np.array_equal(real(images[:2], [7, 3], scale=3), made[[7, 3]])


def test_degraded_inputs_stay_aligned_with_their_targets():
    spot = 40 + 180 * np.exp(-((np.indices((96, 96)) - 47.5) ** 2).sum(axis=0) / 200)
    mean = real(np.broadcast_to(spot.astype(np.uint8)[..., None], (200, 96, 96, 1)), range(200)).mean(axis=0)
    np.testing.assert_allclose(scipy.ndimage.center_of_mass((mean[..., 0] - 60).clip(0)), 11.5, atol=0.05)


def test_the_ranges_are_kept():
    flat = np.full((40, 32, 32, 1), 128, np.uint8)
    deviations = real(flat, range(40), scale=1, **MILD | dict(noise_2=(10, 10))).std(axis=(1, 2, 3))
    gaussian = deviations[deviations > 1]
    assert 10 < len(gaussian) < 30 and np.abs(gaussian - 10).max() < 1
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None] / np.float32(255), (2000, 256, 1))
    noise = degradation._shot_noise(ramp, np.random.default_rng(0))
    np.testing.assert_allclose(noise.var(axis=0)[[64, 255], 0], [0.25 / 256, 1 / 256], rtol=0.1)


def test_prepare_shows_each_input_beside_its_target(tmp_path, command, refused):
    data, out = save(tmp_path / "data", "{}.png", [photo(seed, 70, 50) for seed in range(2)]), tmp_path / "made.npz"
    assert command("prepare", data, "--degrade", "bicubic", "--out", out)[0] == 0
    inputs, sheet = np.load(out)["images"], np.asarray(Image.open(tmp_path / "made-sheet.png"))
    assert np.array_equal(inputs[0], nn.BicubicDegradation(4)(photo(0, 70, 50)[None, :48, :48])[0])
    assert np.array_equal(sheet[2:50:4, 2:50:4], inputs[0]) and np.array_equal(
        sheet[2:50, 52:100], photo(0, 70, 50)[:48, :48]
    )
    assert command("prepare", data, "--degrade", "real", "--scale", 2, "--jpeg-1", "5,10", "--out", out)[0] == 0
    assert np.load(out)["images"].shape == (2, 25, 25, 3)
    assert "a least and a most" in refused("prepare", data, "--degrade", "real", "--jpeg-1", "90,10", "--out", out)
    assert "needs --degrade" in refused("prepare", data, "--scale", 2, "--out", out)
