"""Rectangles, ways to crop, and transparency."""

import numpy as np
import pytest
from helpers import MODELS, TINY, job_for, noise, take_steps, write_resnet
from PIL import Image

import gan_dist
from gan_dist.data.loading.feed import Feed
from gan_dist.protocol import registry


def write(folder, images):
    folder.mkdir(exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{index}.png")
    return folder


@pytest.fixture
def prepared(tmp_path, command):
    def prepare(images, *words):
        assert command("prepare", write(tmp_path / "data", images), *words, "--out", tmp_path / "a.npz")[0] == 0
        return np.load(tmp_path / "a.npz")["images"]

    return prepare


def test_a_rectangle_is_width_by_height_and_a_pad_keeps_the_whole_picture(prepared):
    portraits = noise(0, 2, 32, 16, 3)
    np.testing.assert_array_equal(prepared(portraits, "--image-size", "16x32"), portraits)
    np.testing.assert_array_equal(prepared(portraits, "--image-size", "16x8"), portraits[:, 12:20])
    padded = np.pad(portraits, [(0, 0), (0, 0), (8, 8), (0, 0)], constant_values=255)
    np.testing.assert_array_equal(prepared(portraits, "--image-size", 32, "--crop", "pad"), padded)
    alpha = prepared(portraits, "--image-size", 32, "--crop", "pad", "--channels", 4)[..., 3]
    assert alpha[:, :, 8:24].min() == 255 and not alpha[:, :, :8].any()


@pytest.mark.parametrize("size", [16, 12])
def test_alpha_is_kept_and_the_colour_under_it_does_not_matter(prepared, size):
    sprites = noise(0, 2, 16, 16, 4) | 1
    sprites[:, :5, :, 3] = 0
    repainted = sprites.copy()
    repainted[:, :5, :, :3] = 7
    one, other = (prepared(images, "--channels", 4, "--image-size", size) for images in (sprites, repainted))
    np.testing.assert_array_equal(one, other)
    assert size < 16 or (np.array_equal(one[:, 5:], sprites[:, 5:]) and not one[:, :5, :, 3].any())


def test_random_crops_cover_the_picture_and_do_not_depend_on_the_ranks(tmp_path):
    strip = np.tile(np.arange(20, dtype=np.uint8), (16, 1))
    job = job_for(**TINY | dict(batch_size=64), data=write(tmp_path, [strip, strip.T + 100]), crop="random")
    whole = job.feed.read(3)[0].images[0]
    assert sorted(set(whole[:, 0, 0, 0])) == [0, 1, 2, 3, 4, 100, 101, 102, 103, 104]
    assert (whole[:, -1, -1] == whole[:, 0, 0] + 15).all()
    parts = [Feed(job.feed.spec, job.datasets, 0, 64, rows).read(3)[0].images[0] for rows in (range(10), range(10, 64))]
    np.testing.assert_array_equal(np.concatenate(parts), whole)
    assert not np.array_equal(job.feed.read(4)[0].images[0] % 100, whole % 100)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*registry.built_in(), "celeba"} - {"upscaler"}))
def test_every_model_takes_a_rectangle_with_alpha(name, tmp_path):
    """The upscaler learns from square patches, and gets its shapes and its alpha in `translate`."""
    more = {
        "projected": TINY | dict(width=1, d_width=4, backbone=write_resnet(tmp_path / "net.safetensors")),
        "celeba": TINY | dict(model="dcgan", design="celeba"),
    }
    sprites = write(tmp_path / "data", noise(0, 2, 48, 32, 4))
    data = dict(data_a=sprites, data_b=sprites) if name in ("cyclegan", "pix2pix", "cut") else dict(data=sprites)
    settings = dict(model=name) | MODELS.get(name, {}) | more.get(name, {}) | data | dict(batch_size=2, group_size=2)
    job = job_for(**settings | dict(image_size="32x48", channels=4, eager=True))
    model = job.state.model
    job.state.step = job.settings.steps - 1
    assert all(outcome.finite for outcome in take_steps(job, 1)[0].outcomes)
    reals = [np.zeros((1, *domain.shape), np.float32) for domain in model.data_spec.domains]
    assert {tuple(row.shape[1:]) for row in model.preview(reals)} == {(48, 32, 4)}


@pytest.mark.slow
def test_a_run_of_sprites_resumes_and_writes_rgba(tmp_path, command):
    settings = TINY | dict(image_size="16x24", channels=4, steps=2, eager=True, out=tmp_path / "run")
    data = write(tmp_path / "data", noise(0, 2, 24, 16, 4))
    gan_dist.fit(**settings, data=data, stop_at=1, eval_every=1, eval_count=4)
    run = gan_dist.fit(**settings)
    assert command("generate", run, "--count", 2, "--grid", "--interpolate", "--out", tmp_path / "drawn")[0] == 0
    with Image.open(tmp_path / "drawn/seed-000000.png") as image:
        assert (image.mode, image.size, gan_dist.load(run).step) == ("RGBA", (16, 24), 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model biggan --image-size 100x60", "nearest are 96x64"),
        ("--model pix2pix --image-size 30x50", "nearest are 32x48"),
        ("--model examples/my_gan.py --image-size 32x16", "nearest are 23"),
        ("--image-size 32x", "96x64"),
        ("--image-size 0x32", "from 1 to 8192"),
    ],
)
def test_a_size_that_cannot_be_had_gets_the_nearest(tmp_path, refused, words, message):
    assert message in refused("train", *words.split(), "--out", tmp_path / "run")
