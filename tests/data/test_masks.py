"""Masks of classes keep their values."""

import json

import keras
import numpy as np
import pytest
from helpers import TINY, job_for, take_steps
from PIL import Image
from scenes import CLASSES, PIX, mask, photo, save

import gan_dist
from gan_dist.protocol import registry

MASKS, PHOTOS = [mask(i, 96, 96) for i in range(8)], [photo(i, 96, 96) for i in range(8)]
SMALL = np.array(MASKS)[:, 1::3, 1::3, None]
PALETTE = np.zeros((256, 3), np.uint8)
PALETTE[CLASSES] = (0, 0, 0), (128, 0, 0), (0, 64, 128)


def in_palette(numbers, order=None):
    """With `order`, as a tool that shrinks PNG files rewrites it."""
    image = Image.fromarray(numbers)
    image.putpalette(PALETTE.tobytes())
    return image.remap_palette(order) if order else image


def prepared(command, tmp_path, data, *words):
    status, text = command("prepare", data, "--image-size", 32, *words, "--out", tmp_path / "out.npz")
    assert status == 0, text
    return np.load(tmp_path / "out.npz")["images"], text


@pytest.mark.parametrize("stream", [[], ["--stream"]])
@pytest.mark.parametrize("kind", ["grey", "rgb", "16 bits", "array"])
def test_class_numbers_are_not_blended(tmp_path, command, kind, stream):
    images = {"rgb": [np.dstack([one] * 3) for one in MASKS], "16 bits": np.uint16(MASKS)}.get(kind, MASKS)
    np.save(tmp_path / "masks.npy", np.int64(MASKS))
    data = tmp_path / "masks.npy" if kind == "array" else save(tmp_path / "data", "{}.png", images)
    found, text = prepared(command, tmp_path, data, *stream)
    assert np.array_equal(found, SMALL) and "masks of 3 classes (0, 7, 26)" in text
    assert len(np.unique(prepared(command, tmp_path, data, "--masks", "none")[0])) > 9


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([in_palette(one, CLASSES[:: (-1) ** i]) for i, one in enumerate(MASKS)], PALETTE[SMALL[..., 0]]),
        ([PALETTE[one] for one in MASKS], PALETTE[SMALL[..., 0]]),
        ([np.uint16(one) * 100 for one in MASKS], np.uint16(SMALL) * 100),
    ],
    ids=["reordered palettes", "colours", "large numbers"],
)
def test_what_may_be_a_picture_gets_a_warning_that_names_the_flag(tmp_path, command, images, expected):
    data = save(tmp_path / "data", "{}.png", images)
    assert "pass --masks all" in prepared(command, tmp_path, data)[1]
    found, text = prepared(command, tmp_path, data, "--masks", "all")
    assert np.array_equal(found, expected) and "warning" not in text


def test_files_that_share_a_palette_are_masks(tmp_path, command):
    found, text = prepared(command, tmp_path, save(tmp_path / "data", "{}.png", map(in_palette, MASKS)))
    assert np.array_equal(found, SMALL) and "warning" not in text


@pytest.mark.parametrize("form", [lambda i: PALETTE[MASKS[i]], lambda i: in_palette(MASKS[i], CLASSES[:: (-1) ** i])])
def test_flat_colours_that_are_a_side_of_pairs_are_masks(form, tmp_path):
    data = save(save(tmp_path, "A/{}.png", map(form, range(8))), "B/{}.png", PHOTOS)
    masks = job_for(**PIX, data=data, image_size=32).datasets[0]
    np.testing.assert_array_equal(masks.coding.to_native(masks.pixels), PALETTE[SMALL[..., 0]])


def test_masks_with_fine_detail_are_found_or_pointed_out(tmp_path, command):
    stripes = np.tile(np.uint8([0, 0, 7, 7, 26, 26]), (96, 16))
    found, text = prepared(command, tmp_path, save(tmp_path / "one", "{}.png", [*MASKS[1:], stripes]))
    assert set(np.unique(found)) == {0, 7, 26} and "masks of 3 classes" in text
    (tmp_path / "again").mkdir()
    assert "--masks all" in prepared(command, tmp_path / "again", save(tmp_path / "all", "{}.png", [stripes] * 4))[1]


def test_flat_images_whose_greys_do_not_recur_are_no_masks(tmp_path, command):
    blocks = (np.arange(48, dtype=np.uint8) * 5 + 1).reshape(3, 4, 4).repeat(8, 1).repeat(8, 2)
    assert "masks of 48" not in prepared(command, tmp_path, save(tmp_path / "data", "{}.png", blocks))[1]


def test_what_is_no_mask_is_refused_or_left_alone(tmp_path, command, refusal):
    assert "more than 256 values" in refusal(save(tmp_path / "photos", "{}.png", PHOTOS), "--masks", "all")
    assert "JPEG" in refusal(save(tmp_path / "lossy", "{}.jpg", MASKS), "--masks", "all")
    found, text = prepared(
        command, tmp_path, save(tmp_path / "lines", "{}.png", [np.uint8(m > 0) * 255 for m in MASKS])
    )
    assert len(np.unique(found)) > 9 and "masks" not in text


@pytest.mark.parametrize(
    "settings",
    [dict(jitter=1.2), dict(crop="random", image_size="32x16"), dict(crop="pad", image_size="48x32", stream=True)],
)
def test_the_generator_gets_each_class_in_a_channel_beside_its_target(tmp_path, settings):
    seen = []

    class Spy(registry.find("pix2pix")):
        def losses(self, batch):
            seen.append([np.array(domain) for domain in batch.domains])
            return super().losses(batch)

    classes = [np.where(one == 26, 40 + i % 2, one).astype(np.uint8) for i, one in enumerate(MASKS)]
    greys = np.zeros(256, np.uint8)
    greys[[0, 7, 40, 41]] = 255, 170, 85, 0
    data = save(save(tmp_path, "A/{}.png", classes), "B/{}.png", [greys[one] for one in classes])
    take_steps(job_for(Spy, **PIX | dict(data=data, image_size=32, flip=True, batch_size=8) | settings), 1)
    inputs, targets = seen[-1]
    assert inputs.shape[-1] == 4 and np.unique(inputs).tolist() == [-1, 1] and (inputs.sum(axis=-1) == -2).all()
    assert np.mean(np.abs((1 - inputs.argmax(axis=-1) * 2 / 3) - targets[..., 0]) < 0.3) > 0.93


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save(save(tmp_path_factory.mktemp("data"), "A/{}.png", map(in_palette, MASKS)), "B/{}.png", PHOTOS)


@pytest.mark.slow
@pytest.mark.usefixtures("reloaded_here")
def test_a_run_from_masks_reads_them_in_every_form(data, tmp_path, command, capfd):
    settings = PIX | dict(data=data, image_size=32, out=tmp_path / "run")
    gan_dist.fit(**settings, steps=1)
    run = gan_dist.load(gan_dist.fit(**settings, steps=2))
    forms = [in_palette(MASKS[0]), in_palette(MASKS[0], CLASSES[::-1]), MASKS[0], PALETTE[MASKS[0]], MASKS[0] + 1]
    given = save(tmp_path / "given", "{}.png", forms)
    status, text = command("translate", tmp_path / "run", given, "--resize", "--out", tmp_path / "out")
    assert status == 1 and "4.png: it holds the value 1, which is not in the run's masks" in text
    expected = run.translate(SMALL[0])
    assert all(np.array_equal(Image.open(tmp_path / f"out/{i}.png"), expected) for i in range(4))
    preview = np.array(Image.open(tmp_path / "run/samples/step-00000002.png"))
    np.testing.assert_array_equal(preview[2:66:2, 2:66:2], PALETTE[SMALL[0, ..., 0]])

    assert command("export", tmp_path / "run", "--out", tmp_path / "g.keras")[0] == 0
    classes = json.loads((tmp_path / "g.keras.json").read_text())["inputs"][0]["stands_for"]["classes"]
    table = {int(name.partition("#")[0]): values for name, values in classes.items()}
    one_hot = np.float32([[table[number] for number in row] for row in SMALL[0, ..., 0]])
    exported = keras.saving.load_model(tmp_path / "g.keras")(one_hot[None])[0].numpy()
    np.testing.assert_allclose((exported + 1) * 127.5, expected, atol=0.6)

    fewer = save(save(tmp_path / "fewer", "A/{}.png", [np.maximum(m, 7) for m in MASKS]), "B/{}.png", PHOTOS)
    capfd.readouterr()
    tuned = job_for(init_from=tmp_path / "run", data=fewer, model="pix2pix")
    assert tuned.datasets[0].coding.numbers == (0, 7, 26) and "; 0 tensors fresh" in capfd.readouterr().out


@pytest.mark.slow
def test_a_run_to_masks_writes_their_classes_and_their_palette(data, tmp_path, command):
    run = gan_dist.fit(
        **PIX, data=data, masks="a", direction="b2a", image_size=32, steps=2, lr=0.1, out=tmp_path / "run"
    )
    assert command("translate", run, data / "B", "--no-resize", "--out", tmp_path / "out")[0] == 0
    result = Image.open(tmp_path / "out/0.png")
    assert result.mode == "P" and result.getpalette() == PALETTE.ravel().tolist()
    assert len(np.unique(result)) > 1 and set(np.unique(result)) <= set(CLASSES)
    np.testing.assert_array_equal(gan_dist.load(run).translate(PHOTOS[0])[..., 0], result)
    assert 0 < gan_dist.load(run).evaluate()["l1"] < 1


@pytest.mark.slow
def test_a_generator_of_masks_draws_only_their_classes(tmp_path, command):
    run = gan_dist.fit(**TINY, data=save(tmp_path / "data", "{}.png", MASKS), steps=1, eager=True, out=tmp_path / "run")
    assert command("generate", run, "--count", 2, "--grid", "--out", tmp_path / "out")[0] == 0
    drawn = gan_dist.load(run).generate(2)
    assert set(np.unique(drawn)) <= set(CLASSES)
    np.testing.assert_array_equal(Image.open(tmp_path / "out/seed-000001.png"), drawn[1, ..., 0])
