"""S3, through s3fs's botocore client. s3fs's own methods hold a whole listing in memory, and drop a range's ETag."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gan_dist.errors import UsageError
from gan_dist.remote.store import IN_FLIGHT, Denied, Listed, Overtaken, Store

_KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket, FSSPEC_S3_ANON=true."
_PARTS_AT_ONCE = 3
"""Each part of an upload holds 50 MiB in memory."""


class S3Store(Store):
    def __init__(self, root: str, retries: bool = True) -> None:
        options = dict(max_pool_connections=2 * IN_FLIGHT, retries={"total_max_attempts": 1})
        super().__init__(root, retries, config_kwargs=options)
        self._bucket = root.partition("://")[2]
        if any(self._secret):
            raise UsageError(
                f"The URL of a bucket takes no user name and no query. Put keys in the environment. {_KEYS}"
            )

    def find(self, url: str) -> Listed | None:
        try:
            found = self._call(url, "head_object", Key=_key(url)) if _key(url).strip("/") else None
        except FileNotFoundError:
            return None
        except Denied:
            if next(self.walk(url), None):  # a policy that covers only what is inside a folder refuses its own name
                return None
            raise
        return Listed(found["ContentLength"], found["ETag"]) if found and not url.endswith("/") else None

    def walk(self, folder: str, prefix: str = "") -> Iterator[tuple[str, Listed]]:
        above, more = f"{_key(folder).rstrip('/')}/".lstrip("/"), dict[str, str]()
        while True:
            try:
                page = self._call(folder, "list_objects_v2", Prefix=above + prefix, **more)
            except FileNotFoundError:
                return
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield item["Key"].removeprefix(above), Listed(item["Size"], item["ETag"])
            if not page.get("IsTruncated"):
                return
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def read(self, url: str, start: int, end: int) -> tuple[bytes, str]:
        found = self._call(url, "get_object", Key=_key(url), Range=f"bytes={start}-{end - 1}")
        return found["Body"], found["ETag"]

    def read_whole(self, url: str) -> bytes:
        return self._call(url, "get_object", Key=_key(url))["Body"]

    def upload(self, folder: str, name: str, source: Path, over: Listed | None) -> None:
        url = f"{folder}/{name}"

        def put(condition: dict[str, str]) -> None:
            self._uploader.s3_additional_kwargs = self.fs.s3_additional_kwargs | condition
            self._uploader.put_file(str(source), self._path(url), max_concurrency=_PARTS_AT_ONCE)

        def request() -> None:
            try:
                put({"IfMatch": over.version} if over else {"IfNoneMatch": "*"})
            except OSError as error:
                code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
                if code in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                    raise Overtaken(name) from None
                if code != "NotImplemented":
                    raise
                with self._unchanged(folder, name, over):  # some servers take no conditions
                    put({})

        self.retried(url, request)

    def remove(self, url: str) -> None:
        self._call(url, "delete_object", Key=_key(url))

    def check_place(self, url: str) -> None:
        try:
            self._call(url, "list_objects_v2", MaxKeys=1, Prefix=f"{_key(url)}/".lstrip("/"))
        except FileNotFoundError:
            raise UsageError(f"There is no bucket {self.root}. Make it, or check its name.") from None

    def raise_if_final(self, url: str, error: Exception) -> None:
        from botocore import exceptions

        if isinstance(error, exceptions.ClientError):
            status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
            if status in (404, 416):  # 416: a range past the end means that the listed file was replaced
                raise FileNotFoundError(url) from None
            if status < 500 and status not in (408, 429) and code != "RequestTimeout":
                raise Denied(f"Access to {url} is denied ({error}). {_KEYS}") from None
        elif isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            raise Denied(f"There are no keys for {url}. {_KEYS}") from None
        elif isinstance(error, exceptions.ParamValidationError | exceptions.ProfileNotFound | ValueError):
            raise UsageError(f"Cannot open {url}: {error}") from None
        else:  # the methods of s3fs raise built-in errors in place of botocore's
            super().raise_if_final(url, error)

    @functools.cached_property
    def _uploader(self) -> Any:
        """s3fs takes a condition on the ETag only for all of a client's requests, so uploads have their own."""
        return type(self.fs)(**self.fs.storage_options | dict(skip_instance_cache=True))

    def _call(self, url: str, method: str, **arguments: Any) -> dict[str, Any]:
        from fsspec.asyn import sync

        async def request() -> dict[str, Any]:
            client = await self.fs.set_session()
            response = await getattr(client, method)(Bucket=self._bucket, **self.fs.req_kw, **arguments)
            if "Body" in response:
                async with response["Body"]:
                    response["Body"] = await response["Body"].read()
            return response

        return self.retried(url, lambda: sync(self.fs.loop, request))


def _key(url: str) -> str:
    return url.partition("://")[2].partition("/")[2]
