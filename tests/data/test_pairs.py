"""Pairs, and the models that learn from them."""

import json

import keras
import numpy as np
import pytest
import skimage.metrics
from boxes import error_ratio, write_boxes
from helpers import ROOT, flags, job_for, metrics, noise, take_steps
from PIL import Image

import gan_dist
from gan_dist.inference.tiles import Translator
from gan_dist.inference.trained import open_trained
from gan_dist.metrics import fidelity
from gan_dist.protocol import registry

PIX = dict(model="pix2pix", width=2, precision="float32", eager=True)
A, B = noise(0, 4, 16, 32, 3), noise(1, 4, 16, 32, 3)


def write(folder, pattern, images):
    for index, image in enumerate(images):
        path = folder / pattern.format(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


def sides(**settings):
    return [dataset.pixels for dataset in job_for(**PIX, d_depth=1, **settings).datasets]


@pytest.mark.parametrize("place", ["{side}/{{}}", "train{side}/{{}}", "set/{side}/train/{{}}", "train/{side}/x/{{}}"])
def test_folders_are_matched_by_name(tmp_path, place):
    write(tmp_path, place.format(side="A") + ".png", A)
    write(tmp_path, place.format(side="B") + ".bmp", B)
    if "train" in place:
        for side in "AB":
            write(tmp_path, place.format(side=side).replace("train", "val") + ".png", A[:1])
    np.testing.assert_array_equal(sides(data=tmp_path), [A, B])


def test_a_picture_is_split_down_the_middle_and_the_direction_chooses(tmp_path):
    write(tmp_path, "{}.png", np.concatenate([A, B], axis=2))
    np.testing.assert_array_equal(sides(data=tmp_path), [A, B])
    np.testing.assert_array_equal(sides(data=tmp_path, direction="b2a"), [B, A])


def test_a_file_without_a_sound_partner_is_named_and_shifts_nothing(tmp_path, command, refused):
    own = dict(data_a=write(tmp_path / "a", "{}.png", A[..., 0]), data_b=write(tmp_path / "b", "{}.png", B))
    (tmp_path / "b/0.png").unlink()
    (tmp_path / "a/2.png").write_bytes(b"")
    words = ["train", *flags(**PIX, **own, d_depth=1, dry_run=True, out=tmp_path / "run")]
    assert "2.png: the file is empty" in refused(*words)
    assert "no partner in B:\n  0.png" in command(*words, "--skip-bad")[1]
    grey, colour = sides(**own, skip_bad=True)
    assert np.array_equal(grey, A[[1, 3], ..., :1]) and np.array_equal(colour, B[[1, 3]])
    assert "Name them alike" in refused(*words, "--data-b", write(tmp_path / "c", "other{}9.png", B))
    assert "share a partner" in refused(*words, "--data-b", write(tmp_path / "b", "{}.bmp", B))


def test_both_sides_get_the_same_crop_and_flip(tmp_path):
    class Spy(registry.find("pix2pix")):
        def losses(self, batch):
            self.seen = np.array(batch.domains)
            return super().losses(batch)

    write(tmp_path, "{}.png", np.concatenate([A, A], axis=2))
    settings = PIX | dict(data=tmp_path, image_size=16, d_depth=1, crop="random", flip=True, batch_size=16, l1_weight=1)
    job = job_for(Spy, **settings)
    take_steps(job, 1)
    inputs, targets = job.state.model.seen
    assert np.array_equal(inputs, targets) and len(np.unique(inputs, axis=0)) > 8


def test_the_measures_are_those_of_scikit_image():
    x, y = noise(0, 1, 24, 20, 3), noise(0, 1, 24, 20, 3) // 2 + noise(1, 1, 24, 20, 3) // 4
    wang = dict(gaussian_weights=True, use_sample_covariance=False, channel_axis=-1)
    expected = [
        np.abs(x / 255 - y / 255).mean(),
        skimage.metrics.peak_signal_noise_ratio(x, y),
        skimage.metrics.structural_similarity(x[0], y[0], **wang),
    ]
    np.testing.assert_allclose(fidelity.measure(x, y)[0], expected, rtol=1e-4)


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    root = tmp_path_factory.mktemp("boxes")
    short = dict(width=12, steps=400, lr=3e-3, eval_every=400, sample_every=0, precision="float32", masks="none")
    data = write_boxes(root / "data", 100)
    return gan_dist.fit("pix2pix", data=data, test_data=data, **short, out=root / "run"), data


@pytest.mark.slow
def test_pix2pix_learns_a_mapping_and_is_scored_on_the_held_out_pairs(boxes, command, refused):
    run, data = boxes
    assert gan_dist.load(run).settings.image_size == "64x32" and error_ratio(gan_dist.load(run), data) < 0.4
    text = command("evaluate", run, "--json")[1]
    score = json.loads(next(line for line in text.splitlines() if line.startswith("{")))
    assert score["protocol"]["real"]["count"] == 16 and score["psnr"] > 15 and score["ssim"] > 0.5
    assert score["l1"] == pytest.approx(metrics(run)[-1]["eval/pairs/l1"], rel=1e-3)
    assert f"On 16 held-out pairs: L1 {score['l1']:.4f}" in (run / "report.html").read_text()
    assert Image.open(run / "samples/step-00000400.png").size == (8 * 66 + 2, 3 * 34 + 2)
    assert "has learnt only a2b" in refused("translate", run, data, "--direction", "b2a", "--out", run / "x")


@pytest.mark.slow
@pytest.mark.usefixtures("reloaded_here")
def test_pix2pix_exports(boxes, tmp_path, command):
    assert command("export", boxes[0], "--out", tmp_path / "g.keras")[0] == 0
    image = np.array(Image.open(boxes[1] / "test/0.png"))[:, :64]
    exported = (keras.saving.load_model(tmp_path / "g.keras")(image[None] / 127.5 - 1)[0].numpy() + 1) * 127.5
    np.testing.assert_allclose(exported, gan_dist.load(boxes[0]).translate(image), atol=0.6)


@pytest.mark.slow
def test_the_super_resolution_example_doubles_pictures_whole_or_in_tiles(tmp_path, command):
    photos = write(tmp_path / "photos", "{}.png", noise(0, 4, 40, 40, 3))
    example = ROOT / "examples/super_resolution.py"
    run = gan_dist.fit(example, data_a=photos, data_b=photos, image_size=32, steps=2, out=tmp_path / "run")
    small = write(tmp_path / "small", "{}.png", noise(1, 1, 11, 50, 3))
    assert command("translate", run, small, "--out", tmp_path / "large")[0] == 0
    large = np.array(Image.open(tmp_path / "large/0.png"))
    assert large.shape == (22, 100, 3)
    tiled = Translator(open_trained(run).model, "a2b", tile=8, patch=8)(noise(1, 1, 11, 50, 3)[0])
    assert np.abs(tiled.astype(int) - large).max() <= 1
