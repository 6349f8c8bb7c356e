"""A cache and a run folder on a file system that has no flock, as many clusters have."""

import contextlib
import errno
import fcntl
import re
import signal
import sys

import pytest
from containers import png, write_shards
from helpers import TINY, finish, flags, noise, on_ranks, started, wait_until
from scenes import photo, save

from gan_dist import files
from gan_dist.errors import UsageError
from gan_dist.run_storage.folder import RunFolder

NO_FLOCK = """import errno, fcntl
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(NO_FLOCK)
    return {"PYTHONPATH": str(tmp_path / "site"), "GAN_DIST_CACHE": str(tmp_path / "cache")}


@pytest.fixture
def no_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("second", [False, True])
def test_only_shared_locks_go_together(tmp_path, no_flock, first, second):
    with files.locked(tmp_path / "lock", shared=first), files.locked(tmp_path / "lock", False, second) as held:
        assert held == (first and second)
    with files.locked(tmp_path / "lock", wait=False) as held:
        assert held


def test_the_lock_of_a_killed_process_runs_out(tmp_path, env, no_flock, monkeypatch):
    hold = (
        "import os, sys, pathlib; from gan_dist import files; files.LEASE_SECONDS = 1.2\n"
        "with files.locked(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    finish([sys.executable, "-c", hold, tmp_path / "lock"], tmp_path, env=env)
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.2)
    with files.locked(tmp_path / "lock") as held:
        assert held


@pytest.mark.slow
def test_a_run_folder_takes_one_job_and_the_next_once_that_has_stalled(tmp_path, env, no_flock, monkeypatch):
    job = (
        "import sys, time; from gan_dist import files; files.LEASE_SECONDS = 1.2\n"
        "from gan_dist.run_storage.folder import RunFolder\n"
        "(folder := RunFolder(sys.argv[1])).lock(); print('locked', flush=True)\n"
        "while True: folder.prune(1, 0); time.sleep(0.05)"
    )
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.2)
    with started([sys.executable, "-c", job, tmp_path / "run"], log := tmp_path / "log", env) as first:
        wait_until(lambda: "locked" in log.read_text(), 60, log)
        with pytest.raises(UsageError, match="Another job"):
            RunFolder(tmp_path / "run").lock()
        first.send_signal(signal.SIGSTOP)
        (second := RunFolder(tmp_path / "run")).lock()
        first.send_signal(signal.SIGCONT)
        assert first.wait(60) == 1 and "its lease" in log.read_text()
        second.unlock()


@pytest.mark.slow
def test_four_commands_at_once_build_one_cache(tmp_path, env):
    data = save(tmp_path / "data", "{}.png", (photo(i, 128, 128) for i in range(200)))
    for attempt in range(3):
        logs, own = (
            [tmp_path / f"{i}.log" for i in range(4)],
            env | {"GAN_DIST_CACHE": str(tmp_path / f"cache{attempt}")},
        )
        with contextlib.ExitStack() as stack:
            words = [sys.executable, "-m", "gan_dist.prepare", data, "--image-size", 64, "--out"]
            jobs = [stack.enter_context(started([*words, log.with_suffix(".npz")], log, own)) for log in logs]
            assert [job.wait(300) for job in jobs] == [0] * 4, [log.read_text() for log in logs]
        assert len({re.search(r"200 used.*fingerprint (\w+)", log.read_text())[1] for log in logs}) == 1


@pytest.mark.cpu
@pytest.mark.slow
def test_the_ranks_of_a_job_share_the_unpacking_and_the_cache(tmp_path, env):
    data = write_shards(tmp_path / "data", list(map(png, noise(0, 90, 16, 16, 3))), [0, 1] * 45, "tar.gz", 6)
    words = flags(**TINY | dict(max_images=90), data=data, steps=1, eager=True, out=tmp_path / "run")
    assert "90 images in 2 classes" in finish(on_ranks(2, "-m", "gan_dist.train", *words), tmp_path, env=env)
