"""Files behind a URL, through fsspec."""

import contextlib
import re
import threading
from collections.abc import Iterator

from gan_dist.remote.s3 import S3Store
from gan_dist.remote.store import PATIENCE, Store

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://")
_stores: list[dict[str, Store]] = [{}]
"""The last are in use. The others are kept, since s3fs fails noisily when it is collected inside an event loop."""
_connecting = threading.Lock()


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def store_of(url: str) -> Store:
    """One for each scheme and host, which any thread may use."""
    root = "/".join(url.split("/")[:3])
    with _connecting:
        if root not in _stores[-1]:
            _stores[-1][root] = (S3Store if root.startswith(("s3://", "s3a://")) else Store)(root)
        return _stores[-1][root]


@contextlib.contextmanager
def patience(timeout: float) -> Iterator[None]:
    """Give up on a store in time to save, before a job's --timeout ends the ranks that wait.

    Stores are connected anew, with the environment as it is now.
    """
    _stores.append({})
    Store.patience = min(PATIENCE, timeout / 2 or PATIENCE)
    try:
        yield
    finally:
        Store.patience = PATIENCE
