"""The package as installed, the launchers' variables, and the rules that hold the code together."""

import ast
import graphlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest
from helpers import ROOT, finish
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

import gan_dist
from gan_dist.distributed.sync import SCHEMES
from gan_dist.runtime import threads
from gan_dist.runtime.launcher import Launch, detect


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_models_use_only_the_public_names_and_nothing_of_the_cluster():
    allowed = {"gan_dist", "gan_dist.nn", "gan_dist.setting"}
    allowed |= {f"gan_dist.{name}" for name in gan_dist.__all__ if name[0].isupper()}
    for path in (ROOT / "models").rglob("*.py"):
        names = {name for name in imports(path) if name.startswith(("gan_dist", "horovod", "mpi4py"))}
        assert {name for name in names if not name.startswith("gan_dist.models.")} <= allowed, path


def test_imports_point_down_the_table_of_the_architecture_page():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
    cells = [row.split("|")[1] for row in table.splitlines() if row.startswith("|")]
    rows = [re.findall(r"`([\w/]+?)(?:/|\.py)`", cell) for cell in cells]
    depth = {f"gan_dist.{name.replace('/', '.')}.": index for index, row in enumerate(rows) for name in row}

    def place_of(name):
        return max((place for place in depth if f"{name}.".startswith(place)), key=len, default=None)

    for name, path in modules().items():
        own = place_of(name)
        assert own or path.name in ("__init__.py", "__main__.py"), f"{name} has no row"
        for other in set(map(place_of, imports(path))) - {own, None} if own else ():
            assert depth[other] > depth[own], f"{path} imports {other}"


def modules():
    paths = (ROOT / "gan_dist").rglob("*.py")
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}


def test_no_import_goes_in_a_circle():
    """That includes those inside functions, and those for type checkers."""
    known = modules()
    graph = {
        name: {module for each in imports(path) for module in (each, each.rpartition(".")[0]) if module in known}
        for name, path in known.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(known)


def test_only_its_package_knows_a_way_to_synchronise_by_name():
    for path in (ROOT / "gan_dist").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and path.parent.name != "sync":
                assert not any(repr(name) in ast.unparse(node) for name in SCHEMES), path


def test_the_docs_list_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    for module in (gan_dist, gan_dist.nn, gan_dist.optimizers, gan_dist.callbacks):
        for name in module.__all__:
            assert getattr(module, name) and re.search(rf"`(\w+\.)?{name}\b", page), name


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "gan_dist").rglob("*.py")}
    found |= {".".join(["gan_dist", *path.parent.relative_to(ROOT).parts]) for path in (ROOT / "models").rglob("*.py")}
    assert set(listed) == found


def test_every_pinned_package_takes_the_oldest_python():
    """Systems keep an early patch release: Debian 12 has 3.11.2."""
    oldest = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"].removeprefix(">=")
    pinned = set(map(canonicalize_name, re.findall(r"(?m)^([\w.-]+)==", (ROOT / "constraints.txt").read_text())))
    needs = {
        canonicalize_name(d.name): d.metadata.get("Requires-Python", "") for d in importlib.metadata.distributions()
    }
    assert "tensorflow" in (found := pinned & needs.keys())
    assert not {name: needs[name] for name in found if oldest not in SpecifierSet(needs[name])}


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout_without_horovod_or_mpi(tmp_path):
    source = tmp_path / "source"
    for name in ("gan_dist", "models"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    finish([sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source], tmp_path)
    for name in ("horovod", "mpi4py"):
        (tmp_path / "site" / f"{name}.py").write_text("raise ImportError('absent')")
    # -S leaves out the .pth files, and with them the editable install.
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}
    text = finish(
        [sys.executable, "-S", tmp_path / "site/bin/gan-dist", "train", "--steps", 2], tmp_path, env=env, cwd=tmp_path
    )
    assert text.startswith("model ") and "WARNING" not in text and (tmp_path / "runs/dcgan/report.html").exists()
    assert (tmp_path / "site/gan_dist/data/sample/LICENSE").exists()


STEP = dict(
    SLURM_PROCID=4, SLURM_STEP_NUM_TASKS=5, SLURM_LOCALID=0, SLURM_NODEID=2, SLURM_STEP_TASKS_PER_NODE="2(x2),1"
)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (STEP | dict(SLURM_STEP_ID=0), Launch("srun", 4, 5, 0, 1)),
        (STEP | dict(SLURM_STEP_ID=4294967290), Launch()),
        (dict(SLURM_PROCID=0, SLURM_NTASKS=8, SLURM_JOB_ID=1), Launch()),
        (STEP | dict(OMPI_COMM_WORLD_RANK=1, OMPI_COMM_WORLD_SIZE=2), Launch("mpirun", 1, 2)),
    ],
    ids=["srun", "the shell of salloc", "a batch script", "mpirun in an allocation"],
)
def test_slurm_is_a_launcher_only_under_srun(monkeypatch, env, expected):
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    assert detect() == expected


def test_cores_are_divided_among_a_hosts_ranks(monkeypatch):
    monkeypatch.setattr(threads, "_cpu_quota", lambda: 12)
    monkeypatch.setattr(threads, "cores_of", lambda pid=None: set(range(16)))
    assert [threads.thread_share(ranks) for ranks in (1, 4, 24)] == [12, 3, 1]
    monkeypatch.setattr(threads, "cores_of", lambda pid=None: set(range(16 if pid else 2)))  # bound by the launcher
    assert threads.thread_share(2) == 2


@pytest.mark.slow
def test_a_skip_gives_its_reason_and_fails_in_ci(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import os, pytest\n"
        "def test_here(): pytest.skip('no browser')\n"
        "def test_in_ci(): os.environ['GAN_DIST_NO_SKIPS'] = '1'; pytest.skip('no server')\n"
    )
    env = {"GAN_DIST_NO_SKIPS": "", "PYTHONPATH": str(ROOT / "tests")}
    text = finish([sys.executable, "-m", "pytest", "-p", "conftest", "-rfs"], tmp_path, 1, env, cwd=tmp_path)
    assert "1 failed, 1 skipped" in text and "FAILED test_it.py::test_in_ci" in text
    assert "no browser" in text and "no server" in text and "GAN_DIST_NO_SKIPS=1" in (ROOT / ".ci/run").read_text()


def test_the_ssh_script_refuses_a_bad_host_list():
    result = subprocess.run([ROOT / "launch/ssh.sh", "--steps", "3"], capture_output=True, text=True)
    assert result.returncode == 2 and "HOST:SLOTS" in result.stderr
