"""Nothing of the user's is overwritten or deleted, and nothing beside a run blocks it."""

import json
import shutil

import numpy as np
import pytest
import safetensors
from helpers import TINY, flags, metrics, write_images
from PIL import Image
from safetensors.numpy import save_file

import gan_dist
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.folder import RunFolder

RESUME = dict(eager=True, precision="float32")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    return gan_dist.fit(**TINY | RESUME, steps=9, stop_at=3, checkpoint_every=1, log_every=1, out=out)


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("mine", "words"),
    [
        (None, "export run --format onnx --out run/checkpoints/step-00000003.safetensors"),
        (None, "report run --out run/metrics.jsonl"),
        ("page.html", "report run --out page.html"),
        ("out/grid.png", "generate run --grid --out out"),
        ("out/seed-000015.png", "generate run --out out"),
        ("out/interpolation.gif", "generate run --interpolate --out out"),
        ("g.keras", "export run --out g.keras"),
        ("g.keras.json", "export run --out g.keras"),
        ("g", "export run --format savedmodel --out g"),
        ("a-sheet.png", "prepare a-sheet.png --out a.npz"),
        ("a-sheet.png", "prepare run/samples --out a.npz"),
        ("a.npz", "prepare run/samples --out a.npz"),
    ],
)
def test_what_a_command_did_not_write_is_refused_and_kept(run, tmp_path, refused, mine, words):
    if mine:
        (tmp_path / mine).parent.mkdir(exist_ok=True)
        Image.new("L", (16, 16)).save(tmp_path / mine, "PNG")
    before = contents(tmp_path)
    assert "--out" in refused(*words.split())
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "words",
    [
        "generate run --count 2 --frames 2 --grid --interpolate --out out --truncation",
        "prepare run/samples --out a.npz --max-images",
        "prepare run/samples --out a.npz --image-size",
    ],
)
def test_a_command_replaces_its_own_output(run, command, words):
    assert [command(*words.split(), value)[0] for value in (1, 2)] == [0, 0]


@pytest.mark.slow
@pytest.mark.usefixtures("reloaded_here")
def test_a_second_export_keeps_the_users_files_and_refuses_a_changed_one(run, tmp_path, command, refused):
    words = ["export", run, "--format", "savedmodel", "--out", tmp_path / "model"]
    assert command(*words)[0] == 0
    for name in ("notes.txt", "assets/words.txt"):
        (tmp_path / "model" / name).write_text("mine")
    assert command(*words, "--checkpoint", 2)[0] == 0
    assert json.loads((tmp_path / "model/card.json").read_text())["step"] == 2
    assert [path.read_text() for path in (tmp_path / "model").rglob("*.txt")] == ["mine", "mine"]
    (tmp_path / "model/saved_model.pb").write_text("mine")
    assert "saved_model.pb is in the way" in refused(*words)


def test_pictures_are_not_written_into_the_data(tmp_path, refused):
    data = write_images(tmp_path / "data", ["trainA/a.png", "trainB/b.png"])
    run = gan_dist.fit(**TINY, data=data, steps=0, out=tmp_path / "run")
    assert "inside the data" in refused("generate", run, "--out", data / "drawn")
    assert "inside the data" in refused("train", "--model", "cyclegan", "--data", data, "--out", data / "trainA/run")
    assert len(contents(data)) == 2


def test_a_file_named_lock_does_not_make_a_folder_a_run(tmp_path, refused):
    for name in (".lock", "config.toml", "metrics.jsonl"):
        (tmp_path / name).write_text("mine = 1")
    assert "would overwrite" in refused("train", *flags(**TINY, out=tmp_path))


@pytest.mark.callback_fails
def test_a_resume_keeps_the_users_files_and_lines(run, command):
    mine = ["download.partial", ".download.partial", "samples/.a.partial", "report.html"]
    for name in mine:
        (run / name).write_text("mine")
    notes = b'{"step": "final"}\n{"step": 99, "note": "caf\xe9"}\r\n# a remark\n[1]\n{"step": 7, "loss/d": "high"}'
    with (run / "metrics.jsonl").open("ab") as log:
        log.write(notes)
    RunFolder(run).checkpoint_path(3).unlink()
    status, text = command("train", *flags(**RESUME, stop_at=4, out=run))
    assert status == 0 and "report.html is in the way" in text
    assert [(run / name).read_text() for name in mine] == ["mine"] * 4
    before, after = (run / "metrics.jsonl").read_bytes().split(notes + b"\n")
    assert [json.loads(line)["step"] for line in (before + after).splitlines()] == [1, 2, 3, 4]
    assert command("report", run, "--out", "page.html")[0] == 0


def test_the_best_checkpoint_of_each_protocol_stays(tmp_path):
    folder = RunFolder(tmp_path)
    for step, (distance, count) in enumerate([(5, 10), (3, 10), (4, 10), (9, 20), (8, 20), (10, 20)]):
        score = {"fd": distance, "protocol": {"count": count}}
        folder.save(checkpoint.Record(step, {}, score=score), {"x": np.zeros(1)})
        folder.prune(keep=1, before=step)
    assert (list(folder.checkpoints()), folder.best()) == ([1, 4, 5], 4)
    scores = [{"fd": 4, "protocol": {"count": count}} for count in (10, 20)]
    assert [folder.would_be_best(score, "fd") for score in scores] == [False, True]


def test_odd_checkpoints_are_set_aside_and_the_run_goes_on(run, command):
    folder = RunFolder(run)
    shutil.copy(folder.checkpoint_path(2), folder.checkpoint_path(9999))
    with safetensors.safe_open(folder.checkpoint_path(1), "numpy") as file:
        newer = file.metadata() | {"format_version": "9"}
    save_file(checkpoint.load(folder.checkpoint_path(1)).tensors, folder.checkpoint_path(1), newer)
    folder.checkpoint_path(1).with_suffix(".damaged").write_text("from an earlier time")
    assert gan_dist.load(run).step == 3
    status, text = command("train", *flags(**RESUME, stop_at=4, out=run))
    assert status == 0 and "resuming at 3" in text and text.count("is set aside") == 2
    assert list(folder.checkpoints()) == [2, 3, 4] and len(list((run / "checkpoints").iterdir())) == 6
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4]
