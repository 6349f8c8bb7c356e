"""A stream gives the batches of the cache, and says when it cannot."""

import os
import shutil

import h5py
import imagecodecs
import numpy as np
import pytest
from containers import check, png, streamed, write, write_shards, write_tar, write_zip
from helpers import ROOT, TINY, differing, finish, flags, job_for, metrics, noise, on_ranks, tensors, write_images
from PIL import Image

import gan_dist
from gan_dist.data import domains
from gan_dist.data.loading import cache_or_stream
from gan_dist.data.loading.feed import Feed
from gan_dist.data.loading.sampler import Sampler
from gan_dist.data.sources.arrays import stored
from gan_dist.data.sources.files import FileSource
from gan_dist.data.spec import DataSpec, Domain
from gan_dist.data.storage import tree
from gan_dist.data.storage.ranges import Changed
from gan_dist.protocol import registry
from gan_dist.settings.files import read_config

IMAGES, LABELS = noise(0, 60, 16, 16, 3), [0] * 20 + [1] * 40
FILES = [png(pixels) for pixels in IMAGES]
NAMED = {f"{label}/{row:02}.png": FILES[row] for row, label in enumerate(LABELS)}
SMALL = {name: value for name, value in TINY.items() if name != "max_images"} | dict(eager=True, sample_every=0)


def feed_of(model="dcgan", channels=3, rows=range(8), **settings):
    model = registry.find(model)
    spec = DataSpec(tuple(Domain(name, 12, 10, channels) for name in model.domains), paired=model.paired)
    given = model.Settings(**{name: str(v) if isinstance(v, os.PathLike) else v for name, v in settings.items()})
    return Feed(spec, domains.decode_all(domains.open_domains(model, given), spec), 3, 8, rows)


def batches(feed, steps=12):
    """Each image with its label, as a row."""
    found = [feed.read(step)[0] for step in range(steps)]
    return np.array([np.c_[*(x.reshape(len(x), -1) for x in reals.images), reals.labels] for reals in found])


def assert_alike(**settings):
    whole = batches(feed_of(**settings, stream=False))
    parts = [feed_of(**settings, stream=True, rows=rows) for rows in (range(3), range(3, 8))]
    assert all(part.streams for part in parts)
    np.testing.assert_array_equal(np.concatenate(list(map(batches, parts)), axis=1), whole)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("crop", ["center", "random", "pad", "9"])
def test_mixed_pictures_come_as_from_the_cache(tmp_path, crop, channels):
    kinds = [
        ("RGB", "jpg"),
        ("L", "jpg"),
        ("RGBA", "png"),
        ("P", "gif"),
        ("CMYK", "tif"),
        ("LA", "png"),
        ("RGB", "webp"),
    ]
    for row, (mode, suffix) in enumerate(kinds * 2):
        (tmp_path / str(row % 2)).mkdir(exist_ok=True)
        image = Image.fromarray(noise(row, 7 + 9 * row, 90 - 5 * row, 4)).convert(mode)
        image.save(tmp_path / f"{row % 2}/{row}.{suffix}")
    assert_alike(data=tmp_path, crop=crop, channels=channels, background="teal")


@pytest.mark.parametrize("many", [1, tree.MANY])
@pytest.mark.parametrize("model", ["pix2pix", "cyclegan"])
def test_pairs_and_domains_come_as_from_the_cache(tmp_path, monkeypatch, model, many):
    monkeypatch.setattr(tree, "MANY", many)
    files = {f"train{side}/{row}.png": FILES[row + 9 * (side == "B")] for side in "AB" for row in range(9)}
    files["trainB/alone.png"] = FILES[20]
    places = write(tmp_path / "set", files), write_zip(tmp_path / "a.zip", files), write_tar(tmp_path / "a.tar", files)
    for data in places:
        assert_alike(model=model, data=data, crop="random")
    assert_alike(model=model, data_a=places[0] / "trainA", data_b=places[0] / "trainB", max_images=5)
    if model == "pix2pix":
        assert_alike(model=model, data=places[0] / "trainB", direction="b2a", halves=True)


@pytest.mark.parametrize(
    "kind", ["npy", "fortran", "floats", "npz", "compressed", "h5", "chunked", "wide chunks", "parts", "last", "tar"]
)
def test_a_large_array_is_read_in_place_where_its_layout_allows(tmp_path, own_cache, monkeypatch, kind):
    monkeypatch.setattr(stored, "_IN_MEMORY", 0)
    arrays = {"fortran": np.asfortranarray(IMAGES.transpose(1, 2, 3, 0)), "last": IMAGES.transpose(1, 2, 3, 0).copy()}
    arrays |= {"floats": IMAGES / 127.5 - 1, "npy": IMAGES, "tar": IMAGES}
    chunks = {"chunked": (2, 16, 16, 3), "wide chunks": (60, 4, 4, 1), "h5": None}
    if kind in arrays:
        np.save(data := tmp_path / "a.npy", arrays[kind])
        data = write_tar(tmp_path / "a.tar", {"a.npy": data.read_bytes()}) if kind == "tar" else data
    elif kind in chunks:
        with h5py.File(data := tmp_path / "a.h5", "w") as file:
            file.create_dataset("images", data=IMAGES, chunks=chunks[kind], compression=chunks[kind] and "gzip")
    elif kind == "parts":
        for part, rows in enumerate(np.split(IMAGES, [7, 8, 30])):
            np.save((data := tmp_path) / f"part-{part}.npy", rows)
    else:
        (np.savez if kind == "npz" else np.savez_compressed)(data := tmp_path / "a.npz", IMAGES)
    np.testing.assert_array_equal(streamed(data, 16).take(np.arange(60)[::-1], 3), IMAGES[::-1])
    is_copied = sum(path.stat().st_size for path in own_cache.rglob("*") if path.is_file()) > IMAGES.nbytes
    assert is_copied == (kind in ("compressed", "wide chunks", "last"))


@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_one_colour_or_deep_picture_among_many_is_read_as_the_cache_reads_it(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("gan_dist.data.sources.files._PROBES", 1)
    images = np.repeat(IMAGES[..., :1], 3, axis=-1)
    files = {f"{row:02}.png": png(pixels[..., 0]) for row, pixels in enumerate(images)}
    files["02.png"] = png(images[2, ..., 0].astype(np.uint16) * 257)
    writer = write if kind == "folder" else write_tar
    assert streamed(writer(tmp_path / "grey.tar", files), 16).channels == 1
    floats = {"59.tif": imagecodecs.tiff_encode(np.float32(images[59, ..., 0] / 255))}
    check(writer(tmp_path / "floats.tar", dict(list(files.items())[:59]) | floats), images[..., :1])
    images[1], files["01.png"] = IMAGES[1], FILES[1]
    dataset = streamed(writer(tmp_path / "colour.tar", files), 16)
    np.testing.assert_array_equal(dataset.take(np.arange(60), dataset.channels), images)


def test_a_warm_start_reads_only_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "MANY", 1)
    first = streamed(write_shards(tmp_path, FILES, LABELS, "tar"))
    for name in ("read", "checksum", "labels"):
        monkeypatch.setattr(FileSource, name, None)
    monkeypatch.setattr("gan_dist.data.storage.formats.tar.Tar.members", None)
    again = streamed(tmp_path)
    assert again.summary == first.summary and again.labels.tolist() == LABELS and not again.labels.flags.writeable


@pytest.mark.parametrize("model", ["dcgan", "pix2pix"])
def test_a_replacement_does_not_depend_on_the_workers_and_keeps_a_pair_together(tmp_path, model):
    write(tmp_path / "a", NAMED), write(tmp_path / "b", NAMED | {"1/33.png": FILES[33][:99], "0/04.png": b""})
    data = dict(data=tmp_path / "b") if model == "dcgan" else dict(data_a=tmp_path / "a", data_b=tmp_path / "b")
    whole, *parts = (
        feed_of(model, **data, stream=True, skip_bad=True, rows=rows) for rows in (range(8), range(5), range(5, 8))
    )
    np.testing.assert_array_equal(np.concatenate([batches(part, 15) for part in parts], axis=1), batches(whole, 15))
    sound = batches(feed_of(model, **{name: tmp_path / "a" for name in data}), 15).reshape(120, -1)
    found, is_bad = batches(whole, 15).reshape(120, -1), np.isin(Sampler(60, 3).indices(0, 120), [4, 33])
    assert (found != sound).any(axis=1).tolist() == is_bad.tolist()
    assert all((sound[~is_bad] == row).all(axis=1).any() for row in found[is_bad])


@pytest.mark.parametrize("change", ["rewritten", "removed"])
@pytest.mark.parametrize("kind", ["folder", "tar", "zip", "npy"])
def test_a_change_under_a_stream_is_noticed_and_is_no_bad_picture(tmp_path, monkeypatch, kind, change):
    monkeypatch.setattr(stored, "_IN_MEMORY", 0)
    path = tmp_path / f"a.{kind}"
    np.save(path, IMAGES) if kind == "npy" else dict(folder=write, tar=write_tar, zip=write_zip)[kind](path, NAMED)
    dataset, file = streamed(path, skip_bad=True), path / "0/07.png" if kind == "folder" else path
    before, content = file.stat(), file.read_bytes()
    file.unlink()
    if change == "rewritten":
        file.write_bytes(content[:-1] + b"x")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Changed, match=file.name):
        dataset.take(np.array([7]), 3)


@pytest.mark.parametrize("kind", ["folder", "tar", "zip", "npy"])
def test_chmod_and_hard_links_are_no_change(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(stored, "_IN_MEMORY", 0)
    (path := tmp_path / f"data/a.{kind}").parent.mkdir()
    np.save(path, IMAGES) if kind == "npy" else dict(folder=write, tar=write_tar, zip=write_zip)[kind](path, NAMED)
    dataset, file = streamed(path, 16), path / "0/07.png" if kind == "folder" else path
    mode, link = file.stat().st_mode, tmp_path / "link"
    for change in (
        lambda: file.chmod(0o400),
        lambda: file.chmod(mode),
        lambda: link.hardlink_to(file),
        link.unlink,
        lambda: file.with_name(".beside").hardlink_to(file),
    ):
        change()
        np.testing.assert_array_equal(dataset.take(np.array([7]), 3)[0], IMAGES[7])


def test_without_the_flag_a_cache_that_is_too_large_is_not_built(tmp_path, own_cache, monkeypatch, command):
    def plan(*more):
        return command("train", *flags(**SMALL, data=tmp_path, dry_run=True), *more)[1]

    write(tmp_path, NAMED)
    assert "cached, as the decoded images take" in plan() and "streamed, by --stream" in plan("--stream")
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)._replace(free=2 * IMAGES.nbytes)
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        assert "streamed, as building a cache would take 0.1 MiB, and 0.1 MiB are free" in plan()
    monkeypatch.setattr(cache_or_stream, "LARGEST_CACHE", IMAGES.nbytes - 1)
    assert "streamed, as a cache would take" in plan() and "cached, by --no-stream" in plan("--no-stream")
    assert not list(own_cache.glob("images/*"))
    job_for(**SMALL, data=tmp_path, stream=False)
    assert "cached" in plan()


def test_what_a_stream_cannot_do_is_refused(tmp_path, refused):
    words = ["train", *flags(**SMALL, data=tmp_path / "data", stream=True, out=tmp_path / "run")]
    write(tmp_path / "data", dict.fromkeys(NAMED, b"text"))
    assert "None of 100 images" in refused(*words, "--skip-bad")
    assert "gan-dist prepare" in refused(*words, "--crop", "face")


@pytest.mark.slow
def test_a_resume_may_switch_and_knows_its_data(tmp_path, refused):
    settings = SMALL | dict(steps=6, bitwise=True)
    folder, shards = write(tmp_path / "set", NAMED), write_shards(tmp_path / "shards", FILES, LABELS, "records")
    unbroken = gan_dist.fit(**settings, data=folder, out=tmp_path / "unbroken")
    run = gan_dist.fit(**settings, data=folder, stop_at=2, out=tmp_path / "run")
    gan_dist.fit(data=shards, stream=True, stop_at=4, eager=True, out=run)
    assert read_config(run / "config.toml")["stream"] is True
    for other in (NAMED | {"0/00.png": FILES[1]}, NAMED | {"1/60.png": FILES[1]}):
        assert "other data" in refused("train", "--data", write(tmp_path / str(len(other)), other), "--out", run)
    gan_dist.fit(data=folder, stream=False, eager=True, out=run)
    assert not differing(tensors(run), tensors(unbroken))


@pytest.mark.slow
def test_a_run_from_before_streaming_stays_cached(tmp_path, command, refused, monkeypatch):
    monkeypatch.setattr(cache_or_stream, "LARGEST_CACHE", 0)
    release = ROOT / "tests/fixtures/release-2"
    run, data = shutil.copytree(release / "stylegan2-photos/run", tmp_path / "run"), tmp_path / "photos"
    words = ["train", *flags(data=shutil.copytree(release / "photos", data), dry_run=True, out=run)]
    assert "cached, by --no-stream" in command(*words)[1] and "--no-stream" in refused(*words, "--stream")
    write_images(data, [max(data.rglob("*.*")).relative_to(data)])
    assert "other data" in refused(*words)


def with_bad_picture(folder, step):
    """One that rank 1 of 2 draws at this step, and nobody before."""
    name = list(NAMED)[Sampler(60, 0).indices(8 * step + 7, 1)[0]]
    return write(folder, NAMED | {name: NAMED[name][:200]}), name


@pytest.mark.slow
def test_a_bad_picture_saves_and_stops_all_ranks_and_its_repair_leaves_no_trace(tmp_path):
    data, name = with_bad_picture(tmp_path / "data", 5)
    (data / list(NAMED)[Sampler(60, 0).indices(50, 1)[0]]).write_bytes(b"not yet met")
    settings = SMALL | dict(steps=7, bitwise=True, data=data, stream=True, out=tmp_path / "run")
    text = finish(on_ranks(2, "-m", "gan_dist.train", *flags(**settings)), tmp_path, status=2)
    assert text.count(f"{name}: ") == 1 and "saved at step 5" in text and "Traceback" not in text
    with pytest.raises(gan_dist.UsageError, match=name):
        gan_dist.fit(**settings)
    write(data, NAMED)
    cached = gan_dist.fit(**settings | dict(stream=False, out=tmp_path / "cached"))
    assert not differing(tensors(gan_dist.fit(**settings)), tensors(cached))


@pytest.mark.slow
def test_bad_pictures_are_counted_and_one_past_the_end_stops_nothing(tmp_path, capfd, refused):
    data, name = with_bad_picture(tmp_path / "data", 3)
    settings = SMALL | dict(data=data, stream=True, log_every=2, out=tmp_path / "run")
    gan_dist.fit(**settings, steps=3)
    run = gan_dist.fit(**settings, steps=15, skip_bad=True)
    assert [line.get("replaced_pictures", 0) for line in metrics(run)][:3] == [0, 0, 1]
    assert sum(line.get("replaced_pictures", 0) for line in metrics(run)) == 2
    assert capfd.readouterr().err.count(name) == 1
    assert "resume with --stream" in refused("train", "--no-stream", "--out", run)
    shifted = write(tmp_path / "other", dict(zip(NAMED, FILES[1:] + FILES[:1], strict=True)))
    assert "other data" in refused("train", "--data", shifted, "--out", run)
    write(data, NAMED)
    gan_dist.fit(**settings, steps=16)
    assert "taken as repaired" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.cpu
def test_workers_at_their_own_pace_stop_for_a_bad_picture_too(tmp_path):
    data, name = with_bad_picture(tmp_path / "data", 4)
    settings = SMALL | dict(steps=1000, sync="async-sgd", data=data, stream=True, out=tmp_path / "run")
    text = finish(on_ranks(2, "-m", "gan_dist.train", *flags(**settings)), tmp_path, status=2)
    assert name in text and f"saved at step {gan_dist.load(tmp_path / 'run').step}" in text


def test_prepare_writes_the_same_from_a_stream(tmp_path, command):
    data = write_shards(tmp_path / "data", FILES, LABELS, "tar")
    assert command("prepare", data, "--stream", "--out", tmp_path / "a.npz")[0] == 0
    check(tmp_path / "a.npz", IMAGES, LABELS)
