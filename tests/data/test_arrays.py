import gzip
import pickle
import struct

import numpy as np
import pytest
from helpers import noise
from hypothesis import given
from hypothesis import strategies as st

from gan_dist.data.images.decode import to_array
from gan_dist.data.loading import cache
from gan_dist.data.sources.arrays import named, stored
from gan_dist.data.sources.arrays.opening import open_arrays
from gan_dist.data.sources.opening import open_source
from gan_dist.errors import UsageError
from gan_dist.settings.reading import ReadingSettings

ENCODINGS = {
    "uint8": lambda x: x,
    "int64": lambda x: x.astype(np.int64),
    "uint16": lambda x: x.astype(">u2") * 257,
    "unit": lambda x: (x / 255).astype(np.float32),
    "signed": lambda x: x / 127.5 - 1,
    "float255": lambda x: x.astype(np.float16),
}


def read(path, **options):
    source = open_source(str(path), ReadingSettings(**options))
    return np.array([to_array(source.read(index).image) for index in range(len(source))])


def idx(array, code=0x08, dtype="u1"):
    return struct.pack(f">xxBB{array.ndim}I", code, array.ndim, *array.shape) + array.astype(dtype).tobytes()


@given(
    shape=st.tuples(st.integers(5, 9), st.integers(5, 9), st.integers(5, 9), st.sampled_from([1, 3])),
    layout=st.sampled_from(["NHWC", "NCHW", "HWCN"]),
    encoding=st.sampled_from(list(ENCODINGS)),
    key=st.sampled_from([None, "images", "x_train", "X", "arr_0", "anything"]),
    order=st.sampled_from("CF"),
)
def test_arrays_read_back_however_they_were_saved(tmp_path_factory, shape, layout, encoding, key, order):
    images, path = noise(sum(shape), *shape), tmp_path_factory.mktemp("array") / ("a.npz" if key else "a.npy")
    stored = np.asarray(ENCODINGS[encoding](images).transpose(["NHWC".index(axis) for axis in layout]), order=order)
    np.savez_compressed(path, **{key: stored}) if key else np.save(path, stored)
    np.testing.assert_array_equal(read(path), images)


@given(
    shape=st.tuples(st.integers(1, 4), st.integers(5, 9), st.integers(5, 9)),
    kind=st.sampled_from([(0x08, "u1"), (0x0B, ">i2"), (0x0C, ">i4"), (0x0D, ">f4"), (0x0E, ">f8")]),
    packed=st.booleans(),
    cut=st.floats(0, 0.99),
)
def test_idx_reads_back_and_is_refused_when_cut_short(tmp_path_factory, shape, kind, packed, cut):
    images, path = noise(sum(shape), *shape), tmp_path_factory.mktemp("idx") / "some-idx3-ubyte"
    data, pack = idx(images, *kind), gzip.compress if packed else bytes
    path.write_bytes(pack(data))
    np.testing.assert_array_equal(read(path)[..., 0], images)
    path.write_bytes(pack(data[: max(4, int(len(data) * cut))]))
    with pytest.raises(UsageError, match="cut short"):
        read(path)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_large_arrays_are_mapped(tmp_path, monkeypatch, name):
    monkeypatch.setattr(stored, "_IN_MEMORY", 0)
    (np.save if name == "a.npy" else np.savez_compressed)(tmp_path / name, noise(0, 6, 8, 8, 3))
    values = open_arrays(tmp_path / name, None).images.load()
    assert isinstance(values, np.memmap) and np.array_equal(values, noise(0, 6, 8, 8, 3))


@pytest.mark.parametrize(
    ("array", "remedy", "options"),
    [
        (noise(0, 5, 3, 8, 3), "--layout", {"layout": "nchw"}),
        (noise(0, 8, 8, 5), "--layout", {"layout": "NHW"}),
        (noise(0, 5, 8, 8) / 50 - 2, "--value-range", {"value_range": (-2, 3.1)}),
        (noise(0, 5, 8, 8).astype(np.uint16) * 16, "--value-range", {"value_range": (0, 4095)}),
    ],
)
def test_doubt_says_what_to_pass(tmp_path, array, remedy, options):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UsageError, match=remedy):
        read(tmp_path / "a.npy")
    assert len(read(tmp_path / "a.npy", **options)) == len(array)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.full((5, 8, 8), np.nan)}, "NaN"),
        ({"images": np.zeros((0, 8, 8))}, "No images"),
        ({"images": np.full((5, 8, 8), None)}, "pickled"),
        ({"one": noise(0, 5, 8, 8), "two": noise(0, 5, 8, 8)}, "--array-key"),
        ({"images": noise(0, 5, 8, 8), "labels": np.arange(4)}, "one label an image"),
    ],
)
def test_a_bad_array_is_refused(tmp_path, refused, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    assert message in refused("prepare", tmp_path / "a.npz", "--out", tmp_path / "out.npz")


def test_held_out_data_is_the_test_split(tmp_path, refused):
    np.savez(tmp_path / "a.npz", x_train=noise(0, 5, 8, 8), x_test=noise(1, 2, 8, 8))
    sources = [open_source(str(tmp_path / "a.npz"), ReadingSettings(), held_out=held) for held in (False, True)]
    assert [len(cache.load(source, 8)) for source in sources] == [5, 2]
    np.save(tmp_path / "b.npy", noise(0, 5, 16, 16))
    both = ["--data", tmp_path / "b.npy", "--test-data", tmp_path / "b.npy"]
    assert "is the training data" in refused("train", *both, "--out", tmp_path / "run")


def test_the_reading_is_printed(tmp_path, command):
    np.save(tmp_path / "a.npy", noise(0, 5, 3, 8, 8) / 127.5 - 1)
    text = command("prepare", tmp_path / "a.npy", "--value-range", "-1,1", "--out", tmp_path / "out.npz")[1]
    assert "float64 [5, 3, 8, 8] as NCHW, from -1 to 1" in text


@pytest.mark.parametrize("name", named.KERAS_FILES)
def test_named_sets_come_from_the_keras_cache(tmp_path, monkeypatch, refused, name):
    def offline(name):
        raise Exception("URL fetch failure")

    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr(named, "download", offline)
    assert "could not be downloaded" in refused("prepare", name, "--out", tmp_path / "out.npz")
    path, labels = tmp_path / "datasets" / named.KERAS_FILES[name], np.arange(10) % 2
    images = noise(0, 10, 32, 32, 3) if name == "cifar10" else noise(0, 10, 28, 28, 1)
    path.parent.mkdir(parents=True)
    if name == "mnist":
        np.savez(path, x_test=images[:2, ..., 0], x_train=images[..., 0], y_train=labels, y_test=labels[:2])
    elif name == "fashion-mnist":
        path.write_bytes(gzip.compress(idx(images[..., 0])))
        path.with_name("train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels)))
    else:
        for number, part in enumerate(images.transpose(0, 3, 1, 2).reshape(5, 2, -1), start=1):
            path.with_name(f"data_batch_{number}").write_bytes(pickle.dumps({b"data": part, b"labels": [0, 1]}))
    dataset = cache.load(open_source(name, ReadingSettings()), images.shape[1])
    assert np.array_equal(dataset.pixels, images) and np.array_equal(dataset.labels, labels)
