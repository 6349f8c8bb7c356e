"""Run mpirun for horovodrun, and turn a request to stop into SIGUSR1, which mpirun passes on to the ranks.

After SIGINT, SIGTERM or SIGHUP, mpirun itself would kill them in 0.3 s. This file is copied into Horovod.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from types import FrameType
from typing import NoReturn

from horovod.runner import loopback

GRACE_SECONDS = 300
_PR_SET_PDEATHSIG = 1


def run(command: str, env: Mapping[str, str]) -> NoReturn:
    """mpirun gets a session of its own, where the terminal's signals do not reach it. It dies if this process does."""

    def start(env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["/bin/sh", "-c", f"exec {command}"],
            env=env,
            stdin=subprocess.DEVNULL if _in_background() else None,
            start_new_session=True,
            preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )

    job = loopback.confined(start, env) if env.get("HOROVOD_LISTEN_ON") else start(env)
    if job is None:
        print(f"{loopback.CANNOT} Install one, or use horovodrun --gloo.", file=sys.stderr)
        sys.exit(2)

    def stop(number: int, frame: FrameType | None) -> None:
        if signal.getitimer(signal.ITIMER_REAL)[0]:
            if number == signal.SIGINT:  # the second Ctrl-C
                job.terminate()
        else:
            signal.alarm(GRACE_SECONDS)
            job.send_signal(signal.SIGUSR1)

    def forward(number: int, frame: FrameType | None) -> None:
        job.send_signal(signal.SIGTERM if number in (signal.SIGALRM, signal.SIGQUIT) else number)
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # SIGHUP stays ignored under nohup
            signal.signal(number, stop)
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT, signal.SIGALRM, signal.SIGQUIT):
        signal.signal(number, forward)
    status = job.wait()
    sys.exit(status if status >= 0 else 128 - status)


def _in_background() -> bool:
    """Whether this is a background job. If so, mpirun in its own session would steal the shell's keyboard input."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False
