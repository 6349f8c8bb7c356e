"""generate --per-class."""

import csv
import dataclasses

import numpy as np
import pytest
from helpers import MODELS, finish, noise, on_ranks
from PIL import Image

import gan_dist
from gan_dist.data.loading import cache
from gan_dist.data.sources.opening import open_source
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.folder import open_checkpoint
from gan_dist.settings.reading import ReadingSettings

PLAIN = ["cat", "dog", "test", "train", "007", "7", "T-shirt, 'long'", "кошка"]
AWKWARD = [
    "../up",
    "a/b",
    "=1+1",
    "-1",
    "-01",
    " x",
    "+",
    ".hidden",
    "CAT",
    "metadata.csv",
    'say "hi"\nthere',
    "x" * 300,
]


@pytest.fixture(scope="module")
def run(tmp_path_factory, no_report):
    folder, names = tmp_path_factory.mktemp("labelled"), PLAIN + AWKWARD
    np.savez(folder / "data.npz", images=noise(0, len(names), 16, 16, 1), labels=np.arange(len(names)))
    saved = open_checkpoint(
        gan_dist.fit(**MODELS["stylegan2"] | dict(image_size=16), data=folder / "data.npz", steps=1, out=folder / "run")
    )
    checkpoint.save(saved.path, dataclasses.replace(saved.record, classes=names), saved.tensors)
    return folder / "run"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_class_has_a_folder_and_its_label_is_read_back(run, tmp_path, command):
    out = tmp_path / "set"
    assert command("generate", run, "--per-class", 2, "--seed", 5, "--out", out)[0] == 0
    names, loaded = PLAIN + AWKWARD, gan_dist.load(run)
    assert list(tmp_path.iterdir()) == [out] and len(list(out.glob("[!.]*/*.png"))) == 2 * len(names)
    with (out / "metadata.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == 2 * [name.replace("=1+1", "'=1+1") for name in names]
    folders = [row["file_name"].split("/")[0] for row in rows]
    assert folders[: len(PLAIN)] == PLAIN and len(set(map(str.casefold, folders))) == len(names)
    assert not any(folder.startswith(tuple("=+-@")) for folder in folders)
    label_of = {}
    for index, (row, name) in enumerate(zip(rows, 2 * names, strict=True)):
        pixels = np.asarray(Image.open(out / row["file_name"]))
        np.testing.assert_array_equal(pixels, loaded.generate(seed=5 + index, label=name)[0, ..., 0])
        label_of[pixels.tobytes()] = name
    read = cache.load(open_source(str(out), ReadingSettings()), 16)
    assert len(read) == len(label_of) == len(rows)
    assert [read.summary.classes[label] for label in read.labels] == [label_of[one.tobytes()] for one in read.pixels]


def test_a_set_is_finished_or_enlarged_and_never_mixed(run, tmp_path, command, refused):
    words = ["generate", run, "--out", out := tmp_path / "set", "--per-class"]
    command("generate", run, "--out", tmp_path / "whole", "--per-class", 3)
    command(*words, 2)
    next(out.glob("dog/*")).unlink()
    next(out.glob("cat/*")).write_bytes(b"")
    (out / "cat" / f".{'0' * 32}.partial").touch()
    assert "Wrote 22 images" in command(*words, 3)[1] and contents(out) == contents(tmp_path / "whole")
    for more in ([2], [3, "--truncation", 0.5], [3, "--seed", 1]):
        assert "not part of this set" in refused(*words, *more)
    with (out / "metadata.csv").open("a") as file:
        print("mine.png,cat", file=file)
    assert "metadata.csv is not part" in refused(*words, 3)
    assert "--class" in refused(*words, 3, "--class", "cat") and "the most is" in refused(*words, 10**6)


def test_one_class_does_not_replace_another(run, tmp_path, command, refused):
    words = ["generate", run, "--count", 2, "--out", tmp_path, "--class"]
    assert command(*words, "cat")[0] == command(*words, "cat")[0] == 0
    before = contents(tmp_path)
    assert "shows another class" in refused(*words, "dog") and contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.cpu
def test_two_ranks_write_the_same_files(run, tmp_path, command):
    finish(on_ranks(2, "-m", "gan_dist.generate", run, "--per-class", 40, "--out", tmp_path / "two"), tmp_path)
    command("generate", run, "--per-class", 40, "--out", tmp_path / "one")
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
