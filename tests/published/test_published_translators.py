"""The .pth files of pytorch-CycleGAN-and-pix2pix as runs."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, differing, job_for, noise, take_steps, write_images
from official import OFFICIAL, TRANSLATORS
from pickling import write_state_dict
from PIL import Image
from safetensors.numpy import load_file

import gan_dist
from gan_dist.pickles.files import read_state_dict
from gan_dist.protocol.variables import read
from gan_dist.run_storage.published.opening import open_weights

pytestmark = pytest.mark.usefixtures("no_report")
EXPECTED = np.load(TRANSLATORS / "expected.npz")
G_A, G_B, COLOURISE = (
    TRANSLATORS / f"{name}.pth" for name in ("cycle/latest_net_G_A", "cycle/latest_net_G_B", "colourise/latest_net_G")
)
FILES = [OFFICIAL / "resnet_9blocks.pth", OFFICIAL / "unet_256.pth", G_A, G_B, COLOURISE, TRANSLATORS / "plain.pth"]
QUICK = dict(image_size=32, batch_size=2, max_images=6, precision="float32")


def reference(path):
    return EXPECTED[str(path.relative_to(TRANSLATORS).with_suffix("")).replace("/", ":")]


def error(run, path):
    if path.parent == OFFICIAL:
        expected = np.load(path.with_suffix(".npz"))
        image, output = expected["input"], expected["output"]
    else:
        image, output = EXPECTED["input"][..., : 1 if path == COLOURISE else 3], (reference(path) + 1) * 127.5
    assert output.std() > 10
    return np.abs(run.translate(image, own_statistics=False) - 1.0 * output).max()


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_generator_gives_the_official_output(path):
    assert error(gan_dist.load(path), path) <= 1


def test_batch_norm_uses_the_images_own_statistics_as_the_official_test_does(tmp_path, command):
    path, expected = OFFICIAL / "unet_256.pth", np.load(OFFICIAL / "unet_256.npz")
    Image.fromarray(expected["input"]).save(tmp_path / "a.png")
    for words, key in ((["--no-own-statistics"], "output"), ([], "output_own_statistics")):
        assert command("translate", path, tmp_path / "a.png", "--out", tmp_path / "out", *words)[0] == 0
        assert np.abs(np.array(Image.open(tmp_path / "out/a.png"), int) - expected[key]).max() <= 1


def test_files_from_old_pytorch_and_other_ways_to_save_are_the_same_run(tmp_path):
    for path in FILES[:2]:
        state, expected = read_state_dict(path), open_weights(path).tensors
        old = {f"module.{name}": x for name, x in state.items() if "num_batches" not in name}
        if "resnet" in path.name:  # instance norm kept statistics
            old |= {f"module.model.2.running_{role}": np.ones(4, np.float32) for role in ("mean", "var")}
        found = open_weights(write_state_dict(tmp_path / "old.pth", old, rebuild="_rebuild_tensor")).tensors
        assert all(name.endswith("batches") for name in differing(found, expected))
        halves = {name: x.astype(np.float16) if x.ndim else x for name, x in state.items()}
        found = open_weights(write_state_dict(tmp_path / "half.pt", halves)).tensors
        assert all(np.allclose(found[name], x, rtol=1e-3, atol=1e-6) for name, x in expected.items())


def test_the_opposite_generator_is_found_beside_a_file(tmp_path, capfd):
    image = EXPECTED["input"][..., :3]
    assert np.abs(gan_dist.load(G_A).translate(image, "b2a") - (reference(G_B) + 1) * 127.5).max() <= 1
    (tmp_path / G_A.name).write_bytes(G_A.read_bytes()[:900])
    alone = gan_dist.load(shutil.copy(G_B, tmp_path))
    assert "G_A.pth is left out" in capfd.readouterr().err and list(alone.networks) == ["b2a"]
    with pytest.raises(gan_dist.UsageError, match="holds one generator"):
        alone.translate(image, "a2b")


@pytest.mark.parametrize(
    ("path", "judges"),
    [
        (G_B, {"critic_b": "latest_net_D_A.pth", "critic_a": "latest_net_D_B.pth"}),
        (COLOURISE, {"discriminator": "latest_net_D.pth"}),
    ],
    ids=["cyclegan", "pix2pix"],
)
def test_the_discriminators_beside_a_generator_are_taken(path, judges, capfd):
    job = job_for(**QUICK, init_from=path)
    assert "0 tensors fresh; 0 tensors left unused" in capfd.readouterr().out
    for name, file in judges.items():
        network = job.state.model.networks[name]
        found = network(EXPECTED["input"][None, ..., : network.inputs[0].shape[-1]] / np.float32(127.5) - 1)
        np.testing.assert_allclose(found[0], reference(path.with_name(file)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "model"), [(G_A, "cyclegan"), (COLOURISE, "pix2pix"), (FILES[1], "cyclegan"), (FILES[5], "pix2pix")]
)
def test_either_model_fine_tunes_either_generator(path, model):
    job = job_for(**QUICK, model=model, init_from=path, eager=True)
    before = read(job.state.weights)
    assert all(outcome.finite for outcome in take_steps(job, 1)[0].outcomes)
    moved = differing(before, read(job.state.weights))
    assert {name.split("/")[1] for name in moved} == set(job.state.model.networks)
    assert job.settings.design == open_weights(path).record.settings["design"]


@pytest.mark.slow
@pytest.mark.usefixtures("reloaded_here")
def test_step_0_of_fine_tuning_translates_and_exports_as_the_file(tmp_path, command):
    run = gan_dist.fit(**QUICK, init_from=COLOURISE, steps=0, out=tmp_path / "run")
    assert error(gan_dist.load(run), COLOURISE) <= 1
    assert command("export", run, "--format", "torch", "--out", tmp_path / "g.safetensors")[0] == 0
    assert not differing(load_file(tmp_path / "g.safetensors"), read_state_dict(COLOURISE))
    assert command("export", COLOURISE, "--out", tmp_path / "g.keras")[0] == 0


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_an_export_has_the_originals_tensors(path, tmp_path, command):
    assert command("export", path, "--format", "torch", "--out", tmp_path / "g.safetensors")[0] == 0
    found, expected = load_file(tmp_path / "g.safetensors"), read_state_dict(path)
    assert not differing(found, expected) and all(found[key].shape == x.shape for key, x in expected.items())


def test_our_own_designs_are_exported_where_the_official_code_has_them(tmp_path, command, refused):
    runs, out = ROOT / "tests/fixtures/release-2", tmp_path / "g.safetensors"
    assert "--design official-resnet" in refused("export", runs / "cyclegan/run", "--format", "torch", "--out", out)
    assert command("export", runs / "pix2pix/run", "--format", "torch", "--out", out)[0] == 0
    again, image = gan_dist.load(write_state_dict(tmp_path / "g.pth", load_file(out))), noise(0, 64, 64, 1)
    expected = gan_dist.load(runs / "pix2pix/run").translate(image)
    np.testing.assert_array_equal(again.translate(image, own_statistics=True), expected)


@pytest.mark.slow
def test_a_file_is_scored_in_the_direction_that_is_given(tmp_path, command):
    run, inputs = gan_dist.load(COLOURISE), noise(0, 5, 256, 256, 1)
    for number, image in enumerate(inputs):
        pair = np.concatenate([run.translate(image), image.repeat(3, axis=2)], axis=1)
        Image.fromarray(pair).save(tmp_path / f"{number}.png")
    assert run.evaluate(tmp_path, direction="b2a")["l1"] < 0.002 < 0.05 < run.evaluate(tmp_path)["l1"]
    domains = write_images(tmp_path / "sets", [f"train{side}/{n}.png" for side in "AB" for n in range(5)])
    text = command("evaluate", G_B, "--data", domains, "--json")[1]
    assert "b2a" in str(json.loads(next(line for line in text.splitlines() if line.startswith("{")))["protocol"])


def test_grey_inputs_keep_the_first_layer_of_a_colour_file_and_another_design_may_follow(capfd):
    job = job_for(**QUICK, model="pix2pix", init_from=TRANSLATORS / "plain.pth")
    assert job.settings.input_channels == 3 and "fresh (discriminator)" in capfd.readouterr().out
    assert job_for(**QUICK, design="paper", init_from=TRANSLATORS / "plain.pth").settings.design == "paper"


def test_options_of_the_official_designs_are_refused_elsewhere(refused, tmp_path):
    for model in ("cyclegan", "pix2pix"):
        assert "--design official-" in refused("train", "--model", model, "--norm", "none", "--out", tmp_path)
