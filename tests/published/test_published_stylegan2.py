"""NVIDIA's pickles as runs: their images and logits, fine-tuning from them, and the way back."""

import json
import shutil

import numpy as np
import pytest
from helpers import MODELS, ROOT, differing, finish, flags, job_for, on_ranks, tensors, write_images
from official import OFFICIAL, drawn, judged, states, tf_generator, tf_variables, write_tf_pickle
from pickling import dumps, write_snapshot
from PIL import Image
from safetensors.numpy import load_file

import gan_dist
from gan_dist.protocol.variables import read
from gan_dist.run_storage.published.opening import open_weights

pytestmark = pytest.mark.usefixtures("no_report")
PLAIN, CIFAR = NAMES = ("stylegan2-32", "stylegan2-cifar")
QUICK = dict(batch_size=4, group_size=2, max_images=40, precision="float32")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("photos"), [f"{n}.png" for n in range(6)], (32, 32))


def largest_error(run, name):
    expected = np.load(OFFICIAL / f"{name}.npz")
    labels = expected["labels"].tolist() if name == CIFAR else [None] * 4
    return max(
        np.abs(run.generate(seed=seed, label=label, truncation=psi)[0] - expected[key][seed].astype(int)).max()
        for key, psi in (("images_psi1", 1), ("images_psi07", 0.7))
        for seed, label in zip(expected["seeds"].tolist(), labels, strict=True)
    )


def tuning(source, name, photos, **settings):
    """The bundled sample has 10 classes, as CIFAR-10 does."""
    return QUICK | dict(init_from=source) | (dict(data=photos) if name == PLAIN else {}) | settings


def logits(job, images, labels=None):
    images = np.float32(images) / 127.5 - 1
    return job.state.model.networks["discriminator"](images if labels is None else [images, np.int32(labels)]).numpy()


@pytest.mark.parametrize("name", NAMES)
def test_a_seed_draws_the_official_picture(name):
    assert largest_error(gan_dist.load(OFFICIAL / f"{name}.pkl"), name) <= 1


@pytest.mark.parametrize("name", NAMES)
def test_every_tensor_is_taken_and_d_gives_the_official_logits(name, photos, capfd):
    job, expected = job_for(**tuning(OFFICIAL / f"{name}.pkl", name, photos)), np.load(OFFICIAL / f"{name}.npz")
    assert "0 tensors fresh; 0 tensors left unused" in capfd.readouterr().out
    for key in ("psi1", "psi07"):
        found = logits(job, expected[f"images_{key}"], expected.get("labels"))
        np.testing.assert_allclose(found.ravel(), expected[f"logits_{key}"].ravel(), atol=1e-4)
    live, original = read(job.state.weights), states(name)["G"]["synthesis.b8.conv1.weight"]
    np.testing.assert_array_equal(live["network/generator/synthesis/conv8/kernel"], original.transpose(2, 3, 1, 0))


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("name", NAMES)
def test_a_tensorflow_pickle_is_the_same_run(name, protocol, tmp_path):
    found, expected = (
        open_weights(path, for_training=True)
        for path in (write_tf_pickle(tmp_path / "old.pkl", name, protocol), OFFICIAL / f"{name}.pkl")
    )
    assert found.tensors.keys() == expected.tensors.keys() and found.record.classes == expected.record.classes
    for key, value in expected.tensors.items():
        np.testing.assert_allclose(found.tensors[key], value, rtol=1e-6, atol=1e-6, err_msg=key)
    assert found.record.settings | {"clamp": 0} == expected.record.settings | {"clamp": 0}


def test_a_generator_alone_will_do(tmp_path):
    average = states(PLAIN)["G_ema"]
    (tmp_path / "gs.PKL").write_bytes(dumps(tf_generator(tf_variables(average))))
    expected = tensors_of(OFFICIAL / f"{PLAIN}.pkl")
    for path in (tmp_path / "gs.PKL", write_snapshot(tmp_path / "a.pkl", G_ema=average)):
        found = open_weights(path, for_training=True).tensors
        assert all(np.allclose(found[name], value, atol=1e-6) for name, value in expected.items())
        assert {name.split("/")[1] for name in found if name.startswith("network")} == {"generator"}


def tensors_of(path):
    return open_weights(path).tensors


def test_a_discriminator_that_we_lack_is_left_out_with_a_warning(tmp_path, capfd):
    networks = states(PLAIN)
    networks["D"]["b16.fromrgb.weight"] = np.zeros((16, 3, 1, 1), np.float32)
    found = open_weights(write_snapshot(tmp_path / "a.pkl", **networks), for_training=True)
    assert "b16.fromrgb.weight" in capfd.readouterr().err and not any("discriminator" in x for x in found.tensors)


def test_the_clamp_acts_where_theirs_does(tmp_path, photos):
    networks, expected = states(PLAIN), np.load(OFFICIAL / f"{PLAIN}.npz")
    z, images = expected["z"].reshape(4, -1)[0], expected["images_psi1"]
    assert np.abs(drawn(networks["G_ema"], z, 0) - images[0]).max() <= 1  # the reference is right
    np.testing.assert_allclose(
        judged(networks["D"], images / np.float32(127.5) - 1).ravel(), expected["logits_psi1"].ravel(), atol=1e-4
    )
    path = write_snapshot(tmp_path / "a.pkl", {"synthesis.b8.conv0.": {"conv_clamp": 0.4}}, **networks)
    picture = gan_dist.load(path).generate()[0]
    assert np.abs(picture - drawn(networks["G_ema"], z, 0, 0.4)).max() <= 1 < np.abs(picture - 1.0 * images[0]).mean()
    found = logits(job_for(**tuning(path, PLAIN, photos)), images)
    np.testing.assert_allclose(found, judged(networks["D"], images / np.float32(127.5) - 1, 0.4), atol=1e-4)


def test_z_may_be_shorter_than_w_and_a_seed_longer_than_32_bits(tmp_path):
    state = states(PLAIN)["G_ema"]
    state["mapping.fc0.weight"] = state["mapping.fc0.weight"][:, :5].copy()
    run = gan_dist.load(write_snapshot(tmp_path / "a.pkl", G_ema=state))
    expected = drawn(state, np.random.RandomState(7).randn(5), 0, truncation=0.5)
    assert np.abs(run.generate(seed=7, truncation=0.5)[0] - expected).max() <= 1
    assert len(np.unique([*run.generate(2, seed=2**32 - 1), *run.generate()], axis=0)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_step_0_of_fine_tuning_draws_the_official_pictures(name, photos, tmp_path):
    run = gan_dist.fit(**tuning(OFFICIAL / f"{name}.pkl", name, photos, steps=0, out=tmp_path))
    assert largest_error(gan_dist.load(run), name) <= 1


@pytest.mark.parametrize(
    ("name", "changes", "fresh"),
    [
        (PLAIN, dict(image_size=64), "up64 conv64 colours64 down64 skip64"),
        (PLAIN, dict(image_size=16), "colours16"),
        (CIFAR, dict(data="three classes"), "embedding"),
        (PLAIN, dict(data=None), "embedding layer0 layer1 logit"),
    ],
)
def test_another_size_or_other_classes_keep_what_fits(name, changes, fresh, photos, tmp_path):
    if changes.get("data"):
        changes = dict(data=write_images(tmp_path, ["a/1.png", "b/1.png", "c/1.png"]))
    job, theirs = job_for(**tuning(OFFICIAL / f"{name}.pkl", name, photos, **changes)), OFFICIAL / f"{name}.pkl"
    source = open_weights(theirs, for_training=True).tensors
    new = [key for key, x in read(job.state.weights).items() if not np.array_equal(x, np.float32(source.get(key)))]
    assert {key.split("/")[-2].partition("_")[0] for key in new} == set(fresh.split())


@pytest.mark.slow
@pytest.mark.cpu
def test_two_ranks_begin_a_run_that_one_finishes_without_the_file(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shutil.copy(OFFICIAL / f"{PLAIN}.pkl", "faces.pkl")
    settings = dict(init_from=source, data=photos, image_size=8, batch_size=4, group_size=2, steps=3, bitwise=True)
    settings |= dict(ada_target=0, ada_images=200, path_weight=0, lazy_every=1, r1=0, eager=True)
    whole = gan_dist.fit(**settings, out="whole")
    finish(on_ranks(2, "-m", "gan_dist.train", *flags(**settings, stop_at=2)), tmp_path)
    (tmp_path / source).unlink()
    with pytest.raises(gan_dist.UsageError, match=r"began from faces\.pkl"):
        gan_dist.fit(**settings | dict(init_from="another/faces.pkl"))
    assert gan_dist.fit(**settings).samefile("runs/faces")
    assert not differing(tensors("runs/faces"), tensors(whole)) and tensors(whole)["state/ada/probability/value"] > 0


@pytest.mark.slow
def test_freeze_d_keeps_their_first_layers(photos, tmp_path):
    source = OFFICIAL / f"{PLAIN}.pkl"
    cheap = dict(path_weight=0, lazy_every=1, r1=0, augment="none", eager=True)
    found = tensors(gan_dist.fit(**tuning(source, PLAIN, photos, **cheap), freeze_d=4, steps=1, out=tmp_path))
    theirs = open_weights(source, for_training=True).tensors
    kept = {name.split("/")[2] for name, x in theirs.items() if "discriminator" in name and (found[name] == x).all()}
    assert kept == {"colours32", "conv32", "down32", "skip32"}


@pytest.mark.slow
@pytest.mark.usefixtures("reloaded_here")
def test_the_commands_take_the_file(photos, tmp_path, command, refused):
    source, expected = OFFICIAL / f"{CIFAR}.pkl", np.load(OFFICIAL / f"{CIFAR}.npz")
    words = ["--seed", 2, "--count", 1, "--class", expected["labels"][2], "--truncation", 0.7, "--out", tmp_path]
    assert command("generate", source, *words)[0] == 0
    assert np.abs(np.array(Image.open(tmp_path / "seed-000002.png"), int) - expected["images_psi07"][2]).max() <= 1
    assert "Give --data" in refused("evaluate", source)
    text = command("evaluate", source, "--data", photos, "--count", 6, "--json")[1]
    assert json.loads(next(line for line in text.splitlines() if line.startswith("{")))["fd"] > 0
    assert command("export", source, "--out", tmp_path / "g.keras")[0] == 0


@pytest.mark.parametrize("name", NAMES)
def test_an_export_has_the_originals_tensors(name, tmp_path, command, refused):
    source, out = shutil.copy(OFFICIAL / f"{name}.pkl", tmp_path), tmp_path / "g.safetensors"
    out.write_text("mine")
    assert "in the way" in refused("export", source, "--format", "torch", "--out", out)
    out.unlink()
    for _ in range(2):
        status, text = command("export", source, "--format", "torch", "--out", out)
        assert status == 0 and f"channel_base={256 if name == PLAIN else 512}" in text
    found, expected = load_file(out), states(name)["G_ema"]
    assert not differing(found, expected) and all(found[key].shape == x.shape for key, x in expected.items())


@pytest.mark.slow
def test_the_official_generator_draws_our_pictures_from_an_export(tmp_path, command, refused):
    settings = MODELS["stylegan2"] | dict(steps=2, class_gain=0.3, path_weight=0, eager=True)
    run = gan_dist.load(gan_dist.fit(**settings, out=tmp_path / "run"))
    assert command("export", tmp_path / "run", "--format", "torch", "--out", tmp_path / "g.safetensors")[0] == 0
    z = run._trained.model.seeded_latents([5]).numpy()[0]
    expected = drawn(load_file(tmp_path / "g.safetensors"), z, 3, truncation=0.8)
    assert np.abs(run.generate(seed=5, label=3, truncation=0.8)[0] - expected).max() <= 1 < np.ptp(expected)
    other = ROOT / "tests/fixtures/release-1/dcgan/run"
    assert "--format onnx" in refused("export", other, "--format", "torch", "--out", tmp_path / "d.safetensors")
