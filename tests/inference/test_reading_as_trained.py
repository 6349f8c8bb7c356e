"""`translate`, `reconstruct` and `evaluate` read their images as training read its own."""

import json

import numpy as np
import pytest
from helpers import MODELS, ROOT
from PIL import Image
from scenes import PIX, photo, ramp, save, sides

import gan_dist
from gan_dist.inference.trained import open_trained

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
PHOTOS = [photo(i) for i in range(4)]


def distance(command, *words):
    status, text = command("evaluate", *words, "--json")
    assert status == 0, text
    return json.loads(next(line for line in text.splitlines() if line.startswith("{")))["fd"]


@pytest.mark.parametrize(("direction", "half"), [("a2b", "left"), ("b2a", "right")])
def test_of_a_joined_pair_the_inputs_half_is_translated(tmp_path, command, direction, half):
    data = save(tmp_path / "data", "{}.png", joined := [np.hstack([one, 255 - one]) for one in PHOTOS])
    run = gan_dist.fit(**PIX, data=data, direction=direction, steps=1, out=tmp_path / "run")
    own = PHOTOS[0] if direction == "a2b" else 255 - PHOTOS[0]
    given = save(tmp_path / "given", "{}.png", [joined[0], own, photo(0, 64, 32)])
    text = command("translate", run, given, "--out", tmp_path / "out")[1]
    assert f"1 images are pairs, and their {half} halves were taken" in text
    results = [np.array(Image.open(tmp_path / f"out/{i}.png")) for i in range(3)]
    assert np.array_equal(results[:2], [gan_dist.load(run).translate(own)] * 2) and results[2].shape == (32, 64, 3)
    for flag, widths in (("--no-halves", [64, 32, 64]), ("--halves", [32, 16, 32])):
        assert command("translate", run, given, flag, "--out", tmp_path / "out")[0] == 0
        assert [Image.open(tmp_path / f"out/{i}.png").width for i in range(3)] == widths


def test_a_stored_run_takes_the_whole_picture_as_it_did_and_warns(tmp_path, command):
    given = save(tmp_path / "given", "{}.png", [np.hstack([PHOTOS[0], 255 - PHOTOS[0]])])
    text = command("translate", ROOT / "tests/fixtures/release-2/pix2pix/run", given, "--out", tmp_path / "out")[1]
    assert "--halves translates their left halves" in text and Image.open(tmp_path / "out/0.png").width == 64


@pytest.mark.parametrize(
    ("crop", "size"), [("center", (64, 32)), ("random", (64, 32)), ("pad", (32, 16)), ("stretch", (32, 32))]
)
def test_a_picture_of_another_scale_is_resized_unless_asked(tmp_path, command, crop, size):
    large = [photo(i, 96, 96) for i in range(4)]
    data = save(save(tmp_path / "data", "A/{}.png", large), "B/{}.png", large)
    settings = dict(data=data, image_size=32, crop=crop)
    run = gan_dist.fit(**PIX, **settings, steps=1, out=tmp_path / "run")
    for words, side in (([], 32), (["--no-resize"], 96)):
        assert command("translate", run, data / "A/0.png", *words, "--out", tmp_path / "out")[0] == 0
        assert Image.open(tmp_path / "out/0.png").size == (side, side)
    given = save(tmp_path / "given", "{}.png", [large[0], photo(0, 192, 96)])
    assert "warning" not in command("translate", run, given, "--resize", "--out", tmp_path / "out")[1]
    np.testing.assert_array_equal(
        Image.open(tmp_path / "out/0.png"), gan_dist.load(run).translate(sides(**settings)[0][0])
    )
    assert Image.open(tmp_path / "out/1.png").size == size


@pytest.mark.parametrize("crop", ["center", "pad", "stretch", "40"])
def test_reconstruct_is_given_the_pixels_of_training(tmp_path, command, crop):
    data = save(tmp_path / "data", "{}.jpg", [photo(i, 160, 90) for i in range(2)])
    folder = gan_dist.fit(**MODELS["style-alae"], data=data, crop=crop, steps=0, out=tmp_path / "run")
    assert command("reconstruct", folder, data, "--out", tmp_path / "out")[0] == 0
    run = open_trained(folder)
    np.testing.assert_array_equal(Image.open(tmp_path / "out/0.png"), run.reconstruct(run.training_data()[0].pixels[0]))


def test_wide_pictures_are_scored_whole_and_a_set_against_itself_gives_0(tmp_path, command):
    real = np.array([photo(i, 48, 32) for i in range(16)])
    spoilt = real * (np.abs(np.arange(48) - 23.5) < 16)[:, None].astype(np.uint8)
    real, copy, spoilt = (
        save(tmp_path / name, "{}.png", x) for name, x in dict(real=real, copy=real, bad=spoilt).items()
    )
    assert (
        distance(command, spoilt, "--data", real)
        == distance(command, spoilt, "--data", real, "--image-size", "48x32")
        > 1
    )
    for crop in ("center", "random", "pad", "stretch", 20):
        assert distance(command, copy, "--data", real, "--crop", crop, "--image-size", 16) < 1e-3
    assert distance(command, real, "--data", real, "--max-images", 5) < 1e-3


def test_both_sides_of_a_score_have_one_range(tmp_path, command):
    real = save(tmp_path / "real", "{}.png", [ramp(0, 4092, i) for i in range(4)])
    dark = save(tmp_path / "dark", "{}.png", [ramp(0, 1023, i) for i in range(4)])
    assert (
        distance(command, dark, "--data", real)
        == distance(command, dark, "--data", real, "--value-range", "0,4095")
        > 1
    )
