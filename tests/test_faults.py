"""What goes wrong on clusters, done to real processes."""

import contextlib
import resource
import signal
import sys

import pytest
from helpers import (
    PROGRAMS,
    differing,
    finish,
    fit_on_ranks,
    flags,
    metrics,
    on_ranks,
    processes_of,
    ranks_of,
    started,
    tensors,
    wait_until,
)

import gan_dist
from gan_dist.output.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
FAULTY = dict(model=PROGRAMS / "faulty_gan.py", precision="float32")
ENDLESS = FAULTY | dict(steps=10**7, log_every=5, sample_every=0, checkpoint_every=0)


@contextlib.contextmanager
def training(folder, launcher="horovodrun", **settings):
    """Two ranks that have got going. Yields the launcher and the ranks."""
    log, run = folder / "job.log", folder / "run"
    lines = len(metrics(run))
    with started(
        on_ranks(2, "-m", "gan_dist.train", *flags(**ENDLESS | settings, out=run), launcher=launcher), log
    ) as job:
        wait_until(lambda: len(metrics(run)) > lines or job.poll() is not None, 120, log)
        yield job, ranks_of(log)


def ended(job, folder, seconds=30):
    wait_until(lambda: job.poll() is not None and not processes_of(folder / "job.log"), seconds, folder / "job.log")
    return job.returncode, (folder / "job.log").read_text()


@pytest.mark.parametrize(
    ("number", "rank", "launcher", "sync"),
    [
        (signal.SIGTERM, 1, "horovodrun", "sync-sgd"),
        (signal.SIGINT, 0, "gloo", "sync-sgd"),
        (signal.SIGUSR1, 1, "mpirun", "async-sgd"),
    ],
)
def test_a_signal_to_any_rank_saves_and_asks_for_a_requeue(tmp_path, refused, number, rank, launcher, sync):
    with training(tmp_path, launcher, sync=sync) as (job, ranks):
        assert "Another job" in refused("train", "--out", tmp_path / "run")
        ranks[rank].send_signal(number)
        status, text = ended(job, tmp_path)
    step = gan_dist.load(tmp_path / "run").step
    assert (
        status == 75
        and f"Stopped by a signal at step {step}." in text
        and metrics(tmp_path / "run")[-1]["step"] == step
    )


@pytest.mark.parametrize(
    ("number", "launcher"), [(signal.SIGTERM, "horovodrun"), (signal.SIGKILL, "horovodrun"), (signal.SIGKILL, "gloo")]
)
def test_no_rank_outlives_its_launcher(tmp_path, number, launcher):
    with training(tmp_path, launcher) as (job, ranks):
        assert len(ranks) == 2
        job.send_signal(number)
        wait_until(lambda: not ranks_of(tmp_path / "job.log"), 30, tmp_path / "job.log")


@pytest.mark.parametrize(
    ("fault", "comm", "rank"), [("raise", "horovod", 1), ("raise", "mpi", 1), ("all-raise", "horovod", 0)]
)
def test_an_exception_ends_the_job_and_is_shown_once(tmp_path, fault, comm, rank):
    with training(tmp_path, fault=fault, fault_from=20, comm=comm) as (job, _):
        status, text = ended(job, tmp_path)
    assert status == 1 and text.count("Traceback") == text.count("error on rank") == 1
    assert f"error on rank {rank}" in text and "RuntimeError: the test's own fault" in text


def test_kill_9_in_a_save_loses_nothing_and_leaves_no_lock(tmp_path):
    run = tmp_path / "run"
    with training(tmp_path, checkpoint_every=1) as (job, ranks):

        def caught_saving():
            ranks[0].resume()
            while not list(run.glob("checkpoints/.*.partial")):
                assert job.poll() is None
            ranks[0].suspend()
            wait_until(lambda: ranks[0].status() == "stopped", 10)
            return list(run.glob("checkpoints/.*.partial"))

        wait_until(caught_saving, 60)
        ranks[0].kill()
        assert ended(job, tmp_path)[0] != 0
    saved = max(RunFolder(run).checkpoints())
    assert gan_dist.load(gan_dist.fit(out=run, stop_at=saved + 1)).step == saved + 1 and not list(
        run.rglob("*.partial")
    )


@pytest.mark.parametrize("rank", [0, 1])
def test_a_frozen_rank_ends_the_job(tmp_path, rank):
    with training(tmp_path, timeout=3) as (job, ranks):
        ranks[rank].suspend()
        status, text = ended(job, tmp_path)
    assert status != 0 and f"rank {rank} has been silent" in text


def test_a_step_that_hangs_in_a_living_rank_ends_the_job(tmp_path):
    with training(tmp_path, timeout=3, fault="hang", fault_from=20) as (job, _):
        status, text = ended(job, tmp_path)
    assert status != 0 and "a step has not ended" in text


def test_slow_work_is_no_fault_and_bad_numbers_are_skipped_together(tmp_path):
    def run(name, **settings):
        return FAULTY | dict(steps=20, checkpoint_every=2, out=tmp_path / name) | settings

    batch = [
        run("slow", fault="slow-compile", timeout=3),
        run("nan", fault="nan", fault_steps=2),
        run("inf", fault="inf", fault_steps=4, bitwise=True),  # two groups a rank, so two steps
        run("diverged", fault="nan", refused=True),
        run("sound", stop_at=3),
    ]
    text = fit_on_ranks(2, batch, tmp_path)
    assert gan_dist.load(tmp_path / "slow").step == 20
    assert [tensors(tmp_path / name)["optimizer/generator/iteration"] for name in ("nan", "inf")] == [18, 17]
    assert not any("drift_repairs" in line for name in ("nan", "inf") for line in metrics(tmp_path / name))
    assert metrics(tmp_path / "nan")[-1]["skipped_updates"] == 2
    assert text.count("status 1: Training has diverged") == 2
    # Its updates were sound for 3 steps. What it saved after 3 more that were skipped is what those 3 gave.
    saved, sound = tensors(tmp_path / "diverged", 6), tensors(tmp_path / "sound")
    assert not [name for name in differing(saved, sound) if not name.startswith("ema/")]
    assert max(RunFolder(tmp_path / "diverged").checkpoints()) == 6


def test_a_full_disk_is_a_clear_error_and_spares_earlier_checkpoints(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    run = gan_dist.fit(steps=1, max_images=9, sample_every=0, width=8, precision="float32", out=tmp_path / "run")
    before = RunFolder(run).checkpoint_path(1).read_bytes()
    command = [sys.executable, "-m", "gan_dist.train", "--out", run, "--steps", 9, "--checkpoint-every", 1]
    text = finish(command, tmp_path, status=1, preexec_fn=limit)
    assert "Cannot write" in text and "Free some disk space" in text and "Traceback" not in text
    assert [path.read_bytes() for path in (run / "checkpoints").iterdir()] == [before]
