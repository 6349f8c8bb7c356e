"""docker/cluster.sh as root, with a stand-in for Docker. `make test-compose` runs the real one."""

import os

import pytest
from helpers import ROOT, finish

DOCKER = """#!/bin/sh
case "$*" in
  *launcher*) [ "$(stat -c %u "$RUNS/roots")" = 1000 ] && install -o 1000 -g 1000 -d "$RUNS/new" ;;
esac
"""


@pytest.mark.cluster
def test_root_takes_back_only_what_it_lent_and_what_the_containers_made(tmp_path):
    (tmp_path / "docker").write_text(DOCKER)
    (tmp_path / "docker").chmod(0o755)
    (runs := tmp_path / "runs").mkdir()
    for name, owner in (("roots", 0), ("of 1000", 1000), ("of 1001", 1001)):
        (runs / name).touch()
        os.chown(runs / name, owner, owner)
    finish([ROOT / "docker/cluster.sh"], tmp_path, env={"RUNS": str(runs), "PATH": f"{tmp_path}:{os.environ['PATH']}"})
    owners = {path.name: path.stat().st_uid for path in (runs, *runs.iterdir())}
    assert owners == {"runs": 0, "roots": 0, "new": 0, "of 1000": 1000, "of 1001": 1001}
