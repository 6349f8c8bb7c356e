"""launch/mpijob.yaml, with the image's scripts and SSH settings. The operator's part is played by tests/pods.py."""

import os
import sys

import namespaces
import pytest
import s3
import yaml
from helpers import PROGRAMS, ROOT, finish

from gan_dist.distributed.supervision.elastic import ElasticSettings, parse_hosts
from gan_dist.settings.flags import Parser
from gan_dist.settings.schema import check


def test_the_manifests_counts_agree():
    spec = yaml.safe_load((ROOT / "launch/mpijob.yaml").read_text())["spec"]
    launcher, worker = (spec["mpiReplicaSpecs"][role] for role in ("Launcher", "Worker"))
    words = launcher["template"]["spec"]["containers"][0]["args"]
    s = ElasticSettings(**check(ElasticSettings, Parser("", None, ElasticSettings).given(words[2 : words.index("--")])))
    gpus = worker["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert s.slots == spec["slotsPerWorker"] == gpus and s.max_workers == gpus * worker["replicas"]
    assert parse_hosts("a.job.svc\nb:2\n", s.slots) == {"a.job.svc": gpus, "b": 2}


def test_the_manifest_replaces_workers_is_evicted_last_and_gives_up_on_a_mistake():
    spec = yaml.safe_load((ROOT / "launch/mpijob.yaml").read_text())["spec"]
    assert spec["runPolicy"]["backoffLimit"] <= 2
    for role in spec["mpiReplicaSpecs"].values():
        resources = role["template"]["spec"]["containers"][0]["resources"]
        assert role["restartPolicy"] == "OnFailure"
        assert resources["requests"] == resources["limits"] and {"cpu", "memory"} <= resources["limits"].keys()


@pytest.mark.cluster
@pytest.mark.cpu
def test_a_job_whose_pods_keep_vanishing_ends_with_the_bits_of_an_unbroken_run(tmp_path):
    if reason := namespaces.obstacle() or (not s3.Minio.is_installed() and "minio is not installed"):
        pytest.fail(reason, pytrace=False)
    kills = int(os.environ.get("GAN_DIST_KILLS", 3))
    program = ["unshare", "--net", sys.executable, PROGRAMS / "vanishing_pods.py", tmp_path, kills]
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    text = finish(program, tmp_path, env=env, timeout=300 * (kills + 1))
    print(text)
    assert text.count("with step") == kills and "has the bits of an unbroken run" in text
