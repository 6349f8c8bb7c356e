"""TFRecord files, as TensorFlow itself writes them."""

import numpy as np
import pytest
from containers import check, png, write, write_records, write_shards, write_tar, write_zip
from helpers import noise

COLOUR = noise(0, 6, 8, 8, 3)
FILES = [png(pixels) for pixels in COLOUR]
LABELS = [2, 0, 1, 1, 0, 2]


def examples(rows=range(6)):
    return [{"image": FILES[row], "label": LABELS[row]} for row in rows]


@pytest.mark.parametrize("compression", [None, "GZIP"])
@pytest.mark.parametrize("name", ["a.tfrec", "a.tfrecords", "train-00000-of-00001", "records.bin", "a.record.gz"])
def test_they_are_known_by_their_content(tmp_path, name, compression):
    path = write_records(tmp_path / "set" / name, examples(), compression)
    write(path.parent, {"README": b"hello", "sample_submission.csv": b"id,label\n"})
    for data in (path, path.parent, write_zip(tmp_path / "a.zip", {name: path.read_bytes()})):
        check(data, COLOUR, LABELS)


def test_tensorflow_datasets_has_splits_names_and_unknown_labels(tmp_path):
    for shard, rows in enumerate([range(4), range(4, 6)]):
        more = [row | {"id": b"x", "segmentation_mask": FILES[0], "area": 0.5} for row in examples(rows)]
        write_records(tmp_path / f"pets/3.0.2/pets-train.tfrecord-0000{shard}-of-00002", more)
    write_records(tmp_path / "pets/3.0.2/pets-test.tfrecord-00000-of-00001", [{"image": FILES[1], "label": -1}])
    write(tmp_path / "pets/3.0.2", {"label.labels.txt": b"ant\r\nbee\r\ncow\r\n", "dataset_info.json": b"{}"})
    assert "the split train (not test)" in check(tmp_path, COLOUR, LABELS, ["ant", "bee", "cow"]).reading
    check(tmp_path, COLOUR[1:2], held_out=True)
    check(tmp_path / "**/*-train.*", COLOUR[[0] * 6], LABELS, array_key="segmentation_mask")


def test_imagenets_converter_counts_from_one(tmp_path):
    rows = [
        {"image/encoded": file, "image/class/label": 1 + n, "image/class/synset": b"n0%d" % n, "image/format": b"JPEG"}
        | {"image/height": 8, "image/width": 8, "image/channels": 3}
        for file, n in zip(FILES, LABELS, strict=True)
    ]
    write_records(tmp_path / "train-00000-of-01024", rows)
    write_records(tmp_path / "validation-00000-of-00128", rows[:1])
    write_tar(tmp_path / "devkit.tar.gz", {"readme.txt": b"hello"})
    summary = check(tmp_path, COLOUR, LABELS, ["n00", "n01", "n02"], skip_bad=True)
    assert "Only 1 of the 1024 shards" in summary.warnings()[0]


@pytest.mark.parametrize(("key", "classes"), [("class", [4, 5, 6]), ("target", [b"cat", b"dog", b"elk"])])
def test_kaggles_labels_are_numbers_or_text(tmp_path, key, classes):
    rows = [{"image": file, "image_name": b"x", key: classes[n]} for file, n in zip(FILES, LABELS, strict=True)]
    names = [name.decode() if isinstance(name, bytes) else str(name) for name in classes]
    check(write_records(tmp_path / "00-192x192-6.tfrec", rows), COLOUR, LABELS, names)


@pytest.mark.parametrize("channels", [1, 3])
def test_stylegans_raw_pixels_come_from_the_largest_file(tmp_path, channels):
    for level, step in (2, 2), (3, 1):
        planes = COLOUR[:, ::step, ::step, :channels].transpose(0, 3, 1, 2)
        write_records(
            tmp_path / f"set-r0{level}.tfrecords", [{"shape": [*x.shape], "data": x.tobytes()} for x in planes]
        )
    check(tmp_path, COLOUR[..., :channels])
    with open(tmp_path / "set-rxx.labels", "wb") as file:
        np.save(file, np.eye(3, dtype=np.float32)[LABELS])
    check(tmp_path, COLOUR[..., :channels], LABELS)


def test_raw_pixels_with_their_sides(tmp_path):
    rows = [{"image_raw": x.tobytes(), "height": 8, "width": 8, "depth": 3} for x in COLOUR]
    check(write_records(tmp_path / "a.tfrecords", rows), COLOUR)


def test_records_in_doubt_say_what_to_pass(tmp_path, refusal):
    path = write_records(tmp_path / "a.tfrec", [{"left": FILES[0], "right": FILES[1]}])
    assert "left, right. Name the images with --array-key" in refusal(path)
    assert "Did you mean left?" in refusal(path, "--array-key", "lft")
    assert "hold no image, only text" in refusal(write_records(path, [{"text": b"hello"}]))
    assert "none for" in refusal(write_records(path, [*examples(), *[{"image": FILES[0]}] * 3]))


@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_no_cut_inside_a_record_and_no_changed_byte_passes(tmp_path, refusal, compression):
    whole = write_records(tmp_path / "whole", examples(range(2)), compression).read_bytes()
    boundary = write_records(tmp_path / "whole", examples(range(1))).stat().st_size
    for number, at in enumerate(np.random.default_rng(0).integers(12, len(whole), 20)):
        changed = whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]
        for name, content in {f"{number}c.tfrec": changed, f"{number}x.tfrec": whole[: at + (at == boundary)]}.items():
            assert name in refusal(write(tmp_path, {name: content}) / name)


def test_a_damaged_record_is_one_bad_picture(tmp_path, refusal, command):
    path = write_records(tmp_path / "a.tfrec", examples())
    path.write_bytes(path.read_bytes().replace(FILES[2], FILES[2][:-20] + bytes(20)))
    assert "000000002.png: its record's checksum does not match" in refusal(path)
    assert command("prepare", path, "--skip-bad", "--out", tmp_path / "a.npz")[0] == 0
    assert np.load(tmp_path / "a.npz")["labels"].tolist() == [2, 0, 1, 0, 2]


def test_a_shard_without_a_suffix_is_not_passed_over_for_being_damaged_or_empty(tmp_path, refusal):
    first = write_shards(tmp_path, FILES, LABELS, "records") / "train-00000-of-00003"
    first.write_bytes(bytes(20) + first.read_bytes()[20:])
    assert "train-00000-of-00003 is not a whole TFRecord" in refusal(tmp_path)
    first.write_bytes(b"")
    assert "train-00000-of-00003 holds no records" in check(tmp_path, COLOUR[2:], LABELS[2:]).warnings()[0]


def test_a_bad_first_picture_does_not_turn_a_shard_to_its_masks(tmp_path, refusal):
    rows = [{"image": file, "mask": FILES[0]} for file in [b"<html>404", *FILES[1:]]]
    assert "000000000.png: " in refusal(write_records(tmp_path / "a.tfrec", rows))
    write_records(tmp_path / "b.tfrec", [{"mask": FILES[0]}])
    assert "hold images as image and mask" in refusal(tmp_path)
