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

# How long a rank leaves the chief to report what is probably the chief's failure too.
_GRACE_FOR_FAULTS = 2.0
_GRACE_FOR_MISTAKES = 20.0
_JOB_NAMES = ("PMIX_NAMESPACE", "HOROVOD_GLOO_RENDEZVOUS_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMI_KVSNAME")
_ECHOES = ("Horovod has been shut down", "gloo/transport", "MPI_ERR_", "Collective ops is aborted")


def end_job_on_uncaught_errors() -> None:
    """Left to itself, a failed rank waits at exit for the others, who wait for it. Commands catch their own."""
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
    """Report the error. Alone, return the status; in a job, exit with it."""
    message, status = describe(error)
    launch = detect()
    if launch.size == 1:
        _print(f"error: {message}")
        return status
    if isinstance(error, Failure) and (error.is_agreed or status == 2):
        if launch.rank == 0:
            abort(f"error: {message}", status)
        # The launcher ends this rank once the chief has spoken. If not, this rank alone saw the mistake.
        time.sleep(_GRACE_FOR_FAULTS if error.is_agreed else _GRACE_FOR_MISTAKES)
        abort(None if error.is_agreed else f"error on rank {launch.rank}: {message}", status)
    if any(echo in str(error) for echo in _ECHOES):  # what is left of another rank's failure
        time.sleep(2 * _GRACE_FOR_FAULTS)
        message = f"the all-reduce failed, probably because another rank has died: {str(error).strip()[-300:]}"
    elif launch.rank:
        time.sleep(_GRACE_FOR_FAULTS)
    abort(f"error on rank {launch.rank}: {message}", status)


def abort(message: str | None, status: int = 1) -> NoReturn:
    """Exit without the farewells of MPI and Horovod, which wait for ranks that will never come."""
    if message and _first_to_speak():
        _print(message)
    elif message:
        time.sleep(1)  # the launcher would end the speaker in mid-sentence
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


def _first_to_speak() -> bool:
    """True for one rank of this job on this host."""
    job = [os.environ.get(name) for name in _JOB_NAMES]
    if not any(job):
        return True
    whose = ascii((job, socket.gethostname(), os.path.expanduser("~")))
    marker = Path(tempfile.gettempdir(), f"gan_dist-{hashlib.sha256(whose.encode()).hexdigest()[:16]}")
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return time.time() - marker.stat().st_mtime > 60  # an older job's, under a name that has come round again
    except OSError:
        pass
    return True


def _print(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the launcher that read this may be gone
        print(printable(message), file=sys.stderr, flush=True)
