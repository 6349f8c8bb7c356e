"""Keys, paths and training images stay out of what is stored, shown and shared."""

import base64
import contextlib
import http.server
import io
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import threading
import urllib.parse
import zipfile

import numpy as np
import pytest
import s3
from containers import png, streamed, write_zip
from helpers import MODELS, TINY, flags, metrics, noise, on_ranks, processes_of, started, wait_until, write_images
from PIL import Image

import gan_dist
from gan_dist import files, urls
from gan_dist.runtime import seccomp

KEY, TELLING = "k3y0fth3st0r3", "ward-seven"


def archive(path, seed):
    return write_zip(path, {f"{row}.png": png(pixels) for row, pixels in enumerate(noise(seed, 12, 16, 16, 3))})


@pytest.fixture
def host(tmp_path):
    """Serves p.zip, or with id=2 another, to those who have the key."""
    archives = [archive(tmp_path / f"{seed}.zip", seed).read_bytes() for seed in range(2)]

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            user = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            if KEY not in self.path + user or urllib.parse.urlsplit(self.path).path == "/broken.zip":
                return self.send_error(500 if KEY in self.path + user else 403)
            data = archives["id=2" in self.path]
            if span := self.headers.get("Range"):
                start, end = map(int, span.removeprefix("bytes=").split("-"))
                data = data[start : end + 1]
            self.send_response(206 if span else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return io.BytesIO(data)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        web.socket.listen(128)
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{web.server_port}"
        web.shutdown()


def holding(word, *places):
    """The files that have the word in their name or in their bytes, also inside a zip."""
    found = []
    for path in (path for place in places for path in (place, *place.rglob("*")) if path.is_file()):
        data = path.name.encode() + path.read_bytes()
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as members:
            data += b"".join(map(members.read, members.namelist()))
        found += [path] * (word.encode() in data)
    return found


@pytest.mark.usefixtures("reloaded_here")
@pytest.mark.parametrize("form", ["http://{host}/p.zip?auth={key}", "http://{key}@{host}/p.zip"])
def test_a_key_in_a_url_is_used_and_never_kept(form, host, tmp_path, own_cache, command, refused, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, said = form.format(host=host, key=KEY), []
    held_out = f"http://{host}/p.zip?id=2&signature={KEY}"
    train = ["train", *flags(**TINY, steps=2, eager=True, out="run", backup=f"file://{tmp_path}/store")]
    said.append(
        command(*train, "--data", url, "--test-data", held_out, "--stop-at", 1, "--eval-every", 1, "--eval-count", 8)
    )
    for words in (train, ["evaluate", "run"]):
        assert "Give --data again" in refused(*words)
    said.append(command(*train, "--data", url, "--test-data", held_out))
    said.append(command("evaluate", "run", "--data", url, "--count", 8, "--json"))
    said.append(command("report", "run", "--table", "run/table.csv"))
    said.append(command("export", "run", "--out", "run/g.keras"))
    assert [status for status, _ in said] == [0] * 5 and "resuming at 1" in said[1][1], said
    assert KEY not in str(said) and not holding(KEY, tmp_path / "run", tmp_path / "store", own_cache)
    assert f"{host}/p.zip" in (tmp_path / "run/config.toml").read_text()


@pytest.mark.parametrize("flag", ["--data", "--test-data", "--init-from", "--backup", "--model", "--config"])
@pytest.mark.parametrize(
    "form",
    [
        "http://me:{key}@{host}/broken.zip",
        "http://{host}/broken.zip?{key}",
        "http://{key}@127.0.0.1:{closed}/a.py",
        "http://me:a/{key}@{host}/a",
    ],
)
def test_no_error_repeats_a_key(flag, form, host, tmp_path, command):
    url = form.format(host=host, key=KEY, closed=s3.free_port())
    status, text = command("train", *flags(**TINY, timeout=0.01, out=tmp_path / "run"), flag, url)
    assert status and KEY not in text and "Traceback" not in text and not (tmp_path / "run").exists()


def test_a_key_goes_only_to_its_own_host():
    other = urls.conceal(f"http://one/a?{KEY}").replace("@one", "@other")
    assert KEY not in urls.reveal(urls.conceal(other))


def test_urls_that_differ_only_in_the_query_are_different_data(host):
    for seed, query in enumerate(("id=1", "id=2")):
        found = streamed(f"http://{host}/download?{query}&t={KEY}", 16).take(np.array([0]), 3)
        np.testing.assert_array_equal(found[0], noise(seed, 12, 16, 16, 3)[0])


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://a:b@c@host:1/x/y.zip?k=v&w#z", "https://(hidden)@host:1/x/y.zip"),
        ("sftp://me@host/runs/a", "sftp://(hidden)@host/runs/a"),
        ("gs://bucket/a.zip?token=v", "gs://(hidden)@bucket/a.zip"),
        ("s3://bucket/shard-00?.tar", None),
        ("hf://datasets/owner/name@main/a", None),
        ("file:///a?b=c", None),
    ],
)
def test_what_counts_as_a_secret(url, shown):
    assert urls.public(url) == (shown or url) and urls.scrubbed(f"at '{url}', now") == f"at '{shown or url}', now"
    assert urls.reveal(urls.conceal(url)) == url and urls.public(urls.conceal(url)) == (shown or url)


@pytest.mark.usefixtures("reloaded_here")
def test_reports_and_cards_hold_no_path(tmp_path, command):
    home, shared = tmp_path / TELLING, tmp_path / "shared"
    data = write_images(home / f"{TELLING}-scans", [f"{row}.png" for row in range(12)])
    first = gan_dist.fit(**TINY, data=data, steps=1, eager=True, eval_every=1, eval_count=8, out=home / TELLING)
    other = write_images(home / f"{TELLING}-more", [f"{row}.png" for row in range(13)])
    runs = [
        gan_dist.fit(**TINY, data=each, init_from=first, steps=1, eager=True, out=home / name)
        for name, each in (("one", data), ("two", other))
    ]
    shutil.rmtree(other)
    assert command("report", *runs, "--out", shared / "both.html", "--nearest")[0] == 0
    for kind, name in (("keras", "g.keras"), ("savedmodel", "saved"), ("onnx", "g.onnx")):
        assert command("export", runs[0], "--format", kind, "--out", shared / name)[0] == 0
    for word in (TELLING, str(tmp_path)):
        assert not holding(word, shared, *(run / "report.html" for run in (first, *runs)))
    assert "path 2" in (shared / "both.html").read_text()
    assert json.loads((shared / "g.keras.json").read_text())["settings"]["width"] == 4


@pytest.mark.parametrize("model", ["dcgan", "pix2pix"])
def test_training_pictures_enter_a_report_only_on_request(model, tmp_path, command):
    data = write_images(tmp_path / "data", [f"{side}/{row}.png" for side in "AB" for row in range(8)], (32, 32))
    page = gan_dist.fit(**MODELS[model], data=data, steps=1, eager=True, out=tmp_path / "run") / "report.html"
    seen = ["nearest training images" in page.read_text()]
    for more in ([], ["--nearest"]):
        assert command("report", page.parent, *more)[0] == 0
        seen.append("nearest training images" in page.read_text())
    assert seen == [False, False, True]


@pytest.mark.parametrize(
    ("model", "folders", "shown_rows"),
    [
        ("cyclegan", ["trainA", "trainB"], 0),
        ("cyclegan", ["trainA", "trainB", "testA"], 0),
        ("cyclegan", ["trainA", "trainB", "testA", "testB"], 6),
        ("pix2pix", ["trainA", "trainB"], 0),
        ("pix2pix", ["trainA", "trainB", "testA", "testB"], 3),
        ("style-alae", ["all"], 6),
        ("dcgan", ["all"], 8),
    ],
)
def test_a_report_leaves_out_the_samples_of_training_pictures(model, folders, shown_rows, tmp_path, command):
    data = write_images(tmp_path / "data", [f"{folder}/{row}.png" for folder in folders for row in range(8)], (32, 32))
    run = gan_dist.fit(**MODELS[model], data=data, steps=1, eager=True, out=tmp_path / "run")

    def rows_in(image):
        return round(8 * image.height / image.width)

    def rows_in_report():
        found = re.findall(r'data-step="1" src="data:image/png;base64,([^"]*)', (run / "report.html").read_text())
        return sum(rows_in(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found)

    assert rows_in_report() == shown_rows
    assert ("--nearest" in (run / "report.html").read_text()) == (shown_rows == 0)
    sheet = Image.open(run / "samples/step-00000001.png")
    assert command("report", run, "--nearest")[0] == 0 and rows_in_report() == rows_in(sheet)
    sheet.copy().save(sheet.filename)  # without its note, as 1.0.0 wrote it
    shutil.rmtree(data)
    assert command("report", run)[0] == 0 and rows_in_report() == (8 if model == "dcgan" else 0)


def test_a_test_folder_that_is_trained_on_is_not_shown_in_the_report(tmp_path):
    data = write_images(tmp_path / "data", [f"test{side}/{row}.png" for side in "AB" for row in range(4)])
    run = gan_dist.fit(**MODELS["cyclegan"], data=data, split="test", steps=0, eager=True, out=tmp_path / "run")
    assert "data:image/png" not in (run / "report.html").read_text()


def is_open_to_others(path, root):
    return all(stat.S_IXOTH & above.stat().st_mode for above in path.parents if above.is_relative_to(root))


@pytest.mark.parametrize(
    ("variable", "mode", "is_shared"),
    [
        ("XDG_CACHE_HOME", None, False),
        ("XDG_CACHE_HOME", 0o755, False),
        ("GAN_DIST_CACHE", None, False),
        ("GAN_DIST_CACHE", 0o755, False),
        ("GAN_DIST_CACHE", 0o775, False),
        ("GAN_DIST_CACHE", 0o2775, True),
    ],
)
def test_the_cache_is_private_unless_it_was_made_to_be_shared(
    variable, mode, is_shared, tmp_path, monkeypatch, command
):
    monkeypatch.delenv("GAN_DIST_CACHE")
    monkeypatch.setenv(variable, str(tmp_path / "cache"))
    root, umask = files.cache_root(), os.umask(0o022)
    try:
        if mode:
            (root / "images").mkdir(parents=True)
            root.chmod(mode)
        assert command("prepare", archive(tmp_path / "p.zip", 0), "--out", tmp_path / "a.npz")[0] == 0
    finally:
        os.umask(umask)
    cached = [path for path in root.rglob("*") if path.is_file()]
    assert any(path.name == "images.npy" for path in cached)
    assert {is_open_to_others(path, root) for path in cached} == {is_shared}


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("launcher", "cc"),
    [("gloo", "cc"), *((launcher, cc) for launcher in ("horovodrun", None) for cc in ("cc", "absent"))],
)
def test_a_job_on_one_host_listens_only_on_loopback(launcher, cc, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", cc)
    train = ["-m", "gan_dist.train", *flags(**TINY, eager=True, log_every=1, workers=2, out=tmp_path / "run")]
    with started(
        on_ranks(2, *train, launcher=launcher) if launcher else [sys.executable, *train], log := tmp_path / "log"
    ):
        wait_until(lambda: metrics(tmp_path / "run"), 300, log)
        found = [each for process in processes_of(log) for each in process.net_connections()]
    addresses = {each.laddr.ip for each in found if each.status == "LISTEN"}
    assert addresses and addresses <= {"127.0.0.1", "::1"}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["horovodrun", None])
def test_a_launcher_that_cannot_be_kept_on_loopback_does_not_start(launcher, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "absent")
    train = ["-m", "gan_dist.train", *flags(**TINY, workers=2, out=tmp_path / "run")]
    command = on_ranks(2, *train, launcher=launcher) if launcher else [sys.executable, *train]
    # Under one filter that has a listener, Linux refuses a second, as an old kernel refuses the first.
    with seccomp.confined(lambda: subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE)) as job:
        assert b"takes a C compiler" in job.communicate(timeout=120)[1]
    assert job.returncode == 2 and not metrics(tmp_path / "run")
