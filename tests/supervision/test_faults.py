"""What goes wrong on clusters, done to real processes."""

import contextlib
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading

import pytest
from helpers import (
    MODELS,
    PROGRAMS,
    ROOT,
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
from gan_dist.distributed.supervision import signals, spawning, watchdog
from gan_dist.protocol import registry
from gan_dist.run_storage.folder import RunFolder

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
    ("number", "launcher"),
    [
        (signal.SIGINT, "horovodrun"),
        (signal.SIGHUP, "horovodrun"),
        (signal.SIGTERM, "horovodrun"),
        (signal.SIGINT, "gloo"),
        (signal.SIGHUP, "gloo"),
    ],
)
def test_ctrl_c_or_a_closed_terminal_saves_a_launchers_job(tmp_path, number, launcher):
    with training(tmp_path, launcher, fault="slow-save") as (job, _):
        os.killpg(job.pid, number)
        status, _ = ended(job, tmp_path)
    assert gan_dist.load(tmp_path / "run").step == metrics(tmp_path / "run")[-1]["step"]
    assert status == 75 or launcher == "gloo"


def test_a_lone_process_saves_when_its_terminal_closes(tmp_path):
    terminal, line = os.openpty()
    command = ["setsid", "--ctty", sys.executable, "-m", "gan_dist.train", *flags(**ENDLESS, out=tmp_path)]
    with subprocess.Popen(command, stdin=line, stdout=line, stderr=line) as job:
        os.close(line)
        try:
            wait_until(lambda: os.read(terminal, 2**16) and metrics(tmp_path), 120)
            os.close(terminal)
            assert job.wait(60) == 75
        finally:
            job.kill()
    assert gan_dist.load(tmp_path).step == metrics(tmp_path)[-1]["step"]


def test_nohup_is_respected():
    before, asked = signal.signal(signal.SIGHUP, signal.SIG_IGN), threading.Event()
    with signals.deferred(asked, *signals.STOPPING):
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, before)
    assert not asked.is_set()


def test_strangers_at_the_watchdogs_port_hold_nobody_up():
    token = bytes(range(16))
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        silent, curious, rude, rank = (
            stack.enter_context(socket.create_connection(server.getsockname())) for _ in range(4)
        )
        curious.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        rude.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        rude.close()
        rank.sendall(token + (1).to_bytes(4))
        with watchdog._admit(server, token, 1)[1] as link:
            link.send(b".")
            assert (rank.recv(1), silent.recv(1)) == (b".", b"")


@pytest.mark.parametrize("launcher", ["horovodrun", "gloo"])
def test_no_rank_outlives_its_launcher(tmp_path, launcher):
    with training(tmp_path, launcher) as (job, ranks):
        assert len(ranks) == 2
        job.kill()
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
        run("diverged", fault="nan", fault_from=9, refused=True),
        run("sound", stop_at=9),
        run("async", fault="nan", fault_from=0, fault_steps=1, sync="async-sgd", steps=200, checkpoint_every=0),
        run("sma", fault="nan-gradient", fault_steps=2, sync="sma"),
    ]
    text = fit_on_ranks(2, batch, tmp_path)
    assert gan_dist.load(tmp_path / "slow").step == 20
    assert [tensors(tmp_path / name)["optimizer/generator/iteration"] for name in ("nan", "inf")] == [18, 17]
    assert not any("drift_repairs" in line for name in ("nan", "inf") for line in metrics(tmp_path / name))
    assert metrics(tmp_path / "nan")[-1]["skipped_updates"] == 2
    assert [sum(line.get("skipped_updates", 0) for line in metrics(tmp_path / x)) for x in ("async", "sma")] == [1, 2]
    assert text.count("status 1: Training has diverged") == 2
    # Its updates were sound for 9 steps. What it saved after 3 more that were skipped is what those 9 gave.
    saved, sound = tensors(tmp_path / "diverged/checkpoints/step-00000012.diverged"), tensors(tmp_path / "sound")
    assert not [name for name in differing(saved, sound) if not name.startswith("ema/")]
    assert max(RunFolder(tmp_path / "diverged").checkpoints()) == 4 and "resumes from step 4" in text


def test_a_full_disk_is_a_clear_error_and_spares_earlier_checkpoints(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    run = gan_dist.fit(steps=1, max_images=9, sample_every=0, width=8, precision="float32", out=tmp_path / "run")
    before = RunFolder(run).checkpoint_path(1).read_bytes()
    command = [sys.executable, "-m", "gan_dist.train", "--out", run, "--steps", 9, "--checkpoint-every", 1]
    text = finish(command, tmp_path, status=1, preexec_fn=limit)
    assert "Cannot write" in text and "Free some disk space" in text and "Traceback" not in text
    assert [path.read_bytes() for path in (run / "checkpoints").iterdir()] == [before]


@pytest.mark.parametrize("kind", ["savedmodel", "keras", "onnx"])
def test_a_full_disk_in_an_export_is_a_clear_error_too(tmp_path, kind):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    run, out = ROOT / "tests/fixtures/release-1/dcgan/run", tmp_path / "out"
    command = [sys.executable, "-m", "gan_dist.export", run, "--format", kind, "--out", out / f"g.{kind}"]
    text = finish(command, tmp_path, status=1, preexec_fn=limit)
    assert "Free some disk space" in text and "Traceback" not in text and not list(out.iterdir())


@pytest.mark.parametrize("delay", [0.0, 0.4])
def test_ctrl_c_just_as_the_workers_start_saves_and_stops(tmp_path, monkeypatch, delay):
    def launched(*arguments, **env):
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
        return plain(*arguments, **env)

    plain = spawning.launched
    monkeypatch.setattr(spawning, "launched", launched)
    with pytest.raises(SystemExit) as stopped:
        gan_dist.fit(**FAULTY, workers=2, steps=10**6, out=tmp_path)
    assert stopped.value.code == 75 and gan_dist.load(tmp_path).step < 10


@pytest.mark.parametrize("part", ["preview", "generate", "scores", "log"])
@pytest.mark.callback_fails
def test_a_failure_beside_the_training_is_one_warning(tmp_path, monkeypatch, capfd, part):
    def fail(*args):
        raise KeyError("the test's own fault")

    model = gan_dist.AdversarialModel
    targets = {"scores": ("gan_dist.metrics.scorer.Scorer.score",), "log": ("gan_dist.run_storage.logs.Log.write",)}
    monkeypatch.setattr(*targets.get(part, (model, part)), fail)
    run = gan_dist.fit(**FAULTY, steps=4, eval_every=2, eval_count=8, sample_every=2, eager=True, out=tmp_path)
    text = capfd.readouterr().err
    assert gan_dist.load(run).step == 4 and "Traceback" not in text
    assert text.count("the test's own fault") == 1 or (part == "generate" and "own fault" in text)


def test_the_checkpoint_comes_before_the_score_and_the_samples(tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    for name, target in enumerate(["gan_dist.Model.preview", "gan_dist.metrics.scorer.Scorer.score"]):
        monkeypatch.setattr(target, interrupt)
        with pytest.raises(KeyboardInterrupt):
            gan_dist.fit(**FAULTY, steps=2, eval_every=2, eval_count=8, eager=True, out=tmp_path / str(name))
        assert gan_dist.load(tmp_path / str(name)).step == 2


def test_a_translator_with_no_preview_of_its_own_shows_its_translations(tmp_path, capfd):
    class Plain(registry.find("cyclegan")):
        preview = gan_dist.Model.preview

    run = gan_dist.fit(**MODELS["cyclegan"] | dict(model=Plain, steps=0, out=tmp_path))
    assert RunFolder(run).samples() and "failed" not in capfd.readouterr().err
