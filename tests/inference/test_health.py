"""Saying when training has failed."""

import numpy as np
import pytest
from helpers import MODELS, TINY, flags, job_for

import gan_dist
from gan_dist.inference.compiled import CompiledModel
from gan_dist.inference.health import diagnose
from gan_dist.job.callbacks import health
from gan_dist.run_storage.folder import RunFolder


@pytest.mark.slow
def test_a_collapse_is_told_in_the_terminal_and_the_report(tmp_path, command):
    status, text = command("train", "--lr-g", 1, "--ema-half-life", 0, "--steps", 3, "--out", tmp_path)
    assert status == 0 and "lower --lr-g" in text.splitlines()[-1]
    (tmp_path / "report.html").unlink()
    assert command("report", tmp_path)[0] == 0 and "lower --lr-g" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("failing", "kept"), [(range(18, 99), [12, 42]), (range(18, 25), [42])])
def test_the_last_checkpoint_before_a_lasting_collapse_stays(failing, kept, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(health, "diagnose", lambda model, data, log: ["collapsed"] * (log[-1]["step"] in failing))
    often = dict(log_every=1, sample_every=6, checkpoint_every=6, keep_checkpoints=1)
    gan_dist.fit(**TINY, **often, steps=42, stop_at=36, out=tmp_path)
    assert ("checkpoint of step 12 is kept" in capfd.readouterr().out) == (12 in kept)
    assert list(RunFolder(gan_dist.fit(out=tmp_path)).checkpoints()) == kept


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_young_run_gets_no_warning(name, tmp_path, command):
    status, text = command("train", *flags(**MODELS[name], steps=3, eager=True, out=tmp_path))
    assert status == 0 and "The samples" not in text and "<p role" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda real: real, None),
        (lambda real: real / 20, None),
        (lambda real: real[:1] + real / 50, "nearly all the same"),
        (lambda real: 0 * real, "nearly all the same"),
        (np.sign, "saturated"),
        (lambda real: np.where(real > 0.5, np.nan, real), "not finite"),
    ],
)
def test_samples_are_judged_against_the_real_images(spoil, message):
    job = job_for(**TINY)
    compiled = CompiledModel(job.state.model)
    compiled.generate = lambda z, labels: spoil(job.datasets[0].pixels[: len(z)] / 127.5 - 1)
    found = diagnose(compiled, job.datasets, [])
    assert [message in text for text in found] == [True] if message else not found


@pytest.mark.parametrize(
    ("loss", "values", "won"),
    [
        ("gan", [1, 0.01, 0.01, 0.01, 0.01], True),
        ("gan", [0.01, 0.01], False),
        ("gan", [0.01, 0.01, 0.01, 0.5, 0.01], False),
        ("wgan-gp", [-1] * 5, False),
    ],
)
def test_the_discriminator_has_won_when_its_loss_stays_near_zero(loss, values, won):
    job = job_for(**TINY, loss=loss)
    log = [{"step": 50 * number, "loss/d": value} for number, value in enumerate(values, start=1)]
    assert any("won outright" in text for text in diagnose(CompiledModel(job.state.model), job.datasets, log)) == won


def test_a_young_upscaler_has_not_collapsed():
    job = job_for(**MODELS["upscaler"] | dict(design="rrdb"))
    last = job.state.model.networks["generator"].get_layer("conv_last")
    last.kernel.assign(0 * last.kernel)
    last.bias.assign(np.linspace(0.3, 0.7, last.units))
    found = [diagnose(CompiledModel(job.state.model), job.datasets, [{"step": step}]) for step in (10, 1000)]
    assert not found[0] and "collapsed" in found[1][0]
