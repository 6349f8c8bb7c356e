"""A run's Python code is executed only if this user trained it on this machine, or says so."""

import shutil

import pytest
from helpers import ROOT, flags

import gan_dist
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.folder import open_checkpoint

SMALL = dict(image_size=8, hidden=8, max_images=9, batch_size=8, eager=True, sample_every=0)
SIGN = "import os\nopen(os.environ['SIGN'], 'w').close()\n"


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    """A run and its backup. The model's code, and a module that it imports, leave a sign when they are executed."""
    folder = tmp_path_factory.mktemp("stranger")
    (folder / "source").mkdir()
    (folder / "source/signing.py").write_text(SIGN)
    text = (ROOT / "examples/my_gan.py").read_text()
    (model := folder / "source/gan.py").write_text(f"{text}\n{SIGN}import signing\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIGN", str(folder / "sign"))
        patch.setenv("XDG_STATE_HOME", str(folder / "home"))
        gan_dist.fit(model, **SMALL, steps=2, stop_at=1, out=folder / "run", backup=f"file://{folder}/store")
    return folder


@pytest.fixture
def sign(strangers, tmp_path, monkeypatch):
    """Another user, who has downloaded all of that, with the stranger's own notes of trust."""
    shutil.copytree(strangers, tmp_path, dirs_exist_ok=True)
    shutil.copytree(strangers / "home", tmp_path / "run/.local/state")
    (tmp_path / "sign").unlink()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SIGN", str(tmp_path / "sign"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "own-home"))
    return tmp_path / "sign"


def restated(run, **settings):
    old = open_checkpoint(run)
    record = old.record.__class__(**vars(old.record) | {"settings": old.record.settings | settings})
    checkpoint.save(old.path, record, old.tensors)


COMMANDS = [
    "generate {} --count 1",
    "evaluate {} --count 8",
    "report {}",
    "export {} --out g.keras",
    "directions {} --out d",
    "project {} source --out p",
    "translate {} source --out t",
    "reconstruct {} source --out r",
    "train --init-from {} --out new --dry-run",
]


@pytest.mark.parametrize("words", COMMANDS)
@pytest.mark.parametrize("run", ["run", "file://{}/store"])
def test_no_command_executes_it_unasked(sign, refused, tmp_path, words, run):
    message = refused(*words.format(run.format(tmp_path)).split())
    assert "--trust-code" in message and "model.py" in message and not sign.exists()


@pytest.mark.parametrize(
    "words",
    [
        "--out run",
        "--out run --dry-run",
        "--out run --model auto",
        "--out empty --backup file://{}/store",
        "--out new --config run/config.toml",
        "--config run/config.toml --help",
        "--init-from run/checkpoints/step-00000001.safetensors --out new",
    ],
)
def test_nor_does_training_whatever_the_run_says(sign, refused, tmp_path, words):
    config = tmp_path / "run/config.toml"
    config.write_text("trust_code = true\n" + config.read_text().partition("\n")[2])
    restated("run", trust_code=True)
    assert "--trust-code" in refused("train", *words.format(tmp_path).split()) and not sign.exists()


def test_a_checkpoint_alone_cannot_name_a_file_to_execute(sign, tmp_path):
    restated("run", model=str(tmp_path / "source/signing.py"))
    (tmp_path / "run/model.py").unlink()
    with pytest.raises(gan_dist.UsageError, match=r"Read .*source/signing\.py"):
        gan_dist.load("run")
    assert not sign.exists()


def test_the_flag_holds_for_one_command_and_training_for_good(sign, command, refused):
    assert command("generate", "run", "--count", 1, "--trust-code")[0] == 0 and sign.exists()
    assert gan_dist.load("run", trust_code=True).step == 1
    refused("generate", "run")
    gan_dist.fit(out="run", trust_code=True, eager=True)
    assert gan_dist.load(shutil.copytree("run", "moved")).step == 2


def test_naming_the_model_resumes_on_a_new_machine_and_vouches_only_for_that_code(sign, tmp_path, command, refused):
    shutil.copytree("run", "tampered")
    (tmp_path / "tampered/modules/numpy.py").write_text(SIGN)
    for out, more in (("run", []), ("empty", ["--backup", f"file://{tmp_path}/store"])):
        status, text = command("train", *flags(model="source/gan.py", **SMALL, out=out), *more)
        assert status == 0 and "resuming at 1" in text and gan_dist.load(out).step == 2
    shutil.copytree("run", "zipped", ignore=shutil.ignore_patterns("modules"))
    shutil.move(shutil.make_archive("modules", "zip", "run/modules"), "zipped/modules")
    shutil.copytree("run", "edited")
    with open("edited/modules/signing.py", "a") as file:
        file.write("print()\n")
    sign.unlink()
    for run in ("tampered", "edited", "zipped"):
        assert "--trust-code" in refused("generate", run) and not sign.exists()


def test_trusted_code_gets_no_modules_from_a_path_that_a_stranger_has_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("SIGN", str(sign := tmp_path / "sign"))
    optional = "\ntry:\n    import an_optional_module\nexcept ImportError:\n    pass\n"
    (model := tmp_path / "gan.py").write_text((ROOT / "examples/my_gan.py").read_text() + optional)
    run = gan_dist.fit(model, **SMALL, steps=2, stop_at=1, out=tmp_path / "run")
    (run / "bait").mkdir()
    (run / "bait/an_optional_module.py").write_text(SIGN)
    restated(run, model=str(shutil.copy(model, run / "bait")))
    assert gan_dist.load(run).step == 1
    gan_dist.fit(out=run, eager=True)
    assert not sign.exists()


def test_child_processes_import_nothing_from_the_working_folder(sign, tmp_path, command):
    (tmp_path / "numpy.py").write_text(SIGN)
    run = ROOT / "tests/fixtures/release-1/dcgan/run"
    assert command("export", run, "--format", "onnx", "--out", "g.onnx")[0] == 0 and not sign.exists()
