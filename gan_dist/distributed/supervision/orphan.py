"""No rank outlives its launcher, and no launcher its job."""

import contextlib
import os
import signal
import subprocess
import threading
import time

import psutil

from gan_dist.distributed.supervision.failure import abort
from gan_dist.runtime.launcher import launcher_process, python

ORPHAN_SECONDS = 20.0
"""How long a rank that has lost its launcher may take to save."""
_REAPER = """
import psutil, sys
launcher = psutil.Process(int(sys.argv[1]))
if psutil.wait_procs([launcher], timeout=8)[1]:
    for process in [launcher, *launcher.children()]:
        process.kill()
"""


def follow_launcher() -> None:
    """When the launcher dies, send this process SIGTERM so that it saves, and end it `ORPHAN_SECONDS` later."""
    if launcher := launcher_process():
        threading.Thread(target=_outlive, args=(launcher,), name="orphan", daemon=True).start()


def take_launcher_along() -> None:
    """Open MPI's launcher waits for ever for a host that it cannot reach. Leave a process behind to kill it."""
    launcher = launcher_process()
    if launcher and "OMPI_COMM_WORLD_RANK" in os.environ:
        nowhere = subprocess.DEVNULL
        command = [*python(), "-c", _REAPER, str(launcher.pid)]
        subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)


def _outlive(launcher: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORPHAN_SECONDS)
    abort(None)
