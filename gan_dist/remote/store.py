"""Any fsspec file system, with bounded retries. A file is described by its size and a version, such as its ETag."""

import contextlib
import datetime
import functools
import hashlib
import math
import posixpath
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gan_dist import console, urls
from gan_dist.errors import FULL, Failure, UsageError
from gan_dist.files import replacing_quietly, writing

T = TypeVar("T")
Guard = Callable[[], contextlib.AbstractContextManager[None]]
IN_FLIGHT = 32
"""How many requests a process makes concurrently."""
PATIENCE = 120.0
"""Seconds for which a store that has stopped answering is tried again."""
_FIRST_PATIENCE = 10.0
"""The seconds of retrying for a store that has never answered, whose address is probably wrong."""
_LONGEST_PAUSE, _TRUSTED_SECONDS = 2.0, 60.0
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "LastModified", "created")


class Down(Failure):
    """The store does not answer, or answers with an error that may pass."""


class Overtaken(Down):
    """The file is no longer as it was listed, so it was left alone."""

    def __init__(self, name: str) -> None:
        super().__init__(f"another job is writing {name}")


class Denied(UsageError):
    """The store refuses, so trying again would not help."""


class Listed(NamedTuple):
    size: int
    version: str


class Store:
    patience = PATIENCE
    """The seconds of retrying. A change affects only the stores that are created afterwards."""

    def __init__(self, root: str, retries: bool = True, **options: Any) -> None:
        import fsspec

        self.root, self._lock, self._retries = root, threading.Lock(), retries
        self._patience, self._has_answered, self._down_since, self._warned = self.patience, False, 0.0, -math.inf
        self._seen: dict[str, tuple[float, str]] = {}
        scheme, self._secret = root.partition(":")[0], urls.secret_of(root)
        try:
            options |= dict(use_listings_cache=False, skip_instance_cache=True)
            self.fs = fsspec.core.url_to_fs(urls.reveal(root), **options)[0]
        except ImportError as error:
            remedy = "pip install s3fs" if scheme.startswith("s3") else str(error)
            raise UsageError(f"{scheme}:// needs the cloud extra: {remedy}") from None
        except (ValueError, TypeError) as error:
            raise UsageError(f"Cannot open {root}: {self._told(error)}.") from None
        except OSError as error:  # some clients connect at once
            raise Down(f"{root} does not answer ({self._told(error)}).") from None

    def find(self, url: str) -> Listed | None:
        """None if the URL is a folder or does not exist."""
        try:
            info = self.retried(url, lambda: self.fs.info(self._path(url)))
        except FileNotFoundError:
            return None
        if info["type"] != "directory" and info["size"] is None:
            raise UsageError(f"The server does not tell the size of {url}, so it cannot be read in place. Download it.")
        return None if info["type"] == "directory" else self._listed(info)

    def walk(self, folder: str, prefix: str = "") -> Iterator[tuple[str, Listed]]:
        """The files under a folder whose relative paths start with `prefix`."""
        try:
            found = self.retried(folder, lambda: self.fs.find(self._path(folder).rstrip("/"), detail=True))
        except FileNotFoundError:
            return
        path = self._path(folder).removesuffix(self._secret.query).rstrip("/")
        for name, info in found.items():
            if name.startswith(path) and (inside := name[len(path) :].lstrip("/")) and inside.startswith(prefix):
                listed = self._listed(info) if info["size"] is not None else self.find(f"{folder.rstrip('/')}/{inside}")
                yield inside, listed or Listed(0, "")

    def read(self, url: str, start: int, end: int) -> tuple[bytes, str]:
        """The byte range, and the file's version, which may be a minute out of date. Raises `FileNotFoundError`."""
        data = self.retried(url, lambda: self.fs.cat_file(self._path(url), start, end))
        if len(data) > end - start:
            raise UsageError(f"The server of {url} does not serve ranges, so it cannot be read in place. Download it.")
        when, version = self._seen.get(url, (-_TRUSTED_SECONDS, ""))
        if time.monotonic() - when >= _TRUSTED_SECONDS:
            version = found.version if (found := self.find(url)) else ""
            if len(self._seen) > 100_000:
                self._seen.clear()
            self._seen[url] = time.monotonic(), version
        return data, version

    def read_whole(self, url: str) -> bytes:
        """Raises `FileNotFoundError`."""
        return self.retried(url, lambda: self.fs.cat_file(self._path(url)))

    def download(self, url: str, path: Path) -> None:
        """The file appears whole, or not at all. Raises `FileNotFoundError`."""

        def request() -> None:
            try:
                with replacing_quietly(path) as scratch:
                    self.fs.get_file(self._path(url), str(scratch))
            except OSError as error:
                if error.errno not in FULL:
                    raise
                with writing(path):
                    raise

        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        self.retried(url, request)

    def write(self, folder: str, name: str, content: bytes) -> None:
        """The file appears whole, or not at all."""
        self._write(folder, name, lambda path: self.fs.pipe_file(path, content), contextlib.nullcontext)

    def upload(self, folder: str, name: str, source: Path, over: Listed | None) -> None:
        """Like `write`, but only in place of the file that was listed as `over`, or of none. Raises `Overtaken`."""
        options = dict(mode="create") if self.fs.async_impl and not over else {}
        guard = functools.partial(self._unchanged, folder, name, over)
        self._write(folder, name, lambda path: self.fs.put_file(str(source), path, **options), guard)

    def check_place(self, url: str) -> None:
        """Refuse a folder in which `write` could never work."""
        if self.root.startswith("http"):
            raise UsageError(f"{url} can only be read. Give a URL such as s3://bucket/runs/a.")

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.retried(url, lambda: self.fs.rm_file(self._path(url)))

    def retried(self, url: str, request: Callable[[], T]) -> T:
        began, pause = time.monotonic(), 0.1
        while True:
            try:
                result = request()
            except Failure:
                raise
            except Exception as error:  # each client has errors of its own
                self.raise_if_final(url, error)
                if not self._retries:
                    raise Down(self._told(error)) from None
                self._wait_or_give_up(url, error, began, pause)
                pause = min(_LONGEST_PAUSE, 2 * pause)
            else:
                self._has_answered, self._down_since = True, 0.0
                return result

    def raise_if_final(self, url: str, error: Exception) -> None:
        """Raise if retrying cannot help, and return if another try may succeed."""
        status = getattr(error, "status", None) or getattr(error.__cause__, "status", None)
        is_refused_by_gcs = vars(error).get("code") in (401, 403) or str(error).startswith("Forbidden")
        if isinstance(error, PermissionError) or status in (401, 403) or is_refused_by_gcs:
            raise Denied(f"Access to {url} is denied ({self._told(error)}). Check the credentials.") from None
        # fsspec's HTTP client calls a file missing when its server cannot be reached.
        if isinstance(error, FileNotFoundError | NotADirectoryError) and (
            status in (404, 410) or not self.root.startswith("http")
        ):
            raise FileNotFoundError(url) from None

    def _wait_or_give_up(self, url: str, error: Exception, began: float, pause: float) -> None:
        """The time counts from the store's first failure, so that queued requests do not each wait it out."""
        patience = self._patience if self._has_answered else min(self._patience, _FIRST_PATIENCE)
        with self._lock:
            now, self._down_since = time.monotonic(), self._down_since or began
            waited = now - min(began, self._down_since)
            if is_news := waited >= 1 and now - self._warned >= patience:
                self._warned = now
        if waited >= patience:
            cause = self._told(error.__cause__ or error)
            raise Down(
                f"{url} could not be read for {waited:.0f} s ({cause}). "
                "Check the address and the network, and run the same command again."
            ) from None
        if is_news and self._has_answered:
            console.warn(f"{self.root} does not answer ({self._told(error)}). Trying again for up to {patience:g} s.")
        time.sleep(random.uniform(pause / 2, pause))

    def _path(self, url: str) -> str:
        return self.fs._strip_protocol(urls.reveal(url))

    def _write(self, folder: str, name: str, put: Callable[[str], object], guard: Guard) -> None:
        """The file appears inside the block of `guard`."""
        path = self._path(f"{folder}/{name}")

        def request() -> None:
            if self.fs.async_impl:  # an object store, which shows a file only once it is complete
                with guard():
                    put(path)
                return
            self.fs.makedirs(above := posixpath.dirname(path), exist_ok=True)
            put(scratch := f"{above}/.{uuid.uuid4().hex}.partial")
            with guard():
                self.fs.mv(scratch, path)

        self.retried(f"{folder}/{name}", request)

    @contextlib.contextmanager
    def _unchanged(self, folder: str, name: str, over: Listed | None) -> Iterator[None]:
        if dict(self.walk(folder, name)).get(name) != over:
            raise Overtaken(name)
        try:
            yield
        except FileExistsError:
            raise Overtaken(name) from None

    def _told(self, error: BaseException) -> str:
        """A client's own words, which may quote the request."""
        text = urls.scrubbed(str(error) or type(error).__name__)
        return functools.reduce(lambda text, secret: text.replace(secret, ""), self._secret, text)

    def _listed(self, info: dict[str, Any]) -> Listed:
        version = next((info[key] for key in _VERSION_KEYS if info.get(key)), info["size"])
        # A file system may give a time as a date for one file, and as a number in a listing.
        version = str(version.timestamp() if isinstance(version, datetime.datetime) else version)
        if any(self._secret):  # a query may choose the file, and the concealed URL does not tell which
            version += hashlib.sha256(ascii(self._secret).encode()).hexdigest()
        return Listed(info["size"], version)
