"""No rank outlives its launcher."""

import contextlib
import os
import signal
import threading
import time

import psutil

from gan_dist.cluster.failure import abort
from gan_dist.cluster.launcher import detect

ORPHAN_SECONDS = 20.0
"""How long a rank that has lost its launcher may take to save."""
_LAUNCHERS = {"prterun", "prted", "mpirun", "mpiexec", "orted", "horovodrun", "slurmstepd"}


def follow_launcher() -> None:
    """When the launcher dies, ask this process to stop as a signal would, and soon after end it."""
    if detect().name in (None, "TF_CONFIG"):
        return
    with contextlib.suppress(psutil.Error):
        parents = psutil.Process().parents()
        launcher = next((parent for parent in parents if parent.name() in _LAUNCHERS), None)
        if launcher:
            threading.Thread(target=_outlive, args=(launcher,), name="orphan", daemon=True).start()


def _outlive(launcher: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORPHAN_SECONDS)
    abort(None)
