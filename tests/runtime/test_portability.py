"""One process needs nothing that only Linux has, and nothing that has to be compiled."""

import sys

import filelock  # noqa: F401  (it warns if it is first loaded without fcntl, on a system that is not Windows)
import pytest
from helpers import TINY, finish, flags, write_images

from gan_dist import files

ELSEWHERE = """
import builtins, io, os, signal, sys
import psutil  # it has code for each system, so it is loaded as what it is

for name in ("fcntl", "resource", "termios", "pwd", "grp", "horovod", "mpi4py"):
    sys.modules[name] = None
for name in "sched_getaffinity sched_setaffinity pread memfd_create getuid nice killpg setsid fork O_NOCTTY".split():
    delattr(os, name)
del signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, psutil.Process.cpu_affinity

def guarded(file, *more, real=io.open, **options):
    if str(file).startswith(("/proc", "/sys")) and not sys._getframe(1).f_globals["__name__"].startswith("psutil"):
        raise FileNotFoundError(file)
    return real(file, *more, **options)

builtins.open = io.open = guarded
"""


@pytest.mark.slow
def test_a_run_is_trained_resumed_and_used_without_linuxs_names(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(ELSEWHERE)
    env = {"PYTHONPATH": str(tmp_path / "site"), "GAN_DIST_CACHE": str(tmp_path / "cache")}
    write_images(tmp_path / "data", [f"{number}.png" for number in range(8)])
    commands = [
        ["prepare", "data", "--out", "a.npz"],
        ["train", *flags(**TINY, model="auto", data="data", steps=1, eager=True, out="run")],
        ["train", *flags(steps=2, out="run")],
        ["generate", "run", "--seeds", "1,2", "--video", "walk.mp4"],
        ["report", "run"],
    ]
    program = (
        "import os, pkgutil, importlib, gan_dist.cli as cli\n"
        "assert not hasattr(os, 'pread')\n"
        "for name in cli.COMMANDS: importlib.import_module('gan_dist.' + name.replace('-', '_'))\n"
        f"for words in {commands!r}: assert not cli._dispatch(words)\n"
        "from gan_dist import fit, load\n"
        "assert load(fit(out='run', steps=3, eager=True)).step == 3"
    )
    text = finish([sys.executable, "-c", program], tmp_path, env=env, cwd=tmp_path)
    assert "resuming at 1" in text and "warning" not in text and (tmp_path / "walk.mp4").exists()


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("second", [False, True])
def test_without_fcntl_only_shared_locks_go_together(tmp_path, monkeypatch, first, second):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    with files.locked(tmp_path / "lock", shared=first), files.locked(tmp_path / "lock", False, second) as held:
        assert held == (first and second)
    with files.locked(tmp_path / "lock", wait=False) as held:
        assert held
