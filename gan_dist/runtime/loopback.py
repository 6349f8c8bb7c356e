"""Keep the launcher of a job on one host off the network. This file and `seccomp.py` are also copied into Horovod.

Open MPI 5.0's launcher listens on every interface, and has no setting against that (open-mpi/ompi#14441). So it gets
a preloaded library that turns the wildcard address into loopback, or without a C compiler a seccomp filter.
"""

import atexit
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from . import seccomp

CANNOT = (
    "Open MPI's launcher would listen on the network. Keeping it on loopback takes a C compiler (cc), or Linux 5.7."
)
_PRELOAD = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"
_SOURCE = b"""
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#ifdef __APPLE__
#define NAME getprogname()
#define OURS local_bind
#define THEIRS bind
int OURS(int, const struct sockaddr *, socklen_t);
__attribute__((used, section("__DATA,__interpose"))) static const void *swap[] = {OURS, THEIRS};
#else
#define NAME program_invocation_short_name
#define OURS bind
#define THEIRS(...) syscall(SYS_bind, __VA_ARGS__)
extern char *NAME;
long syscall(long, ...);
#endif

int OURS(int descriptor, const struct sockaddr *address, socklen_t length) {
  union { struct sockaddr any; struct sockaddr_in v4; struct sockaddr_in6 v6; } own;
  int is_launcher = !strcmp(NAME, "prterun") || !strcmp(NAME, "mpirun") || !strcmp(NAME, "orterun");
  if (is_launcher && address && length <= sizeof own) {
    address = memcpy(&own, address, length);
    if (own.any.sa_family == AF_INET && own.v4.sin_addr.s_addr == htonl(INADDR_ANY))
      own.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (own.any.sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&own.v6.sin6_addr))
      own.v6.sin6_addr = in6addr_loopback;
  }
  return THEIRS(descriptor, address, length);
}
"""


def confined(
    start: Callable[[Mapping[str, str]], subprocess.Popen[bytes]], env: Mapping[str, str]
) -> subprocess.Popen[bytes] | None:
    """Call `start` with the launcher's environment. Where it cannot be confined, start nothing and return None."""
    if library := _library():
        return start({**env, _PRELOAD: ":".join(filter(None, [library, env.get(_PRELOAD)]))})
    return seccomp.confined(lambda: start(env))


@functools.cache
def _library() -> str | None:
    """Its path, which lasts as long as this process."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        atexit.register((folder := tempfile.TemporaryDirectory()).cleanup)
        path = Path(folder.name, "loopback.so")
        command = [*os.environ.get("CC", "cc").split(), "-shared", "-fPIC", "-x", "c", "-", "-o", str(path)]
        subprocess.run(command, input=_SOURCE, check=True, capture_output=True)
        if sys.platform != "linux":
            return str(path)
        os.write(descriptor := os.memfd_create("loopback"), path.read_bytes())  # /tmp may forbid execution
        folder.cleanup()
        return f"/proc/{os.getpid()}/fd/{descriptor}"
    return None
