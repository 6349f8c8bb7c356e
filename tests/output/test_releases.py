"""Runs that a release stored still draw its pictures and take its next steps. See programs/pin_release.py."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors
from helpers import ROOT, job_for, tensors, vector
from programs.pin_release import COMMANDS, LATER, STORED, pictures

import gan_dist
from gan_dist.nn.losses import LOSSES
from gan_dist.output.checkpoint import save
from gan_dist.output.folder import open_checkpoint
from gan_dist.protocol import registry
from gan_dist.protocol.building import completed
from gan_dist.protocol.variables import assign
from gan_dist.settings.schema import ALWAYS_STORED, Resume, as_stored, declarations

pytestmark = pytest.mark.usefixtures("no_report")
FIXTURES = ROOT / "tests/fixtures"
NAMES = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.glob("release-*/*/command.json"))
DCGAN, ROUNDINGS = "release-1/dcgan", 12
# Tracing is most of a tiny run's time, so the other runs take their steps eagerly.
COMPILED = [name for name in NAMES if "dcgan" in name] + ["release-2/stylegan2", "release-3/r3gan"]
EAGER = dict(eager=True, sample_every=0)


def stored(name, tmp_path):
    return shutil.copytree(FIXTURES / name / "run", tmp_path / "run")


def command_of(name):
    settings = json.loads((FIXTURES / name / "command.json").read_text())
    moved = {file: (FIXTURES / name).with_name(file) for file in ("photos", "resnet.safetensors")}
    moved["my_gan.py"] = FIXTURES / name / "run/model.py"
    return {key: moved.get(value, value) for key, value in settings.items()}


def nudge(run, seed):
    """Move each trained weight by about its last bit, which is how another CPU's results differ."""
    old, random = open_checkpoint(run), np.random.default_rng(seed)
    nudged = {
        name: (value * random.normal(1, 2e-7, value.shape)).astype(value.dtype)
        for name, value in tensors(run, prefix="network/").items()
    }
    save(old.path, old.record, old.tensors | nudged)


def without_gradient(later):
    """Biases before a norm have only rounding for a gradient. Adam moves them at random, and the norms' means too."""
    largest = {}
    for name, value in later.items():
        if name.endswith("/velocity"):
            weight = name.split("/", 2)[2].removesuffix("/velocity")
            largest[weight] = max(largest.get(weight, 0), value.max())
    idle = [weight for weight, velocity in largest.items() if weight.endswith("bias") and 0 < velocity < 1e-11]
    return idle and [*idle, "moving_mean"]


def unlike_the_release(name, run):
    """The tensors whose change over two steps is not the one that the release made."""
    before, expected = tensors(FIXTURES / name / "run"), tensors(FIXTURES / name / "later.safetensors")
    found, idle = tensors(run, LATER), without_gradient(expected)
    assert found.keys() == expected.keys()
    tolerance, norm = 0.1 if "float16" in name else 0.005, np.linalg.norm
    return [
        key
        for key, value in expected.items()
        if not any(weight in key for weight in idle)
        and not norm(found[key] - value) <= tolerance * norm(value - before[key]) + 1e-5 * norm(value) + 1e-9
    ]


def unlike_on_any_cpu(name, tmp_path, **more):
    """Like `unlike_the_release`, but empty if the release's steps come out under any of several roundings.

    A gradient jumps where the input of a ReLU or an absolute value crosses zero. If one lies within rounding of zero,
    the CPU decides its side, and in so small a network that moves a gradient by several percent.
    """
    for attempt in range(ROUNDINGS):
        run = stored(name, tmp_path / str(attempt))
        if attempt:
            nudge(run, attempt)
        if not (unlike := unlike_the_release(name, gan_dist.fit(**command_of(name) | more, stop_at=LATER, out=run))):
            break
    return unlike


def test_every_run_that_was_to_be_pinned_is_there():
    assert sorted(f"{release}/{name}" for release, runs in COMMANDS.items() for name in runs) == NAMES
    assert registry.built_in().keys() <= {command_of(name).get("model", "dcgan") for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_draws_the_same_pictures(name):
    expected, found = np.load(FIXTURES / name / "pictures.npz"), pictures(FIXTURES / name / "run", trust_code=True)
    assert found.keys() == expected.keys()
    for key, images in found.items():
        assert np.ptp(images) > 4 and np.abs(images.astype(int) - expected[key]).max() <= 1, key


@pytest.mark.parametrize(
    "name", [name if name == DCGAN else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_the_command_that_made_a_run_takes_the_same_next_steps(name, tmp_path):
    assert open_checkpoint(FIXTURES / name / "run").record.step == STORED
    assert not unlike_on_any_cpu(name, tmp_path, **({} if name in COMPILED else EAGER))


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["/momentum", "/velocity", "ema/", "state/pool_a/"])
def test_a_resume_that_loses_state_is_noticed(lost, tmp_path, monkeypatch):
    def forgetful(variables, values):
        assign({name: variable for name, variable in variables.items() if lost not in name}, values)

    monkeypatch.setattr("gan_dist.step.state.assign", forgetful)
    monkeypatch.setitem(globals(), "ROUNDINGS", 2)
    unlike = unlike_on_any_cpu("release-2/cyclegan" if "pool" in lost else DCGAN, tmp_path, **EAGER)
    assert any(lost in name for name in unlike)


def test_a_small_change_to_the_arithmetic_is_noticed(tmp_path, monkeypatch):
    plain = LOSSES["gan"]
    monkeypatch.setitem(LOSSES, "gan", plain._replace(g=lambda real, fake: 1.02 * plain.g(real, fake)))
    assert unlike_on_any_cpu(DCGAN, tmp_path, **EAGER)


@pytest.mark.slow
@pytest.mark.parametrize("name", [DCGAN, "release-1/cyclegan", "release-1/style-alae", "release-2/stylegan2"])
def test_its_settings_file_repeats_a_run_from_the_start(name, tmp_path):
    run = gan_dist.fit(config=FIXTURES / name / "run/config.toml", eager=name != DCGAN, stop_at=STORED, out=tmp_path)
    found, expected, later = (
        vector(tensors(path, prefix="network"), "kernel")
        for path in (run, FIXTURES / name / "run", FIXTURES / name / "later.safetensors")
    )
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(later - expected)  # first steps amplify rounding


@pytest.mark.parametrize("name", [name for name in NAMES if "own-model" not in name])
def test_every_setting_since_the_release_says_what_it_was_before(name):
    released = open_checkpoint(FIXTURES / name / "run").record.settings
    for key, declared in declarations(registry.find(released["model"]).Settings).items():
        assert key in released or declared.resume is Resume.UNSTORED or declared.before is not ALWAYS_STORED, key


@pytest.mark.parametrize("name", [name for name in NAMES if "own-model" not in name])
def test_completing_a_stored_run_fills_in_no_new_setting(name):
    """Or its config.toml would contradict its next checkpoint."""
    record = open_checkpoint(FIXTURES / name / "run").record
    model = registry.find(record.settings["model"])
    settings = model.Settings(**as_stored(model.Settings, record.settings, name))
    assert completed(model, settings, len(record.classes), accelerated=False) == settings


def test_an_old_run_gets_the_old_value_of_a_new_setting(tmp_path, monkeypatch):
    dcgan = registry.find("dcgan")

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(dcgan.Settings):
        polish: int = gan_dist.setting(1, before=0)

    monkeypatch.setattr(dcgan, "Settings", Later)
    monkeypatch.setitem(dcgan.presets["default"], "polish", 2)
    run = stored(DCGAN, tmp_path)
    assert gan_dist.load(run).settings.polish == job_for(config=run / "config.toml").settings.polish == 0
    assert gan_dist.load(gan_dist.fit(stop_at=STORED + 1, out=run)).settings.polish == 0
    assert job_for(**command_of(DCGAN)).settings.polish == 2


def test_a_checkpoint_names_the_release_that_wrote_it(tmp_path):
    save(path := tmp_path / "again.safetensors", (old := open_checkpoint(FIXTURES / DCGAN / "run")).record, old.tensors)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["gan_dist_version"] == gan_dist.__version__
    assert open_checkpoint(path).record == old.record
