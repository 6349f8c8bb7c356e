"""--crop patch: squares of the images as they are, the same from the cache and from a stream."""

from collections import Counter

import numpy as np
import pytest
from helpers import MODELS, TINY, flags, job_for, noise
from PIL import Image
from scenes import PIX, save

import gan_dist
from gan_dist.data.loading.feed import Feed
from gan_dist.data.loading.sampler import Sampler
from gan_dist.data.sources.files import FileSource

UPSCALER = MODELS["upscaler"] | dict(eager=True)


def mapped(number, height, width):
    """Each pixel holds its row, its column and the image's number."""
    return np.dstack([*np.indices((height, width)), np.full((height, width), number)]).astype(np.uint8)


def batches(feed, count):
    return [np.concatenate(side) for side in zip(*(feed.read(step)[0].images for step in range(count)), strict=True)]


def part(job, rows):
    s = job.settings
    return Feed(job.feed.spec, job.datasets, s.seed, s.batch_size, rows, 1, s.patches_per_image)


def test_patches_are_unresized_and_cover_every_image_alike_whoever_reads_them(tmp_path):
    images = [mapped(number, 18 + number, 60 - number) for number in range(5)]
    settings = TINY | dict(data=save(tmp_path, "{}.png", images), crop="patch", eager=True)
    cached, streamed = (job_for(**settings, stream=stream) for stream in (False, True))
    assert cached.settings.patches_per_image == 4
    (patches,) = batches(cached.feed, 320)
    corners = patches[:, 0, 0]
    for patch, (top, left, number) in zip(patches, corners, strict=True):
        assert np.array_equal(patch, images[number][top : top + 16, left : left + 16])
    assert all(abs(count - 512) < 50 for count in Counter(corners[:, 2]).values())
    assert [sorted(set(corners[corners[:, 2] == 0, axis])) for axis in (0, 1)] == [[0, 1, 2], list(range(45))]
    for job in (cached, streamed):
        parts = [batches(part(job, rows), 50)[0].reshape(50, -1, 16, 16, 3) for rows in (range(3), range(3, 8))]
        assert np.array_equal(np.concatenate(parts, axis=1).reshape(-1, 16, 16, 3), patches[:400])
    assert np.array_equal(streamed.feed.read(300)[0].images[0], patches[2400:2408])


def test_a_stream_decodes_an_image_once_for_many_patches(tmp_path, monkeypatch):
    data = save(tmp_path, "{}.png", [noise(seed, 64, 64, 3) for seed in range(3)])
    job, reads, read = job_for(**UPSCALER, data=data, stream=True), [], FileSource.shown
    monkeypatch.setattr(FileSource, "shown", lambda *arguments: reads.append(1) or read(*arguments))
    assert job.settings.patches_per_image == 16
    assert len(batches(job.feed, 640)[1]) == 2560 and len(reads) <= 2560 / 16 + 32


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("scale", [1, 3])
def test_pairs_of_different_sizes_line_up_and_show_their_scale(tmp_path, scale, stream):
    small = [mapped(number, 30 + number, 41) for number in range(3)]
    spare = [(0, scale - 1), (0, scale // 2), (0, 0)]
    save(tmp_path / "LR", "{}.png", small)
    save(tmp_path / "HR", "{}.png", [np.pad(x.repeat(scale, 0).repeat(scale, 1), spare) for x in small])
    job = job_for(**UPSCALER | dict(image_size=24), data=tmp_path, stream=stream)
    assert (job.settings.scale, job.settings.degrade, job.settings.sides) == (scale, "none", ("LR", "HR"))
    shown = [dataset.take(np.arange(3), 3) for dataset in job.datasets]
    for inputs, targets in (batches(job.feed, 20), shown):
        assert np.array_equal(inputs.repeat(scale, 1).repeat(scale, 2), targets)


def test_pix2pix_gets_square_patches_of_both_halves(tmp_path):
    data = save(tmp_path, "{}.png", [np.hstack([x := mapped(number, 20, 50), 255 - x]) for number in range(2)])
    inputs, targets = batches(job_for(**PIX, data=data, halves=True, crop="patch").feed, 4)
    assert inputs.shape[1:3] == (16, 16) and np.array_equal(inputs, 255 - targets) and inputs[:, 0, 0, 1].std() > 5


def test_images_smaller_than_the_patch_are_named(tmp_path, command, refused):
    data = save(tmp_path / "data", "{}.png", [noise(0, 40, 40, 3), noise(1, 40, 23, 3), noise(2, 24, 24, 3)])
    words = ("train", "--model", "upscaler", "--data", data, "--gan-weight", 0, "--perceptual-weight", 0, "--dry-run")
    status, text = command(*words)
    assert status == 0 and "1 left out, as it is smaller than the patch of 24x24" in text and "  1.png" in text
    assert "smaller than the patch of 48x48" in refused(*words, "--image-size", 48)


def test_pairs_that_do_not_fit_are_refused_by_name(tmp_path, refused):
    small = save(tmp_path / "small", "{}.png", [noise(0, 16, 16, 3)] * 2)
    large = save(tmp_path / "large", "{}.png", [noise(0, 32, 32, 3), noise(0, 32, 40, 3)])
    words = ("train", "--model", "upscaler", "--gan-weight", 0, "--perceptual-weight", 0, "--out", tmp_path / "run")
    pairs = (*words, "--data-a", small, "--data-b", large)
    for more in ([], ["--stream"]):
        assert "1.png: it is 16x16 and 40x32" in refused(*pairs, *more)
    assert "needs --degrade real" in refused(*words, "--data", large, "--jpeg-2", "10,40")
    assert "That is not --scale 4" in refused(*pairs, "--scale", 4)
    assert "need no --degrade" in refused(*pairs, "--degrade", "real")
    assert "Swap the sides" in refused(*words, "--data-a", large, "--data-b", small)
    assert "bicubic changes nothing" in refused(*words, "--data", large, "--scale", 1, "--degrade", "bicubic")
    assert "needs --crop patch" in refused("train", "--patches-per-image", 2, "--dry-run")


def test_an_epoch_of_patches_passes_over_all_images(tmp_path):
    data = save(tmp_path, "{}.png", [noise(seed, 32, 64, 3) for seed in range(3)])
    job = job_for(**UPSCALER | dict(pixel_steps=None), data=data, epochs=31)
    assert (job.settings.steps, job.settings.pixel_steps) == (31 * 3 * 8 // 4, 180)


def test_the_default_patch_leaves_room_for_a_models_own_crop(tmp_path):
    data = save(tmp_path, "{}.png", [noise(0, 32, 32, 3)])
    job = job_for(**MODELS["cyclegan"] | dict(image_size=None), data_a=data, data_b=data, crop="patch")
    assert job.settings.image_size == 28 and job.feed.read(0)[0].images[1].shape[1:3] == (31, 31)


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("LRbicx4/{}.png", "GTmod12/{}.png"),
        ("small/{}.png", "large/{}.png"),
        ("q/{}.png", "p/{}.png"),
        ("DIV2K_train_LR_bicubic/X4/{}x4.png", "DIV2K_train_HR/{}.png"),
    ],
)
def test_inputs_beside_their_targets_are_never_taken_for_targets(tmp_path, small, large):
    for pattern, side in ((small, 16), (large, 64)):
        folder, _, name = pattern.rpartition("/")
        save(tmp_path / folder, "000" + name, [noise(seed, side, side, 3) for seed in range(3)])
    if small[0] in "qD":
        with pytest.raises(gan_dist.UsageError, match=r"--sides|--data-a"):
            job_for(**UPSCALER, data=tmp_path)
    else:
        job = job_for(**UPSCALER, data=tmp_path)
        assert (job.settings.degrade, job.settings.scale, len(job.datasets[1])) == ("none", 4, 3)


@pytest.mark.slow
@pytest.mark.parametrize("of_pairs", [False, True])
def test_a_stream_resumes_once_its_bad_image_is_mended(tmp_path, of_pairs, command, refused):
    large = save(tmp_path / "large", "{}.png", [noise(seed, 16, 16, 1)[..., 0] for seed in range(40)])
    data = dict(data=large)
    if of_pairs:
        data = dict(data_a=save(tmp_path / "small", "{}.png", [noise(0, 4, 4)] * 40), data_b=large)
    settings = UPSCALER | data | dict(max_images=40, stream=True, batch_size=1, gan_weight=0, steps=40)
    last = Sampler(40, 0).indices(12, 1)[0]
    good = (path := sorted(large.iterdir())[last]).read_bytes()
    Image.fromarray(noise(0, 16, 24)).save(path) if of_pairs else path.write_bytes(good[:60])
    words = ("train", *flags(**settings, out=tmp_path / "run"))
    assert "The run is saved" in refused(*words)
    path.write_bytes(good)
    status, text = command(*words)
    assert status == 0 and "resuming at" in text, text
