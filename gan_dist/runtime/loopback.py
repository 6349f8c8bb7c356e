"""Keep the launcher of a job on one host off the network. This file is also copied into Horovod.

Open MPI 5.0's launcher listens on every interface, and has no setting against that (open-mpi/ompi#14441). So it gets
a preloaded library that turns the wildcard address into loopback. That takes Linux and a C compiler.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

_SOURCE = b"""
#include <netinet/in.h>
#include <string.h>
#include <sys/syscall.h>

extern char *program_invocation_short_name;
long syscall(long, ...);

int bind(int descriptor, const struct sockaddr *address, socklen_t length) {
  union { struct sockaddr any; struct sockaddr_in v4; struct sockaddr_in6 v6; } own;
  const char *name = program_invocation_short_name;
  int is_launcher = !strcmp(name, "prterun") || !strcmp(name, "mpirun") || !strcmp(name, "orterun");
  if (is_launcher && address && length <= sizeof own) {
    address = memcpy(&own, address, length);
    if (own.any.sa_family == AF_INET && own.v4.sin_addr.s_addr == htonl(INADDR_ANY))
      own.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (own.any.sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&own.v6.sin6_addr))
      own.v6.sin6_addr = in6addr_loopback;
  }
  return syscall(SYS_bind, descriptor, address, length);
}
"""


def confined(env: Mapping[str, str]) -> dict[str, str]:
    """The environment for the launcher. The library lasts as long as this process."""
    preloaded = ":".join(filter(None, [_library(), env.get("LD_PRELOAD")]))
    return dict(env) | ({"LD_PRELOAD": preloaded} if preloaded else {})


@functools.cache
def _library() -> str | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError, subprocess.CalledProcessError), tempfile.TemporaryDirectory() as folder:
            command = [*os.environ.get("CC", "cc").split(), "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/a.so"]
            subprocess.run(command, input=_SOURCE, check=True, capture_output=True)
            os.write(descriptor := os.memfd_create("loopback"), Path(folder, "a.so").read_bytes())
            return f"/proc/{os.getpid()}/fd/{descriptor}"
    return None
