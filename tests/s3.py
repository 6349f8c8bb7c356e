"""A real S3 server on loopback, and the settings that keep its clients off every other address."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

KEY, SECRET = "tester", "not-a-real-secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def client_env(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


class Minio:
    def __init__(self, folder, prefix=()):
        self.folder, self.port, self._prefix = Path(folder), free_port(), prefix
        self.env = client_env(self.port)

    @staticmethod
    def is_installed():
        return bool(shutil.which("minio"))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self.folder), "MINIO_CI_CD": "on"}
        env |= {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "PATH": os.environ["PATH"],
        }
        with open(self.folder / "log", "a") as log:
            self._process = subprocess.Popen(
                [*self._prefix, "minio", "server", "--quiet", f"--address=127.0.0.1:{self.port}", self.folder / "data"],
                env=env,
                stdout=log,
                stderr=log,
            )
        deadline, opener = time.monotonic() + 60, urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while True:
            with (
                contextlib.suppress(OSError),
                opener.open(f"http://127.0.0.1:{self.port}/minio/health/cluster", None, 5),
            ):
                return
            assert time.monotonic() < deadline and self._process.poll() is None, (self.folder / "log").read_text()
            time.sleep(0.1)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def keys_for(self, statements):
        """The variables of a session that has only this policy."""
        import botocore.session

        keys = dict(aws_access_key_id=KEY, aws_secret_access_key=SECRET)
        sts = botocore.session.Session().create_client(
            "sts", "us-east-1", endpoint_url=self.env["AWS_ENDPOINT_URL"], **keys
        )
        policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
        found = sts.assume_role(RoleArn="arn:xxx:xxx:xxx:xxxx", RoleSessionName="test", Policy=policy)["Credentials"]
        names = {
            "ACCESS_KEY_ID": "AccessKeyId",
            "SECRET_ACCESS_KEY": "SecretAccessKey",
            "SESSION_TOKEN": "SessionToken",
        }
        return {f"AWS_{name}": found[key] for name, key in names.items()}

    def upload(self, path, key):
        """A file, or the files of a folder. The bucket is made if it is new. Returns the URL."""
        import s3fs

        endpoint, region = self.env["AWS_ENDPOINT_URL"], {"region_name": "us-east-1"}
        fs = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=endpoint, client_kwargs=region, use_listings_cache=False
        )
        fs.makedirs(key.partition("/")[0], exist_ok=True)
        files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
        for file in files:
            fs.pipe_file(key if file == path else f"{key}/{file.relative_to(path)}", file.read_bytes())
        return f"s3://{key}"


class Delay:
    """A relay to a port on loopback that holds back each request, and counts how many it holds at once."""

    def __init__(self, target, seconds, address="127.0.0.1"):
        self._address = address
        self._target, self.seconds, self.port = target, seconds, free_port()
        self.held = self.most_held = self.received = 0

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, self._address, self.port))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        async def stop():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            their_reader, their_writer = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(self._pass(reader, their_writer, True), self._pass(their_reader, writer, False))

    async def _pass(self, reader, writer, is_request):
        with contextlib.closing(writer):
            while data := await reader.read(2**18):
                if is_request and self.seconds:
                    self.held += 1
                    self.most_held = max(self.most_held, self.held)
                    await asyncio.sleep(self.seconds)
                    self.held -= 1
                self.received += 0 if is_request else len(data)
                writer.write(data)
                await writer.drain()
