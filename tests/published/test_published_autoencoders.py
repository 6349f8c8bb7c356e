"""Autoencoders' files against diffusers, and CUT's against PyTorch. See programs/autoencoder_reference.py."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
import seeded
import tensorflow as tf
from autoencoder_files import RECORDED, WEIGHTS, folder_of, state_of
from helpers import differing, in_pass, job_for, model_of, tensors
from pickling import write_state_dict

import gan_dist

pytestmark = pytest.mark.usefixtures("no_report")
TUNING = dict(image_size=16, batch_size=2, max_images=8, lpips_weight=0, precision="float32", eager=True, steps=2)
ORIGINAL = {
    r"up_blocks\.0": "up.1",
    r"up_blocks\.1": "up.0",
    "down_blocks": "down",
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"to_out\.0": "proj_out",
    "to_|group_|conv_(?=norm)": "",
    "resnets": "block",
    r"samplers\.0": "sample",
    "conv_shortcut": "nin_shortcut",
}


def floats(*arguments, **options):
    return tf.constant(seeded.image(*arguments, **options)[None] / np.float32(127.5) - 1)


@pytest.mark.parametrize("case", ["kl", "kl-16", "vq"])
def test_a_folder_gives_diffusers_output_and_is_exported_as_it_was(case, tmp_path, command):
    model = model_of(theirs := folder_of(case, tmp_path / "theirs"))
    np.testing.assert_allclose(model.reconstruct(floats(8, 12))[0], RECORDED[case], atol=1e-4)
    encoded = next(iter(model.encoded(floats(8, 12)).values()))
    np.testing.assert_allclose(np.atleast_3d(encoded[0]), RECORDED[f"{case}/latents"], atol=1e-4)
    assert command("export", theirs, "--format", "diffusers", "--out", tmp_path / "ours")[0] == 0
    assert not differing(safetensors.numpy.load_file(tmp_path / "ours" / WEIGHTS), state_of(case))
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "ours", theirs))
    assert {key for key in ours if ours[key] != theirs.get(key)} == {"_comment"}


def test_the_autoencoder_inside_a_whole_checkpoint_opens(tmp_path, refused, command):
    state = {"state_dict.model.diffusion_model.out.2.weight": np.ones((4, 4, 3, 3), np.float32)}
    for name, value in state_of("kl").items():
        for old, new in ORIGINAL.items():
            name = re.sub(old, new, name)
        state[f"state_dict.first_stage_model.{name}"] = value[..., None, None] if value.ndim == 2 else value
    state |= {name.replace("first_", "cond_"): 2 * value for name, value in state.items() if "first_" in name}
    state["state_dict.first_stage_model.loss.discriminator.main.0.weight"] = np.ones((2, 3, 4, 4), np.float32)
    path = write_state_dict(tmp_path / "sd.ckpt", state)
    assert job_for(**TUNING, init_from=path).settings.d_width > 2, "that discriminator is left out"
    np.testing.assert_allclose(model_of(path).reconstruct(floats(8, 12))[0], RECORDED["kl"], atol=1e-4)
    assert "--format diffusers" in refused("export", path, "--out", tmp_path / "ours.keras")
    words = ("export", path, "--format", "diffusers", "--out", tmp_path / "ours")
    assert "Give --scaling-factor" in refused(*words)
    assert "0.13025, as given" in command(*words, "--scaling-factor", 0.13025)[1]


def test_a_bare_file_of_16_channels_needs_its_shift(tmp_path, refused, command):
    safetensors.numpy.save_file(state_of("kl-16"), path := tmp_path / "ae.safetensors")
    words = ("export", path, "--format", "diffusers", "--out", tmp_path / "ours", "--scaling-factor", 0.3611)
    assert "--shift-factor" in refused(*words) and command(*words, "--shift-factor", 0.1159)[0] == 0
    assert json.loads((tmp_path / "ours/config.json").read_text())["shift_factor"] == 0.1159


def test_a_frozen_encoder_loses_no_layer(tmp_path):
    with pytest.raises(gan_dist.UsageError, match="would lose network/encoder/middle_attention"):
        job_for(**TUNING, init_from=folder_of("kl", tmp_path / "theirs"), freeze_encoder=True, middle_attention=False)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["kl-16", "vq"])
def test_a_frozen_encoder_keeps_its_bits_and_its_scaling(case, tmp_path, command):
    theirs = folder_of(case, tmp_path / "theirs")
    run = gan_dist.fit(**TUNING, init_from=theirs, freeze_encoder=True, ema_decay=0.5, out=tmp_path / "run")
    assert "as its encoder had" in command("export", run, "--format", "diffusers", "--out", tmp_path / "ours")[1]
    changed = differing(safetensors.numpy.load_file(tmp_path / "ours" / WEIGHTS), state_of(case))
    assert {name.partition(".")[0] for name in changed} - {"post_quant_conv"} == {"decoder"}


@pytest.mark.slow
def test_a_new_encoder_gets_a_measured_scaling_and_is_frozen_as_its_ema(tmp_path, command):
    theirs = folder_of("kl-16", tmp_path / "theirs")
    run = gan_dist.fit(**TUNING, init_from=theirs, ema_decay=0.5, out=tmp_path / "run")
    assert command("export", run, "--format", "diffusers", "--out", tmp_path / "ours")[0] == 0
    config, job = (
        json.loads((tmp_path / "ours/config.json").read_text()),
        job_for(**TUNING, init_from=run, freeze_encoder=True),
    )
    latents = job.state.model.latent_maps(job.datasets[0].floats(np.arange(8), (16, 16, 3)))
    scaled = (latents.numpy() - config["shift_factor"]) * config["scaling_factor"]
    assert [scaled.mean(), scaled.std()] == pytest.approx([0, 1], abs=1e-4) and job.settings.scaling_factor is None
    name = "encoder/conv_in/kernel"
    assert np.array_equal(job.state.weights[f"network/{name}"], tensors(run)[f"ema/{name}"])


def test_cuts_files_give_pytorchs_images_and_losses(tmp_path):
    for role, shapes in json.loads(str(RECORDED["cut.json"])).items():
        write_state_dict(tmp_path / f"latest_net_{role}.pth", seeded.weights(shapes))
    path = tmp_path / "latest_net_G.pth"
    np.testing.assert_allclose(model_of(path).translate(floats(32, 32), "a2b")[0], RECORDED["cut"], atol=1e-4)
    model = job_for(init_from=path, image_size=32, positions=2000, precision="float32", max_images=4).state.model
    with in_pass(1):
        found = model.losses(gan_dist.Batch((floats(32, 32), floats(32, 32, seed=1)), None, 0))
    losses = [float(found[name][0]) for name in ("g", "d", "nce", "nce_identity")]
    assert losses == pytest.approx(RECORDED["cut/losses"], rel=1e-4)
