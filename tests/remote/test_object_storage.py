"""Data in a bucket of a real S3 server, and behind other URLs. All traffic goes to loopback."""

import functools
import http.server
import io
import json
import sys
import threading

import fsspec
import h5py
import numpy as np
import pytest
import s3
from containers import check, png, streamed, write, write_shards, write_zip
from helpers import PROGRAMS, ROOT, differing, flags, metrics, noise, on_ranks, started, tensors, wait_until
from s3_fixtures import running, server, settings_of_the_client  # noqa: F401

import gan_dist
from gan_dist import remote
from gan_dist.data.sources.arrays import stored
from gan_dist.data.storage.ranges import Changed
from gan_dist.errors import Failure

IMAGES, LABELS = noise(0, 48, 16, 16, 3), [0] * 20 + [1] * 28
FILES = [png(pixels) for pixels in IMAGES]
NAMED = {f"{label}/{row:02}.png": FILES[row] for row, label in enumerate(LABELS)}
SMALL = dict(model=ROOT / "examples/my_gan.py", hidden=8, image_size=16, batch_size=8, group_size=2)
SMALL |= dict(precision="float32", bitwise=True, sample_every=0)


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "records", "parquet"])
def test_shards_by_prefix_by_glob_and_by_braces(server, tmp_path, kind):
    url = server.upload(write_shards(tmp_path, FILES, LABELS, kind), f"shards/my set/{kind}")
    braces = "train-{00000..00002}-of-00003" if kind == "records" else f"{{000..002}}.{kind}"
    for data in (url, f"{url}/", f"{url}/*0*", f"{url}/{braces}"):
        check(data, IMAGES, LABELS)


def test_files_a_zip_and_arrays(server, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_IN_MEMORY", 0)
    check(server.upload(write(tmp_path / "set", NAMED | {".DS_Store": b"x"}), "whole-bucket"), IMAGES, LABELS)
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=LABELS)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"], file["labels"] = IMAGES, LABELS
    for path in (write_zip(tmp_path / "a.zip", NAMED), tmp_path / "a.npz", tmp_path / "a.h5"):
        check(server.upload(path, f"files/{path.name}"), IMAGES, LABELS)


def test_a_listing_of_several_pages(server, tmp_path):
    url = server.upload(write(tmp_path, {f"{row:04}.png": FILES[0] for row in range(1010)}), "pages")
    assert len(streamed(url)) == 1010


def test_pictures_are_read_by_ranges_and_many_at_once(server, tmp_path, monkeypatch):
    url = server.upload(write_shards(tmp_path, FILES * 30, LABELS * 30, "tar", count=2), "ranges")
    with s3.Delay(server.port, 0) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
        dataset = streamed(url, 16)
        relay.seconds, relay.received = 0.5, 0
        np.testing.assert_array_equal(
            dataset.take(np.arange(32) * 49 % 1440, 3), IMAGES[np.arange(32) * 49 % 1440 % 48]
        )
    assert relay.most_held >= 8 and relay.received < 32 * 2 * len(FILES[0])


def test_a_changed_object_is_noticed(server, tmp_path):
    url = server.upload(write_shards(tmp_path / "one", FILES, LABELS, "tar"), "changing")
    dataset = streamed(url, 16, skip_bad=True)
    server.upload(write_shards(tmp_path / "other", FILES[::-1], LABELS, "tar"), "changing")
    with pytest.raises(Changed, match=r"changing/000\.tar"):
        dataset.take(np.array([0]), 3)
    check(url, IMAGES[::-1], LABELS)


def test_mistakes_are_named(server, tmp_path, refusal, monkeypatch):
    def anew(*words):
        with remote.patience(2):
            return refusal(*words)

    url = server.upload(write_shards(tmp_path, FILES, LABELS, "tar"), "mistakes/set")
    for data in ("s3://no-such-bucket/set", "s3://mistakes/se"):
        assert f"There is nothing at {data}" in anew(data)
    assert f"Nothing matches {url}/003.tar" in anew(f"{url}/{{000..003}}.tar")
    assert "Cannot open" in anew("s3://not a bucket/set") and "Cannot open" in anew("nosuch://x/y")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    assert "is denied" in (text := anew(url)) and "wrong-secret" not in text
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "There are no keys" in anew(url)


def test_the_extra_is_named(refusal, monkeypatch):
    def missing(url, **options):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr(fsspec.core, "url_to_fs", missing)
    assert "the cloud extra: pip install s3fs" in refusal("s3://bucket/set")


def test_retries_end():
    with pytest.raises(Failure, match=r"s3://bucket/set could not be read for \d+ s"):
        streamed("s3://bucket/set")


def test_other_schemes(tmp_path):
    for path in write_shards(tmp_path, FILES, LABELS, "tar").iterdir():
        fsspec.filesystem("memory").pipe_file(f"/set/{path.name}", path.read_bytes())
    for data in ("memory://set", "memory://set/*.tar"):
        check(data, IMAGES, LABELS)


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_web_server(tmp_path, refusal, serves_ranges):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if not (serves_ranges and "Range" in self.headers):
                return super().send_head()
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data = (tmp_path / self.path[1:]).read_bytes()[start : end + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return io.BytesIO(data)

        def log_message(self, *_):
            pass

    write_shards(tmp_path, FILES, LABELS, "tar")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as web:
        web.socket.listen(128)
        threading.Thread(target=web.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}/{{000..002}}.tar"
        try:
            if serves_ranges:
                check(url, IMAGES, LABELS)
                assert "Nothing matches" in refusal(url.replace("002", "003"))
            else:
                assert "does not serve ranges" in refusal(url)
        finally:
            web.shutdown()


@pytest.mark.slow
@pytest.mark.cpu
def test_four_ranks_on_two_hosts_stream_through_a_restart_and_end_as_one_cached_process(server, tmp_path):
    """Ranks 2 and 3 have a cache of their own, as on another host."""
    settings, runs = SMALL | dict(steps=60, log_every=1), []
    for kind in ("records", "tar"):
        url = server.upload(write_shards(tmp_path / kind, FILES, LABELS, kind, count=8), f"ranks/{kind}")
        runs.append(settings | dict(data=url, stream=True, out=tmp_path / f"run-{kind}"))
    program = [PROGRAMS / "fit_on_two_hosts.py", tmp_path, json.dumps(runs, default=str)]
    with started(on_ranks(4, *program), log := tmp_path / "log") as job:
        for run in runs:
            wait_until(lambda run=run: metrics(run["out"]) or job.poll() is not None, 600, log)
            server.kill()
            wait_until(lambda: log.read_text().count("does not answer") > runs.index(run), 60, log)  # noqa: B023
            server.start()
        assert job.wait(600) == 0, log.read_text()
    listed = [path.read_text().split() for path in sorted(tmp_path.glob("listed-*"))]
    assert list(map(len, listed)) == [4] * 4 and len(set().union(*listed)) == 16
    cached = gan_dist.fit(**settings, data=write(tmp_path / "folder", NAMED), out=tmp_path / "cached")
    assert not any(differing(tensors(run["out"]), tensors(cached)) for run in runs)


@pytest.mark.slow
def test_a_store_that_stays_down_saves_the_run(server, tmp_path):
    url, run = server.upload(write_shards(tmp_path / "data", FILES, LABELS, "tar"), "down"), tmp_path / "run"
    words = flags(**SMALL, data=url, stream=True, log_every=1, timeout=8, out=run)
    with started([sys.executable, "-m", "gan_dist.train", *words], log := tmp_path / "log") as job:
        wait_until(lambda: metrics(run) or job.poll() is not None, 300, log)
        server.kill()
        try:
            assert job.wait(120) == 1
        finally:
            server.start()
    step = gan_dist.load(run).step
    assert f"saved at step {step}" in log.read_text() and "Traceback" not in log.read_text()
    assert s3.SECRET not in (run / "config.toml").read_text() + log.read_text()
    assert gan_dist.load(gan_dist.fit(steps=step + 1, eager=True, out=run)).step == step + 1
    assert "fd" in gan_dist.load(run).evaluate(count=8)
