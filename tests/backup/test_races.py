"""Two jobs that write the same checkpoint of a backup at the same moment."""

import contextlib
import errno
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from botocore.exceptions import ClientError
from s3_fixtures import running, server, settings_of_the_client  # noqa: F401

from gan_dist import remote
from gan_dist.remote.store import Overtaken
from gan_dist.run_storage import lineage
from gan_dist.run_storage.backup.fetching import open_backup
from gan_dist.run_storage.backup.mirror import Displaced, Mirror
from gan_dist.run_storage.backup.restoring import Restoration
from gan_dist.run_storage.checkpoint import Record
from gan_dist.run_storage.folder import RunFolder

NAME = "checkpoints/step-00000002.safetensors"


@pytest.fixture(params=["file", "s3", "memory"])
def url(request, tmp_path):
    if request.param != "s3":
        return f"{request.param}://{tmp_path}/store"
    (tmp_path / "seed").touch()
    request.getfixturevalue("server").upload(tmp_path / "seed", "races/seed")
    return f"s3://races/{tmp_path.name}"


def save(path, step, job, weights, after=None):
    record = Record(step, {}, lineage=lineage.continued(after, job, step))
    RunFolder(path).save(record, {"weights": weights})
    return record


def mirror_of(url, path):
    restoration = Restoration(url, RunFolder(path))
    return Mirror(url, restoration.folder_side, restoration.scratch)


@pytest.mark.parametrize("is_a_repair", [False, True])
@pytest.mark.parametrize("size", [2, pytest.param(101 << 20, marks=pytest.mark.slow, id="in_parts")])
def test_a_slow_upload_leaves_alone_what_another_job_has_stored(size, is_a_repair, url, tmp_path):
    first = save(tmp_path / "a", 1, "first", np.zeros(2))
    RunFolder(tmp_path / "a").run_id.write_text("run-1")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (slow := mirror_of(url, tmp_path / "a")).update()
    for number, host in enumerate("ab"):
        save(tmp_path / host, 2, host, np.full(size, number, np.uint8), first)
    store = remote.store_of(url, False)
    if is_a_repair:
        store.write(url, NAME, b"damaged")

    def overtaken(*arguments):
        del store.upload
        mirror_of(url, tmp_path / "b").update()
        store.upload(*arguments)

    store.upload = overtaken
    with pytest.raises(Displaced, match="taken it over"):
        slow.update()
    assert store.read_whole(f"{url}/{NAME}") == (tmp_path / "b" / NAME).read_bytes()
    assert open_backup(url, "last").tensors["weights"][0] == 1


@pytest.mark.parametrize("url", ["file", "s3"], indirect=True)
def test_of_uploads_that_begin_together_one_stays(url, tmp_path):
    stores = []
    for job in range(4):
        (tmp_path / str(job)).write_bytes(bytes([job]) * 100_000)
        with remote.patience(2):
            stores.append(remote.store_of(url, False))
    for turn in range(12):
        name, together = f"{turn}.bin", threading.Barrier(len(stores))
        if turn % 2:
            stores[0].write(url, name, b"damaged")
        listed = stores[0].find(f"{url}/{name}")

        def upload(job, name=name, together=together, listed=listed):
            together.wait()
            with contextlib.suppress(Overtaken):
                stores[job].upload(url, name, tmp_path / str(job), listed)
                return job

        with ThreadPoolExecutor(len(stores)) as pool:
            (winner,) = set(pool.map(upload, range(len(stores)))) - {None}
        assert stores[0].read_whole(f"{url}/{name}") == (tmp_path / str(winner)).read_bytes()


@pytest.mark.parametrize("url", ["s3"], indirect=True)
def test_a_server_that_takes_no_conditions_is_checked_first(url, tmp_path, monkeypatch):
    store = remote.store_of(url, False)
    real = store._uploader.put_file

    def put_file(*arguments, **options):
        if store._uploader.s3_additional_kwargs:
            raise OSError(errno.ENOSYS, "") from ClientError({"Error": {"Code": "NotImplemented"}}, "PutObject")
        real(*arguments, **options)

    monkeypatch.setattr(store._uploader, "put_file", put_file)
    for name in "ab":
        (tmp_path / name).write_text(name)
    store.upload(url, NAME, tmp_path / "a", None)
    with pytest.raises(Overtaken):
        store.upload(url, NAME, tmp_path / "b", None)
    assert store.read_whole(f"{url}/{NAME}") == b"a"


def test_the_lock_of_a_job_that_was_killed_holds_up_no_upload(tmp_path, monkeypatch):
    url = f"file://{tmp_path}/store"
    save(tmp_path / "a", 2, "a", np.ones(2))
    RunFolder(tmp_path / "a").run_id.write_text("run-1")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        real = type(tmp_path).replace

        def replace(path, target):
            if target.suffix == ".safetensors":
                patch.setattr(type(tmp_path), "unlink", lambda *_, **__: None)
                raise KeyboardInterrupt
            real(path, target)

        patch.setattr(type(tmp_path), "replace", replace)
        mirror_of(url, tmp_path / "a").update()
    assert len(list((tmp_path / "store/checkpoints").glob(".*.partial"))) == 2
    mirror_of(url, tmp_path / "a").update()
    assert [path.name for path in (tmp_path / "store/checkpoints").iterdir()] == ["step-00000002.safetensors"]
