"""Run one step of an installation, and turn its failure into a cause, a log and a remedy."""

import itertools
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence

from gan_dist.errors import Failure

# Matches an error of a compiler, nvcc, the linker, CMake or a rank, but not pip's or setuptools', which name no source.
_ERROR = re.compile(
    r"\S: (fatal |internal compiler )?error\b|nvcc fatal|CMake Error|undefined reference|ld: cannot"
    r"|<stderr>: ?[\w.]+Error: "
)
_NEXT_COMMAND = re.compile(r"\s*(g?make(\[\d+\])?: |\[ *\d+%\]|cd /|--)")

Say = Callable[[str], None]


def first_error(output: str) -> str:
    """The first error with the lines that explain it, or else the end of the output."""
    lines = [line.rstrip() for line in output.splitlines() if line.strip()]
    for number, line in enumerate(lines):
        if _ERROR.search(line):
            after = lines[number + 1 : number + 4]
            return "\n".join([line, *itertools.takewhile(lambda text: not _NEXT_COMMAND.match(text), after)])
    return "\n".join(lines[-15:])


def run_step(title: str, command: Sequence[str], remedy: str, env: Mapping[str, str], say: Say) -> None:
    """Run a command, showing only CMake's percentages. If it fails, save its whole output in a log."""
    say(f"{title} ...")
    lines, shown = [], 0
    try:
        process = subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise Failure(f"{title} failed: {error}\n{remedy}") from None
    with process:
        for line in process.stdout or ():
            lines.append(line)
            if (percent := re.match(r"\s*\[ *(\d+)%\]", line)) and int(percent[1]) >= shown + 10:
                shown = int(percent[1])
                say(f"  {shown}%")
    if process.returncode:
        with tempfile.NamedTemporaryFile("w", prefix="horovod-", suffix=".log", delete=False) as log:
            log.writelines(lines)
        raise Failure(f"{title} failed:\n{first_error(''.join(lines))}\nThe whole output is in {log.name}.\n{remedy}")
