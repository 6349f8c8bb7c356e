"""Upscalers' files against spandrel, both ways. See programs/upscaler_reference.py."""

import json

import numpy as np
import pytest
import safetensors.numpy
import seeded
from helpers import ROOT, differing, flags, job_for, model_of
from pickling import write_state_dict

import gan_dist
from gan_dist.pickles.unwrapping import unwrap

pytestmark = pytest.mark.usefixtures("no_report")
RECORDED = np.load(ROOT / "tests/fixtures/upscalers/reference.npz")
CASES = [name.removesuffix(".json") for name in RECORDED if name.endswith(".json") and name != "unet.json"]
TUNING = dict(image_size=16, batch_size=2, max_images=8, perceptual_weight=0, precision="float32", eager=True)


def about(case):
    return json.loads(str(RECORDED[f"{case}.json"]))


def state_of(case):
    return seeded.weights(about(case)["shapes"], 0.3 if "norm" in case else 0.8)


def unet():
    return seeded.weights(about("unet")["shapes"]) | {name[2:]: RECORDED[name] for name in RECORDED if "/" in name}


def output_of(path):
    model = model_of(path)
    image = seeded.image(8, 12, model.settings.channels)[None] / np.float32(127.5) - 1
    return model.translate(image, "a2b")[0].numpy() / 2 + 0.5


@pytest.mark.parametrize("case", CASES)
def test_a_file_and_its_export_give_spandrels_output(case, tmp_path, command):
    path = write_state_dict(tmp_path / "theirs.pth", state_of(case))
    np.testing.assert_allclose(output_of(path), RECORDED[case], atol=1e-4)
    out = tmp_path / ("ours.pth" if CASES.index(case) % 2 else "ours.safetensors")
    assert command("export", path, "--format", "torch", "--out", out)[0] == 0
    assert sorted(name.removeprefix("params.") for name in unwrap(out).tensors) == about(case)["exported"]
    np.testing.assert_allclose(output_of(out), RECORDED[case], atol=1e-4)


def test_the_ema_is_taken_from_a_training_file_and_a_folded_span_opens(tmp_path, command):
    state = state_of("compact-x4")
    both = {f"params.{name}": 2 * x for name, x in state.items()}
    both |= {f"params_ema._orig_mod.{name}": x for name, x in state.items()}
    np.testing.assert_allclose(output_of(write_state_dict(tmp_path / "a.pth", both)), RECORDED["compact-x4"], atol=1e-4)
    path = write_state_dict(tmp_path / "span.pth", state_of("span-x4-norm"))
    command("export", path, "--format", "torch", "--out", out := tmp_path / "span.safetensors")
    slim = {
        name: x for name, x in safetensors.numpy.load_file(out).items() if ".conv." not in name and ".sk." not in name
    }
    np.testing.assert_allclose(output_of(write_state_dict(path, slim)), RECORDED["span-x4-norm"], atol=1e-4)


@pytest.mark.parametrize("way", ["beside", "given", "parametrised"])
def test_fine_tuning_starts_from_the_generator_and_its_discriminator(way, tmp_path):
    path, state = write_state_dict(tmp_path / "net_g_50.pth", state_of("compact-x4")), unet()
    if way == "parametrised":
        newer = {"weight_orig": "parametrizations.weight.original"} | {
            f"weight_{x}": f"parametrizations.weight.0._{x}" for x in "uv"
        }
        state = {f"{name[:5]}.{newer.get(name[6:], name[6:])}": x for name, x in state.items()}
    given = write_state_dict(tmp_path / ("net_d_50.pth" if way == "beside" else "d.pth"), state)
    model = job_for(**TUNING, init_from=path, init_d=None if way == "beside" else given).state.model
    found = model.networks["generator"](seeded.image(8, 12)[None] / np.float32(127.5) - 1)
    np.testing.assert_allclose(found[0] / 2 + 0.5, RECORDED["compact-x4"], atol=1e-4)
    logits = model.networks["discriminator"](seeded.image(16, 16)[None] / np.float32(127.5) - 1)
    np.testing.assert_allclose(logits[0], RECORDED["unet"], atol=1e-4)


@pytest.mark.slow
def test_a_fine_tuned_run_exports_what_it_has_learnt(tmp_path, command):
    path = write_state_dict(tmp_path / "theirs.pth", state_of("span-x2"))
    run = gan_dist.fit(**TUNING, init_from=path, steps=2, degrade="real", ema_decay=0, out=tmp_path / "run")
    out = tmp_path / "ours.pth"
    assert command("export", run, "--format", "torch", "--out", out)[0] == 0
    assert np.abs(output_of(out) - output_of(run)).max() < 1e-5 < np.abs(output_of(out) - RECORDED["span-x2"]).max()
    before = unwrap(out).tensors
    assert command("export", run, "--format", "torch", "--out", out)[0] == 0 and not differing(
        before, unwrap(out).tensors
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["compact-x3-grey", "span-x4-norm", "basicsr-x2"])
def test_onnx_has_a_free_height_and_width(case, tmp_path, command):
    import onnxruntime

    path = write_state_dict(tmp_path / "theirs.pth", state_of(case))
    assert command("export", path, "--format", "onnx", "--out", tmp_path / "a.onnx")[0] == 0
    image = seeded.image(8, 12, RECORDED[case].shape[2])[None] / np.float32(127.5) - 1
    (found,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"images": image})
    np.testing.assert_allclose(found[0] / 2 + 0.5, RECORDED[case], atol=1e-4)


def test_other_architectures_and_files_are_refused_by_name(tmp_path, refused):
    def refusal(state, *more):
        return refused(
            "export", write_state_dict(tmp_path / "x.pth", state), "--format", "torch", "--out", tmp_path / "y"
        )

    one = np.ones((4, 4, 1, 1), np.float32)
    assert "lack: ESRGAN+" in refusal(state_of("old-x2") | {"model.1.sub.0.RDB1.conv1x1.weight": one})
    assert "lack: SwinIR" in refusal({"conv_first.weight": one, "layers.0.residual_group.blocks.0.norm1.weight": one})
    assert "is a discriminator" in refusal(unet())
    assert "it has no body.3.weight" in refusal(
        {k: v for k, v in state_of("compact-x4").items() if k != "body.3.weight"}
    )
    assert ".safetensors, or .pth" in refusal(state_of("compact-x4"))
    words = ("train", *flags(**TUNING, out=tmp_path / "run", init_d=tmp_path / "x.pth"))
    assert "not Real-ESRGAN's discriminator" in refused(*words, "--init-from", tmp_path / "x.pth")
    assert "Give --init-from" in refused(*words, "--model", "upscaler")
