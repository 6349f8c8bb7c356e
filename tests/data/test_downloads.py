"""Data sets as a hub, a scanner or another tool hands them out."""

import gzip
import json
import os
import pickle
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import h5py
import keras
import numpy as np
import pydicom
import pytest
import scipy.io
import tifffile
from containers import check, png, write, write_parquet, write_tar
from helpers import MODELS, ROOT, TINY, flags, job_for, noise, take_steps

import gan_dist
from gan_dist.data.loading import cache
from gan_dist.data.sources.files import FileSource
from gan_dist.data.sources.opening import open_source
from gan_dist.settings.files import read_config
from gan_dist.settings.reading import ReadingSettings

COLOUR = noise(0, 6, 8, 8, 3)
GREY = COLOUR[..., :1]
LABELS = [2, 0, 1, 1, 0, 2]
TWELVE = np.rint(COLOUR * (4095 / 255)).astype(np.uint16)


def write_tiffs(folder, pictures, **options):
    for index, pixels in enumerate(pictures):
        tifffile.imwrite(folder / f"{index}.tif", pixels[..., 0] if pixels.shape[-1] == 1 else pixels, **options)
    return folder


@pytest.mark.parametrize("names", [("train", "val", "test"), ("seg_train", "Validation", "test2017")])
@pytest.mark.parametrize("place", ["{split}/{kind}", "set/{kind}/{split}"])
def test_splits_are_not_classes(tmp_path, refusal, names, place):
    kinds, parts = ["cat", "cat", "dog", "dog", "cat", "dog"], [0, 0, 0, 0, 1, 2]
    places = [place.format(split=names[part], kind=kind) for kind, part in zip(kinds, parts, strict=True)]
    write(tmp_path, {f"{folder}/{i}.png": png(COLOUR[i]) for i, folder in enumerate(places)})
    assert f"the split {names[0]} (not" in check(tmp_path, COLOUR[:4], [0, 0, 1, 1], ["cat", "dog"]).reading
    check(tmp_path, COLOUR[4:5], split="val")
    check(tmp_path, COLOUR[5:], held_out=True)
    whole = cache.load(open_source(str(tmp_path), ReadingSettings(split="all")), 8)
    assert (len(whole), whole.summary.classes) == (6, ["cat", "dog"])
    assert names[1] in refusal(tmp_path, "--split", "extra")


def test_a_class_may_be_called_train(tmp_path, refusal):
    write(tmp_path, {f"{kind}/a.png": png(COLOUR[i]) for i, kind in enumerate(["car", "plane", "train"])})
    check(tmp_path, COLOUR[:3], [0, 1, 2])
    assert "has no splits" in refusal(tmp_path, "--split", "test")


@pytest.mark.parametrize("labels", [LABELS, None])
def test_stylegans_shards_take_their_labels_from_its_list(tmp_path, labels):
    names = [f"{i // 3:05}/img{i:08}.png" for i in range(6)]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("dataset.json", json.dumps({"labels": labels and list(zip(names, labels, strict=True))}))
        for name, pixels in zip(names, COLOUR, strict=True):
            archive.writestr(name, png(pixels))
    check(tmp_path / "a.zip", COLOUR, labels)


@pytest.mark.parametrize(("step", "labels"), [(1000, None), (1, [0, 0, 0, 1, 1, 1])])
def test_folders_by_the_thousand_are_shards_and_other_numbers_classes(tmp_path, step, labels):
    check(write(tmp_path, {f"{i // 3 * step:05}/{i}.png": png(COLOUR[i]) for i in range(6)}), COLOUR, labels)


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("kind", ["png", "tiff", "planar lzw"])
def test_12_bits_in_16_are_read_in_one_range(tmp_path, kind, bands):
    values, expected = TWELVE[..., :bands].copy(), COLOUR[..., :bands].copy()
    values[5], expected[5] = 161, 10  # a dark one stays dark
    if kind == "png":
        write(tmp_path, {f"{i}.png": png(pixels) for i, pixels in enumerate(values)})
    elif kind == "tiff" or bands == 1:
        write_tiffs(tmp_path, values, compression="lzw" if kind != "tiff" else None)
    else:
        write_tiffs(
            tmp_path, values.transpose(0, 3, 1, 2), photometric="rgb", planarconfig="separate", compression="lzw"
        )
    assert "from 0 to 4095" in check(tmp_path, expected).reading
    check(tmp_path, np.rint(values / 257), value_range=(0, 65535))


@pytest.mark.parametrize(("dtype", "black", "white"), [(np.int16, -1024, 3071), (np.float32, 0, 1400)])
def test_a_range_in_doubt_is_asked_for(tmp_path, refusal, dtype, black, white):
    write_tiffs(tmp_path, (GREY * ((white - black) / 255) + black).astype(dtype))
    assert "--value-range" in (text := refusal(tmp_path)) and "--skip-bad" not in text
    check(tmp_path, GREY, value_range=(black, white))


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (np.float32([*GREY[:5], GREY[5] / 600]), {}, [*GREY[:5], 0 * GREY[5]]),
        (np.float32(COLOUR / 255), dict(photometric="rgb"), COLOUR),
        ((255 - GREY).astype(np.uint16) * 257, dict(photometric="miniswhite"), GREY),
        (TWELVE, dict(extratags=[(0x112, "H", 1, 3)]), COLOUR[:, ::-1, ::-1]),
        (np.concatenate([TWELVE, 0 * GREY], -1), dict(photometric="rgb", extrasamples=[2]), 0 * COLOUR + 255),
    ],
    ids=["a dark frame", "float colour", "white is zero", "upside down", "transparent"],
)
def test_deep_tiffs(tmp_path, stored, options, expected):
    check(write_tiffs(tmp_path, stored, **options), expected)


def test_many_bands_are_refused_as_such(tmp_path, refusal):
    write_tiffs(tmp_path, np.concatenate([COLOUR, COLOUR], -1), photometric="minisblack", planarconfig="contig")
    assert "it has 6 bands" in (text := refusal(tmp_path)) and "No images" not in text and "damaged" not in text


@pytest.mark.parametrize("stack", [GREY[..., 0], TWELVE[..., 0]])
def test_each_page_of_a_stack_is_a_picture_and_a_thumbnail_is_none(tmp_path, stack):
    with tifffile.TiffWriter(tmp_path / "stack.tif") as file:
        file.write(stack, photometric="minisblack")
        file.write(stack[0, ::2, ::2], subfiletype=1)
    check(tmp_path, GREY)
    check(tmp_path / "stack.tif", GREY[::3], max_images=2)


def test_dicom_is_read_by_its_stored_bits(tmp_path):
    for index, pixels in enumerate(TWELVE[..., 0]):
        file = pydicom.Dataset()
        file.set_pixel_data(4095 - pixels, "MONOCHROME1", 12)
        file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
        file.save_as(tmp_path / f"IM{index}", enforce_file_format=True)
    check(tmp_path, GREY)


def test_pairs_get_a_hint(tmp_path):
    write(tmp_path, {f"train/{i}.png": png(np.hstack([x, x])) for i, x in enumerate(COLOUR)})
    assert "side-by-side pairs" in check(tmp_path, np.roll(COLOUR, 4, axis=2)).warnings()[0]


def test_emnist_is_upright(tmp_path):
    for split, part in ("train", slice(4)), ("test", slice(4, 6)):
        for kind, array in {"images-idx3": GREY[part, ..., 0].mT, "labels-idx1": np.uint8(LABELS[part])}.items():
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            write(tmp_path, {f"emnist-digits-{split}-{kind}-ubyte.gz": gzip.compress(header + array.tobytes())})
    for path in (tmp_path, tmp_path / "emnist-digits-train-images-idx3-ubyte.gz"):
        check(path, GREY[:4], LABELS[:4])
    check(tmp_path, GREY[4:], [0, 1], split="test")


def test_cifars_archive_is_read_and_no_pickle_runs(tmp_path, refusal):
    images = noise(1, 4, 32, 32, 3)
    rows = images.transpose(0, 3, 1, 2).reshape(4, -1)
    batches = {
        "data_batch_1": {b"data": rows[:3], b"labels": [2, 0, 2]},
        "test_batch": {b"data": rows[3:], b"labels": [1]},
        "batches.meta": {b"label_names": [b"ant", b"bee", b"cow"]},
    }
    files = {f"cifar-10-batches-py/{name}": pickle.dumps(batch, 2) for name, batch in batches.items()}
    for path in (write_tar(tmp_path / "cifar.tar.gz", files), write(tmp_path / "unpacked", files)):
        check(path, images[:3], [1, 0, 1], ["ant", "cow"])
        check(path, images[3:], split="test")
    check(
        write(tmp_path / "binary", {"data_batch_1.bin": np.c_[np.uint8([0, 1, 1, 0]), rows].tobytes()}),
        images,
        [0, 1, 1, 0],
    )

    as_python_2 = (  # as the authors' files are: text for bytes, and NumPy's old names
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x04"
        b"M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
        b"T\x00\x30\x00\x00" + rows.tobytes() + b"tbU\x06labels](K\x00K\x01K\x01K\x00eu."
    )
    assert pickle.loads(as_python_2, encoding="bytes")[b"data"].shape == rows.shape
    modern = {"data": rows, "labels": list(np.array([0, 1, 1, 0])), "filenames": np.array(list("abcd"))}
    for number, content in enumerate([as_python_2, *(pickle.dumps(modern, protocol) for protocol in (2, 4, 5))]):
        check(write(tmp_path / str(number), {"data_batch_1": content}), images, [0, 1, 1, 0])

    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "mkdir" in refusal(write(tmp_path / "harmful", {"data_batch_1": pickle.dumps(Harmful())}))
    assert not (tmp_path / "ran").exists()


def test_a_tar_is_its_folder_and_shards_are_one_set(tmp_path, refusal):
    files = {f"./set/{'ab'[i // 3]}/{i}.png": png(COLOUR[i]) for i in reversed(range(6))}
    check(path := write_tar(tmp_path / "set.tar.gz", files), COLOUR, [0, 0, 0, 1, 1, 1], ["a", "b"])
    path.write_bytes(path.read_bytes()[:-400])
    assert "not a whole tar" in refusal(path)
    for shard, rows in enumerate([range(3), range(3, 6)]):
        files = {f"{i % 3}.png": png(COLOUR[i]) for i in rows}
        write_tar(tmp_path / "by-class" / f"n0{shard}.tar", files)
        write_tar(
            tmp_path / "shards" / f"shard-{shard:06}.tar", files | {f"{i % 3}.cls": b"%d" % LABELS[i] for i in rows}
        )
    check(tmp_path / "shards", COLOUR, LABELS)
    check(tmp_path / "by-class", COLOUR, [0, 0, 0, 1, 1, 1], ["n00", "n01"])


def test_parquet_as_hugging_face_stores_it(tmp_path):
    for name, part in (("train-00000-of-00002", slice(2)), ("train-00001-of-00002", slice(2, 6))):
        write_parquet(tmp_path / f"data/{name}.parquet", map(png, COLOUR[part]), LABELS[part])
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", map(png, COLOUR[:2]), [-1, -1])
    check(tmp_path, COLOUR, LABELS, ["ant", "bee", "cow"])
    check(tmp_path, COLOUR[:2], split="test")


@pytest.mark.parametrize(
    ("arrays", "images", "labels"),
    [
        (dict(enumerate(COLOUR)), COLOUR, None),
        (dict(enumerate(np.float32(COLOUR.transpose(0, 3, 1, 2) / 255))), COLOUR, None),
        (dict(enumerate(GREY[..., 0])), GREY, None),
        (dict(apple=GREY[:2].reshape(2, -1), bus=GREY[2:].reshape(4, -1)), GREY, [0, 0, 1, 1, 1, 1]),
        ({"part-0": COLOUR[:2], "part-1": COLOUR[2:]}, COLOUR, None),
        (dict(x_train=COLOUR, y_train=LABELS, x_test=COLOUR[:1]), COLOUR, LABELS),
    ],
)
def test_a_folder_of_npy_files(tmp_path, arrays, images, labels):
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    check(tmp_path, images, labels)


def test_hdf5_matlab_and_csv(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train/imgs"], file["train/labels"], file["test/imgs"] = COLOUR.transpose(0, 3, 1, 2), LABELS, COLOUR[:2]
    check(tmp_path / "a.h5", COLOUR, LABELS)
    check(tmp_path / "a.h5", COLOUR[:2], split="test")
    scipy.io.savemat(tmp_path / "a.mat", {"X": COLOUR.transpose(1, 2, 3, 0), "y": np.c_[LABELS] + 1})
    check(tmp_path / "a.mat", COLOUR, LABELS)
    rows = [["label", *(f"pixel{i}" for i in range(64))], *np.c_[LABELS, GREY.reshape(6, -1)]]
    for delimiter, encoding, first in ((",", "utf-8", 0), (";", "utf-8-sig", 0), (",", "utf-8-sig", 1)):
        (tmp_path / "a.csv").write_text(
            "".join(delimiter.join(map(str, row)) + "\r\n" for row in rows[first:]), encoding
        )
        check(tmp_path / "a.csv", GREY, LABELS)


@pytest.mark.parametrize("header", [[], [range(65)], [["kind", *range(64)]], [["label", *range(1, 65)]]])
def test_a_csv_with_words_for_labels_keeps_its_first_picture(tmp_path, header):
    rows = [[("cat", "dog", "fox")[label], *pixels.ravel()] for label, pixels in zip(LABELS, GREY, strict=True)]
    (tmp_path / "a.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in [*header, *rows]))
    check(tmp_path / "a.csv", GREY, LABELS)


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("a-r05.tfrecords", "not a whole TFRecord"),
        ("a.tfrecord-00000-of-00002", "not a whole TFRecord"),
        ("data.mdb", "LMDB"),
        ("a.csv", "CSV"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, refusal, name, word):
    assert word in (text := refusal(write(tmp_path, {name: b"a,b\n1,2\n"}))) and "No images" not in text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["h5", "tar", "parquet"])
def test_a_container_is_never_in_memory_whole(tmp_path, kind):
    images, path = np.tile(noise(0, 1, 256, 256, 3), (800, 1, 1, 1)), tmp_path / f"a.{kind}"
    if kind == "h5":
        with h5py.File(path, "w") as file:
            file["images"] = images
    elif kind == "tar":
        write_tar(path, dict.fromkeys((f"{i}.png" for i in range(800)), png(images[0])))
    else:
        write_parquet(path, [png(images[0])] * 800, [0] * 800)
    tracemalloc.start()
    try:
        assert len(cache.load(open_source(str(path), ReadingSettings(max_images=9)), 8)) == 9
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 2
    finally:
        tracemalloc.stop()


def test_a_run_records_its_range_and_does_not_decode_again(tmp_path, monkeypatch, capfd):
    (tmp_path / "data").mkdir()
    run = gan_dist.fit(**TINY, data=write_tiffs(tmp_path / "data", TWELVE), steps=0, out=tmp_path / "run")
    assert read_config(run / "config.toml")["value_range"] == [0, 4095] and "from 0 to 4095" in capfd.readouterr().out
    monkeypatch.setattr(FileSource, "read", None)
    assert job_for(config=run / "config.toml").datasets[0].pixels.max() > 200


def test_the_grid_and_the_animation_are_not_samples(tmp_path, command):
    run = ROOT / "tests/fixtures/release-1/dcgan/run"
    assert command("generate", run, *flags(count=3, frames=1, grid=True, interpolate=True, out=tmp_path))[0] == 0
    assert len(open_source(str(tmp_path), ReadingSettings())) == 3


@pytest.mark.slow
def test_keras_json_changes_no_result(tmp_path):
    def results():
        losses = take_steps(job_for(**MODELS["dcgan"], eager=True), 1)[0].outcomes[0].losses
        alae = gan_dist.load(ROOT / "tests/fixtures/release-1/style-alae/run")
        return losses, alae.reconstruct(alae.generate()[0]).tolist()

    plain = results()
    try:
        keras.config.set_image_data_format("channels_first")
        assert results()[1] == plain[1] and keras.config.image_data_format() == "channels_first"
    finally:
        keras.config.set_image_data_format("channels_last")
    (tmp_path / "keras.json").write_text('{"image_data_format": "channels_first", "floatx": "float16", "epsilon": 0.5}')
    train = [sys.executable, "-m", "gan_dist.train", *flags(**TINY, steps=1, eager=True, out=tmp_path / "run")]
    subprocess.run(train, env=os.environ | {"KERAS_HOME": str(tmp_path)}, check=True, capture_output=True, timeout=300)
    line = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert {name: line[f"loss/{name}"] for name in plain[0]} == pytest.approx(plain[0], rel=1e-5)
