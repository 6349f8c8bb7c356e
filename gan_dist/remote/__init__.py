"""Files behind a URL, through fsspec."""

import contextlib
import functools
import re
from collections.abc import Iterator

from gan_dist.remote.s3 import S3Store
from gan_dist.remote.store import PATIENCE, Store

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://")


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def store_of(url: str) -> Store:
    """One for each scheme and host, which any thread may use."""
    return _store("/".join(url.split("/")[:3]))


@functools.cache
def _store(root: str) -> Store:
    return (S3Store if root.startswith(("s3://", "s3a://")) else Store)(root)


@contextlib.contextmanager
def patience(timeout: float) -> Iterator[None]:
    """Give up on a store in time to save, before a job's --timeout ends the ranks that wait.

    Stores are connected anew, with the environment as it is now.
    """
    _store.cache_clear()
    Store.patience = min(PATIENCE, timeout / 2 or PATIENCE)
    try:
        yield
    finally:
        Store.patience = PATIENCE
