import random
import signal
import sys
import time

import pytest
from helpers import (
    PROGRAMS,
    differing,
    finish,
    flags,
    metrics,
    ranks_of,
    started,
    tensors,
    wait_until,
)

import gan_dist
from gan_dist.distributed.supervision.elastic import parse_hosts, place
from gan_dist.errors import UsageError

RUN = dict(
    model=PROGRAMS / "faulty_gan.py", bitwise=True, steps=10**6, log_every=1, sample_every=0, checkpoint_every=25
)


def elastic(folder, *own, **train):
    options = ["--discover", f"cat '{folder}/hosts'", "--max-workers", 4, "--poll-seconds", 0.3, *own]
    return [sys.executable, "-m", "gan_dist.elastic", *options, "--", *flags(**train, out=folder / "run")]


def offer(folder, slots):
    (folder / "next").write_text(f"localhost:{slots}\n")
    (folder / "next").replace(folder / "hosts")


def test_hosts_are_read_and_placed():
    assert parse_hosts("\ufeffa:2\r\n\nb  # spare\nc slots=4\n") == {"a": 2, "b": 1, "c": 4}
    with pytest.raises(UsageError, match="HOST:SLOTS"):
        parse_hosts("-oProxyCommand=x")
    assert place({"new": 4, "a": 2, "b": 2}, 3, {"a": 2, "gone": 1}) == {"a": 2, "new": 1}


def test_retries_and_waiting_are_bounded(tmp_path):
    offer(tmp_path, 1)
    text = finish(elastic(tmp_path, "--launcher", "false", "--retries", 2), tmp_path, status=1)
    assert text.count("launching") == 3 and "Giving up" in text
    assert "1 slots" in finish(elastic(tmp_path, "--min-workers", 2, "--wait-seconds", 0.5), tmp_path, status=1)
    assert finish(elastic(tmp_path, seed="x"), tmp_path, status=2).count("launching") == 1


@pytest.mark.cpu
@pytest.mark.cluster
def test_ten_kills_on_one_to_four_workers_change_no_bit(tmp_path):
    chance, log, run = random.Random(0), tmp_path / "job.log", tmp_path / "run"
    counts = [2, 3, 1, 4, 2, 1, 3, 2, 1, 2, 1, 2]

    def training(launches):
        started_last = log.read_text().split("launching")[launches:]
        return started_last and "run folder" in started_last[0]

    offer(tmp_path, counts[0])
    with started(elastic(tmp_path, **RUN), log) as job:
        for launch, slots in enumerate(counts[1:], start=1):
            wait_until(lambda launch=launch: training(launch), 120, log)
            time.sleep(chance.uniform(0.3, 4))  # some are still compiling, some stepping, some saving
            if launch <= 10:
                chance.choice(list(ranks_of(log).values())).kill()
                wait_until(lambda launch=launch: f"retry {launch} of" in log.read_text(), 60, log)
            offer(tmp_path, slots)  # the last time, this alone has to move the job
        wait_until(lambda: training(len(counts)), 120, log)
        job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 75
    assert all(f"launching {count} workers" in log.read_text() for count in (1, 2, 3, 4))
    step = gan_dist.load(run).step
    assert step > 50 and [line["step"] for line in metrics(run)] == list(range(1, step + 1))
    assert not differing(tensors(run), tensors(gan_dist.fit(**RUN, stop_at=step, out=tmp_path / "unbroken")))
