"""What `make` and the installer decide, on machines made of stand-in programs. Nothing is downloaded or built."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import namespaces
import pytest
from helpers import HIDE_EXTRAS, SCRIPT, finish
from packaging.requirements import Requirement

from gan_dist.errors import Failure, UsageError
from gan_dist.install import cuda, horovod, patches
from gan_dist.install.gpus import visible_gpus
from gan_dist.install.steps import first_error, run_step

ROOT = Path(__file__).parents[2]
V100, H100 = "Tesla V100-SXM2-16GB, 7.0", "NVIDIA H100 80GB HBM3, 9.0"
MAKE = shutil.which("make")


class Machine:
    """A copy of the project, and a PATH that holds only what a test puts there."""

    def __init__(self, folder):
        self.bin, self.project, self.site = folder / "bin", folder / "project", folder / "site"
        modules = (
            f"gan_dist/{name}.py" for name in ("__init__", "errors", "urls", "runtime/loopback", "runtime/seccomp")
        )
        for name in ("Makefile", "pyproject.toml", "constraints.txt", *modules):
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self.project / name)
        shutil.copytree(ROOT / "gan_dist/install", self.project / "gan_dist/install")
        self.bin.mkdir()
        self.site.mkdir()
        (self.bin / "find").symlink_to(shutil.which("find"))
        self.program("c++", "")
        self.program("make", "")
        # -S hides every installed package. Making the environment is the first step towards a download.
        self.program("python3", f'[ "$2" != venv ] || {{ echo DOWNLOADING; exit 1; }}; exec "{sys.executable}" -S "$@"')

    def program(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def gpus(self, count, card=H100, driver="580.65.06"):
        self.program("nvidia-smi", "\n".join(f"echo 'GPU-{n}abc, {card}, {driver}'" for n in range(count)))

    def nvcc(self, release="12.8", oldest=50, compiling=""):
        self.program(
            "nvcc",
            f"case $1 in --version) echo 'Cuda compilation tools, release {release}, V{release}.1';;\n"
            f"--list-gpu-code) echo sm_100; echo sm_{oldest};; *) {compiling};; esac",
        )

    def make(self, *words, **env):
        env = {"PATH": str(self.bin), "HOROVOD_CUDA_HOME": str(self.bin.parent)} | env
        return subprocess.run(
            [MAKE, *words], cwd=self.project, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ).stdout

    def refusal(self, *words, **env):
        text = self.make("demo", *words, **env)
        assert "error: " in text and "DOWNLOADING" not in text and "Traceback" not in text, text
        return text

    def nccl_wheel(self):
        for name in ("include/nccl.h", "lib/libnccl.so.2"):
            (self.site / "nvidia/nccl" / name).parent.mkdir(parents=True)
            (self.site / "nvidia/nccl" / name).touch()

    def horovod(self, nccl):
        (self.site / "horovod/tensorflow").mkdir(parents=True)
        (self.site / "horovod/tensorflow/mpi_lib.so").write_bytes(b"ncclAllReduce" if nccl else b"MPI_Allreduce")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine(tmp_path)
    for name in list(os.environ):
        if name.startswith("HOROVOD_") or name in ("CXX", "CUDA_VISIBLE_DEVICES", "CMAKE_PREFIX_PATH"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(made.bin))
    monkeypatch.setattr(cuda, "_USUAL_NVCC", str(tmp_path / "nowhere"))
    monkeypatch.setattr(cuda, "_SYSTEM_NCCL", ())
    monkeypatch.setattr("sysconfig.get_path", lambda kind: str(made.site if kind == "purelib" else made.bin))
    monkeypatch.setattr(horovod, "_installed_library", lambda: next(made.site.rglob("mpi_lib.so"), None))
    return made


@pytest.fixture
def install(machine, monkeypatch):
    """Run the installer with its steps recorded. Gives them by their first word, and what it said."""

    def run(nccl=None, force=False, failing=()):
        steps, said = [], []

        def step(title, command, remedy, env, say):
            name = f"{command[-2]} {command[-1]}" if "horovodrun" in command else title.split()[0]
            with_nccl = name == "Compiling" and env.get("HOROVOD_GPU_OPERATIONS") == "NCCL"
            steps.append(f"{name} NCCL" if with_nccl else name)
            if name == "Fetching":
                shutil.make_archive(f"{command[-1]}/horovod-{horovod.VERSION}", "gztar", machine.site)
            if title.startswith(failing):
                raise Failure(remedy)

        monkeypatch.setattr(horovod, "run_step", step)
        monkeypatch.setattr(horovod, "apply_patches", lambda source, with_mpi: None)
        horovod.install(nccl, force, said.append)
        return [name for name in steps if name not in ("Installing", "Fetching")], " ".join(said)

    return run


@pytest.mark.parametrize(
    ("gpus", "words", "extra", "flag", "launch"),
    [
        (0, [], False, "", "4"),
        (8, [], True, "--nccl", "8 --device gpu"),
        (1, [], True, "--nccl", "1 --device gpu"),
        (8, ["NCCL=0"], True, "--no-nccl", "8 --device gpu"),
        (8, ["GPU=0"], False, "", "4 --device cpu"),
        (0, ["GPU=1"], True, "--nccl", "4"),
    ],
)
def test_the_demo_installs_for_the_gpus_and_starts_a_rank_on_each(machine, gpus, words, extra, flag, launch):
    if gpus:
        machine.gpus(gpus)
    plan = machine.make("--dry-run", "demo", *words)
    assert ("'.[cuda]'" in plan) == extra
    assert re.search(r"gan_dist.install_horovod(.*)", plan)[1].strip() == flag
    assert re.search(r"horovodrun -np (.*)", plan)[1].replace("python -m gan_dist.train ", "").strip() == launch


def test_make_builds_again_for_new_gpus_and_new_patches_and_not_otherwise(machine):
    def installer():
        found = re.search(r"gan_dist.install_horovod(.*)", machine.make("--dry-run", "setup"))
        return found and found[1].split()

    (machine.project / ".venv").mkdir()
    for stamp in (".packages", ".horovod"):
        (machine.project / ".venv" / stamp).touch()
    assert installer() is None
    machine.gpus(2)
    assert installer() == ["--nccl"]
    (machine.project / ".venv/.horovod--nccl").touch()
    assert installer() is None
    os.utime(machine.project / "gan_dist/install/patches.py", (2**32, 2**32))
    assert installer() == ["--nccl", "--force"]


@pytest.mark.parametrize(
    ("chosen", "expected"), [("2,0", [2, 0]), ("", []), ("-1", []), ("1,7,2", [1]), ("GPU-3a", [3]), ("MIG-1", [0])]
)
def test_only_the_visible_gpus_count(machine, monkeypatch, chosen, expected):
    machine.gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert [gpu.uuid for gpu in visible_gpus(print)] == [f"GPU-{n}abc" for n in expected]


def test_a_broken_driver_is_reported_before_the_demo_takes_the_cpu(machine):
    machine.program("nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    plan = machine.make("--dry-run", "demo")
    assert "No GPU is used" in plan and "version mismatch" in plan and "-np 4" in plan and "nccl" not in plan


def test_a_machine_that_has_everything_goes_on_to_download(machine):
    assert "DOWNLOADING" in machine.make("demo")
    machine.gpus(4, V100, driver="535.183.01")
    machine.nvcc()
    text = machine.make("demo")
    assert "DOWNLOADING" in text and "4 x Tesla V100-SXM2-16GB, with NCCL" in text


@pytest.mark.parametrize(
    ("missing", "remedy"), [("c++", "apt install g++"), ("make", "apt install make"), ("python3", "Python 3.11")]
)
def test_a_missing_tool_is_named_before_any_download(machine, missing, remedy):
    (machine.bin / missing).unlink()
    assert remedy in machine.refusal()


def test_a_missing_venv_module_is_named_together_with_the_compiler(machine):
    (machine.site / "sitecustomize.py").write_text("import sys; sys.modules['ensurepip'] = None")
    machine.program("python3", f'PYTHONPATH="{machine.site}" exec "{sys.executable}" "$@"')
    (machine.bin / "c++").unlink()
    text = machine.refusal()
    assert "-venv" in text and "g++" in text and not (machine.project / ".venv").exists()


def test_targets_without_horovod_need_no_compiler(machine):
    (machine.bin / "c++").unlink()
    assert "DOWNLOADING" in machine.make("smoke")


def test_a_compiler_that_does_not_work_is_quoted(machine):
    machine.program("c++", "echo 'trial.cc:1:10: fatal error: optional: No such file or directory' >&2; exit 1")
    assert "optional: No such file" in machine.refusal()


def test_a_chosen_cmake_has_to_exist_and_fit(machine):
    assert "CMake 3.13" in machine.refusal(HOROVOD_CMAKE="cmake")
    machine.program("cmake", "echo cmake version 4.1.0")
    assert "CMake 3.13" in machine.refusal(HOROVOD_CMAKE="cmake")
    machine.program("cmake", "echo cmake version 3.25.1")
    assert "DOWNLOADING" in machine.make("demo", HOROVOD_CMAKE="cmake")


def test_gpus_without_nvcc_are_told_what_to_install_and_what_works_without(machine):
    machine.gpus(4)
    text = machine.refusal()
    assert "needs nvcc" in text and "nvidia-cuda-toolkit" in text and "NCCL=0" in text
    assert "DOWNLOADING" in machine.make("demo", "NCCL=0")


@pytest.mark.parametrize(
    ("gpus", "nvcc", "env", "cause"),
    [
        (dict(card=V100), dict(release="13.0", oldest=75), {}, "no longer compiles for the Tesla V100"),
        (dict(driver="570.86.15"), dict(release="13.0"), {}, "needs driver 580"),
        (dict(card=V100, driver="515.65.01"), {}, {}, "driver 525 or later"),
        (dict(driver="550.54.15"), {}, {}, "H100 80GB HBM3, TensorFlow needs NVIDIA's driver 555 or later"),
        ({}, dict(release="11.5"), {}, "neither CUDA 12"),
        ({}, dict(compiling="echo 'host_config.h:143:2: error: unsupported GNU version'; exit 1"), {}, "GNU version"),
        ({}, {}, dict(HOROVOD_NCCL_HOME="/nowhere"), "holds no NCCL"),
    ],
)
def test_a_toolkit_that_does_not_fit_is_refused_before_any_download(machine, gpus, nvcc, env, cause):
    machine.gpus(2, **gpus)
    machine.nvcc(**nvcc)
    assert cause in machine.refusal(**env)


@pytest.mark.slow
def test_the_proof_runs_the_kernels_that_an_old_driver_cannot_load(tmp_path):
    program = (
        "import tensorflow as tf; tf.debugging.set_log_device_placement(True);"
        "from gan_dist.install.proof import prove; prove('CPU', 1)"
    )
    text = finish([sys.executable, "-c", HIDE_EXTRAS + program], tmp_path, env={"TF_CPP_MIN_LOG_LEVEL": "0"})
    assert all(f"Executing op {name} " in text for name in ("Cast", "Mul", "AddV2"))


def test_without_a_compiler_the_installer_says_what_still_works(monkeypatch, refused):
    monkeypatch.setenv("CXX", "no-such-compiler")
    text = refused("install-horovod", "--force")
    assert "C++ compiler" in text and "mpirun" in text


def test_without_nccl_the_installer_names_the_extra(machine, install):
    machine.nvcc()
    with pytest.raises(UsageError, match=r"NCCL was not found.*\[cuda\]"):
        install(nccl=True, failing=("Installing", "Fetching"))


def test_cmake_gets_the_nvcc_and_the_compiler_that_were_checked(machine, monkeypatch):
    machine.nvcc()
    machine.nccl_wheel()
    machine.program("g++-13", "")
    monkeypatch.setenv("CXX", "g++-13")
    env = cuda.nccl_environment(str(machine.bin))
    assert (env["CUDACXX"], env["CUDAHOSTCXX"]) == (str(machine.bin / "nvcc"), "g++-13")


def test_an_nccl_build_is_proven_on_every_gpu_or_says_that_it_is_not(machine, install):
    machine.nvcc()
    machine.nccl_wheel()
    steps, said = install(nccl=True)
    assert steps == ["Compiling NCCL", "CPU 2"] and "NOT PROVEN" in said
    assert (machine.site / "nvidia/nccl/lib/libnccl.so").exists()
    machine.gpus(4)
    machine.horovod(nccl=True)
    steps, said = install(nccl=True)
    assert steps == ["CPU 2", "GPU 4"] and "NOT PROVEN" not in said
    with pytest.raises(Failure, match="NCCL_DEBUG"):
        install(nccl=True, failing="Proving NCCL")


@pytest.mark.parametrize(
    ("had_nccl", "options", "expected"),
    [
        (True, dict(force=True), ["Compiling NCCL", "CPU 2"]),
        (True, dict(failing="Checking"), ["CPU 2", "Compiling NCCL", "CPU 2"]),
        (True, dict(nccl=False), ["Compiling", "CPU 2"]),
        (False, dict(nccl=True), ["Compiling NCCL", "CPU 2"]),
        (False, dict(force=True), ["Compiling", "CPU 2"]),
        (False, {}, ["CPU 2"]),
    ],
)
def test_a_rebuild_keeps_nccl_unless_told_otherwise(machine, install, had_nccl, options, expected):
    machine.nvcc()
    machine.nccl_wheel()
    machine.horovod(had_nccl)
    assert install(**options)[0] == expected


def test_the_doctor_proposes_a_build_with_nccl_where_there_is_a_gpu(tmp_path, monkeypatch, command):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Imaginary 9000 (UUID: 1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "horovod-0.28.1.dist-info").mkdir()
    (tmp_path / "horovod-0.28.1.dist-info/METADATA").write_text("Name: horovod\nVersion: 0.28.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "horovod.tensorflow", None)
    assert "`gan-dist install-horovod --force`" in command("doctor")[1]
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "`gan-dist install-horovod --force --nccl`" in command("doctor")[1]


def test_the_cudnn_has_to_support_the_card(machine, monkeypatch):
    def check(card, version):
        machine.gpus(1, card)
        (machine.site / "nvidia_cudnn_cu12.dist-info").mkdir(exist_ok=True)
        (machine.site / "nvidia_cudnn_cu12.dist-info/METADATA").write_text(f"Version: {version}\n")
        cuda.check_cudnn(visible_gpus(print))

    monkeypatch.syspath_prepend(machine.site)
    check(V100, re.search(r"nvidia-cudnn-cu12==(.*)", (ROOT / "constraints.txt").read_text())[1])
    check(H100, "9.11.0.98")
    with pytest.raises(UsageError, match="does not support the Tesla V100"):
        check(V100, "9.11.0.98")
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cuda"]
    assert "9.11.0.98" not in next(Requirement(line) for line in extra if "cudnn" in line).specifier


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"), [(["GPU", "1"], "TensorFlow sees 0"), (["CPU", "2"], "Horovod sees 1")]
)
def test_the_proof_fails_without_its_gpus_or_its_ranks(arguments, cause):
    command = [sys.executable, *SCRIPT, ROOT / "gan_dist/install/proof.py", *arguments]
    proof = subprocess.run(command, capture_output=True, text=True)
    assert proof.returncode == 1 and cause in first_error(proof.stderr).splitlines()[0]


def test_a_failed_build_shows_the_first_error_the_log_and_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    output = (
        "  [ 42%] Building CXX object error.cc.o\n  c++ -Werror=format -c error.cc\n"
        "  common.h:12:3: error: 'logic_error' is not a member of 'std'\n     12 |   std::logic_error\n"
        "  gmake[2]: *** [common.cc.o] Error 1\n  table.h:9:1: error: the second\n"
        + "  File setuptools/dist.py\n" * 40
        + "error: subprocess-exited-with-error\n"
    )
    said = []
    with pytest.raises(Failure) as failure:
        run_step("Compiling", ["sh", "-c", 'printf %s "$0"; exit 1', output], "Try this.", os.environ, said.append)
    (log,) = tmp_path.glob("*.log")
    assert str(failure.value).splitlines() == [
        "Compiling failed:",
        *output.splitlines()[2:4],
        f"The whole output is in {log}.",
        "Try this.",
    ]
    assert log.read_text() == output and said == ["Compiling ...", "  42%"]


@pytest.mark.parametrize(
    "line",
    [
        "c++: fatal error: Killed signal terminated program cc1plus",
        'cuda_kernels.cu(41): error: identifier "half" is undefined',
        "nvcc fatal   : Unsupported gpu architecture 'compute_70'",
        "CMake Error at FindPackageHandleStandardArgs.cmake:233 (message):",
        "/usr/bin/ld: cannot find -lnccl: No such file or directory",
        "[1,0]<stderr>: errors_impl.NotFoundError: libstdc++.so.6: version `CXXABI_1.3.15' not found",
    ],
)
def test_the_errors_of_every_build_tool_are_found(line):
    assert first_error(f"-- Configuring\n{line}\n" + "noise\n" * 30).startswith(line)


def test_a_patch_that_does_not_apply_stops_the_build(tmp_path):
    for patch in patches.PATCHES:
        (tmp_path / patch.file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / patch.file).write_text("another version")
    with pytest.raises(Failure, match=r"mpi_run\.py"):
        patches.apply_patches(tmp_path, with_mpi=True)


def test_the_tests_across_hosts_name_the_package_that_they_lack(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda tool: None if tool.endswith("sshd") else tool)
    with pytest.raises(pytest.fail.Exception, match=r"apt install openssh-server$"), namespaces.two_hosts(tmp_path):
        pass
