"""The same weights, however they were saved."""

import re
import zipfile
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
from helpers import differing
from official import OFFICIAL, TRANSLATORS, drawn, states
from pickling import Global, Stored, dumps, module, tensor, torch_save, write_snapshot
from safetensors.numpy import save_file

import gan_dist
from gan_dist.pickles.files import read_state_dict
from gan_dist.run_storage.published.opening import open_weights

NVIDIA = states("stylegan2-32")
PLAIN = read_state_dict(TRANSLATORS / "plain.pth")
OPTIONS = Global("argparse.Namespace")(state={"size": 32, 0.5: {1, 2}, "seen": Global("collections.Counter")({"a": 1})})


def stored(state, prefix=""):
    return OrderedDict((prefix + name, tensor(x, Stored(x))) for name, x in state.items())


def opened(path, content, **options):
    path.write_bytes(torch_save(content))
    return open_weights(path, **options)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {
            "epoch": 5,
            "state_dict": stored(state),
            "optimizer": {"state": {0: stored({"m": np.ones(2, "f4")})}},
        },
        lambda state: {"model": stored(state, "module."), "args": OPTIONS},
        lambda state: {"state_dict": stored(state, "generator._orig_mod.")},
        lambda state: {"params": stored({name: 0 * x for name, x in state.items()}), "params_ema": stored(state)},
    ],
)
@pytest.mark.parametrize("path", [TRANSLATORS / "plain.pth", OFFICIAL / "unet_256.pth"], ids=["resnet", "unet"])
def test_a_translator_opens_whatever_is_around_it(path, wrap, tmp_path):
    assert not differing(opened(tmp_path / "weights", wrap(read_state_dict(path))).tensors, open_weights(path).tensors)


def test_safetensors_and_bfloat16(tmp_path):
    rounded = {name: x.astype(ml_dtypes.bfloat16) for name, x in PLAIN.items()}
    expected = opened(tmp_path / "a.pth.tar", stored({name: x.astype("f4") for name, x in rounded.items()})).tensors
    assert not differing(opened(tmp_path / "b.pth", stored(rounded)).tensors, expected)
    save_file(rounded, tmp_path / "model.safetensors")
    assert not differing(open_weights(tmp_path / "model.safetensors").tensors, expected)


def test_several_generators_are_a_cyclegan_or_are_named(tmp_path):
    assert opened(tmp_path / "a.pt", {"netG_A": stored(PLAIN), "netG_B": stored(PLAIN)}).directions == ["a2b", "b2a"]
    with pytest.raises(gan_dist.UsageError, match="several generators: one, other"):
        opened(tmp_path / "a.pt", {"one": stored(PLAIN), "other": stored(PLAIN)})


def test_a_zip_of_weights_is_not_called_damaged(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(TRANSLATORS / "plain.pth", "plain.pth")
    with pytest.raises(gan_dist.UsageError, match="Unpack it"):
        open_weights(tmp_path / "a.zip")


def test_nvidias_generator_by_itself_or_as_a_state_dict(tmp_path):
    expected = open_weights(OFFICIAL / "stylegan2-32.pkl").tensors
    (tmp_path / "whole").write_bytes(dumps(module(NVIDIA["G_ema"], {})))
    assert not differing(open_weights(tmp_path / "whole").tensors, expected)
    assert not differing(opened(tmp_path / "a.pt", stored(NVIDIA["G_ema"])).tensors, expected)


def as_rosinality(state):
    found = {}
    for name, x in state.items():
        if match := re.fullmatch(r"mapping\.fc(\d)\.(\w+)", name):
            found[f"style.{int(match[1]) + 1}.{match[2]}"] = x
        elif name.endswith("b4.const"):
            found["input.input"] = x[None]
        elif match := re.fullmatch(r"synthesis\.b(\d+)\.(torgb|conv\d)\.(.+)", name):
            level, is_rgb = int(match[1]).bit_length() - 3, match[2] == "torgb"
            number, kind = (level, "to_rgb") if is_rgb else (2 * level + int(match[2][-1]) - 1, "conv")
            layer = f"{kind}s.{number - 1}" if number else f"{kind}1"
            key, value = {
                "weight": (f"{layer}.conv.weight", x[None]),
                "bias": (f"{layer}.bias", x.reshape(1, -1, 1, 1)) if is_rgb else (f"{layer}.activate.bias", x),
                "noise_strength": (f"{layer}.noise.weight", x[None]),
                "noise_const": (f"noises.noise_{number}", x[None, None]),
                "resample_filter": (f"{layer}.conv.blur.kernel", 4 * x),
            }.get(match[3], (f"{layer}.conv.modulation.{match[3].rpartition('.')[2]}", x))
            found[key] = value
    return stored(found)


def test_rosinalitys_checkpoint_has_all_three_networks(tmp_path):
    names = {"b32.fromrgb.weight": "convs.0.0.weight", "b32.fromrgb.bias": "convs.0.1.bias"}
    for block, size in enumerate((32, 16, 8), start=1):
        for ours, theirs in dict(conv0="conv1.0", conv1="conv2.1", skip="skip.1").items():
            names[f"b{size}.{ours}.weight"] = f"convs.{block}.{theirs}.weight"
        names |= {f"b{size}.conv{at}.bias": f"convs.{block}.conv{at + 1}.{at + 1}.bias" for at in (0, 1)}
    names |= {"b4.conv.weight": "final_conv.0.weight", "b4.conv.bias": "final_conv.1.bias"}
    for at, layer in enumerate(("fc", "out")):
        names |= {f"b4.{layer}.{role}": f"final_linear.{at}.{role}" for role in ("weight", "bias")}
    content = {"g": as_rosinality(NVIDIA["G"]), "g_ema": as_rosinality(NVIDIA["G_ema"]), "args": OPTIONS}
    content["d"] = stored({theirs: NVIDIA["D"][ours] for ours, theirs in names.items()})
    found = opened(tmp_path / "a.pt", content, for_training=True).tensors
    expected = open_weights(OFFICIAL / "stylegan2-32.pkl", for_training=True).tensors
    assert differing(found, expected) == ["state/mean_style/value"]
    run = gan_dist.load(tmp_path / "a.pt")
    styles = run.latents(1000)["w"][:, 0]
    assert np.abs(run.latents(truncation=0)["w"][0, 0] - styles.mean(axis=0)).max() < 0.2 * styles.std(axis=0).max()
    content["latent_avg"] = stored(NVIDIA["G_ema"])["mapping.w_avg"]
    assert not differing(opened(tmp_path / "a.pt", content, for_training=True).tensors, expected)


@pytest.mark.parametrize("part", [np.s_[..., :, ::2], np.s_[..., ::2, :]], ids=["tall", "wide"])
def test_a_stylegan2_that_is_not_square(part, tmp_path):
    state = {name: x[part].copy() if name.endswith("const") else x for name, x in NVIDIA["G_ema"].items()}
    run = gan_dist.load(write_snapshot(tmp_path / "a.pkl", G_ema=state))
    expected = drawn(state, np.random.RandomState(3).randn(run.settings.latent_size), 0)
    assert expected.shape[:2] in ((32, 16), (16, 32)) and np.abs(run.generate(seed=3)[0] - expected).max() <= 1


def test_one_images_styles_are_not_many_z_and_pt_files_open(tmp_path, command, refused):
    run = gan_dist.load(path := OFFICIAL / "stylegan2-32.pkl")
    styles = np.random.default_rng(0).normal(0, 0.15, run.latents()["w"].shape).astype("f4")
    expected = run.generate(latents={"w": styles})
    np.save(tmp_path / "face.npy", styles[0])
    words = ["generate", path, "--latents", tmp_path / "face.npy", "--out", tmp_path / "out"]
    assert "--space w" in refused(*words)
    assert "Wrote 1 images" in command(*words, "--space", "w")[1]
    for content in (stored({"": styles})[""], {"a.png": stored({"latent": styles[0], "img": styles})}):
        (tmp_path / "w.pt").write_bytes(torch_save(content))
        np.testing.assert_array_equal(run.generate(latents=tmp_path / "w.pt"), expected)
