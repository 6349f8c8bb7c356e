"""Files behind a URL, through fsspec."""

import contextlib
import itertools
import re
import threading
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gan_dist.errors import UsageError
from gan_dist.remote.s3 import S3Store
from gan_dist.remote.store import IN_FLIGHT, PATIENCE, Store

T = TypeVar("T")
R = TypeVar("R")
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://")
_SECRET_IN_QUERY = re.compile(r"(?:^|&)[\w-]*(?:sig|signature|token|key|secret|password|credential)=", re.IGNORECASE)
_stores: list[dict[tuple[str, bool], Store]] = [{}]
"""Only the last dict is in use. The others stay, as s3fs fails noisily if garbage-collected inside an event loop."""
_connecting = threading.Lock()


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def refuse_secrets(url: str) -> None:
    """URLs are printed, and stored in config.toml and in checkpoints."""
    parts = urllib.parse.urlsplit(url)
    if ":" in parts.netloc.rpartition("@")[0] or _SECRET_IN_QUERY.search(parts.query):
        raise UsageError(
            "A URL cannot hold a password or a token, since it is stored with the run. Put those in the environment, "
            "as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or in fsspec's FSSPEC_* variables, or download the file."
        )


def store_of(url: str, retries: bool = True) -> Store:
    """The thread-safe store for this scheme and host. With `retries` false, it raises its client's errors at once."""
    root = "/".join(url.split("/")[:3])
    with _connecting:
        if (root, retries) not in _stores[-1]:
            _stores[-1][root, retries] = (S3Store if root.startswith(("s3://", "s3a://")) else Store)(root, retries)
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
