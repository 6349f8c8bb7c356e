"""Fixtures for a real S3 server on loopback. Import all three: the client must never find a real store."""

import pytest
import s3

from gan_dist import remote


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    if not s3.Minio.is_installed():
        pytest.skip("minio is not installed: `make test` fetches it with micromamba or conda")
    with s3.Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(autouse=True)
def settings_of_the_client(monkeypatch):
    for name, value in s3.client_env(s3.free_port()).items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN", "AWS_WEB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        monkeypatch.delenv(name, raising=False)
    with remote.patience(timeout=2):
        yield


@pytest.fixture
def server(running, monkeypatch, settings_of_the_client):
    monkeypatch.setenv("AWS_ENDPOINT_URL", running.env["AWS_ENDPOINT_URL"])
    return running
