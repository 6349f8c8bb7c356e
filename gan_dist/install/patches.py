"""Patches to Horovod's last release, for current compilers, TensorFlow and Open MPI, and to stop idle polling."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from gan_dist.errors import Failure
from gan_dist.runtime import loopback, seccomp


@dataclass(frozen=True)
class Patch:
    file: str
    old: str | None
    """The text to replace, at every occurrence. None replaces the whole file."""
    new: str


_SLEEPING_QUEUE = """\
#include <condition_variable>
#include <cstdlib>
static auto& tensor_added = *new std::condition_variable;  // never destroyed: a thread may be waiting at exit
"""
_SLEEP_UNTIL_A_TENSOR = """\
  static const bool sleepy = std::getenv("HOROVOD_SLEEP_WHEN_IDLE") != nullptr;
  if (sleepy) {
    std::unique_lock<std::mutex> lock(mutex_);
    tensor_added.wait_for(lock, std::chrono::milliseconds(200), [this] { return !tensor_table_.empty(); });
  }
"""
_SLEEP_UNTIL_THE_OTHERS = """\
MPI_BAND, mpi_ctx_.mpi_comm, &request);
  static const bool sleepy = std::getenv("HOROVOD_SLEEP_WHEN_IDLE") != nullptr;
  const double began = MPI_Wtime();
  for (int done = 0; ret_code == MPI_SUCCESS && !done;) {
    ret_code = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    const double waited = MPI_Wtime() - began;
    if (sleepy && !done && waited > 2e-4) usleep(waited < 0.016 ? waited * 1e6 / 16 : 1000);
  }
"""
_REMOTE_HOSTS = "    remote_host_names = network.filter_local_addresses(all_host_names)\n"
_QUEUE, _CONTROLLER = "horovod/common/tensor_queue.cc", "horovod/common/mpi/mpi_controller.cc"
_POP = "    std::deque<Request>& message_queue_buffer) {\n"
_AND = (
    "int ret_code = MPI_Allreduce(MPI_IN_PLACE, bitvector.data(), count,\n" + 31 * " " + "MPI_LONG_LONG_INT, MPI_BAND"
)

PATCHES = (
    # This file needs headers that TensorFlow has removed. It only serves collectives inside XLA, which we never use.
    Patch("horovod/tensorflow/xla_mpi_ops.cc", None, ""),
    # Open MPI 5 mistakes the value of a one-dash option for the program to launch.
    Patch("horovod/runner/mpi_run.py", "'-bind-to none', '-map-by slot'", "'--bind-to none', '--map-by slot'"),
    # On a machine without ssh, Open MPI 5 ignores the slots of -H and refuses more ranks than cores.
    Patch("horovod/runner/mpi_run.py", "import copy\n", "import copy\nimport shutil\n"),
    Patch("horovod/runner/mpi_run.py", "by slot'", "by slot' + ('' if shutil.which('ssh') else ':oversubscribe')"),
    # A shell would not pass signals on to mpirun, and would leave the job running. Our relay lets the ranks save.
    Patch(
        "horovod/runner/mpi_run.py",
        "os.execve('/bin/sh', ['/bin/sh', '-c', mpirun_command], env)",
        "relay.run(mpirun_command, env)",
    ),
    Patch("horovod/runner/mpi_run.py", "import shutil\n", "import shutil\nfrom horovod.runner import relay\n"),
    # A job on one host needs no port on the network, for mpirun or for Gloo's rendezvous.
    Patch(
        "horovod/runner/launch.py",
        _REMOTE_HOSTS,
        f"{_REMOTE_HOSTS}    os.environ['HOROVOD_LISTEN_ON'] = '' if remote_host_names or args.nics else '127.0.0.1'\n",
    ),
    Patch("horovod/runner/util/network.py", "addr = ('', port)", "addr = (os.getenv('HOROVOD_LISTEN_ON', ''), port)"),
    Patch("horovod/runner/util/network.py", "import psutil\n", "import os\nimport psutil\n"),
    # Under Gloo, end with the rank's status as mpirun does, and not with a traceback of the launcher.
    Patch(
        "horovod/runner/gloo_run.py",
        "raise RuntimeError('Horovod detected",
        "sys.exit(exit_code if exit_code > 0 else 1); RuntimeError('Horovod detected",
    ),
    # The launcher would import TensorFlow, noisily and for seconds, only to ask how Horovod was built.
    Patch("horovod/runner/launch.py", "        if mpi_built(verbose=verbose):", "        if {with_mpi}:"),
    Patch("horovod/runner/launch.py", "        if not gloo_built(verbose=verbose):", "        if False:"),
    # GPU builds: TensorFlow has removed AsGpuStreamValue, which Horovod only declares, so define it.
    Patch(
        "horovod/tensorflow/mpi_ops.cc",
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"',
        '#include "xla/stream_executor/stream.h"\n'
        "GpuStreamHandle stream_executor::gpu::AsGpuStreamValue(stream_executor::Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}",
    ),
    # Horovod's copy of CMake's search for CUDA is from 2020, and finds no headers in a toolkit from conda-forge.
    Patch("CMakeLists.txt", '"${PROJECT_SOURCE_DIR}/cmake/upstream/"', ""),
    # The background thread polls the other ranks even with nothing to send, which costs a tenth of a core.
    # With HOROVOD_SLEEP_WHEN_IDLE it sleeps until this rank has a tensor, and then until the others have.
    Patch(_QUEUE, "#include <assert.h>\n", "#include <assert.h>\n" + _SLEEPING_QUEUE),
    Patch(_QUEUE, "tensor_table_.emplace(", "tensor_added.notify_all(); tensor_table_.emplace("),
    Patch(_QUEUE, _POP, _POP + _SLEEP_UNTIL_A_TENSOR),
    Patch(_CONTROLLER, "#include <numeric>\n", "#include <cstdlib>\n#include <numeric>\n#include <unistd.h>\n"),
    Patch(_CONTROLLER, _AND, "MPI_Request request;\n  " + _AND.replace("MPI_Allreduce", "MPI_Iallreduce")),
    Patch(_CONTROLLER, "MPI_BAND, mpi_ctx_.mpi_comm);\n", _SLEEP_UNTIL_THE_OTHERS),
    # Debug information slows the build and makes a library of hundreds of megabytes.
    Patch("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
    # The default target compiles Gloo a second time, for the frameworks that we leave out.
    Patch("setup.py", "['--config', config]", "['--config', config, '--target', 'tensorflow']"),
    # From GCC 13 on, other standard headers no longer include these.
    Patch("horovod/common/common.h", "#include <string>\n", "#include <stdexcept>\n#include <string>\n"),
    Patch("horovod/common/group_table.h", "#include <queue>\n", "#include <queue>\n#include <string>\n"),
    Patch("third_party/gloo/gloo/types.h", "#include <iostream>\n", "#include <cstdint>\n#include <iostream>\n"),
    # GCC 14 rejects an assignment to this member even in a template that nothing uses.
    Patch(
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h", "const size_type count_;", "size_type count_;"
    ),
)


def apply_patches(source: Path, with_mpi: bool) -> None:
    for file in (Path(__file__).with_name("relay.py"), loopback.__file__, seccomp.__file__):
        shutil.copy(file, source / "horovod/runner")
    for patch in PATCHES:
        path = source / patch.file
        text = path.read_text()
        if patch.old is not None and patch.old not in text:
            raise Failure(f"Horovod's {patch.file} does not hold the text that we patch: {patch.old}")
        new = patch.new.replace("{with_mpi}", str(with_mpi))
        path.write_text(new if patch.old is None else text.replace(patch.old, new))
