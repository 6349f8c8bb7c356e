"""End a failed rank so that the job ends too, and so that the cause is shown once."""

import contextlib
import hashlib
import os
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NoReturn

from gan_dist.console import printable
from gan_dist.errors import Failure
from gan_dist.runtime.launcher import detect

# Seconds that another rank waits, so that rank 0 can report an error which it probably has too.
_GRACE_FOR_FAULTS = 2.0
_GRACE_FOR_MISTAKES = 20.0
_JOB_NAMES = ("PMIX_NAMESPACE", "HOROVOD_GLOO_RENDEZVOUS_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMI_KVSNAME")
_ECHOES = ("Horovod has been shut down", "gloo/transport", "MPI_ERR_", "Collective ops is aborted")


def end_job_on_uncaught_errors() -> None:
    """Otherwise a failed rank and the others wait for each other at exit. Commands catch their own errors."""
    if detect().size > 1 and sys.excepthook is sys.__excepthook__:
        sys.excepthook = lambda kind, error, traceback: leave(error)


def describe(error: BaseException) -> tuple[str, int]:
    """The message and the exit status for an exception."""
    if isinstance(error, Failure):
        return str(error), error.status
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", 130
    return "".join(traceback.format_exception(error)).rstrip(), 1


def leave(error: BaseException) -> int:
    """Report the error. A single process returns the exit status; a rank of a larger job exits with it."""
    message, status = describe(error)
    launch = detect()
    if launch.size == 1:
        _print(f"error: {message}")
        return status
    if isinstance(error, Failure) and (error.is_agreed or status == 2):
        if launch.rank == 0:
            abort(f"error: {message}", status)
        # The launcher ends this rank once rank 0 has reported the error. If it does not, only this rank had the error.
        time.sleep(_GRACE_FOR_FAULTS if error.is_agreed else _GRACE_FOR_MISTAKES)
        abort(None if error.is_agreed else f"error on rank {launch.rank}: {message}", status)
    if any(echo in str(error) for echo in _ECHOES):  # a side effect of another rank's failure
        time.sleep(2 * _GRACE_FOR_FAULTS)
        message = f"the all-reduce failed, probably because another rank has died: {str(error).strip()[-300:]}"
    elif launch.rank:
        time.sleep(_GRACE_FOR_FAULTS)
    abort(f"error on rank {launch.rank}: {message}", status)


def abort(message: str | None, status: int = 1) -> NoReturn:
    """Exit without the shutdown handlers of MPI and Horovod, which would wait for the other ranks for ever."""
    if message and _first_to_speak():
        _print(message)
    elif message:
        time.sleep(1)  # let the first rank finish printing: the launcher ends it as soon as this one exits
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


def _first_to_speak() -> bool:
    """Whether this rank is the first of its job on this host to report an error."""
    job = [os.environ.get(name) for name in _JOB_NAMES]
    if not any(job):
        return True
    whose = ascii((job, socket.gethostname(), os.path.expanduser("~")))
    marker = Path(tempfile.gettempdir(), f"gan_dist-{hashlib.sha256(whose.encode()).hexdigest()[:16]}")
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return time.time() - marker.stat().st_mtime > 60  # an old marker is from an earlier job with the same id
    except OSError:
        pass
    return True


def _print(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the launcher that reads standard error may be gone
        print(printable(message), file=sys.stderr, flush=True)
