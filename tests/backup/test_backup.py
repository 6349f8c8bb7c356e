"""--backup, on a file system and on a real S3 server on loopback."""

import itertools
import json
import shutil
import threading

import numpy as np
import pytest
from helpers import ROOT, TINY, differing, flags, metrics, tensors, wait_until
from s3_fixtures import running, server, settings_of_the_client  # noqa: F401

import gan_dist
from gan_dist.backup import uploading
from gan_dist.backup.fetching import open_backup
from gan_dist.errors import Failure
from gan_dist.output.folder import RunFolder
from gan_dist.remote.store import Store

RUN = TINY | dict(bitwise=True, steps=16, log_every=1, checkpoint_every=2, sample_every=4, keep_checkpoints=2)


def files_of(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A run at step 8, and its backup."""
    folder = tmp_path_factory.mktemp("stored")
    gan_dist.fit(**RUN, stop_at=8, eval_every=4, eval_count=8, out=folder / "run", backup=f"file://{folder}/backup")
    return folder


@pytest.fixture
def copy(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    return f"file://{tmp_path}/backup"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(uploading, "LAST_TRIES_SECONDS", 0.5)


def test_an_empty_disk_goes_on_as_the_folder_does_and_only_its_own_is_pruned(copy, tmp_path, capfd):
    theirs = tmp_path / "backup/checkpoints/step-00000001.safetensors"
    theirs.write_text("somebody else's")
    restored = gan_dist.fit(**RUN, out=tmp_path / "empty", backup=copy)
    assert "resuming at 8" in capfd.readouterr().out
    assert not differing(tensors(restored), tensors(gan_dist.fit(out=tmp_path / "run")))
    assert "falls behind without --backup" in capfd.readouterr().err
    assert [line["step"] for line in metrics(restored)] == list(range(1, 17))
    kept = {name for name in files_of(restored) if not name.startswith(("tensorboard", ".lock"))}
    assert files_of(tmp_path / "backup") == {*kept, "backup.json", "checkpoints/step-00000001.safetensors"}
    assert "samples/step-00000004.png" in kept and "checkpoints/step-00000006.safetensors" not in kept
    assert "backup" not in (restored / "config.toml").read_text()


@pytest.mark.usefixtures("reloaded_here")
def test_the_url_stands_for_the_run(copy, tmp_path, command, refused, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for which in ("last", "best", 6):
        ours, theirs = (gan_dist.load(run, checkpoint=which) for run in (f"{copy}/", "run"))
        assert ours.step == theirs.step and np.array_equal(ours.generate(), theirs.generate())
    for words in ("generate --count 1", "evaluate --count 8", "report", "export --out g.keras"):
        status, text = command(words.split()[0], copy, *words.split()[1:])
        assert status == 0, text
    assert "<img" in (tmp_path / "report.html").read_text()
    assert "tensors taken" in command("train", "--init-from", copy, "--out", "tuned", "--dry-run")[1]
    assert "Choose from" in refused("generate", copy, "--checkpoint", 5)
    assert "is not a backup" in refused("generate", f"{copy}/absent")
    (tmp_path / "backup/checkpoints/step-00000008.safetensors").write_text("damaged")
    shutil.copytree("backup", "other")
    assert gan_dist.load(f"file://{tmp_path}/other").step == 6


def test_another_runs_url_is_refused_and_nothing_is_written(copy, tmp_path, refused):
    def why(out, url=copy, **more):
        return refused("train", *flags(**RUN | more, out=tmp_path / out, backup=url))

    gan_dist.fit(**RUN, stop_at=0, out=tmp_path / "twin")
    before = files_of(tmp_path)
    assert f"{copy} holds a run whose --seed is 0" in why("new", seed=1)
    assert "holds another run" in why("twin")
    assert "files that are no backup" in why("new", f"file://{tmp_path}/twin")
    assert "takes a URL" in why("new", "folder")
    for url in ("ftp://me:hunter2@127.0.0.1/run", "s3://bucket/run?token=hunter2"):
        assert "hunter2" not in (message := why("new", url)) and "in the environment" in message
    assert files_of(tmp_path) == before


def test_an_index_cannot_name_a_file_outside_the_run(copy, tmp_path, refused):
    index = json.loads((path := tmp_path / "backup/backup.json").read_text())
    path.write_text(json.dumps(index | {"loose": ["../run/config.toml"]}))
    assert "is damaged" in refused("train", *flags(out=tmp_path / "run", backup=copy))


def test_a_kill_between_any_two_requests_leaves_a_whole_checkpoint_and_no_litter(copy, tmp_path, monkeypatch):
    run = RunFolder(gan_dist.fit(out=tmp_path / "run"))
    monkeypatch.setattr(uploading, "LAST_TRIES_SECONDS", -1)
    steps = set()
    for allowed in itertools.count():
        url, left = f"file://{shutil.copytree(tmp_path / 'backup', tmp_path / str(allowed))}", iter(range(allowed))
        with monkeypatch.context() as patch:
            for method in (Store.write, Store.remove):
                patch.setattr(Store, method.__name__, lambda *a, real=method, n=left: (next(n), real(*a)))
            patch.setattr(uploading.remote, "in_flight", lambda function, items, _: (function(one) for one in items))
            problem = uploading.Uploader(url, run, True).finish(30)
        steps.add(open_backup(url, "last").record.step)
        assert uploading.Uploader(url, run, True).finish(30) is None
        assert files_of(tmp_path / str(allowed) / "checkpoints") == files_of(run.path / "checkpoints")
        if problem is None:
            break
    assert steps == {8, 16} and allowed > 10


def test_training_does_not_wait_for_an_upload(copy, tmp_path, monkeypatch):
    class Gate(gan_dist.Callback):
        def on_log(self, step, values):
            if step == 16:
                last_step.set()

    last_step, real = threading.Event(), Store.write
    monkeypatch.setattr(Store, "write", lambda *a: real(*a) if last_step.wait(120) else pytest.fail("it waited"))
    gan_dist.fit(out=tmp_path / "run", backup=copy, callbacks=[Gate()])
    assert gan_dist.load(copy).step == 16


def test_a_job_that_has_been_replaced_stops_uploading(copy, tmp_path, impatient):
    shutil.copytree(tmp_path / "run", tmp_path / "second")
    (tmp_path / "run/metrics.jsonl").write_text("first")
    (first := uploading.Uploader(copy, RunFolder(tmp_path / "run"), True)).nudge()
    wait_until(lambda: first.step, 30)
    assert uploading.Uploader(copy, RunFolder(tmp_path / "second"), True).finish(30) is None
    assert "taken it over" in first.finish(30) and (tmp_path / "backup/metrics.jsonl").read_text() != "first"


@pytest.mark.slow
def test_a_users_model_opens_from_the_backup_alone(tmp_path):
    model, url = shutil.copy(ROOT / "examples/my_gan.py", tmp_path), f"file://{tmp_path}/backup"
    gan_dist.fit(model, image_size=8, hidden=8, max_images=9, steps=2, stop_at=1, out=tmp_path / "run", backup=url)
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "my_gan.py").unlink()
    assert gan_dist.load(url).generate().shape == (1, 8, 8, 1)
    assert gan_dist.load(gan_dist.fit(out=tmp_path / "run", backup=url)).step == 2


@pytest.mark.slow
def test_a_store_that_goes_down_is_caught_up_with_or_named_at_the_end(server, tmp_path, capfd, impatient):
    class Outage(gan_dist.Callback):
        def __init__(self, until):
            self.until, self.err = until, ""

        def on_log(self, step, values):
            if step in (1, 9):
                server.kill()
            if step == self.until:
                wait_until(self.has_warned, 120)
                server.start()

        def has_warned(self):
            self.err += capfd.readouterr().err
            return "is behind" in self.err

    (tmp_path / "a").write_text("")
    url = server.upload(tmp_path / "a", "runs/a").removesuffix("/a") + "/my run"
    with pytest.raises(gan_dist.UsageError, match="no bucket"):
        gan_dist.fit(**RUN, out=tmp_path / "run", backup="s3://absent/run")
    gan_dist.fit(**RUN, stop_at=8, out=tmp_path / "run", backup=url, callbacks=[outage := Outage(5)])
    assert (outage.err + capfd.readouterr().err).count("warning") == 1 and gan_dist.load(url).step == 8
    try:
        with pytest.raises(Failure, match=r"is behind.* the same command uploads it") as behind:
            gan_dist.fit(out=tmp_path / "run", backup=url, callbacks=[Outage(None)])
        assert behind.value.status == 1
        with pytest.raises(Failure, match="could not be read"):
            gan_dist.fit(**RUN, out=tmp_path / "empty", backup=url, timeout=2)
    finally:
        server.start()
    gan_dist.fit(out=tmp_path / "run", backup=url)
    assert gan_dist.load(url).step == 16 and not (tmp_path / "empty").exists()
