"""Divide the listing of files and containers among ranks. Locks do that within a host; this does it across hosts."""

import contextlib
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from gan_dist.data.storage import containers
from gan_dist.data.storage.shard import Shard
from gan_dist.data.storage.tree import Tree
from gan_dist.errors import UsageError
from gan_dist.files import cache_root, replacing

T = TypeVar("T")
_A_ROUND = 16
"""How many shards each rank lists between two all-gathers, which bounds the size of a message."""


class Team(Protocol):
    """The ranks of a job. Its methods are collective, so every rank must make the same calls."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]: ...

    def together(self, action: Callable[[], T]) -> T: ...


def list_together(
    team: Team,
    location: str | None,
    open_files: Callable[[str, str | None], Tree],
    shards_of: Callable[[Tree], list[Shard]],
) -> None:
    """Put the listings that this source needs in each host's cache. A bad `location` is reported when it is opened."""
    places = team.gather((socket.gethostname(), str(cache_root()), location))
    leader = places.index(places[team.rank])

    def opened(version: str | None) -> Tree | None:
        with contextlib.suppress(UsageError):
            return open_files(location, version) if location else None
        return None

    files = team.together(lambda: opened(None) if leader == team.rank else None)
    version = team.gather(files and files.version)[leader]
    files = team.together(lambda: files or (opened(version) if version else None))
    if len(set(places)) > 1:
        _index_across_hosts(team, team.together(lambda: shards_of(files) if files else []))


def _index_across_hosts(team: Team, shards: Sequence[Shard]) -> None:
    """Each shard is listed by one of the ranks that lack its listing. One that needs unpacking is left to each host."""
    own = {shard.name: shard for shard in shards if not (shard.home / shard.name).exists()}
    lacking = defaultdict(list)
    for rank, names in enumerate(team.gather(list(own))):
        for name in names:
            lacking[name].append(rank)
    owners = [(name, ranks[turn % len(ranks)]) for turn, (name, ranks) in enumerate(lacking.items())]

    def list_own(names: list[str]) -> dict[str, bytes]:
        in_place = [own[name] for name in names if own[name].is_read_in_place()]
        if in_place:
            containers.index(in_place, unpack=False)
        return {shard.name: (shard.home / shard.name).read_bytes() for shard in in_place}

    def keep(found: list[dict[str, bytes]]) -> None:
        for name, data in (pair for listings in found for pair in listings.items()):
            if name in own and not (path := own[name].home / name).exists():
                with replacing(path) as scratch:
                    scratch.write_bytes(data)

    for start in range(0, len(owners), step := _A_ROUND * team.size):
        mine = [name for name, rank in owners[start : start + step] if rank == team.rank]
        found = team.gather(team.together(lambda: list_own(mine)))  # noqa: B023
        team.together(lambda: keep(found))  # noqa: B023
