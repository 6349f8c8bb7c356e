"""More than 8 bits go in and come out, in their unit and with a range for each side."""

import json

import imagecodecs
import keras
import numpy as np
import pytest
import tifffile
from helpers import MODELS, TINY, differing, flags, job_for, tensors
from PIL import Image, ImageOps
from scenes import PIX, linear_grey_profile, photo, ramp, save

import gan_dist
from gan_dist.data.images.values import Values
from gan_dist.settings.files import read_config

PHOTOS = [photo(i) for i in range(4)]
KINDS = {
    "millimetres": ("png", [ramp(500, 4500, i) for i in range(4)], "uint16 0 16383"),
    "colour": ("png", [np.dstack([ramp(0, 60000, i + c) for c in range(3)]) for i in range(4)], "uint16 0 65535"),
    "signed": ("tif", [ramp(-1000, 3000, i, np.int16) for i in range(4)], "int16 -1000 3000"),
    "metres": ("tif", [ramp(0.5, 4.5, i, np.float32) for i in range(4)], "float32 0.5 4.5"),
}


def read(path):
    return tifffile.imread(path) if path.suffix == ".tif" else imagecodecs.png_decode(path.read_bytes())


def pairs(folder, kind):
    return save(save(folder, "A/{}.png", PHOTOS), "B/{}." + KINDS[kind][0], KINDS[kind][1])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_targets_keep_their_levels(tmp_path, kind, stream):
    job, (_, stored, recorded) = job_for(**PIX, data=pairs(tmp_path, kind), stream=stream), KINDS[kind]
    targets = job.datasets[1]
    found = targets.coding.to_native(targets.take(np.arange(4), targets.channels))
    np.testing.assert_allclose(found.squeeze(), stored, atol=4e-5)
    assert found.dtype == stored[0].dtype and job.settings.pixel_types == ("uint8", recorded)
    assert len(np.unique(job.feed.read(0)[0].images[1][..., 0])) == 1024


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("reloaded_here")
def test_results_are_in_the_targets_type_and_unit(tmp_path, command, kind):
    data, (suffix, stored, recorded) = pairs(tmp_path / "data", kind), KINDS[kind]
    folder = gan_dist.fit(**PIX, data=data, steps=1, lr=0.05, out=tmp_path / "run")
    run, (black, white) = gan_dist.load(folder), map(float, recorded.split()[1:])
    unit = (run.networks["generator"](PHOTOS[0][None] / 127.5 - 1)[0].numpy() + 1) / 2
    words = ["translate", folder, data / "A", "--out"]
    assert command(*words, tmp_path / "out")[0] == 0 and "4 already there" in command(*words, tmp_path / "out")[1]
    result = np.atleast_3d(read(tmp_path / f"out/0.{suffix}"))
    assert result.dtype == stored[0].dtype and len(np.unique(result)) > 256
    np.testing.assert_allclose(result, black + unit * (white - black), atol=(white - black) / 5000)
    np.testing.assert_array_equal(run.translate(PHOTOS[0], native=True), result)
    assert command(*words, tmp_path / "small", "--no-native")[0] == 0
    np.testing.assert_array_equal(np.atleast_3d(read(tmp_path / "small/0.png")), run.translate(PHOTOS[0]))
    np.testing.assert_allclose(run.translate(PHOTOS[0]), 255 * unit, atol=0.51)
    preview = np.array(Image.open(folder / "samples/step-00000001.png"))[134:198:2, 2:66:2, 0]
    np.testing.assert_allclose(preview, (np.atleast_3d(stored[0])[..., 0] - black) * 255 / (white - black), atol=0.51)
    if kind == "millimetres":
        assert command("export", folder, "--out", tmp_path / "g.keras")[0] == 0
        about = json.loads((tmp_path / "g.keras.json").read_text())["output"]["stands_for"]
        exported = keras.saving.load_model(tmp_path / "g.keras")(PHOTOS[0][None] / 127.5 - 1)[0].numpy()
        np.testing.assert_allclose(np.interp(exported, [-1, 1], about["range"]), result, atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["pix2pix", "cyclegan"])
def test_each_side_has_a_range_which_every_later_call_uses(tmp_path, command, model):
    twelve = [ramp(0, 4000 if i else 900, i) for i in range(4)]
    data = save(
        save(tmp_path / "data", "trainA/{}.png", twelve), "trainB/{}.png", [ramp(0, 60000, i) for i in range(4)]
    )
    settings = PIX if model == "pix2pix" else MODELS[model] | dict(eager=True, image_size=32)
    gan_dist.fit(**settings, data=data, steps=1, out=tmp_path / "run")
    run = gan_dist.fit(**settings, data=data, steps=2, out=tmp_path / "run")
    config = read_config(run / "config.toml")
    assert (config["value_range_a"], config["value_range_b"]) == ([0, 4095], [0, 65535])
    for given, out in (("trainA", "all"), ("trainA/0.png", "one")):
        assert "from 0 to 4095" in command("translate", run, data / given, "--out", tmp_path / out)[1]
    expected = gan_dist.load(run).translate(twelve[0], native=True)[..., 0]
    assert all(np.array_equal(read(tmp_path / out / "0.png"), expected) for out in ("all", "one"))
    if model == "cyclegan":
        text = command("translate", run, data / "trainB", "--direction", "b2a", "--out", tmp_path / "back")[1]
        assert "from 0 to 65535" in text and 255 < read(tmp_path / "back/0.png").max() <= 4095
        return
    dark = save(save(tmp_path / "dark", "A/{}.png", [twelve[0]] * 2), "B/{}.png", [expected] * 2)
    assert gan_dist.load(run).evaluate(dark)["l1"] < 1e-4


def test_a_range_is_given_by_its_side_in_either_direction(tmp_path, refused):
    data = pairs(tmp_path / "data", "signed")
    for direction, place in (("a2b", 1), ("b2a", 0)):
        job = job_for(**PIX, data=data, value_range_b=(-2000, 6000), direction=direction)
        assert str(job.datasets[place].coding) == "int16 -2000 6000" and str(job.datasets[1 - place].coding) == "uint8"
    assert "no sides A and B" in refused("train", "--value-range-a", "0,9", "--out", tmp_path / "run")
    assert "--pixel-types" in refused("train", *flags(**PIX, data=data, pixel_types="int7 0 1", out=tmp_path / "run"))


def test_each_half_of_a_picture_has_its_range_and_is_resized_in_16_bits(tmp_path):
    large = [np.hstack([ramp(0, 4000), ramp(30000, 30200)]).repeat(2, axis=0).repeat(2, axis=1)] * 2
    job = job_for(**PIX, data=save(tmp_path, "{}.png", large), image_size=32)
    assert job.settings.pixel_types == ("uint16 0 4095", "uint16 0 65535")
    np.testing.assert_allclose(job.datasets[1].pixels[0, ..., 0], ramp(30000, 30200), atol=1)


def test_uint8_on_request_and_scaled_8_bit_pictures_stay_8_bit(tmp_path):
    data = pairs(tmp_path / "data", "millimetres")
    np.save(tmp_path / "scaled.npy", np.float32(PHOTOS) / 127.5 - 1)
    jobs = [job_for(**PIX, data=data, pixel_types="uint8")]
    for job in [*jobs, job_for(**TINY, data=tmp_path / "scaled.npy")]:
        assert job.datasets[-1].pixels.dtype == np.uint8


@pytest.mark.slow
def test_a_generator_draws_in_the_unit_when_asked_and_a_stream_has_the_caches_bits(tmp_path, command):
    settings = TINY | dict(
        data=save(tmp_path / "data", "{}.png", KINDS["millimetres"][1]), steps=2, bitwise=True, crop="random"
    )
    run, streamed = (gan_dist.fit(**settings, stream=s, out=tmp_path / f"run{s}") for s in (False, True))
    assert not differing(tensors(run), tensors(streamed))
    for _ in range(2):
        assert command("generate", run, "--count", 1, "--native", "--out", tmp_path / "out")[0] == 0
    drawn = read(tmp_path / "out/seed-000000.png")
    np.testing.assert_array_equal(drawn, gan_dist.load(run).generate(native=True)[0, ..., 0])
    np.testing.assert_allclose(drawn / 16383 * 255, gan_dist.load(run).generate()[0, ..., 0], atol=0.52)


def test_prepare_keeps_the_unit_when_asked(tmp_path, command):
    data = save(tmp_path / "data", "{}.tif", KINDS["signed"][1])
    assert command("prepare", data, "--native", "--out", tmp_path / "a.npz")[0] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["images"][..., 0], KINDS["signed"][1])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_values_are_turned_as_pillow_turns_pictures(orientation):
    image = Image.fromarray(pixels := photo(0, 5, 3))
    image.getexif()[0x0112] = orientation
    np.testing.assert_array_equal(
        Values(pixels, orientation=orientation).upright().colours, ImageOps.exif_transpose(image)
    )


@pytest.mark.parametrize(
    ("suffix", "value", "shown"), [("png", 64, 137), ("jpg", 64, 137), ("tif", 64 * 257, 137), ("tif", 100, 5)]
)
def test_a_grey_picture_is_converted_by_its_profile(tmp_path, command, suffix, value, shown):
    options = {"iccprofile" if suffix == "tif" else "icc_profile": linear_grey_profile()}
    data = save(
        tmp_path / "data", "{}." + suffix, [np.full((16, 16), value, "u2" if suffix == "tif" else "u1")], **options
    )

    def prepared(*words):
        assert command("prepare", data, "--value-range", "0,65535", *words, "--out", tmp_path / "a.npz")[0] == 0
        return np.unique(np.load(tmp_path / "a.npz")["images"]).tolist()

    assert prepared() == [shown]
    if suffix == "tif":
        light = value / 65535
        srgb = 12.92 * light if light < 0.0031 else 1.055 * light ** (1 / 2.4) - 0.055
        assert prepared("--native") == [pytest.approx(65535 * srgb, abs=20)]
