"""Stored runs draw the same images and resume. The newest release's take its next steps.

See programs/pin_release.py.
"""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors
from helpers import ROOT, differing, job_for, tensors, vector, write_images
from programs.pin_release import COMMANDS, LATER, STORED, pictures

import gan_dist
from gan_dist.nn.losses import LOSSES
from gan_dist.protocol import registry
from gan_dist.protocol.building import completed
from gan_dist.protocol.variables import assign, read
from gan_dist.run_storage.checkpoint import save
from gan_dist.run_storage.folder import open_checkpoint
from gan_dist.settings import migration
from gan_dist.settings.schema import Resume, declarations
from gan_dist.step.state import Kind

pytestmark = pytest.mark.usefixtures("no_report")
FIXTURES = ROOT / "tests/fixtures"
NAMES = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.glob("release-*/*/command.json"))
NEWEST, OLDEST_DCGAN, MISREAD = "release-4", "release-1/dcgan", "release-1/biggan"
DCGAN, ROUNDINGS = f"{NEWEST}/dcgan", 12
# Tracing is most of a tiny run's time, so the other runs take their steps eagerly.
COMPILED = [f"{NEWEST}/{name}" for name in ("dcgan", "stylegan2", "r3gan")]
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
    "name", [name if name == DCGAN else pytest.param(name, marks=pytest.mark.slow) for name in NAMES if NEWEST in name]
)
def test_the_command_that_made_a_run_takes_the_same_next_steps(name, tmp_path):
    assert open_checkpoint(FIXTURES / name / "run").record.step == STORED
    assert not unlike_on_any_cpu(name, tmp_path, **({} if name in COMPILED else EAGER))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if NEWEST not in name and name != MISREAD])
def test_the_command_that_made_an_older_run_resumes_it(name, tmp_path, capfd):
    run, before = stored(name, tmp_path), tensors(FIXTURES / name / "run")
    job = job_for(**command_of(name), out=run)
    loaded = read(job.state.variables(Kind.SAVED))
    assert job.state.step == STORED and not differing(loaded, {key: before[key] for key in loaded})
    job.folder.unlock()
    after = tensors(gan_dist.fit(**command_of(name), **EAGER, stop_at=STORED + 1, out=run), STORED + 1)
    assert differing(before, after) and "misread" not in capfd.readouterr().err


def as_if_misread(run, **changes):
    old = open_checkpoint(run)
    save(old.path, dataclasses.replace(old.record, **changes), old.tensors)


def test_a_run_whose_classes_were_splits_goes_on_only_by_fine_tuning(tmp_path, refused):
    run, data = stored(MISREAD, tmp_path), str(command_of(MISREAD)["data"])
    assert "--init-from" in refused("train", "--out", run, "--data", data)
    as_if_misread(run, settings=open_checkpoint(run).record.settings | {"data": data})
    assert "--init-from" in (message := refused("train", "--out", run)) and "misread its data" in message
    assert job_for(model="biggan", init_from=run, data=data, batch_size=8).classes != ["test", "train"]


@pytest.mark.parametrize("name", [OLDEST_DCGAN, DCGAN])
def test_only_a_run_of_an_older_reader_adopts_todays_reading_and_says_so_once(name, tmp_path, command):
    as_if_misread(run := stored(name, tmp_path), data_fingerprint="other", data_origin="other")
    said = [command("train", "--out", run, "--stop-at", step, "--eager") for step in (STORED + 1, LATER)]
    expected = [(2, False)] * 2 if name == DCGAN else [(0, True), (0, False)]
    assert [(status, "as it is read now" in text) for status, text in said] == expected


def test_an_older_run_on_pairs_goes_on_cutting_its_pictures_in_two(tmp_path):
    run, data = stored("release-2/pix2pix", tmp_path), write_images(tmp_path / "data", ["0.png", "1.png"], (32, 40))
    as_if_misread(run, settings=open_checkpoint(run).record.settings | {"data": str(data)})
    job = job_for(out=run)
    job.folder.unlock()
    assert job.settings.halves and job.datasets[0].summary.typical_shape == [32, 20]


def test_an_edited_settings_file_is_checked_like_flags(tmp_path, refused):
    mark, *lines = (FIXTURES / OLDEST_DCGAN / "run/config.toml").read_text().splitlines()
    (config := tmp_path / "config.toml").write_text("\n".join([mark, *lines]).replace("beta1 = 0.5", "beta1 = 7"))
    assert "beta1" in refused("train", "--config", config, "--dry-run", "--out", tmp_path / "run")
    config.write_text(f"{mark}\nreader = 2\nmodel = 'style-alae'\nimage_size = 8\nmax_images = 8")
    settings = job_for(config=config).settings
    assert (settings.design, settings.masks, settings.frame_every) == ("official", "auto", "auto")


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["/momentum", "/velocity", "ema/", "state/pool_a/"])
def test_a_resume_that_loses_state_is_noticed(lost, tmp_path, monkeypatch):
    def forgetful(variables, values):
        assign({name: variable for name, variable in variables.items() if lost not in name}, values)

    monkeypatch.setattr("gan_dist.step.state.assign", forgetful)
    monkeypatch.setitem(globals(), "ROUNDINGS", 2)
    unlike = unlike_on_any_cpu(f"{NEWEST}/cyclegan" if "pool" in lost else DCGAN, tmp_path, **EAGER)
    assert any(lost in name for name in unlike)


def test_a_small_change_to_the_arithmetic_is_noticed(tmp_path, monkeypatch):
    plain = LOSSES["gan"]
    monkeypatch.setitem(LOSSES, "gan", plain._replace(g=lambda real, fake: 1.02 * plain.g(real, fake)))
    assert unlike_on_any_cpu(DCGAN, tmp_path, **EAGER)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [DCGAN, OLDEST_DCGAN, "release-1/cyclegan", "release-1/style-alae", "release-2/stylegan2"]
)
def test_its_settings_file_repeats_a_run_from_the_start(name, tmp_path):
    run = gan_dist.fit(config=FIXTURES / name / "run/config.toml", eager=name != DCGAN, stop_at=STORED, out=tmp_path)
    found, expected = (vector(tensors(path, prefix="network"), "kernel") for path in (run, FIXTURES / name / "run"))
    later = vector(tensors(gan_dist.fit(**EAGER, stop_at=LATER, out=run), prefix="network"), "kernel")
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(later - found)  # first steps amplify rounding


@pytest.mark.parametrize("name", [name for name in NAMES if "own-model" not in name])
def test_every_setting_since_the_release_says_what_it_was_before(name):
    released = open_checkpoint(FIXTURES / name / "run").record.settings
    schema = registry.find(released["model"]).Settings
    stored = {key for key, declared in declarations(schema).items() if declared.resume is not Resume.UNSTORED}
    assert migration.of_checkpoint(schema, released, name).keys() == stored


@pytest.mark.parametrize("name", [name for name in NAMES if "own-model" not in name])
def test_completing_a_stored_run_fills_in_no_new_setting(name):
    """Or its config.toml would contradict its next checkpoint."""
    record = open_checkpoint(FIXTURES / name / "run").record
    model = registry.find(record.settings["model"])
    settings = model.Settings(**migration.of_checkpoint(model.Settings, record.settings, name))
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
