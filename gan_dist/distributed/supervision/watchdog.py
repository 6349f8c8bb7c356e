"""Detect the faults that launchers miss: a frozen rank, a broken link and a stuck step.

A thread on each rank exchanges heartbeats with rank 0 over a dedicated socket. A rank that is compiling or evaluating
still sends heartbeats, so slow work is never taken for a fault.
"""

import contextlib
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from gan_dist import console
from gan_dist.distributed.cluster import addresses
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.supervision.failure import abort
from gan_dist.distributed.supervision.orphan import take_launcher_along

_BEAT_SECONDS = 0.5
_CONNECT_SECONDS = 10.0
_BEAT, _GOODBYE = b".", b"!"


@dataclass
class _Peer:
    link: socket.socket
    heard: float
    lost: float | None = None


class Watchdog:
    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self._rank, self._timeout = cluster.rank, timeout or float("inf")
        self._peers = _connect(cluster) if cluster.size > 1 else {}
        self._step_began: float | None = None
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def expecting(self, quick: bool) -> Iterator[None]:
        """With `quick`, the block must end within the timeout, which catches a thread stuck in a living process."""
        self._step_began = time.monotonic() if quick else None
        try:
            yield
        finally:
            self._step_began = None

    def close(self) -> None:
        self._finished.set()
        self._thread.join()
        for peer in self._peers.values():
            with contextlib.suppress(OSError), peer.link:
                peer.link.send(_GOODBYE)
                peer.link.recv(4096)  # closing with unread heartbeats would reset the link, and lose the goodbye

    def _watch(self) -> None:
        before = time.monotonic()
        while not self._finished.wait(_BEAT_SECONDS):
            now = time.monotonic()
            if now - before > 4 * _BEAT_SECONDS:  # this process was itself suspended, perhaps with the whole job
                self._step_began = self._step_began and now
                for peer in self._peers.values():
                    peer.heard = now
            before = now
            for rank, peer in list(self._peers.items()):
                self._listen(rank, peer, now)
            began = self._step_began
            if began and now - began > self._timeout + 4 * _BEAT_SECONDS:  # extra time, so a silent rank is named first
                self._give_up(f"a step has not ended in {self._timeout:g} s")

    def _listen(self, rank: int, peer: _Peer, now: float) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                data = peer.link.recv(4096)
                if _GOODBYE in data:
                    self._peers.pop(rank).link.close()
                    return
                if not data:
                    raise ConnectionError
                peer.heard = now
            with contextlib.suppress(BlockingIOError):
                peer.link.send(_BEAT)
        except OSError:
            peer.lost = peer.lost or now
        if peer.lost and now - peer.lost > 5:  # most launchers have ended the job by then, with the right status
            abort(f"error on rank {self._rank}: rank {rank} has died.")
        if not peer.lost and now - peer.heard > self._timeout:
            self._give_up(f"rank {rank} has been silent for {self._timeout:g} s: it is frozen, or its link is cut")

    def _give_up(self, reason: str) -> None:
        take_launcher_along()
        abort(f"error on rank {self._rank}: {reason}. Run the same command to resume; --timeout sets this limit.")


def _connect(cluster: Cluster) -> dict[int, _Peer]:
    """Connect every rank to rank 0. A random token keeps other clients out."""
    hosts = cluster.gather(addresses.this_host())
    address = addresses.route(hosts[0], hosts)
    links: dict[int, socket.socket] = {}
    if cluster.is_chief:
        with socket.create_server((address if address != hosts[0].name else "", 0), backlog=socket.SOMAXCONN) as server:
            token = secrets.token_bytes(16)
            cluster.broadcast((server.getsockname()[1], token))
            links = _admit(server, token, cluster.size - 1)
        if unheard := sorted(set(range(1, cluster.size)) - set(links)):
            console.warn(f"Ranks {unheard} cannot reach the watchdog at {address}. Only a stuck step will be noticed.")
    else:
        port, token = cluster.broadcast((0, b""))
        with contextlib.suppress(OSError):
            links[0] = socket.create_connection((address, port), _CONNECT_SECONDS)
            links[0].sendall(token + cluster.rank.to_bytes(4))
    # No timeout runs while rank 0 is still accepting connections, or on a link that rank 0 has not accepted.
    if cluster.rank not in cluster.gather([0, *links])[0] and links:
        links.pop(0).close()
    for link in links.values():
        link.setblocking(False)
    return {rank: _Peer(link, time.monotonic()) for rank, link in links.items()}


def _admit(server: socket.socket, token: bytes, count: int) -> dict[int, socket.socket]:
    """Accept the clients that send the token, by rank. Other clients, such as a health check, block nothing."""
    links: dict[int, socket.socket] = {}
    deadline = time.monotonic() + 2 * _CONNECT_SECONDS
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as strangers:
        selector.register(server, selectors.EVENT_READ)
        while len(links) < count and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                with contextlib.suppress(OSError):
                    if key.fileobj is server:
                        caller = strangers.enter_context(server.accept()[0])
                        selector.register(caller, selectors.EVENT_READ, caller)
                    elif (greeting := selector.unregister(key.data).data.recv(20))[:16] == token:
                        links[int.from_bytes(greeting[16:])] = key.data.dup()
    return links
