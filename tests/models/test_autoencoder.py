"""The autoencoder's networks, losses, codebook and commands, and CUT's networks and draws."""

import json
import shutil

import numpy as np
import pytest
import seeded
import tensorflow as tf
from helpers import MODELS, flags, in_pass, job_for, metrics, model_of, settings_of, take_steps, write_vgg
from PIL import Image
from scenes import photo, save

import gan_dist
from gan_dist import nn
from gan_dist.inference import reporting
from gan_dist.inference.tiles import Translator
from gan_dist.metrics import fidelity
from gan_dist.protocol import registry
from gan_dist.protocol.building import build_model, completed

pytestmark = pytest.mark.usefixtures("no_report")
TINY = MODELS["autoencoder"] | dict(eager=True)


@pytest.mark.parametrize(
    ("name", "preset", "counts"),
    [
        ("autoencoder", "kl-f8", [34_163_592 + 72, 49_490_179 + 20, 2_765_633]),
        ("cut", "paper", [11_378_179, 560_384, 2_764_737]),
    ],
)
@pytest.mark.slow
def test_the_published_parameter_counts(name, preset, counts):
    model_class = registry.find(name)
    model = build_model(model_class, completed(model_class, settings_of(name, preset=preset, channels=3), 0, True), 0)
    assert [sum(np.prod(x.shape) for x in own.trainable_weights) for own in model.networks.values()] == counts


def test_the_adaptive_weight_is_that_of_the_whole_batch():
    job = job_for(**TINY | dict(d_start=0, latent="vq", revive=False, gan_weight=0.5), micro_batch=2)
    model, images = job.state.model, tf.constant(job.feed.read(0)[0].images[0] / np.float32(127.5) - 1)
    with in_pass(len(images), 2), tf.GradientTape(persistent=True) as tape:
        made = model.reconstruct(images)
        losses = [tf.reduce_mean(abs(made - images)), -tf.reduce_mean(model.networks["discriminator"](made))]
    norms = [
        np.linalg.norm(tape.gradient(loss, model.networks["decoder"].get_layer("conv_out").kernel.value))
        for loss in losses
    ]
    (report,) = take_steps(job, 1)
    assert report.outcomes[-1].losses["adaptive_weight"] == pytest.approx(0.5 * norms[0] / (norms[1] + 1e-4), rel=1e-3)


def test_a_codebook_counts_its_use_and_revives_the_dead_onto_the_batch():
    book = nn.Codebook(4, 2)
    book.learnt.assign([[0, 0], [1, 1], [50, 50], [60, 60]])
    x = tf.constant([[[[0.0, 0.1]]], [[[0.1, 0]]], [[[0, 0.2]]], [[[0.9, 1]]]])

    def step():
        with in_pass(4) as report:
            book(x)
        book.commit(report.mean_statistics()[0][1])

    step()
    assert np.float32(book.statistics()) == pytest.approx([0.5, 0.75**-0.75 * 0.25**-0.25]) and not np.any(book.moved)
    book.shares.assign([0.5, 0.5, 0.007, 0.1])
    step()
    np.testing.assert_allclose(book.codes, [[0, 0], [1, 1], [0, 0.1], [60, 60]], atol=1e-5)
    assert book.shares[2] == 0.25


@pytest.mark.parametrize("layer", [lambda: nn.GroupNorm(2, silu=True), nn.BlurPool])
def test_compiled_layers_have_the_plain_ones_gradients(layer):
    layer, x = layer(), tf.random.stateless_normal([2, 5, 6, 4], [0, 0])

    def results(cpu_forms):
        with in_pass(2, cpu_forms=cpu_forms), tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.reduce_sum((y := layer(x)) ** 2)
        return np.concatenate([np.ravel(z) for z in (y, *tape.gradient(total, [x, *(v.value for v in layer.weights)]))])

    np.testing.assert_allclose(results(True), results(False), rtol=1e-4, atol=1e-5)


def test_positions_are_drawn_without_replacement_for_each_sample():
    with in_pass(64):
        places = nn.choice(5, 8).numpy()
    assert all(len(set(row)) == 5 for row in places) and set(places[:, 0]) == set(range(8))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("autoencoder")
    for place in ("train/cats", "train/dogs", "val/cats", "val/dogs"):
        save(folder / "data" / place, "{}.png", [photo(len(place) + ord(place[-4]) + seed) for seed in range(3)])
    vgg = write_vgg(folder / "vgg.safetensors", seeded.VGG16)
    scored = dict(eval_every=1, features="builtin", lpips=vgg, middle_attention=False, log_every=1)
    return gan_dist.fit(**TINY | scored, data=folder / "data", steps=2, out=folder / "run")


@pytest.mark.slow
def test_reconstructions_of_held_out_images_are_scored(run):
    loaded = gan_dist.load(run)
    found = loaded.evaluate(features="builtin", lpips=loaded.settings.lpips)
    images = np.array(
        [Image.open(path).resize((16, 16), Image.Resampling.LANCZOS) for path in run.parent.glob("data/val/*/*")]
    )
    expected = fidelity.means(fidelity.measure(np.array(list(map(loaded.reconstruct, images))), images))
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)  # SSIM is near 0
    assert found["fd"] > 0
    assert metrics(run)[-1]["eval/pairs/lpips"] == pytest.approx(found["lpips"]) and loaded.settings.best_by == "lpips"


@pytest.mark.slow
def test_a_run_is_scored_at_another_size(run, command):
    status, text = command("evaluate", run, "--image-size", 32, "--features", "builtin", "--lpips", "none", "--json")
    images = np.array(list(map(Image.open, run.parent.glob("data/val/*/*"))))
    expected = fidelity.means(fidelity.measure(np.array(list(map(gan_dist.load(run).reconstruct, images))), images))
    assert status == 0 and json.loads(text.splitlines()[0])["psnr"] == pytest.approx(expected["psnr"], rel=1e-3)


@pytest.mark.slow
def test_reconstruct_takes_any_size(run, tmp_path, command):
    """Without attention, and with statistics of the whole image, tiles change nothing."""
    Image.fromarray(image := seeded.image(75, 61)).save(tmp_path / "odd.png")
    assert command("reconstruct", run, tmp_path / "odd.png", "--out", tmp_path / "out")[0] == 0
    whole, tiled = np.asarray(Image.open(tmp_path / "out/odd.png")), Translator(model_of(run), "a2b", 16, 128)(image)
    assert whole.shape == tiled.shape == image.shape and np.abs(whole - np.float32(tiled)).max() <= 1


@pytest.mark.slow
def test_encode_writes_every_image_once_and_resumes(run, tmp_path, command, refused):
    words = ("encode", run, run.parent / "data", *flags(image_size=32, out=tmp_path))
    assert command(*words)[0] == 0
    (tmp_path / "shard-000001.npz").unlink()
    assert "Wrote 1 shards" in command(*words)[1]
    shards = [np.load(path) for path in sorted(tmp_path.glob("*.npz"))]
    names, labels, latents = (
        np.concatenate([shard[key] for shard in shards]) for key in ("names", "labels", "latents")
    )
    assert (
        len(set(names)) == 6
        and [shards[0]["classes"][label] in name for name, label in zip(names, labels, strict=True)] == [True] * 6
    )
    images = np.array([Image.open(run.parent / "data" / name) for name in names]) / np.float32(127.5) - 1
    np.testing.assert_allclose(latents, model_of(run).latent_maps(images), atol=1e-4)
    assert "other weights, images or flags" in refused(*words, "--image-size", 16)


@pytest.mark.slow
def test_encode_writes_again_the_shards_whose_images_have_changed(run, tmp_path, command):
    data = save(tmp_path / "data", "{}.bmp", [photo(seed) for seed in range(3)])
    (data / "1.bmp").write_bytes(b"BM and no more")
    words = ("encode", run, data, "--skip-bad", "--out", tmp_path / "out")
    assert command(*words)[0] == 0 and np.load(tmp_path / "out/shard-000001.npz")["latents"].shape == (0, 8, 8, 4)
    Image.fromarray(photo(0)).save(data / "1.bmp")
    (data / "2.bmp").rename(data / "3.bmp")
    assert "Wrote 2 shards" in command(*words)[1]
    first, repaired, renamed = map(np.load, sorted((tmp_path / "out").glob("*.npz")))
    assert np.array_equal(first["latents"], repaired["latents"]) and renamed["names"] == ["3.bmp"]


@pytest.mark.slow
def test_a_run_is_not_hidden_by_its_export_and_its_report_scores_reconstructions(run, tmp_path, command):
    copy = shutil.copytree(run, tmp_path / "run")
    assert command("export", copy, "--format", "diffusers", "--out", copy / "vae")[0] == 0
    assert gan_dist.load(copy).step == 2 and gan_dist.load(copy / "vae").step == 0
    assert reporting.view(str(copy)).caption.startswith("Input, output and target. On 6 held-out images")


@pytest.mark.slow
def test_a_score_on_training_images_says_so(tmp_path, command):
    run = gan_dist.fit(
        **TINY, steps=1, data=save(tmp_path / "data", "{}.png", [photo(0), photo(1)]), out=tmp_path / "r"
    )
    assert "that are trained on are scored" in command("evaluate", run, "--features", "builtin", "--lpips", "none")[1]
