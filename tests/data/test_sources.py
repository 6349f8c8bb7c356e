import errno
import os
import shutil
import subprocess
import sys
import unicodedata
import zipfile

import numpy as np
import pytest
from helpers import TINY, flags, noise, wait_until, write_images
from PIL import Image

from gan_dist.data.loading import cache
from gan_dist.data.sources.files import FileSource
from gan_dist.data.sources.opening import open_source
from gan_dist.errors import Failure
from gan_dist.settings.reading import ReadingSettings

NAMES = ["cats/a.JPG", "cats/b.JpEg", "cats/deep/er/c.png", "chiens é/猫.png", "chiens é/d.webp"]


def load(path, size=8, **options):
    return cache.load(open_source(str(path), ReadingSettings(**options)), size)


def test_images_are_found_by_content_and_labelled_by_folder(tmp_path):
    write_images(tmp_path, [*NAMES, ".hidden/x.png"])
    Image.new("L", (9, 9)).save(tmp_path / "cats/bitmap.jpg", "BMP")
    Image.new("RGB", (9, 9)).save(tmp_path / "cats/no suffix", "PNG")
    (tmp_path / "notes.txt").write_text("BM is how a bitmap starts")
    (tmp_path / "cats/loop").symlink_to(tmp_path)
    dataset = load(tmp_path)
    assert (dataset.summary.classes, dataset.labels.tolist()) == (["cats", "chiens é"], [0] * 5 + [1] * 2)
    assert (dataset.channels, dataset.summary.ignored) == (3, 1)
    assert load(tmp_path, max_images=4).labels.tolist() == [0, 0, 0, 1]


def test_many_loose_images_mean_no_labels(tmp_path):
    dataset = load(write_images(tmp_path, ["a/1.png", "b/1.png", "c.png", "d.png"]))
    assert dataset.labels is None and "2 images lie beside" in dataset.summary.warnings()[0]


def test_a_passing_read_error_is_not_remembered(tmp_path, monkeypatch):
    def failing(self, entry):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(Failure, match="again"):
        patch.setattr("gan_dist.data.storage.tree.Tree.open", failing)
        load(write_images(tmp_path, ["a.png"]), skip_bad=True)
    assert len(load(tmp_path)) == 1


@pytest.mark.parametrize("system", ["mac", "windows"])
def test_a_zip_is_the_clean_folder(tmp_path, system):
    folder = write_images(tmp_path / "clean", NAMES)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in reversed(NAMES):
            stored = (
                unicodedata.normalize("NFD", f"My set/{name}")
                if system == "mac"
                else f"My set/{name}".replace("/", "\\")
            )
            archive.writestr(stored, (folder / name).read_bytes())
        for clutter in (
            "__MACOSX/My set/cats/._a.JPG",
            "My set/.DS_Store",
            "My set/cats/Thumbs.db",
            "My set/desktop.ini",
        ):
            archive.writestr(clutter, b"clutter")
    if system == "mac":  # its archiver does not flag the names as UTF-8
        data = (tmp_path / "a.zip").read_bytes()
        (tmp_path / "a.zip").write_bytes(data.replace(b"\x14\x00\x00\x08\x08\x00", b"\x14\x00\x00\x00\x08\x00"))
    packed, clean = load(tmp_path / "a.zip"), load(folder)
    np.testing.assert_array_equal(packed.pixels, clean.pixels)
    assert (packed.summary.fingerprint, packed.summary.classes) == (clean.summary.fingerprint, clean.summary.classes)


def test_bad_files_are_listed_and_never_replaced(tmp_path, refused):
    data = write_images(tmp_path / "data", ["good.png", "half.jpg"], (64, 64))
    (data / "half.jpg").write_bytes((data / "half.jpg").read_bytes()[:1500])
    (data / "empty.png").touch()
    (data / "gone.png").symlink_to("nowhere")
    text = refused("train", *flags(**TINY, data=data, out=tmp_path / "run"))
    assert all(word in text for word in ("half.jpg: ", "empty.png: ", "gone.png: ", "--skip-bad"))
    assert not (tmp_path / "run").exists()
    assert len(load(data, skip_bad=True)) == 1


def test_no_images_and_a_run_inside_its_data_are_refused(tmp_path, refused):
    (tmp_path / "data").mkdir()
    assert "No images" in refused("train", "--data", tmp_path / "data", "--out", tmp_path / "run")
    write_images(tmp_path / "data", ["a.png"])
    assert "inside the data" in refused("train", "--data", tmp_path, "--out", tmp_path / "run")
    (tmp_path / "cut.zip").write_bytes(b"PK\3\4 and no more")
    assert "not a whole zip" in refused("train", "--data", tmp_path / "cut.zip", "--out", tmp_path / "run")


def test_the_cache_decodes_once_and_notices_a_change(tmp_path, monkeypatch):
    first = load(write_images(tmp_path, ["a.bmp", "b.bmp"]))
    with monkeypatch.context() as patch:
        patch.setattr(FileSource, "read", None)
        assert load(tmp_path).summary.fingerprint == first.summary.fingerprint
    before = (tmp_path / "a.bmp").stat()
    Image.new("RGB", (20, 20), "blue").save(tmp_path / "a.bmp")  # of the same size, and then of the same date
    os.utime(tmp_path / "a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(tmp_path).pixels[0, 0, 0].tolist() == [0, 0, 255]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.bmp", "b.bmp"]


def test_the_cache_survives_a_kill_and_two_builders(tmp_path, monkeypatch):
    data = write_images(tmp_path / "data", ["0.png"], (300, 300))
    for number in range(1, 400):
        shutil.copy(data / "0.png", data / f"{number}.png")
    expected = load(data, 32).pixels
    monkeypatch.setenv("GAN_DIST_CACHE", str(tmp_path / "cache"))

    def start(name):
        return subprocess.Popen(
            [sys.executable, "-m", "gan_dist.prepare", data, "--image-size=32", "--out", tmp_path / name]
        )

    victim = start("killed.npz")
    wait_until(lambda: list((tmp_path / "cache").rglob("*.npz")), 60)
    victim.kill()
    victim.wait()
    assert not list((tmp_path / "cache").rglob("summary.json"))
    assert [job.wait(120) for job in [start("a.npz"), start("b.npz")]] == [0, 0]
    for name in ("a.npz", "b.npz"):
        np.testing.assert_array_equal(np.load(tmp_path / name)["images"], expected)


def test_prepare_writes_what_training_sees(tmp_path, command):
    data = write_images(tmp_path / "data", ["x/1.png", "y/2.png"], (8, 8))
    Image.new("1", (1, 1), 1).save(data / "y/3.png")
    (data / "x/bad.png").touch()
    (data / "readme.md").write_text("hello")
    status, text = command(
        "prepare", data, "--image-size", 8, "--channels", 3, "--skip-bad", "--out", tmp_path / "p.npz"
    )
    assert status == 0 and "3 used, 1 converted, 1 ignored, 1 rejected" in text and "upscaled" in text
    saved = np.load(tmp_path / "p.npz")
    np.testing.assert_array_equal(saved["images"], [noise(0, 8, 8, 3), noise(1, 8, 8, 3), np.full((8, 8, 3), 255)])
    assert saved["images"].dtype == np.uint8 and saved["labels"].tolist() == [0, 1, 1]
    assert Image.open(tmp_path / "p-sheet.png").width > 16
    assert load(tmp_path / "p.npz").summary.fingerprint == load(data, skip_bad=True).summary.fingerprint
    command("prepare", data, "--channels", 1, "--skip-bad", "--out", tmp_path / "grey.npz")
    np.testing.assert_array_equal(
        np.load(tmp_path / "grey.npz")["images"][0, ..., 0], Image.open(data / "x/1.png").convert("L")
    )
