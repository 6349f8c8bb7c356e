"""Find the address at which the ranks of a job can reach one of its hosts."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"
_PRIVATE_BRIDGE = re.compile(r"(docker|podman|cni-podman|virbr|lx[cd]br)\d+|docker_gwbridge|br-[0-9a-f]{12}")


@dataclass(frozen=True)
class Host:
    name: str
    identity: str
    """Differs between machines, and between containers that share a name."""
    interfaces: tuple[ipaddress.IPv4Interface, ...]


def this_host() -> Host:
    identity = socket.gethostname()
    with contextlib.suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    interfaces = [
        ipaddress.IPv4Interface(f"{address.address}/{address.netmask or 32}")
        for found in psutil.net_if_addrs().values()
        for address in found
        if address.family == socket.AF_INET
    ]
    return Host(socket.gethostname(), identity, tuple(face for face in interfaces if not face.is_loopback))


def private_bridges() -> list[str]:
    """The interfaces by which this host reaches its own containers and virtual machines."""
    return [name for name in psutil.net_if_addrs() if _PRIVATE_BRIDGE.fullmatch(name)]


def route(host: Host, everyone: Sequence[Host]) -> str:
    """An address of `host` on a subnet that all the hosts share, or else its host name."""
    others = [other for other in everyone if other.identity != host.identity]
    if not others:
        return LOOPBACK
    for face in host.interfaces:
        # A private bridge, such as Docker's, has the same address on every host and leads nowhere.
        neighbours = [[f.ip for f in other.interfaces if f.network == face.network] for other in others]
        if all(found and face.ip not in found for found in neighbours):
            return str(face.ip)
    return host.name
