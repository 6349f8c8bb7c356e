"""Containers give all that they hold or say why not, and the cache keeps only what it needs of them."""

import io
import os
import pickle
import shutil
import subprocess
import tarfile
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
from containers import check, png, streamed, write, write_parquet, write_shards, write_tar, write_zip
from helpers import noise
from hypothesis import given
from hypothesis import strategies as st

from gan_dist import files
from gan_dist.data import splits
from gan_dist.data.loading import cache
from gan_dist.data.sources.arrays import inline, stored
from gan_dist.data.sources.opening import open_source
from gan_dist.data.storage import listing, tree
from gan_dist.data.storage.formats.tar import Tar
from gan_dist.data.storage.listing import Entry, Listing
from gan_dist.errors import UsageError
from gan_dist.settings.reading import ReadingSettings

COLOUR = noise(0, 6, 8, 8, 3)
FILES = [png(pixels) for pixels in COLOUR]
LABELS = [2, 0, 1, 1, 0, 2]
MANY = {f"{index:03}.png": png(pixels) for index, pixels in enumerate(noise(1, 60, 16, 16, 3))}


def load(data, size=8, **options):
    return cache.load(open_source(str(data), ReadingSettings(**options)), size)


def disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@given(
    st.lists(st.tuples(st.text(st.characters(exclude_characters="\0"), max_size=3), st.integers(-(2**63), 2**63 - 1)))
)
def test_a_listing_gives_back_its_entries_in_order(pairs):
    entries = [Entry(name, label=name, offset=row, stamp=stamp) for row, (name, stamp) in enumerate(pairs * 9)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "_RUN", 20)
        found, expected = Listing.of(listing.in_order(entries)), sorted(entries, key=lambda entry: entry.name)
    assert list(found) == [found[row] for row in range(len(found))] == expected
    assert list(found.at(np.arange(len(found))[::-7])) == expected[::-7]
    assert list(zip(found.names(), found.column("stamp"), strict=True)) == [(e.name, e.stamp) for e in expected]


@pytest.mark.parametrize("many", [1, tree.MANY])
@pytest.mark.parametrize("kind", ["tar", "tar.gz", "tar.xz", "parquet", "records", "records.gz", "zip"])
def test_shards_are_one_set_by_folder_by_braces_and_by_glob(tmp_path, monkeypatch, refusal, kind, many):
    monkeypatch.setattr(tree, "MANY", many)
    monkeypatch.setattr("gan_dist.data.storage.containers._survey.__defaults__", (many,))
    write_shards(tmp_path, FILES, LABELS, kind)
    name = "train-{}-of-00003" if "records" in kind else f"{{}}.{kind}"
    width = 5 if "records" in kind else 3
    for data in (
        "*",
        name.format("*"),
        name.format(f"{{{0:0{width}}..{2:0{width}}}}"),
        *([""] if kind != "zip" else []),
    ):
        check(f"{tmp_path}/{data}", COLOUR, LABELS)
    check(tmp_path / name.format("0" * (width - 1) + "{0,2}"), COLOUR[[0, 1, 4, 5]], [1, 0, 0, 1])
    missing = name.format(f"{3:0{width}}")
    assert f"Nothing matches {tmp_path}/{missing}" in refusal(tmp_path / name.format("0" * (width - 1) + "{2..3}"))


def test_a_pattern_takes_pictures_and_folders_and_a_name_with_brackets_is_itself(tmp_path):
    write(tmp_path / "set [2]", {f"{'ab'[row // 3]}/{row}.png": FILES[row] for row in range(6)})
    check(tmp_path / "set [2]", COLOUR, [0, 0, 0, 1, 1, 1])
    check(tmp_path / "set [2]/{b,a,a}", COLOUR, [0, 0, 0, 1, 1, 1])
    check(tmp_path / "set [2]/**/[1-3].png", COLOUR[1:4], [0, 0, 1])
    for pattern in ("**", "**/[ab0]*"):
        check(tmp_path / "set [2]" / pattern, COLOUR, [0, 0, 0, 1, 1, 1])
    check(f"file://{tmp_path}/set [2]/a", COLOUR[:3])


def test_a_run_folder_that_a_pattern_would_match_is_refused(tmp_path, refused):
    write(tmp_path, MANY)
    assert "inside the data" in refused("train", "--data", tmp_path / "*", "--out", tmp_path / "run")


def test_files_beside_shards_are_counted_and_img2datasets_tables_are_not_shards(tmp_path):
    write_shards(tmp_path, FILES, LABELS, "tar")
    write(tmp_path, {"000.parquet": b"about the tar", "003.tar.part": b"half a download"})
    assert check(tmp_path, COLOUR, LABELS).ignored == 6 + 2


def test_many_small_arrays_in_a_compressed_tar_take_a_few_passes(tmp_path, monkeypatch):
    np.save(tmp_path / "one.npy", COLOUR[0])
    path = write_tar(tmp_path / "a.tar.gz", {f"{row}.npy": (tmp_path / "one.npy").read_bytes() for row in range(99)})
    passes, unpacked = [], Tar.unpacked
    monkeypatch.setattr(Tar, "unpacked", lambda *arguments: passes.append(1) or unpacked(*arguments))
    assert len(load(path, max_images=50)) == 50 and len(passes) < 10


@pytest.mark.parametrize("format", ["gnu", "posix", "ustar"])
def test_tars_members_are_those_that_tarfile_finds(tmp_path, format):
    names = ["a.png", f"{'long/' * 22}é.png", "holes.npy", *(["x" * 120 + ".png"] if format != "ustar" else [])]
    folder = write(tmp_path / "set", dict(zip(names, FILES, strict=False)))
    with open(folder / "holes.npy", "r+b") as file:
        for start in range(1, 9):
            file.seek(start * 2**16)
            file.write(b"data")
    os.link(folder / "a.png", folder / "hard.png")
    (folder / "soft.png").symlink_to("a.png")
    sparse = ["--sparse"] if format != "ustar" else []
    subprocess.run(["tar", f"--format={format}", *sparse, "-cf", tmp_path / "a.tar", "-C", folder, "."], check=True)
    data, about = (tmp_path / "a.tar").read_bytes(), {}
    ours = {
        entry.name: Tar().open(io.BytesIO(data[entry.offset :][: entry.length]), entry, about).read()
        for entry in Tar().members(io.BytesIO(data), "a.tar", None, about)
    }
    with tarfile.open(tmp_path / "a.tar") as archive:
        assert ours == {one.name: archive.extractfile(one).read() for one in archive if not one.isdir()}
    assert len(ours) == len(names) + 2 and "remark" not in about


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.bz2"])
def test_no_cut_tar_passes(tmp_path, suffix):
    whole = write_tar(tmp_path / f"whole.{suffix}", MANY).read_bytes()
    end = len(whole.rstrip(b"\0")) if suffix == "tar" else len(whole)
    cuts = [*np.random.default_rng(0).integers(1, end, 60), *(range(512, end, 512) if suffix == "tar" else [end - 1])]
    for cut in cuts:
        with pytest.raises(UsageError, match="not a whole tar"):
            load(write(tmp_path, {f"{cut}.{suffix}": whole[:cut]}) / f"{cut}.{suffix}", skip_bad=True)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_no_zeroed_block_of_a_tar_passes(tmp_path, suffix):
    whole = write_tar(tmp_path / f"whole.{suffix}", MANY).read_bytes()
    end = len(whole.rstrip(b"\0")) - 12_000
    damaged = [whole[:at] + bytes(4096) + whole[at + 4096 :] for at in range(4096, end, 4096)]
    for number, content in enumerate([*damaged, whole[: len(whole) // 2].ljust(len(whole), b"\0"), whole + whole]):
        with pytest.raises(UsageError, match="not a whole tar"):
            load(write(tmp_path, {f"{number}.{suffix}": content}) / f"{number}.{suffix}")


def test_members_of_one_name_each_keep_their_picture(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("same.png", file) for file in FILES[:2]])
    check(path, COLOUR[:2])
    check(write_tar(tmp_path / "b.tar", {"same.png": FILES[1], "./same.png": FILES[0]}), COLOUR[:2])


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zips_members_are_checked(tmp_path, refusal, method):
    path = write_zip(tmp_path / "a.zip", {f"{row}.png": FILES[row] for row in range(6)}, method)
    check(path, COLOUR)
    (tmp_path / "b.zip").write_bytes((data := path.read_bytes())[:100] + bytes([data[100] ^ 1]) + data[101:])
    assert "0.png: " in refusal(tmp_path / "b.zip")


def test_a_damaged_parquet_file_is_blamed_itself(tmp_path, refusal):
    whole = write_parquet(tmp_path / "a.parquet", MANY.values(), [0, 1] * 30, write_page_checksum=True).read_bytes()
    for content in (whole[:4] + bytes(200) + whole[204:], whole[:9000] + bytes(4096) + whole[13096:], whole[:-99]):
        text = refusal(write(tmp_path, {"a.parquet": content}))
        assert "a.parquet is not a whole parquet file" in text and "GAN_DIST_CACHE" not in text


@pytest.mark.parametrize("in_memory", [0, 2**25])
def test_damaged_hdf5_is_a_message(tmp_path, monkeypatch, refusal, in_memory):
    monkeypatch.setattr(stored, "_IN_MEMORY", in_memory)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        chunk = file.create_dataset("images", data=COLOUR, chunks=(2, 8, 8, 3), compression="gzip").id.get_chunk_info(1)
    whole = (tmp_path / "a.h5").read_bytes()
    for at in (chunk.byte_offset + 9, whole.rindex(b"TREE")):
        text = refusal(write(tmp_path, {"a.h5": whole[:at] + bytes(40) + whole[at + 40 :]}))
        assert "a.h5 is damaged" in text and "GAN_DIST_CACHE" not in text


def test_hdf5_gives_no_zeros_for_what_lies_elsewhere_or_nowhere(tmp_path, refusal):
    layout = h5py.VirtualLayout(COLOUR.shape, np.uint8)
    for part in range(2):
        with h5py.File(tmp_path / f"{part}.h5", "w") as file:
            file["x"] = COLOUR[3 * part : 3 * part + 3]
        layout[3 * part : 3 * part + 3] = h5py.VirtualSource(f"{part}.h5", "x", (3, 8, 8, 3))
    with h5py.File(path := tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("images", layout)
    check(path, COLOUR)
    with h5py.File(tmp_path / "1.h5", "w") as file:
        file["x"] = COLOUR[:3]
    check(path, COLOUR[[0, 1, 2] * 2])
    (tmp_path / "1.h5").unlink()
    assert "its source x in 1.h5 is missing" in refusal(path)
    with h5py.File(path, "w") as file:
        file["images"] = h5py.ExternalLink("0.h5", "x")
    assert "is a link to 0.h5" in refusal(path)
    with h5py.File(path, "w") as file:
        file.create_dataset("images", COLOUR.shape, np.uint8, chunks=(1, 8, 8, 3))[:4] = COLOUR[:4]
    assert "image 4: it was never written" in refusal(path)


def write_matlab_73(path, **arrays):
    """MATLAB writes its column-major arrays as they lie in memory, after a header of its own."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name] = array.T
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


@pytest.mark.parametrize("in_memory", [0, 2**25])
def test_matlab_73_is_upright(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(stored, "_IN_MEMORY", in_memory)
    arrays = {"X": COLOUR.transpose(1, 2, 3, 0), "y": np.c_[LABELS] + 1}
    scipy.io.savemat(tmp_path / "old.mat", arrays)
    for path in (tmp_path / "old.mat", write_matlab_73(tmp_path / "new.mat", **arrays)):
        check(path, COLOUR, LABELS)
    check(write_matlab_73(path, X=COLOUR[..., 0].transpose(1, 2, 0)), COLOUR[..., :1])
    check(write_matlab_73(path, X=COLOUR), COLOUR)


@pytest.mark.parametrize("imagej", [True, False])
@pytest.mark.parametrize("stack", [COLOUR[..., 0], COLOUR[..., 0].astype(">u2") * 257, COLOUR])
def test_a_stack_with_one_directory_gives_every_frame(tmp_path, refusal, stack, imagej):
    photometric = "rgb" if stack.ndim == 4 else "minisblack"
    tifffile.imwrite(path := tmp_path / "a.tif", stack, imagej=imagej, truncate=True, photometric=photometric)
    check(path, COLOUR if stack.ndim == 4 else COLOUR[..., :1])
    path.write_bytes(path.read_bytes()[:-30])
    assert "cut short" in refusal(path)


def test_a_stack_that_is_cut_short_says_so(tmp_path, refusal):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for pixels in COLOUR:
            file.write(pixels, metadata=None)
    with tifffile.TiffFile(path) as file:
        fourth = file.pages[3].offset
    path.write_bytes(path.read_bytes()[:fourth])
    assert "a-page4.tif: the file is cut short" in refusal(path)


def test_cifar_100_is_read_from_a_folder_of_any_name(tmp_path):
    images = noise(1, 4, 32, 32, 3)
    rows = images.transpose(0, 3, 1, 2).reshape(4, -1)
    batches = {
        "train": {b"data": rows[:3], b"fine_labels": [1, 0, 1]},
        "test": {b"data": rows[3:], b"fine_labels": [1]},
        "meta": {b"fine_label_names": [b"ant", b"bee"]},
    }
    for name in ("cifar-100-python", "renamed"):
        folder = write(tmp_path / name, {name: pickle.dumps(batch, 2) for name, batch in batches.items()})
        check(folder, images[:3], [1, 0, 1], ["ant", "bee"])


@pytest.mark.parametrize("kind", ["folder", "tar.gz", "npz"])
def test_max_images_keeps_a_rare_class(tmp_path, kind):
    labels, images = [0] * 31 + [1] + [2] * 28, noise(1, 60, 8, 8, 3)
    named = {f"{label}/{row:02}.png": png(images[row]) for row, label in enumerate(labels)}
    path = tmp_path / f"a.{kind}"
    np.savez(path, images=images, labels=labels) if kind == "npz" else (write if kind == "folder" else write_tar)(
        path, named
    )
    check(path, images[[0, 10, 20, 31, 40, 50]], [0, 0, 0, 1, 2, 2], max_images=6)


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "parquet", "records.gz"])
def test_only_what_cannot_be_read_in_place_is_unpacked_and_of_that_only_what_is_used(tmp_path, own_cache, kind):
    contents = [png(pixels) for pixels in noise(2, 20, 32, 32, 3)] * 60
    write_shards(tmp_path, contents, [0, 1] * 600, kind)
    assert len(load(tmp_path, max_images=10)) == 10
    assert disk(own_cache) < 0.15 * sum(map(len, contents))
    assert len(streamed(tmp_path)) == 1200
    assert (disk(own_cache) > sum(map(len, contents))) == (kind != "tar")


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "parquet"])
def test_a_touched_or_removed_shard_leaves_no_copy(tmp_path, own_cache, kind):
    first = min(write_shards(tmp_path, list(MANY.values()), [0, 1] * 30, kind).iterdir())
    sizes = []
    for seconds in range(4):
        os.utime(first, (seconds, seconds))
        assert len(load(tmp_path, 16, crop="random")) == 60
        sizes.append(disk(own_cache))
    assert sizes[-1] < 1.05 * sizes[0]
    first.unlink()
    assert len(load(tmp_path, 16, crop="random")) == 40 and disk(own_cache) < 0.75 * sizes[0]


def test_a_listing_that_was_killed_goes_on_and_a_new_shard_is_listed_alone(tmp_path, monkeypatch):
    members, listed = Tar.members, []

    def counted(self, file, label, key, about):
        if len(listed) == 2 and "killed" not in listed:
            listed.append("killed")
            raise KeyboardInterrupt
        listed.append(os.path.basename(label))
        return members(self, file, label, key, about)

    monkeypatch.setattr(Tar, "members", counted)
    with pytest.raises(KeyboardInterrupt):
        load(write_shards(tmp_path, FILES, LABELS, "tar.gz"))
    assert len(load(tmp_path)) == 6
    shutil.copy(tmp_path / "000.tar.gz", tmp_path / "003.tar.gz")
    assert len(load(tmp_path)) == 8
    assert listed == ["000.tar.gz", "001.tar.gz", "killed", "002.tar.gz", "003.tar.gz"]


def test_the_shards_names_are_compared_once(tmp_path, monkeypatch):
    calls, are_shards = [], splits.are_shards
    monkeypatch.setattr(splits, "are_shards", lambda stems: calls.append(len(stems)) or are_shards(stems))
    assert len(load(write_shards(tmp_path, list(MANY.values()), [0, 1] * 30, "tar", count=30))) == 60
    assert sum(calls) == 30


@pytest.mark.parametrize("keep", [0, 0.5])
def test_an_empty_or_cut_file_in_the_cache_is_made_again(tmp_path, own_cache, monkeypatch, keep):
    monkeypatch.setattr(tree, "MANY", 1)
    write_shards(tmp_path, FILES, LABELS, "tar.gz")

    def use():
        check(tmp_path, COLOUR, LABELS)
        check(inline.stored(COLOUR), COLOUR)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # which leaves the parts
        patch.setattr(cache._Build, "_join_parts", lambda self: exec("raise KeyboardInterrupt"))
        load(tmp_path)
    for turn in range(2):
        paths = [path for path in own_cache.rglob("*") if path.is_file() and path.stat().st_size]
        assert any(path.parent.name == "parts" for path in paths) == (turn == 0)
        for path in [paths] if turn == 0 else [[path] for path in paths]:
            for one in filter(os.path.exists, path):
                os.truncate(one, int(keep * one.stat().st_size))
            use()


@pytest.mark.parametrize(("crop", "copies"), [("center", 2), ("random", 4)])
def test_the_room_for_the_cache_counts_the_channels_and_the_parts(tmp_path, monkeypatch, own_cache, crop, copies):
    def with_free(size):
        usage = shutil.disk_usage(tmp_path)._replace(free=size)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
        return load(tmp_path, 16, crop=crop)

    write(tmp_path, MANY)
    with pytest.raises(UsageError, match="GAN_DIST_CACHE"):
        with_free(copies * 60 * 16 * 16 * 3 - 1)
    assert len(with_free(copies * 60 * 16 * 16 * 3)) == 60


@pytest.mark.parametrize(("name", "inside"), [("GAN_DIST_CACHE", "x"), ("XDG_CACHE_HOME", "x/gan_dist")])
def test_a_tilde_in_the_caches_path_is_the_home(tmp_path, monkeypatch, name, inside):
    monkeypatch.delenv("GAN_DIST_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(name, "~/x")
    assert files.cache_root() == tmp_path / inside
