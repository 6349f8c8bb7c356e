"""The upscaler's networks, losses, stages and scores."""

import json

import keras
import numpy as np
import pytest
import scipy.ndimage
import seeded
import tensorflow as tf
from helpers import MODELS, ROOT, flags, in_pass, iterations, job_for, metrics, settings_of, write_vgg
from pickling import write_state_dict
from PIL import Image
from scenes import photo, save

import gan_dist
from gan_dist import nn
from gan_dist.metrics import fidelity, lpips
from gan_dist.models.upscaler import Upscaler
from gan_dist.protocol.building import build_model, completed
from gan_dist.run_storage.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_report")
TINY = MODELS["upscaler"] | dict(eager=True, log_every=1)
VGG19 = (2, 2, 0, 2, 2, 0, 3, 3, 3, 3, 0, 3, 3, 3, 3, 0, 4, 4, 4, 4)


@pytest.fixture(scope="module")
def vgg16(tmp_path_factory):
    return str(write_vgg(tmp_path_factory.mktemp("vgg") / "vgg16.safetensors", seeded.VGG16))


def built(**given):
    return build_model(Upscaler, completed(Upscaler, settings_of("upscaler", **given), 0, accelerated=True), 0)


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ({}, 621_424),
        (dict(scale=2), 600_652),
        (dict(design="span"), 426_288),
        (dict(design="rrdb", blocks=6), 4_467_779),
    ],
)
def test_the_published_parameter_counts(given, count):
    networks = built(**given, channels=3, image_size=32).networks.values()
    assert [sum(np.prod(x.shape) for x in network.trainable_weights) for network in networks] == [count, 4_376_897]


def test_the_published_rates():
    model = built(preset="esrgan", blocks=1, width=2, d_width=1, channels=3)
    steps = {0: 2e-4, 125_000: 1e-4, 250_000: 2e-4, 1_000_000: 1e-4, 1_050_000: 5e-5, 1_399_999: 1e-4 / 16}
    found = {step: model.scheduled_values(0, 16 * step)["generator/learning_rate"] for step in steps}
    assert found == pytest.approx(steps)


@pytest.mark.parametrize("relativistic", [False, True])
def test_the_losses_of_the_second_stage(tmp_path, relativistic):
    backbone = str(write_state_dict(tmp_path / "vgg19.pth", seeded.vgg(VGG19)))
    given = dict(backbone=backbone, perceptual_weight=2, sharpen=True, rotate=False, relativistic=relativistic)
    model = job_for(**TINY | given, channels=3).state.model
    targets = np.stack([seeded.image(16, 16, seed=seed) for seed in range(4)]) / np.float32(127.5) - 1
    inputs = tf.constant(targets[:, ::4, ::4])
    with in_pass(4, 4):
        found = model.losses(gan_dist.Batch((inputs, tf.constant(targets)), None, 0))
    made, sharp = model.translate(inputs, "a2b"), nn.sharpen(targets)
    features = nn.VGGFeatures(backbone, (2, 7, 16, 25, 34))
    distances = [np.abs(a - b).mean() for a, b in zip(features(made), features(sharp), strict=True)]
    real, fake = (model.networks["discriminator"](x).numpy() for x in (targets, made))
    real, fake = (real - fake.mean(), fake - real.mean()) if relativistic else (real, fake)
    d = (np.logaddexp(0, -real) + np.logaddexp(0, fake)).mean() / (1 + relativistic)
    g = (np.logaddexp(0, -fake) + relativistic * np.logaddexp(0, real)).mean() / (1 + relativistic)
    g = np.abs(made - sharp).mean() / 2 + 2 * np.dot(distances, [0.1, 0.1, 1, 1, 1]) + 0.1 * g
    assert [np.mean(found[name]) for name in "dg"] == pytest.approx([d, g], rel=1e-5)


def test_pairs_are_turned_together():
    small = tf.constant(np.stack([seeded.image(3, 3)] * 32), tf.float32)
    with in_pass(32):
        inputs, targets = nn.random_rotation([small, nn.Upsample()(small)])
    assert np.array_equal(nn.Upsample()(inputs), targets)
    assert {x.tobytes() for x in inputs.numpy()} == {np.rot90(small[0], turns).tobytes() for turns in range(4)}


@pytest.mark.slow
def test_a_run_that_is_made_longer_goes_on_into_the_second_stage(tmp_path):
    settings = TINY | dict(pixel_steps=2, perceptual_weight=1, backbone=tmp_path / "vgg", out=tmp_path / "run")
    gan_dist.fit(**settings, steps=2)  # it needs no VGG yet
    write_vgg(tmp_path / "vgg")
    run = gan_dist.fit(**settings, steps=3)
    assert [{"loss/perceptual", "loss/d"} <= line.keys() for line in metrics(run)] == [False, False, True]
    assert iterations(job_for(**settings)) == {"pixel_stage": 2, "generator": 1, "discriminator": 1}
    sheet = np.asarray(Image.open(RunFolder(run).sample_path(3)))
    assert sheet.shape[:2] == (8 * 50 + 2, 4 * 50 + 2)
    assert np.abs(sheet[2:50:12, 2:50:12] - np.float32(sheet[8:50:12, 58:100:12])).mean() < 30


@pytest.mark.slow
def test_it_learns_to_beat_bicubic_on_other_images(tmp_path):
    def shapes(seed):
        return np.kron(seeded.image(8, 8, seed=seed), np.ones((6, 6, 1), np.uint8))

    data, test = (save(tmp_path / str(first), "{}.png", map(shapes, range(first, first + 8))) for first in (0, 8))
    settings = dict(scale=2, image_size=24, width=16, blocks=2, batch_size=8, gan_weight=0, perceptual_weight=0)
    run = gan_dist.fit("upscaler", data=data, **settings, steps=300, sample_every=0, out=tmp_path / "run")
    small = (Image.fromarray(nn.BicubicDegradation(2)(shapes(seed)[None])[0]) for seed in range(8, 16))
    plain = [
        fidelity.of_luma(np.asarray(x.resize((48, 48))), shapes(8 + at), 2)["psnr_y"] for at, x in enumerate(small)
    ]
    assert gan_dist.load(run).evaluate(test, lpips="none")["psnr_y"] > np.mean(plain) + 1


@pytest.mark.parametrize("band", [2**20, 11 * 35])
def test_psnr_and_ssim_are_those_of_luma_without_the_borders(band, monkeypatch):
    monkeypatch.setattr(fidelity, "_BAND_PIXELS", band)
    output, target = seeded.image(30, 41), seeded.image(30, 41) // 2 + seeded.image(30, 41, seed=1) // 3
    x, y = ((16 + image @ [65.481, 128.553, 24.966] / 255)[3:-3, 3:-3] for image in (output, target))
    mx, my, xx, yy, xy = (
        scipy.ndimage.gaussian_filter(z, 1.5, radius=5)[5:-5, 5:-5] for z in (x, y, x * x, y * y, x * y)
    )
    ssim = (2 * mx * my + 2.55**2) / (mx**2 + my**2 + 2.55**2) * (2 * (xy - mx * my) + 7.65**2)
    expected = [10 * np.log10(255**2 / np.mean((x - y) ** 2)), np.mean(ssim / (xx + yy - mx**2 - my**2 + 7.65**2))]
    assert list(fidelity.of_luma(output, target, 3).values()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_lpips_is_the_authors_whole_or_in_tiles(vgg16, monkeypatch):
    """See programs/upscaler_reference.py."""
    judge, expected = lpips.Lpips(vgg16), np.load(ROOT / "tests/fixtures/upscalers/reference.npz")["lpips"]
    assert judge(seeded.image(37, 50), seeded.image(37, 50, seed=1)) == pytest.approx(expected, rel=1e-4)
    whole = judge(*(pair := [seeded.image(18, 421, seed=seed) for seed in (0, 1)]))
    monkeypatch.setattr(lpips, "_TILE", 128)
    assert judge(*pair) == pytest.approx(whole, rel=1e-6)


@pytest.mark.slow
def test_held_out_pairs_are_scored_whole_in_training_and_by_evaluate(vgg16, tmp_path, command, refused):
    targets = [photo(0, 40, 24), photo(1, 20, 36)]
    inputs = [nn.BicubicDegradation(4)(image[None])[0] for image in targets]
    small, large = save(tmp_path / "test/LR", "{}.png", inputs), save(tmp_path / "test/HR", "{}.png", targets)
    settings = TINY | dict(channels=3, steps=3, pixel_steps=2, eval_every=1, patience=1, lr=0.0, lr_gan=0.0)
    run = gan_dist.fit(**settings, test_data=tmp_path / "test", lpips=vgg16, out=tmp_path / "run")
    assert len(metrics(run)) == 3 and gan_dist.load(run).settings.best_by == "lpips"  # no patience in the first stage
    pairs = list(zip(map(gan_dist.load(run).translate, inputs), targets, strict=True))
    expected = {"psnr_y": np.mean([fidelity.of_luma(*pair, 4)["psnr_y"] for pair in pairs])}
    expected["lpips"] = np.mean([lpips.Lpips(vgg16)(*pair) for pair in pairs])
    assert {name: metrics(run)[-1][f"eval/pairs/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)
    for given in (dict(data_a=small, data_b=large), dict(data=large), {}):
        text = command("evaluate", run, *flags(**given, lpips=vgg16, json=True))[1]
        found = json.loads(text[text.index("{") :].partition("\n")[0])
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5) and "ssim_y" in found
    assert "must be 4 times as large" in refused(
        "evaluate", run, "--data-a", large, "--data-b", large, "--lpips", "none"
    )
    assert "--lpips none" in refused("evaluate", run, "--lpips", tmp_path / "absent.pth")
    assert command("report", run)[0] == 0 and "2 whole pairs" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict(design="rrdb", scale=3, image_size=24), "take compact or span"),
        (dict(scale=3), "no multiple of --scale 3"),
        (dict(channels=4), "keeps alpha"),
        (dict(perceptual_blocks="1,1"), "five weights"),
        (dict(best_by="fd"), "no score fd"),
    ],
)
def test_what_cannot_work_is_refused(given, message, tmp_path, refused):
    assert message in refused("train", *flags(**TINY | given, out=tmp_path))


def test_a_published_recipe_fits_the_length_the_source_and_the_data(tmp_path):
    source = write_state_dict(tmp_path / "x2.pth", seeded.compact(2))
    small, large = (save(tmp_path / str(side), "{}.png", [photo(0, side, side)]) for side in (8, 16))
    given = dict(preset="real-esrgan", image_size=16, d_width=1, perceptual_weight=0, steps=70, eager=True)
    s = job_for(**given, init_from=source, data_a=small, data_b=large).settings
    assert (s.design, s.scale, s.degrade, s.pixel_steps) == ("compact", 2, "none", 7)
    s = job_for(**given, model="upscaler", data=large, blocks=1, width=2, channels=1).settings
    assert (s.design, s.degrade, s.pixel_steps, s.channels, s.input_channels) == ("rrdb", "real", 50, 1, 1)


def test_the_cpus_prelu_has_the_plain_ones_derivatives():
    layer, x = nn.PReLU(), tf.random.stateless_normal([2, 3, 3, 4], [0, 0])
    layer.build(x.shape)
    layer.slope.assign([0.25, -0.5, 0, 2])

    def derivatives(cpu_forms):
        with in_pass(2, cpu_forms=cpu_forms), tf.GradientTape() as tape:
            tape.watch(x)
            logits, squared = nn.gradient_squared(lambda x: layer(x) ** 2, x)
            total = tf.reduce_sum(logits) + tf.reduce_sum(squared)
        return np.concatenate([np.ravel(each) for each in (logits, *tape.gradient(total, [x, layer.slope.value]))])

    np.testing.assert_allclose(derivatives(True), derivatives(False), rtol=1e-5, atol=1e-6)


def test_the_pixel_stage_weighs_luma():
    model = job_for(**TINY, channels=3, rotate=False).state.model
    targets = tf.constant(seeded.image(16, 16)[None] / np.float32(127.5) - 1)
    with in_pass(1):
        found = model.pixel_losses(gan_dist.Batch((targets[:, ::4, ::4], targets), None, 0))["l1"]
    errors = (model.translate(targets[:, ::4, ::4], "a2b") - targets).numpy() / 2
    assert float(found[0]) == pytest.approx(
        0.2 * np.abs(errors).mean() + 0.8 * np.abs(errors @ [0.299, 0.587, 0.114]).mean()
    )


def test_muon_orthogonalises_hidden_kernels_and_is_adam_elsewhere():
    gradients = [tf.constant(x) for x in seeded.weights({"hidden": (3, 3, 8, 8), "first": (3, 3, 3, 8)}).values()]
    ours, theirs = ([keras.Variable(np.zeros(x.shape, np.float32)) for x in gradients] for _ in range(2))
    nn.Muon(0.01).apply(gradients, ours)
    keras.optimizers.Adam(0.01, 0.9, 0.99, 1e-9).apply(gradients, theirs)
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-3)
    left, _, right = np.linalg.svd(np.reshape(gradients[0], [72, 8]), full_matrices=False)
    along = left.T @ np.reshape(ours[0], [72, 8]) @ right.T / (-0.01 * 0.24 * 72**0.5)
    np.testing.assert_allclose(along, np.diag(along.diagonal().clip(0.65, 1.2)), atol=1e-3)


def test_bilinear_upsampling_is_the_same_for_known_and_unknown_sizes():
    x, layer = tf.random.stateless_normal([2, 3, 5, 4], [0, 0]), nn.BilinearUpsample()
    free = tf.function(layer, input_signature=[tf.TensorSpec([None, None, None, 4])])
    np.testing.assert_allclose(layer(x), free(x), atol=1e-6)
