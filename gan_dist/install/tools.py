"""The programs that building Horovod needs, checked before anything is downloaded."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gan_dist.errors import UsageError
from gan_dist.install.steps import first_error

WITHOUT_HOROVOD = "Without Horovod, `mpirun -np 4 python -m gan_dist.train` and `gan-dist train` still work."
# CMake 4 refuses the old policy versions in Horovod's bundled libraries.
CMAKE = "cmake>=3.31,<4"


def compiler() -> list[str]:
    """The C++ compiler command that CMake will choose."""
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise UsageError(
        f"Building Horovod needs a C++ compiler, and {f'CXX={named[0]} was not' if named else 'none was'} found. "
        f"Install one (Debian: apt install g++) or name it in CXX. {WITHOUT_HOROVOD}"
    )


def check_tools() -> None:
    cxx = compiler()
    if error := trial_error([*cxx, "-std=c++17"], "trial.cc", "#include <optional>\nint main() {}\n"):
        raise UsageError(
            f"The C++ compiler {cxx[0]} cannot build a C++17 program:\n{error}\n"
            f"Install GCC 11 to 15 (Debian: apt install g++) and name it in CXX. {WITHOUT_HOROVOD}"
        )
    if not shutil.which("make"):
        raise UsageError(f"Building Horovod needs make (Debian: apt install make). {WITHOUT_HOROVOD}")
    # CMake comes from pip, so only one that the user has chosen in its place can be missing.
    if (cmake := os.environ.get("HOROVOD_CMAKE")) is not None:
        version = re.search(r"version 3\.(\d+)", output_of([cmake, "--version"]))
        if not version or int(version[1]) < 13:
            raise UsageError(
                f"Building Horovod needs CMake 3.13 to 3.31, and HOROVOD_CMAKE={cmake} is missing or another version. "
                "Unset it, and pip installs a CMake that fits."
            )


def trial_error(command: Sequence[str], name: str, source: str) -> str | None:
    """Compile a small test program, and return the compiler's first error, or None if it compiles."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(source)
        try:
            trial = subprocess.run(
                [*command, f"{folder}/{name}", "-o", f"{folder}/trial"],
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            return str(error)
    return (first_error(trial.stdout + trial.stderr) or f"status {trial.returncode}") if trial.returncode else None


def output_of(command: Sequence[str]) -> str:
    """The command's standard output, or "" if it cannot be started."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return ""
