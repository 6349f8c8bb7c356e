"""What the system refuses gets a message and a status, and no traceback."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, TINY, finish, flags, write_images

import gan_dist

RUN = ROOT / "tests/fixtures/release-1/dcgan/run"
TRAIN = " ".join(["train", *flags(**TINY, steps=1, eager=True)])
USES = [
    f"{TRAIN} --out {{}}",
    f"{TRAIN} --out run --data {{}}",
    f"{TRAIN} --out run --test-data {{}}",
    f"{TRAIN} --out run --init-from {{}}",
    f"{TRAIN} --out run --config {{}}",
    f"{TRAIN} --out run --backup file://{{}}",
    "train --out run --model {}.py",
    "generate {}",
    f"generate {RUN} --count 1 --out {{}}",
    "evaluate {}",
    f"evaluate {RUN} --features {{}}.onnx",
    "report {}",
    f"report {RUN} --out {{}}",
    f"export {RUN} --out {{}}.keras",
    "prepare {} --out a.npz",
    "prepare data --out {}.npz",
    "import-tensorlayer {} --out run",
]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "data", ["a.png"])
    (tmp_path / "file").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    return tmp_path


@pytest.mark.parametrize("words", USES)
@pytest.mark.parametrize("path", ["file/below", "x" * 300, "loop/below"], ids=["file", "long", "loop"])
def test_a_path_that_cannot_be(words, path, here, refused):
    refused(*words.format(here / path).split())
    assert (here / "file").read_text() == "mine"


CLOSED = """import json, sys
from gan_dist import cli
for words in json.loads(sys.argv[1]):
    try:
        cli.run(cli._dispatch, words.split())
    except SystemExit as exit:
        assert exit.code == 2, words
"""


@pytest.mark.slow
def test_a_folder_that_cannot_be_entered_and_a_log_that_cannot_be_read(here):
    (here / "closed").mkdir(0o000)
    run = shutil.copytree(RUN, here / "stored")
    (run / "metrics.jsonl").chmod(0o000)
    uses = [words.format(here / "closed/inside") for words in USES] + [f"generate {here}/closed"]
    uses += [f"report {run}", f"train --out {run} --steps 99 --eager"]
    without_rights = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    text = finish([*without_rights, sys.executable, "-c", CLOSED, json.dumps(uses)], here)
    assert "Traceback" not in text and text.count("error: ") == len(uses) and os.strerror(errno.EACCES) in text


def test_a_log_that_is_a_folder(here, refused):
    (shutil.copytree(RUN, here / "run") / "metrics.jsonl").unlink()
    (here / "run/metrics.jsonl").mkdir()
    assert "metrics.jsonl" in refused("report", "run")


@pytest.mark.parametrize(
    "url", ["http://[::1/a.zip", "http://", "http://127.0.0.1:port/a.zip", "http://a..b/c", "s3://"]
)
@pytest.mark.parametrize("words", ["prepare {} --out a.npz", "generate {}", "evaluate {}", f"{TRAIN} --backup {{}}"])
def test_a_malformed_url(url, words, here, refused):
    assert "URL" in refused(*words.format(url).split())


def test_the_library_raises_the_same(here):
    with pytest.raises(gan_dist.UsageError, match="shorter name"):
        gan_dist.load("x" * 300)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["--version", "generate --help", "evaluate data --data data --count 8 --json"])
def test_output_that_is_lost_is_a_failure(words, here):
    write_images(here / "data", [f"{row}.png" for row in range(8)])
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "gan_dist", *words.split()],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
            timeout=300,
        )
    assert done.returncode == 1 and "Cannot write the output" in done.stderr and "Traceback" not in done.stderr
