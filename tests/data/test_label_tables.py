"""Labels in metadata.csv and metadata.jsonl."""

import json
import shutil

import numpy as np
import pytest
from containers import check
from helpers import noise
from scenes import save

IMAGES, CLASSES = noise(0, 6, 8, 8, 3), ["cat", "dog", "renard é"]
ROWS = [(f"{i}.png", CLASSES[i % 3]) for i in range(6)]
CSV = "file_name,label\n" + "".join(f"{name},{label}\n" for name, label in ROWS)
TABLES = {
    "plain": ("csv", CSV),
    "Excel": ("csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n,\r\n"),
    "semicolons": ("csv", CSV.replace(",", ";")),
    "a title above": ("csv", "sep=;\nMy animals;\n\n" + CSV.replace(",", ";").replace("file_name", "File name")),
    "old Mac": ("csv", CSV.replace("\n", "\r")),
    "typed by hand": ("csv", "File_Name, Label \n" + "".join(f'./{name}, "{label}"\n\n' for name, label in ROWS[::-1])),
    "more columns": (
        "csv",
        ",label,text,file_name\n" + "".join(f'0,{label},"a; b, c\nd",{name}\n' for name, label in ROWS),
    ),
    "JSON Lines": ("jsonl", "".join(json.dumps(dict(file_name=name, label=label)) + "\n\n" for name, label in ROWS)),
}


def with_table(folder, text, suffix="csv", pattern="{}.png"):
    save(folder, pattern, IMAGES)
    (folder / f"metadata.{suffix}").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_as_it_is_really_saved_gives_the_classes(tmp_path, kind):
    with_table(tmp_path / "data/train", *TABLES[kind][::-1])
    with_table(tmp_path / "data/test", "file_name,label\n0.png,a\n0.png,b")
    for data in (tmp_path / "data", shutil.make_archive(tmp_path / "set", "zip", tmp_path / "data")):
        summary = check(data, IMAGES, [0, 1, 2] * 2, CLASSES)
        assert "classes from metadata" in summary.reading and not summary.warnings()


def test_a_table_beats_subfolders_and_numbers_are_in_their_order(tmp_path):
    rows = "".join(f"part\\{i}\\a.png,{label}\n" for i, label in enumerate(["10", "2.0", "2", "10.0", "2", "10"]))
    data = with_table(tmp_path, "file_name,label\n" + rows, pattern="part/{}/a.png")
    check(data, IMAGES, [1, 0, 0, 1, 0, 1], ["2", "10"])


def test_rows_without_a_picture_and_pictures_without_a_row_are_named(tmp_path):
    summary = check(with_table(tmp_path, CSV + "lost.png,owl\n"), IMAGES, [0, 1, 2] * 2, CLASSES)
    assert "1 rows of metadata.csv" in summary.remark and "lost.png" in summary.remark
    summary = check(with_table(tmp_path, CSV.replace("4.png,dog", "4.png,")), IMAGES[[0, 1, 2, 3, 5]], [0, 1, 2, 0, 2])
    assert "4.png" in summary.warnings()[0]


def test_a_table_of_captions_leaves_the_classes_to_the_folders(tmp_path):
    data = with_table(tmp_path, '{"file_name": "0/a.png", "text": "a cat"}', "jsonl", "{}/a.png")
    check(data, IMAGES, np.arange(6).tolist())


def test_a_table_with_other_columns_is_named_where_nothing_else_gives_classes(tmp_path):
    summary = check(with_table(tmp_path, CSV.replace("label", "species")), IMAGES)
    assert "no classes, as metadata.csv gives no file_name and label" in summary.reading


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        (CSV.encode("cp1252"), "csv", "not UTF-8"),
        (CSV.encode("utf-16"), "csv", "not UTF-8"),
        (CSV + "0.png,dog\n", "csv", "two labels, cat and dog"),
        (CSV + '"0.png,dog\n', "csv", "cannot be read"),
        ('{"file_name": "0.png", "label": 1}\n{"file_name": ', "jsonl", "near line 2"),
        ('{"file_name": "0.png", "label": [1, 2]}', "jsonl", "one number or word"),
    ],
)
def test_a_table_that_is_in_doubt_is_refused_with_the_cause(tmp_path, refusal, text, suffix, message):
    assert message in (found := refusal(with_table(tmp_path, text, suffix))) and f"metadata.{suffix}" in found
