"""Keep the launcher on loopback where there is no compiler for `loopback.py`. It takes Linux 5.7.

A seccomp filter holds up each `bind` until we have rewritten its address. This is the second choice, because the ranks
inherit the filter, and so cannot run setuid programs such as nvidia-modprobe.
"""

import contextlib
import ctypes
import ipaddress
import os
import platform
import select
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

_CALLS = {"x86_64": (49, 317), "aarch64": (200, 277)}
"""The numbers of the system calls bind and seccomp."""
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _CONTINUE = 38, 1, 1
_FLAGS = 4 | 8 | 16
"""SPEC_ALLOW, NEW_LISTENER, and TSYNC_ESRCH, which only makes a kernel that is too old refuse the filter."""
_LOAD, _IF_EQUAL, _RETURN, _NOTIFY, _ALLOW = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTICE = struct.Struct("QI28xQ32x")
"""Its ID, the calling thread, and the call's second argument."""
_LOOPBACK = {socket.AF_INET: (4, "127.0.0.1"), socket.AF_INET6: (8, "::1")}
"""The offset of the address in a sockaddr, and what replaces the wildcard."""


def confined(start: Callable[[], subprocess.Popen[bytes]]) -> subprocess.Popen[bytes] | None:
    """Call `start` in a thread, since a filter stays with the thread that installs it. None if there is no filter."""
    started = Future[subprocess.Popen[bytes] | None]()

    def supervise() -> None:
        try:
            notices = _install()
            started.set_result(job := start() if notices >= 0 else None)
        except BaseException as error:
            started.set_exception(error)
            return
        if job:
            (waiting := select.poll()).register(notices, select.POLLIN)
            while job.returncode is None:  # the launcher is told to die with this thread
                if waiting.poll(1000):
                    _answer(notices, job.pid)
            os.close(notices)

    threading.Thread(target=supervise, name="loopback", daemon=True).start()
    return started.result()


def _install() -> int:
    """Returns the descriptor that the notices come from, or -1."""
    if sys.platform != "linux" or platform.machine() not in _CALLS:
        return -1
    (bind, seccomp), libc = _CALLS[platform.machine()], ctypes.CDLL(None)
    steps = [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, 1, bind), (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return libc.syscall(seccomp, _SET_MODE_FILTER, _FLAGS, struct.pack("HP", len(steps), ctypes.addressof(code)))


def _answer(notices: int, launcher: int) -> None:
    import fcntl

    with contextlib.suppress(OSError):  # the caller has been interrupted
        call, thread, pointer = _NOTICE.unpack(fcntl.ioctl(notices, _RECEIVE, bytes(_NOTICE.size)))
        if thread == launcher:
            with contextlib.suppress(OSError, KeyError), open(f"/proc/{thread}/mem", "r+b", buffering=0) as memory:
                given = os.pread(memory.fileno(), 24, pointer)
                offset, text = _LOOPBACK[struct.unpack_from("H", given)[0]]
                address = ipaddress.ip_address(text).packed
                if not any(given[offset : offset + len(address)]):
                    os.pwrite(memory.fileno(), address, pointer + offset)
        fcntl.ioctl(notices, _SEND, struct.pack("QqiI", call, 0, 0, _CONTINUE))
