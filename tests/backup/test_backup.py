"""--backup, on a file system and on a real S3 server on loopback."""

import functools
import json
import os
import shutil
import signal
import threading

import numpy as np
import pytest
from helpers import ROOT, TINY, differing, flags, metrics, tensors, wait_until, write_images
from s3_fixtures import running, server, settings_of_the_client  # noqa: F401

import gan_dist
from gan_dist import files, remote
from gan_dist.errors import Failure
from gan_dist.remote import local
from gan_dist.remote.local import LocalStore
from gan_dist.remote.store import Denied
from gan_dist.run_storage.backup import uploading
from gan_dist.run_storage.backup.mirror import Displaced, Mirror
from gan_dist.run_storage.backup.restoring import Restoration
from gan_dist.run_storage.backup.scratch import Scratch
from gan_dist.run_storage.folder import RunFolder

RUN = TINY | dict(bitwise=True, steps=16, log_every=1, checkpoint_every=2, sample_every=4, keep_checkpoints=2)


def files_of(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def checkpoints_of(folder):
    return {step: path.read_bytes() for step, path in RunFolder(folder).checkpoints().items()}


def spoil(folder, *steps):
    for path in map(RunFolder(folder).checkpoint_path, steps):
        path.write_bytes(path.read_bytes()[:-1] + b"\x07")


def mirror_of(url, folder):
    restoration = Restoration(url, RunFolder(folder))
    return Mirror(url, restoration.folder_side, restoration.scratch)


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
    kept = {name for name in files_of(restored) if not name.startswith(("tensorboard", ".lock", ".pruned"))}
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
    assert "cannot have a query" in why("new", "s3://bucket/run?token=hunter2")
    assert "began from scratch" in why("new", init_from=tmp_path / "twin")
    for out, url in (("same", "same"), ("outer", "outer/inner"), ("outer/inner", "outer")):
        assert "overlap" in why(out, f"file://{tmp_path}/{url}")
    assert "is a file" in why("new", f"{copy}/backup.json")
    assert files_of(tmp_path) == before
    data = write_images(tmp_path / "data", [f"{row}.png" for row in range(8)])
    assert "inside the data" in why("new", f"file://{data}/store", data=data)


def test_a_store_is_its_owners_before_the_first_checkpoint(tmp_path, refused):
    class Crash(gan_dist.Callback):
        def on_log(self, step, values):
            raise SystemExit(9)

    given = RUN | dict(eager=True, steps=2, backup=f"file://{tmp_path}/store")
    with pytest.raises(SystemExit):
        gan_dist.fit(**given, out=tmp_path / "first", callbacks=[Crash()])
    assert "yet to save" in refused("train", *flags(**given, seed=1, out=tmp_path / "second"))
    gan_dist.fit(**given, out=tmp_path / "another-disk")
    assert gan_dist.load(given["backup"]).step == 2 and not (tmp_path / "second").exists()


def test_an_index_cannot_name_a_file_outside_the_run(copy, tmp_path):
    index = json.loads((path := tmp_path / "backup/backup.json").read_text())
    path.write_text(json.dumps(index | {"loose": ["../run/config.toml"]}))
    mirror_of(copy, tmp_path / "run").update()
    assert (tmp_path / "run/config.toml").exists() and json.loads(path.read_text())["loose"] == []


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


MISHAPS = {
    "the newest is spoilt": lambda run, store: spoil(run, 8),
    "an older one is spoilt": lambda run, store: spoil(run, 6),
    "the best is cut short": lambda run, store: cut_short(RunFolder(run).checkpoint_path(RunFolder(run).best())),
    "all are spoilt": lambda run, store: spoil(run, *checkpoints_of(run)),
    "all are gone": lambda run, store: shutil.rmtree(run / "checkpoints"),
    "the log is gone": lambda run, store: (run / "metrics.jsonl").unlink(),
    "the samples are gone": lambda run, store: shutil.rmtree(run / "samples"),
    "the ID is gone": lambda run, store: (run / ".backup").unlink(),
    "the store's are spoilt": lambda run, store: spoil(store, *checkpoints_of(store)),
    "the store's are gone": lambda run, store: shutil.rmtree(store / "checkpoints"),
    "each side has lost another": lambda run, store: (spoil(run, 8), spoil(store, 6)),
    "the index is empty": lambda run, store: (shutil.rmtree(run), (store / "backup.json").write_text("")),
    "the index is gone": lambda run, store: (spoil(run, 8), (store / "backup.json").unlink()),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_each_side_mends_the_other(mishap, copy, tmp_path, command):
    run, store = tmp_path / "run", tmp_path / "backup"
    sound, names, log, best = checkpoints_of(run), files_of(store), metrics(run), RunFolder(run).best()
    MISHAPS[mishap](run, store)
    status, text = command("train", *flags(**RUN, stop_at=8, out=run, backup=copy))
    assert status == 0 and "already at step 8" in text, text
    assert checkpoints_of(run) == checkpoints_of(store) == sound and metrics(run) == metrics(store) == log
    assert files_of(store) == names and json.loads((store / "backup.json").read_text())["best"] == best


def test_a_store_without_its_index_or_its_animation_still_opens(copy, tmp_path):
    (tmp_path / "backup/progress.gif").unlink()
    assert gan_dist.load(gan_dist.fit(**RUN, stop_at=8, out=tmp_path / "empty", backup=copy)).step == 8
    (tmp_path / "backup/backup.json").write_text("")
    assert [gan_dist.load(copy, checkpoint=which).step for which in ("last", "best")] == [
        8,
        RunFolder(tmp_path / "run").best(),
    ]


def test_a_store_that_is_ahead_and_damaged_is_passed_over(copy, tmp_path, refused):
    old = shutil.copytree(tmp_path / "run", tmp_path / "old")
    gan_dist.fit(out=tmp_path / "run", backup=copy, stop_at=12, eager=True)
    spoil(tmp_path / "backup", *checkpoints_of(tmp_path / "backup"))
    assert "No checkpoint of" in refused("train", *flags(**RUN, out=tmp_path / "empty", backup=copy))
    sound = checkpoints_of(old)
    gan_dist.fit(out=old, backup=copy, stop_at=8)
    assert checkpoints_of(old) == sound and gan_dist.load(copy).step == 8


def test_a_store_that_cannot_be_written_is_found_at_once_even_if_it_seems_ahead(copy, tmp_path, monkeypatch):
    RunFolder(tmp_path / "run").checkpoint_path(8).unlink()

    def refuse(*_):
        raise Denied("read-only")

    monkeypatch.setattr(LocalStore, "write", refuse)
    with pytest.raises(Denied):
        uploading.Uploader(mirror_of(copy, tmp_path / "run"))


def test_a_slow_job_on_an_old_copy_leaves_the_newer_backup_alone(copy, tmp_path):
    slow = mirror_of(copy, shutil.copytree(tmp_path / "run", tmp_path / "old"))
    gan_dist.fit(out=tmp_path / "run", backup=copy, stop_at=12, eager=True)
    before = {name: (tmp_path / "backup" / name).read_bytes() for name in files_of(tmp_path / "backup")}
    assert "it has step 12" in uploading.Uploader(slow).finish(30)
    assert before == {name: (tmp_path / "backup" / name).read_bytes() for name in files_of(tmp_path / "backup")}


@pytest.mark.slow
def test_copies_that_went_on_differently_do_not_overwrite_each_other(copy, tmp_path, refused):
    go_on = functools.partial(gan_dist.fit, eager=True, eval_every=0)
    twin, other = (shutil.copytree(tmp_path / "run", tmp_path / name) for name in ("twin", "other"))
    go_on(out=tmp_path / "run", stop_at=10, backup=copy)
    stored, own = checkpoints_of(tmp_path / "backup"), checkpoints_of(go_on(out=other, stop_at=10, steps=99))
    assert "went on differently, with --steps 16" in refused("train", *flags(out=other, backup=copy))
    assert checkpoints_of(other) == own and checkpoints_of(tmp_path / "backup") == stored
    go_on(out=go_on(out=twin, stop_at=10), backup=copy)  # as when a host was cut off, and comes back
    assert checkpoints_of(tmp_path / "backup")[10] == stored[10] and gan_dist.load(copy).step == 16


@pytest.mark.slow
def test_a_store_that_is_not_mounted_is_down(copy, tmp_path, impatient, command):
    url, best = f"file://{tmp_path}/mount/backup", RunFolder(tmp_path / "run").best()
    status, text = command("train", *flags(**RUN, timeout=0.2, out=tmp_path / "empty", backup=url))
    assert status == 1 and "Mount it" in text and not {"mount", "empty"} & set(os.listdir(tmp_path))

    class Mounting(gan_dist.Callback):
        def on_log(self, step, values):
            if step == 10:
                (tmp_path / "share").rename(tmp_path / "mount")

    shutil.copytree(tmp_path / "backup", tmp_path / "share/backup")
    RunFolder(tmp_path / "run").checkpoint_path(best).unlink()
    (tmp_path / "run/metrics.jsonl").unlink()
    gan_dist.fit(out=tmp_path / "run", backup=url, timeout=2, stop_at=12, eval_every=0, callbacks=[Mounting()])
    assert gan_dist.load(url, checkpoint="best").step == best
    assert [line["step"] for line in metrics(tmp_path / "mount/backup")] == list(range(1, 13))


@pytest.mark.slow
def test_a_signal_while_the_store_is_down_still_asks_to_be_queued_again(copy, tmp_path, impatient):
    class Preemption(gan_dist.Callback):
        def on_log(self, step, values):
            os.kill(os.getpid(), signal.SIGTERM)

    url = f"file://{tmp_path}/absent/backup"
    with pytest.raises(SystemExit) as stopped:
        gan_dist.fit(out=tmp_path / "run", backup=url, timeout=2, eager=True, callbacks=[Preemption()])
    assert stopped.value.code == 75 and gan_dist.load(tmp_path / "run").step > 8


def test_a_store_that_hangs_is_not_waited_for(copy, tmp_path, impatient, monkeypatch):
    uploader, released = uploading.Uploader(mirror_of(copy, tmp_path / "run")), threading.Event()
    monkeypatch.setattr(LocalStore, "check_place", lambda *_: released.wait())
    assert uploader.finish(None) == "it does not answer"
    released.set()


@pytest.mark.parametrize("side", ["run", "backup"])
def test_a_checkpoint_that_cannot_be_read_is_passed_over_and_kept(side, copy, tmp_path):
    (path := RunFolder(tmp_path / side).checkpoint_path(8)).unlink()
    path.symlink_to("/proc/self/mem")  # reading its start gives EIO
    out = gan_dist.fit(**RUN, stop_at=6, timeout=1, out=tmp_path / side.replace("backup", "empty"), backup=copy)
    assert gan_dist.load(out).step == (8 if side == "run" else 6)
    assert any(each.is_symlink() for each in path.parent.iterdir())


def test_what_is_stored_is_synced_before_anything_is_deleted(copy, tmp_path, monkeypatch):
    mirror, events = mirror_of(copy, gan_dist.fit(out=tmp_path / "run", stop_at=12, eager=True)), []
    for module in (files, local):
        monkeypatch.setattr(
            module, "sync", lambda path: events.append(path.parent.name if path.is_file() else path.name)
        )
    monkeypatch.setattr(LocalStore, "remove", lambda *a, real=LocalStore.remove: (events.append("deleted"), real(*a)))
    mirror.update()
    assert events[: events.index("deleted")].count("checkpoints") >= 2


def test_what_a_killed_job_left_is_cleared(copy, tmp_path):
    litter = [
        Scratch().path.parents[1] / "job-1/run/a",
        tmp_path / f"backup/.{'0' * 32}.partial",
    ]
    for path in litter:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    living = Restoration(copy, RunFolder(tmp_path / "empty"))
    mirror_of(copy, tmp_path / "run").update()
    assert not any(path.exists() for path in litter) and living.to_resume().record.step == 8


@pytest.mark.parametrize("name", [path.name for path in (ROOT / "tests/fixtures/backups").iterdir()])
def test_the_backup_of_an_earlier_release_resumes(name, tmp_path):
    url = f"file://{shutil.copytree(ROOT / 'tests/fixtures/backups' / name, tmp_path / 'store')}"
    assert (gan_dist.load(url).step, gan_dist.load(url, checkpoint="best").step) == (
        4,
        RunFolder(tmp_path / "store").best(),
    )
    run = gan_dist.fit(out=tmp_path / "run", backup=url, steps=8, eager=True)
    assert [line["step"] for line in metrics(run)] == list(range(1, 9))
    assert checkpoints_of(tmp_path / "store") == checkpoints_of(run) and gan_dist.load(url).step == 8


def test_training_does_not_wait_for_an_upload(copy, tmp_path, monkeypatch):
    class Gate(gan_dist.Callback):
        def on_log(self, step, values):
            if step == 16:
                last_step.set()

    last_step, real = threading.Event(), LocalStore.upload

    def held_up(*arguments):
        assert threading.current_thread() is threading.main_thread() or last_step.wait(120)
        real(*arguments)

    monkeypatch.setattr(LocalStore, "upload", held_up)
    gan_dist.fit(out=tmp_path / "run", backup=copy, callbacks=[Gate()])
    assert gan_dist.load(copy).step == 16


def test_a_job_that_has_been_replaced_stops_uploading(copy, tmp_path):
    shutil.copytree(tmp_path / "run", tmp_path / "second")
    (tmp_path / "run/metrics.jsonl").write_text("first")
    (first := mirror_of(copy, tmp_path / "run")).claim()
    assert uploading.Uploader(mirror_of(copy, tmp_path / "second")).finish(30) is None
    with pytest.raises(Displaced, match="taken it over"):
        first.update()
    assert (tmp_path / "backup/metrics.jsonl").read_text() != "first"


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


def policy(prefix, *actions):
    only_there = {"StringLike": {"s3:prefix": [f"{prefix}/*"]}}
    return [
        dict(Effect="Allow", Action=["s3:ListBucket"], Resource=["arn:aws:s3:::least"], Condition=only_there),
        dict(
            Effect="Allow", Action=[f"s3:{name}Object" for name in actions], Resource=[f"arn:aws:s3:::least/{prefix}/*"]
        ),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("actions", [("Get", "Put", "Delete"), ("Get", "Put")])
def test_a_store_with_least_privileges(actions, server, tmp_path, monkeypatch, command, refused):
    prefix = f"runs/{len(actions)}"
    data = server.upload(write_images(tmp_path / "data", [f"{row}.png" for row in range(8)]), f"least/{prefix}-data")
    url, reading = f"s3://least/{prefix}", policy(f"{prefix}-data", "Get")
    train = ["train", *flags(**RUN, data=data, eager=True, backup=url)]
    keys = [server.keys_for([*reading, *policy(prefix, *allowed)]) for allowed in (["Get"], actions)]
    for name, value in keys[0].items():
        monkeypatch.setenv(name, value)
    assert "is denied" in refused(*train, "--out", tmp_path / "reader") and not metrics(tmp_path / "reader")
    os.environ.update(keys[1])
    said = [command(*train, "--out", tmp_path / str(step), "--stop-at", step) for step in (8, 16)]
    assert (
        [status for status, _ in said] == [0, 0] and "resuming at 8" in said[1][1] and "warning: The b" not in str(said)
    )
    with remote.patience(2):
        kept = [name for name, _ in remote.store_of(url).walk(url, "checkpoints/")]
        assert gan_dist.load(url).step == 16 and (len(kept) == 2) == ("Delete" in actions)
    assert list(checkpoints_of(tmp_path / "16")) == [14, 16]
