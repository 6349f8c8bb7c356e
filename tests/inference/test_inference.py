"""generate, translate, reconstruct and export."""

import json
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import HIDE_EXTRAS, MODELS, ROOT, model_of, noise, write_images
from PIL import Image

import gan_dist
from gan_dist.data.images.coding import from_pixels, to_pixels
from gan_dist.inference.folders import output_names
from gan_dist.inference.tiles import Translator
from gan_dist.nn.portable import to_stock

pytestmark = pytest.mark.usefixtures("no_report")
FRESH_PROCESS = """
import sys
sys.modules["gan_dist"] = None
import keras, numpy as np, onnxruntime, tensorflow as tf
for base in sys.argv[1:]:
    inputs = dict(np.load(base + ".npz"))
    expected, values = inputs.pop("expected"), list(inputs.values())
    given = values if len(values) > 1 else values[0]
    saved = tf.saved_model.load(base + ".savedmodel")
    for found in (
        keras.saving.load_model(base + ".keras")(given),
        saved.serve(given),
        onnxruntime.InferenceSession(base + ".onnx").run(None, inputs)[0],
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run of each model, with every weight away from its start, made when first asked for."""
    from gan_dist.run_storage import checkpoint
    from gan_dist.run_storage.folder import open_checkpoint

    root = tmp_path_factory.mktemp("runs")

    def run(name):
        if not (root / name).exists():
            found = open_checkpoint(gan_dist.fit(**MODELS[name], steps=0, out=root / name))
            random = np.random.default_rng(0)
            moved = {k: v + random.uniform(0, 0.05, v.shape).astype(v.dtype) for k, v in found.tensors.items()}
            record = checkpoint.Record(**vars(found.record) | {"progress": 0.4})  # StyleALAE is in mid-fade
            checkpoint.save(found.path, record, moved)
        return root / name

    return run


def pixels(path):
    return np.asarray(Image.open(path))


def test_an_image_depends_on_its_seed_alone(trained, tmp_path, command):
    command(
        "generate",
        trained("dcgan"),
        "--count",
        5,
        "--seed",
        5,
        "--out",
        tmp_path / "five",
        "--grid",
        "--interpolate",
        "--frames",
        3,
    )
    command("generate", trained("dcgan"), "--count", 1, "--seed", 7, "--out", tmp_path / "one")
    assert (tmp_path / "five/seed-000007.png").read_bytes() == (tmp_path / "one/seed-000007.png").read_bytes()
    assert len({path.read_bytes() for path in tmp_path.glob("five/seed-*")}) == 5
    assert (tmp_path / "five/grid.png").exists() and Image.open(tmp_path / "five/interpolation.gif").n_frames == 15


@pytest.mark.slow
def test_classes_and_truncation(trained, tmp_path, command, refused):
    run = gan_dist.load(trained("biggan"))
    command("generate", trained("biggan"), "--class", "bag", "--count", 1, "--out", tmp_path)
    np.testing.assert_array_equal(pixels(tmp_path / "seed-000000.png"), run.generate(label=8)[0, ..., 0])
    assert not np.array_equal(run.generate(label=8), run.generate(label=1))
    assert "Did you mean sandal?" in refused("generate", trained("biggan"), "--class", "sandle", "--out", tmp_path)
    for other in (gan_dist.load(trained("dcgan")), gan_dist.load(trained("style-alae"))):
        assert other.generate(4, truncation=0).std(axis=0).max() == 0 < other.generate(4).std(axis=0).max()


def test_what_a_run_cannot_do_is_refused(trained, tmp_path, refused):
    out = ["--out", tmp_path / "out"]
    assert "unconditional" in refused("generate", trained("dcgan"), "--class", 1, *out)
    assert "Use `gan-dist generate`" in refused("translate", trained("dcgan"), tmp_path, *out)
    assert "Use `gan-dist translate`" in refused("generate", trained("cyclegan"), *out)
    assert "--eval-every" in refused("generate", trained("dcgan"), "--checkpoint", "best", *out)
    assert "best, last, 0" in refused("generate", trained("dcgan"), "--checkpoint", 7, *out)
    assert "does not exist" in refused("generate", tmp_path / "nothing", *out)
    assert "--preset tensorlayer" in refused("export", trained("cyclegan"), "--format", "tensorlayer", *out)
    assert "other files" in refused("export", trained("dcgan"), "--format", "savedmodel", "--out", trained("dcgan"))
    assert not (tmp_path / "out").exists()


def test_translate_keeps_sizes_and_the_tree_and_goes_on_after_a_bad_file(trained, tmp_path, command):
    sizes = {"a.jpg": (37, 21), "a.png": (1, 1), "deep/er/b.bmp": (3, 50)}
    for name, size in sizes.items():
        write_images(tmp_path / "in", [name], size)
    (tmp_path / "in/bad.png").write_bytes(b"\x89PNG and no more")
    words = ["translate", trained("cyclegan"), tmp_path / "in", "--out", tmp_path / "in/out"]
    status, text = command(*words)
    assert status == 1 and "bad.png: " in text
    outputs = [tmp_path / "in/out" / name for name in ("a.jpg.png", "a.png.png", "deep/er/b.png")]
    assert [pixels(path).shape for path in outputs] == list(sizes.values())
    (tmp_path / "in/bad.png").unlink()
    outputs[0].unlink()
    status, text = command(*words)
    assert status == 0 and "1 written" in text and "2 already there" in text
    assert "3 written" in command(*words, "--direction", "b2a")[1]  # what is there is stale
    Image.new("L", (2, 2)).save(outputs[2])
    assert "left as it is" in command(*words)[1] and pixels(outputs[2]).shape == (2, 2)
    other = write_images(tmp_path / "other", ["x.png", "a.png.bmp"])  # the second would land on a.png's result
    assert command("translate", trained("cyclegan"), other, "--out", tmp_path / "in/out")[0] == 1
    assert pixels(outputs[1]).shape == (1, 1)


def test_translate_reads_a_zip_or_a_file_and_stays_in_its_folder(trained, tmp_path, command, refused):
    picture = write_images(tmp_path / "in", ["a.png"]) / "a.png"
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../../up/a.png", picture.read_bytes())
    for given in (tmp_path / "a.zip", picture):
        assert command("translate", trained("cyclegan"), given, "--out", tmp_path / "out")[0] == 0
    np.testing.assert_array_equal(pixels(tmp_path / "out/up/a.png"), pixels(tmp_path / "out/a.png"))
    assert "over the input" in refused("translate", trained("cyclegan"), picture, "--out", tmp_path / "in")


def test_no_two_inputs_share_an_output():
    names = ["a.jpg", "A.png", "a.jpg.webp", "a.jpg", "b.jpg", "b.png/c.jpg"]
    assert output_names(names) == ["a.jpg-2.png", "A.png.png", "a.jpg.png", "a.jpg-3.png", "b.jpg.png", "b.png/c.png"]


def test_tiles_show_no_seam_and_no_shift(trained):
    model = model_of(trained("cyclegan"))
    image = (noise(0, 300, 404, 1) // 4 + np.linspace(0, 190, 404)[:, None]).astype(np.uint8)
    whole = to_pixels(model.translate(tf.constant(from_pixels(image[None])), "a2b"))[0].astype(int)
    tiled, other = Translator(model, "a2b", tile=160, patch=48), Translator(model, "a2b", tile=52, patch=48)
    other._budget = tiled._budget  # the same statistics, and seams elsewhere
    assert np.abs(tiled(image).astype(int) - other(image)).max() <= 1
    alone = to_pixels(model.translate(tf.constant(from_pixels(image[None, :160, :160])), "a2b"))[0]
    assert np.abs(tiled(image) - whole).mean() < np.abs(alone - whole[:160, :160]).mean() / 5


def test_reconstruct_redraws_at_the_runs_size(trained, tmp_path, command):
    folder = write_images(tmp_path / "in", ["a.jpg", "b/c.png"], (30, 50))
    assert command("reconstruct", trained("style-alae"), folder, "--out", tmp_path / "out")[0] == 0
    one, other = pixels(tmp_path / "out/a.png"), pixels(tmp_path / "out/b/c.png")
    assert one.shape == (8, 8) and not np.array_equal(one, other)


@pytest.mark.parametrize("ahead", [0, 2])
def test_a_layer_may_have_the_name_that_keras_would_give_next(ahead):
    name = f"reshape_{keras.backend.get_uid('reshape') + ahead}"
    noisy = [gan_dist.nn.Noise() for _ in range(3)]  # the stock form of each has a Reshape
    network = keras.Sequential([keras.layers.Reshape([2, 2, 1], name=name), *noisy])
    network = keras.Model(z := keras.Input([4]), network(z))
    np.testing.assert_allclose(to_stock(network)(np.ones((1, 4))), network(np.ones((1, 4))))


@pytest.mark.slow
def test_every_format_of_every_model_runs_without_gan_dist(trained, tmp_path, command, request):
    names = [name for name in MODELS if name != "autoencoder"]  # that goes to diffusers
    for name in names:
        for kind in ("keras", "savedmodel", "onnx"):
            backwards = ["--direction", "b2a"] if name == "cyclegan" else []
            status, text = command(
                "export", trained(name), "--format", kind, *backwards, "--out", tmp_path / f"{name}.{kind}"
            )
            assert status == 0, text
        request.getfixturevalue("reloaded_here")  # from the second model on, since FRESH_PROCESS loads them all
        model = model_of(trained(name))
        if "translate" in model.abilities:
            inputs = {"images": from_pixels(noise(0, 5, *((20, 44) if name == "cyclegan" else (32, 96)), 1))}
            expected = model.translate(inputs["images"], "b2a")
        else:
            inputs = {"z": model.seeded_latents(range(10, 15)).numpy(), "labels": np.arange(5, dtype=np.int32)}
            expected = model.generate(*map(tf.constant, inputs.values()))
        card = json.loads((tmp_path / f"{name}.onnx.json").read_text())
        assert card["output"]["range"] == [-1, 1] and card["settings"]["model"] == name and np.std(expected) > 0.01
        np.savez(
            tmp_path / f"{name}.npz",
            expected=expected,
            **{port["name"]: inputs[port["name"]] for port in card["inputs"]},
        )
    result = subprocess.run(
        [sys.executable, "-c", HIDE_EXTRAS + FRESH_PROCESS, *(tmp_path / name for name in names)],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dcgan", "cyclegan", "biggan", "style-alae"])
def test_runs_of_format_1_still_open_draw_the_same_and_train_on(tmp_path, name):
    import shutil

    run = shutil.copytree(ROOT / "tests/fixtures/format-1" / name, tmp_path / name)
    loaded, expected = gan_dist.load(run), pixels(run / "expected.png").astype(int)
    found = loaded.translate(noise(0, 16, 16, 1)) if name == "cyclegan" else loaded.generate(seed=3)[0]
    assert np.abs(found[..., 0] - expected).max() <= 1
    resumed = gan_dist.fit(config=run / "config.toml", data=None, eager=True, stop_at=loaded.step + 1, out=run)
    assert gan_dist.load(resumed).step == loaded.step + 1
