"""Near copies of training images are found, and other real images are not taken for them."""

import io
import json
import re
import shutil

import numpy as np
import pytest
import skimage.data
from helpers import TINY
from PIL import Image

import gan_dist
from gan_dist.data.sources.arrays.named import SAMPLE
from gan_dist.inference.compiled import CompiledModel
from gan_dist.inference.reporting import view
from gan_dist.metrics import copying

CLOTHES = np.load(SAMPLE)["images"]


def photos():
    sources = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]
    corners = [(one, 48 * y, 48 * x) for one in sources for y, x in np.ndindex(len(one) // 48, one.shape[1] // 48)]
    tiles = np.array([one[y : y + 48, x : x + 48] for one, y, x in corners])
    return np.random.default_rng(0).permutation(tiles[tiles.std(axis=(1, 2)).min(axis=1) > 12])


def alike():
    """The same face, each time with a faint detail of its own."""
    face = np.asarray(Image.fromarray(skimage.data.astronaut()[60:200, 150:290, 1]).resize((28, 28)))
    return (0.8 * face + 0.2 * CLOTHES[:1000]).astype(np.uint8)


def altered(images):
    random = np.random.default_rng(1)
    for image in images:
        moved = np.roll(image[:, :: random.choice([-1, 1])], random.integers(-3, 4, 2), (0, 1))
        recoloured = (moved * random.uniform(0.9, 1.1, image.shape[2:]) + random.uniform(-8, 8)).clip(0, 255)
        Image.fromarray(recoloured.astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=70)
        yield np.asarray(Image.open(file))


@pytest.fixture
def evaluated(command):
    def evaluate(*words):
        status, text = command("evaluate", *words, "--features", "builtin", "--json")
        assert status == 0, text
        return json.loads(re.search(r'\{"fd".*', text)[0])

    return evaluate


@pytest.fixture
def share(tmp_path, evaluated):
    def measure(images, training):
        np.save(tmp_path / "images.npy", np.array(images))
        np.save(tmp_path / "training.npy", training)
        return evaluated(tmp_path / "images.npy", "--data", tmp_path / "training.npy", "--real-count", 20)["copying"]

    return measure


@pytest.mark.parametrize("images", [CLOTHES, photos()], ids=["clothes", "photos"])
def test_altered_copies_are_found_in_the_whole_set_and_others_are_not(images, share, monkeypatch):
    monkeypatch.setattr(copying, "_SLAB", len(images) // 3)
    others, training = np.split(images, [min(300, len(images) // 3)])
    assert share(others, training) < 0.03
    assert 0.45 < share([*others, *altered(training[-len(others) :])], training) < 0.55


def test_images_that_are_all_alike_are_no_copies_of_each_other(share):
    others, training = np.split(alike(), [200])
    assert share(others, training) < 0.03 and share(training[:100, :, ::-1], training) == 1


def test_duplicates_in_the_training_set_hide_no_copies(share, monkeypatch):
    monkeypatch.setattr(copying, "_SLAB", 50)
    training = np.concatenate([photos()[:20].repeat(10, 0)] * 10 + [photos()[:20, :, ::-1]])
    assert share(list(altered(photos()[:20])), training) > 0.9


def test_blank_images_and_a_set_of_one_kind_give_numbers(share):
    assert share(0 * CLOTHES[:9], CLOTHES[:50]) == 0
    assert share(CLOTHES[[0, 0, 1, 1]], CLOTHES[[0, 0]]) == 0.5


def test_a_run_is_searched_against_its_training_images_whatever_it_is_scored_against(tmp_path, evaluated, monkeypatch):
    np.save(data := tmp_path / "data.npy", CLOTHES[:20])
    np.save(held_out := tmp_path / "other.npy", CLOTHES[20:50])
    run = gan_dist.fit(**TINY | dict(image_size=28), data=data, steps=0, out=tmp_path / "run")
    assert evaluated(run, "--count", 40)["copying"] == 0
    assert "copying" not in evaluated(run, "--count", 40, "--no-copying")

    def memorised(self, seeds, labels):
        return np.array([CLOTHES[seed % 40, :, ::-1, None] for seed in seeds], np.float32) / 127.5 - 1

    monkeypatch.setattr(CompiledModel, "generate_with_noise", memorised)
    found = evaluated(run, "--count", 40, "--data", held_out)
    assert (found["copying"], found["copying_protocol"]["training"]["count"]) == (0.5, 20)
    shown = view(str(run), with_nearest=True)
    above, below = (
        np.array([row[2:, 2 + 58 * at :][:56, :56] for at in range(8)])
        for row in (shown.neighbours, shown.neighbours[58:])
    )
    assert "52.0%" in shown.caption and np.array_equal(above[:, :, ::-1], below)
    shutil.move(data, moved := tmp_path / "moved.npy")
    assert evaluated(run, "--count", 40, "--data", moved)["copying"] == 0.5
