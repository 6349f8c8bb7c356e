"""Files behind a URL, through fsspec."""

import contextlib
import itertools
import threading
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gan_dist import urls
from gan_dist.errors import UsageError
from gan_dist.remote.local import LocalStore
from gan_dist.remote.s3 import S3Store
from gan_dist.remote.store import IN_FLIGHT, PATIENCE, Store

T = TypeVar("T")
R = TypeVar("R")
_STORES: dict[str, type[Store]] = {"s3": S3Store, "s3a": S3Store, "file": LocalStore}
_stores: list[dict[tuple[str, bool], Store]] = [{}]
"""Only the last dict is in use. The others stay, as s3fs fails noisily if garbage-collected inside an event loop."""
_connecting = threading.Lock()


def checked(url: str) -> str:
    """A URL as the user gave it, or as a run stored it, in the concealed form that stores take."""
    if urls.lacks_its_secret(url):
        raise UsageError(
            f"The user name or query of {url} may be a key, so it was not stored. "
            "Give --data again, and any other such URL, in full."
        )
    try:
        parts = urllib.parse.urlsplit(concealed := urls.conceal(url))
        needs_host = parts.scheme.startswith(("http", "s3"))
        if (needs_host and not (parts.hostname or "").strip(".")) or "/" in urls.secret_of(concealed).user:
            raise ValueError
        if parts.scheme.startswith("http"):
            _ = parts.port, (parts.hostname or "").encode("idna")  # either raises
    except ValueError:
        raise UsageError(
            f"{urls.public(url)} is a malformed URL. Check its host and port, and write a / in a password as %2F."
        ) from None
    return concealed


def store_of(url: str, retries: bool = True) -> Store:
    """The thread-safe store for this scheme and host. With `retries` false, it raises `Down` at the first error."""
    root = "/".join(url.split("/")[:3])
    with _connecting:
        if (root, retries) not in _stores[-1]:
            _stores[-1][root, retries] = _STORES.get(root.partition(":")[0], Store)(root, retries)
        return _stores[-1][root, retries]


def in_flight(function: Callable[[T], R], items: Iterable[T], is_remote: bool) -> Iterator[R]:
    """`map` for a function that opens files. For remote files, many calls run concurrently."""
    if not is_remote:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        rest = iter(items)
        while batch := list(itertools.islice(rest, 16 * IN_FLIGHT)):
            yield from pool.map(function, batch)


@contextlib.contextmanager
def patience(timeout: float) -> Iterator[None]:
    """Give up on an unreachable store in time to save a checkpoint, before --timeout ends the ranks that are waiting.

    Stores are connected anew, with the current environment variables.
    """
    _stores.append({})
    Store.patience = min(PATIENCE, timeout / 2 or PATIENCE)
    try:
        yield
    finally:
        Store.patience = PATIENCE
