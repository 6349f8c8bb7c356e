"""What Horovod's last release needs changed to work with today's TensorFlow and Open MPI."""

from dataclasses import dataclass
from pathlib import Path

from gan_dist.errors import Failure


@dataclass(frozen=True)
class Patch:
    file: str
    old: str | None
    """The text to replace wherever it stands; None is the whole file."""
    new: str


PATCHES = (
    # Its headers have left TensorFlow. It only serves collectives inside XLA, which we never make.
    Patch("horovod/tensorflow/xla_mpi_ops.cc", None, ""),
    # Open MPI 5 takes the value of a one-dash option for the program to launch.
    Patch("horovod/runner/mpi_run.py", "'-bind-to none', '-map-by slot'", "'--bind-to none', '--map-by slot'"),
    # The shell would stand between a signal and mpirun, and leave the job running.
    Patch("horovod/runner/mpi_run.py", "'-c', mpirun_command]", "'-c', 'exec ' + mpirun_command]"),
    # Under Gloo, end with the rank's status as mpirun does, and not with a traceback of the launcher.
    Patch(
        "horovod/runner/gloo_run.py",
        "raise RuntimeError('Horovod detected",
        "sys.exit(exit_code if exit_code > 0 else 1); RuntimeError('Horovod detected",
    ),
    # The launcher would import TensorFlow, noisily and for seconds, to ask what we know: how it was built.
    Patch("horovod/runner/launch.py", "        if mpi_built(verbose=verbose):", "        if {with_mpi}:"),
    Patch("horovod/runner/launch.py", "        if not gloo_built(verbose=verbose):", "        if False:"),
    # GPU builds: AsGpuStreamValue has left TensorFlow, so define what Horovod only declares.
    Patch(
        "horovod/tensorflow/mpi_ops.cc",
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"',
        '#include "xla/stream_executor/stream.h"\n'
        "GpuStreamHandle stream_executor::gpu::AsGpuStreamValue(stream_executor::Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}",
    ),
    # Debug information slows the build and makes a library of hundreds of megabytes.
    Patch("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
)


def apply_patches(source: Path, with_mpi: bool) -> None:
    for patch in PATCHES:
        path = source / patch.file
        text = path.read_text()
        if patch.old is not None and patch.old not in text:
            raise Failure(f"Horovod's {patch.file} does not hold the text that we patch: {patch.old}")
        new = patch.new.replace("{with_mpi}", str(with_mpi))
        path.write_text(new if patch.old is None else text.replace(patch.old, new))
