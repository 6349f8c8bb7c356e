"""Two hosts, over SSH."""

import os

import psutil
import pytest
from helpers import (
    PROGRAMS,
    ROOT,
    TINY,
    differing,
    finish,
    flags,
    metrics,
    started,
    tensors,
    wait_until,
    write_images,
)
from namespaces import two_hosts

import gan_dist

pytestmark = [pytest.mark.cluster, pytest.mark.cpu]


@pytest.fixture
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as both:
        yield both


def train(alpha, launcher="horovodrun", **settings):
    return alpha.command("env", f"LAUNCHER={launcher}", ROOT / "launch/ssh.sh", "alpha:1,beta:1", *flags(**settings))


def test_each_launcher_carries_on_a_run_that_only_the_chief_can_see(hosts, tmp_path):
    alpha, beta = hosts
    (tmp_path / "only alpha").mkdir()
    beta.run(f"mount -t tmpfs -o ro tmpfs '{tmp_path}/only alpha'")
    settings = TINY | dict(
        steps=9, bitwise=True, data=write_images(tmp_path / "my photos", [f"{n}.png" for n in range(5)])
    )
    run = tmp_path / "only alpha" / "my run"
    for launcher, comm, stop in (
        ("horovodrun", "auto", 3),
        ("horovodrun --gloo", "auto", 5),
        ("mpirun", "mpi", 7),
        ("mpirun", "tf", 9),
    ):
        text = finish(train(alpha, launcher, **settings, comm=comm, stop_at=stop, out=run), tmp_path, timeout=180)
        assert "2 on 2 hosts" in text and f"at step {stop}" in text and "watchdog" not in text
    assert not differing(tensors(run), tensors(gan_dist.fit(**settings, out=tmp_path / "alone")))


def test_the_optimizers_and_the_doctor_work_across_hosts(hosts, tmp_path):
    launcher = hosts[0].command("env", "COMM=horovod", "horovodrun", "-np", 2, "-H", "alpha:1,beta:1", "python")
    assert finish([*launcher, PROGRAMS / "simulate_optimizers.py"], tmp_path, timeout=180).count("agrees") == 2
    text = finish([*launcher, "-m", "gan_dist.doctor", "--train"], tmp_path, timeout=300)
    assert all(word in text for word in ("rank 1 on beta", "built with MPI, Gloo", "MB/s", "No problems"))
    assert "batch 128" in text and "images/s" in text and " 0% of the time" not in text


@pytest.mark.parametrize("sync", ["sync-sgd", "async-sgd"])
def test_a_cut_link_ends_the_job_on_both_sides(hosts, tmp_path, sync):
    alpha, beta = hosts
    networks = {os.readlink(f"/proc/{host.pid}/ns/net") for host in hosts}

    def ranks():
        found = [
            p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[1:3] == ["-m", "gan_dist.train"]
        ]
        return [p for p in found if os.path.realpath(f"/proc/{p.pid}/ns/net").rpartition("/")[2] in networks]

    settings = dict(
        model=PROGRAMS / "faulty_gan.py", steps=10**7, log_every=5, timeout=4, sync=sync, out=tmp_path / "run"
    )
    with started(train(alpha, **settings), tmp_path / "job.log") as job:
        wait_until(lambda: len(metrics(tmp_path / "run")) > 2, 120, tmp_path / "job.log")
        assert len(ranks()) == 2
        beta.run("ip link set eth0 down")
        wait_until(lambda: job.poll() is not None and not ranks(), 40, tmp_path / "job.log")
    assert job.returncode != 0 and "its link is cut" in (tmp_path / "job.log").read_text()


@pytest.mark.parametrize("launcher", ["mpirun", "horovodrun"])
def test_hosts_that_both_have_dockers_bridge(hosts, tmp_path, launcher):
    for host in hosts:
        host.run("ip link add docker0 type veth peer name container0; ip address add 10.78.0.1/24 dev docker0")
        host.run("ip link set docker0 up; ip link set container0 up")
    text = finish(train(hosts[0], launcher, **TINY, steps=3, out=tmp_path / "run"), tmp_path, timeout=180)
    assert "2 on 2 hosts" in text and "Finished at step 3" in text
