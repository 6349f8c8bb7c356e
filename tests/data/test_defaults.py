"""Under the default settings, data as people have it gives the right result, or a message that names the remedy."""

import io
import json
import tarfile

import h5py
import numpy as np
import pytest
from containers import check, png, write_records, write_shards, write_tar
from helpers import MODELS, TINY, flags, job_for, settings_of
from official import OFFICIAL
from PIL import Image
from scenes import PIX, mask, photo, ramp, save, sides

import gan_dist
from gan_dist.data import domains
from gan_dist.metrics.distances import frechet
from gan_dist.metrics.extractors import Extractor

pytestmark = pytest.mark.usefixtures("no_report")
PHOTOS = np.array([photo(i, 16, 16) for i in range(12)])
QUICK = TINY | dict(eager=True, sample_every=0)


def trained_on(**settings):
    (dataset,) = job_for(**QUICK | settings).datasets
    return dataset.take(np.arange(len(dataset)), 3)


def spread(folder, *places):
    for at, place in enumerate(places):
        save(folder, f"{place}/{at:02}-{{}}.png", np.array_split(PHOTOS, len(places))[at])
    return folder


@pytest.mark.parametrize(
    ("places", "test_data"),
    [
        (("train", "train", "holdout"), None),
        (("train", "train", "held-out"), None),
        (("cat", "dog", "test"), None),
        (("cat", "dog", "val/cat"), None),
        ((".", ".", "test"), None),
        (("cat", "dog", "later"), "later"),
        ((".", ".", "."), "02-*.png"),
    ],
)
def test_what_is_held_out_is_not_trained_on(places, test_data, tmp_path):
    given = dict(data=spread(tmp_path, *places), test_data=test_data and f"{tmp_path}/{test_data}")
    np.testing.assert_array_equal(trained_on(**given), PHOTOS[:8])
    if not test_data:
        check(tmp_path, PHOTOS[8:], held_out=True)


def test_classes_may_be_named_like_splits(tmp_path):
    names = ["bus", "car", "test_tube", "train"]
    check(spread(tmp_path, *names), PHOTOS, np.repeat(range(4), 3).tolist(), names)


def pairs(folder, a, b):
    counts = dict(train=6, val=3, test=2)
    for side, splits in dict(A=a, B=b).items():
        for split in splits:
            save(folder, f"{side}/{split}/{{}}.png", PHOTOS[: counts[split]])
    return folder


@pytest.mark.parametrize(("b", "tested"), [(("train", "val", "test"), 2), (("train", "val"), 3)])
def test_val_chooses_the_best_and_test_is_reported(b, tested, tmp_path):
    data = pairs(tmp_path / "data", ("train", "val", "test"), b)
    run = gan_dist.load(path := gan_dist.fit(**PIX, data=data, steps=1, eval_every=1, out=tmp_path / "run"))
    assert json.loads((path / "scores.jsonl").read_text())["protocol"]["real"]["count"] == 3
    protocol = run.evaluate()["protocol"]
    assert protocol["real"]["count"] == protocol["generated"]["count"] == tested
    job = job_for(**PIX, data=data, test_data=data)
    a, b = domains.open_domains(job.state.model, job.settings, held_out=True)
    assert a.whole.files.split_kinds == b.whole.files.split_kinds and len(a) == tested


def test_a_fault_in_the_test_split_is_not_taken_for_its_absence(tmp_path):
    data = pairs(tmp_path / "data", *[("train", "val", "test")] * 2)
    run = gan_dist.load(gan_dist.fit(**PIX, data=data, steps=0, out=tmp_path / "run"))
    for name, path in zip(("one.png", "two.png"), (data / "B/test").iterdir(), strict=True):
        path.rename(path.with_name(name))
    with pytest.raises(gan_dist.UsageError, match="Name them alike"):
        run.evaluate()


@pytest.mark.parametrize("direction", ["a2b", "b2a"])
def test_other_data_is_scored_by_the_meaning_of_its_sides(direction, tmp_path, command):
    data = pairs(tmp_path / "data", ["train"], ["train"])
    other = save(save(tmp_path / "other", "input/{}.png", PHOTOS), "gt/{}.png", 255 - PHOTOS)
    job = job_for(**PIX, data=data, direction=direction, test_data=other)
    assert [side.part for side in domains.open_domains(job.state.model, job.settings, True)] == ["input", "gt"]
    run = gan_dist.load(gan_dist.fit(**PIX, data=data, direction=direction, steps=0, out=tmp_path / "run"))
    expected = np.abs(np.array(list(map(run.translate, PHOTOS))) / 255 - (255 - PHOTOS) / 255).mean()
    a, b = [other / "input", other / "gt"][:: 1 if direction == "a2b" else -1]
    for score in (run.evaluate(other), run.evaluate(data_a=a, data_b=b)):
        assert score["l1"] == pytest.approx(expected, rel=1e-3)


def test_a_stray_image_beside_the_splits_changes_nothing(tmp_path):
    data = save(spread(tmp_path, "train", "train", "test"), "cover.png", 255 - PHOTOS[:1])
    np.testing.assert_array_equal(trained_on(data=data), PHOTOS[:8])


def test_a_cyclegan_is_scored_on_its_test_folders_and_not_on_changed_data(tmp_path):
    data = spread(tmp_path / "data", "trainA", "trainB", "trainA", "trainB", "testA", "testB")
    run = gan_dist.load(gan_dist.fit(**MODELS["cyclegan"], data=data, steps=0, out=tmp_path / "run"))
    assert run.evaluate()["protocol"]["real"]["count"] == 2
    assert run.evaluate(split="train")["protocol"]["real"]["count"] == 4
    save(data, "trainB/new.png", PHOTOS[:1])
    with pytest.raises(gan_dist.UsageError, match=r"has changed .* give it as --data"):
        run.evaluate()
    assert run.evaluate(data, split="train")["protocol"]["real"]["count"] == 5


@pytest.mark.parametrize("stray", ["set/z.png", "z.png"])
def test_a_stray_image_is_named_and_the_classes_stay(stray, tmp_path):
    summary = check(save(spread(tmp_path, "set/cat", "set/dog"), stray, PHOTOS[:1]), PHOTOS, [0] * 6 + [1] * 6)
    assert summary.left_out == [[stray, "it has no class"]]


@pytest.mark.parametrize("kind", ["csv", "rows", "mapping", "one-hot"])
def test_labels_as_people_type_them_with_one_missing(kind, tmp_path, refusal):
    def write(rows):
        labels = dict(rows) if kind == "mapping" else rows
        labels = [(name, [1.0 - x, 1.0 * x]) for name, x in rows] if kind == "one-hot" else labels
        table = "file_name,label\n" + "".join(f"{name},{x}\n" for name, x in rows)
        name, text = ("metadata.csv", table) if kind == "csv" else ("dataset.json", json.dumps({"labels": labels}))
        (tmp_path / name).write_text(text, "utf-8-sig")

    save(tmp_path, "{:02}.png", PHOTOS)
    write(rows := [(f"./{i:02}.png", i % 2) for i in range(11)])
    assert check(tmp_path, PHOTOS[:11], [0, 1] * 5 + [0]).left_out == [["11.png", "it has no class"]]
    write(rows[:6])
    assert "none for 06.png and 5 more" in refusal(tmp_path)
    check(tmp_path, PHOTOS[:6], [0, 1] * 3, skip_bad=True)
    if kind != "mapping":
        write([*rows, ("00.png", 1)])
        assert "two labels" in refusal(tmp_path)


def test_only_a_model_that_uses_labels_needs_them_all(tmp_path):
    (save(tmp_path, "{:02}.png", PHOTOS) / "metadata.csv").write_text("file_name,label\n00.png,a\n01.png,b\n")
    np.testing.assert_array_equal(trained_on(data=tmp_path), PHOTOS)
    assert len(job_for(**MODELS["biggan"], data=tmp_path, conditional=False).datasets[0]) == 12
    with pytest.raises(gan_dist.UsageError, match=r"none for 02\.png and 9 more"):
        job_for(**MODELS["biggan"], data=tmp_path)


def test_a_list_of_labels_that_is_no_json(tmp_path, refusal):
    (save(tmp_path, "{}.png", PHOTOS) / "dataset.json").write_text('{"labels": [["0.png", 0],]}')
    assert "dataset.json is not valid JSON" in refusal(tmp_path)


def test_a_samples_files_agree_up_to_the_first_dot(tmp_path):
    files = {f"{i // 2}.view{i % 2}.png": png(x) for i, x in enumerate(PHOTOS)}
    files |= {f"{i}.cls": b"%d" % (i // 3) for i in range(6)} | {f"{i}.mask.png": png(mask(i)) for i in range(6)}
    check(write_tar(tmp_path / "shard-000.tar", files), PHOTOS, [0] * 6 + [1] * 6)


def test_raw_records(tmp_path, refusal):
    check(write_records(tmp_path / "a", [dict(image_raw=x.tobytes(), height=16, width=16) for x in PHOTOS]), PHOTOS)
    assert "raw pixels" in refusal(write_records(tmp_path / "b", [dict(image_raw=(x / 255).tobytes()) for x in PHOTOS]))


@pytest.mark.parametrize(
    ("given", "made"),
    [
        ("input/{}.png", "gt/{}.png"),
        ("LR/{}.png", "HR/{}.png"),
        ("{}.png", "{}_gt.png"),
        ("rgb/{}.png", "depth/{}.png"),
    ],
)
def test_pairs_are_learnt_by_the_meaning_of_their_names(given, made, tmp_path):
    save(save(tmp_path, given, PHOTOS[:9]), made, 255 - PHOTOS[:9])
    np.testing.assert_array_equal(sides(data=tmp_path), [PHOTOS[:9], 255 - PHOTOS[:9]])


def test_names_that_do_not_tell_are_asked_about_and_a_given_direction_goes_by_the_alphabet(tmp_path):
    save(save(tmp_path, "day/{}.png", PHOTOS[:9]), "night/{}.png", 255 - PHOTOS[:9])
    with pytest.raises(gan_dist.UsageError, match="--sides 'day,night'"):
        sides(data=tmp_path)
    np.testing.assert_array_equal(sides(data=tmp_path, direction="b2a")[1], PHOTOS[:9])


@pytest.mark.parametrize("order", [1, -1])
def test_an_array_meets_files_in_numeric_order(order, tmp_path):
    np.save(tmp_path / "rows.npy", PHOTOS)
    a, b = [tmp_path / "rows.npy", save(tmp_path / "files", "{}.png", PHOTOS)][::order]
    np.testing.assert_array_equal(sides(data_a=a, data_b=b), [PHOTOS, PHOTOS])


def test_an_array_meets_the_pages_of_a_stack_in_their_order(tmp_path):
    np.save(tmp_path / "rows.npy", PHOTOS)
    save(tmp_path, "stack.tif", [PHOTOS], photometric="rgb")
    np.testing.assert_array_equal(sides(data_a=tmp_path / "rows.npy", data_b=tmp_path / "stack.tif"), [PHOTOS, PHOTOS])


def test_fine_tuning_on_the_same_sides_keeps_the_direction(tmp_path):
    data = save(save(tmp_path / "data", "images/{}.png", PHOTOS), "masks/{}.png", PHOTOS)
    source = gan_dist.fit(**PIX, data=data, direction="b2a", steps=0, out=tmp_path / "run")
    assert job_for(**PIX, data=data, init_from=source).settings.direction == "b2a"


def test_sides_that_count_from_0_and_from_1(tmp_path):
    save(save(tmp_path, "in_{}.png", PHOTOS), "out_{}.png", [PHOTOS[0], *PHOTOS])
    (tmp_path / "out_0.png").unlink()
    with pytest.raises(gan_dist.UsageError, match=r"from 0 to 11.* from 1 to 12"):
        sides(data=tmp_path)


@pytest.mark.parametrize("has_palette", [False, True])
def test_masks_keep_their_classes_also_after_init_from(has_palette, tmp_path):
    masks = [Image.fromarray(np.uint8([0, 1, 2, 3, 70])[mask(i, 64, 64) % 4 + i % 2]) for i in range(12)]
    for one in masks if has_palette else ():
        one.putpalette(photo(0, 16, 16).tobytes())
    save(save(tmp_path / "data", "A/{}.png", PHOTOS), "B/{}.png", masks)
    source = gan_dist.fit(**PIX, data_a=tmp_path / "data/A", data_b=tmp_path / "data/A", steps=0, out=tmp_path / "run")
    for more in ({}, {"init_from": source}):
        found = job_for(**PIX, data=tmp_path / "data", image_size=16, **more).datasets[1]
        assert np.unique(found.coding.to_native(found.pixels)).tolist() == [0, 1, 2, 3, 70]


def test_pairs_side_by_side_are_not_cropped_across_their_seam(tmp_path):
    save(tmp_path, "{}.png", np.concatenate([PHOTOS, 255 - PHOTOS], axis=2))
    with pytest.raises(gan_dist.UsageError, match="--model pix2pix, or give --crop"):
        trained_on(data=tmp_path)
    assert len(trained_on(data=tmp_path, crop="center")) == 12
    assert len(trained_on(data=save(tmp_path, "{}.png", [photo(i, 32, 16) for i in range(12)]))) == 12


@pytest.mark.parametrize("chunks", [None, (1, 16, 16, 3), (4, 16, 16, 3)])
def test_an_hdf5_data_set_that_was_half_written(chunks, tmp_path, refusal):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("images", PHOTOS.shape, "u1", chunks=chunks)[:6] = PHOTOS[:6]
    assert "image 6: it was never written" in refusal(tmp_path / "a.h5")
    np.testing.assert_array_equal(trained_on(data=tmp_path / "a.h5", skip_bad=True), PHOTOS[:6])


@pytest.mark.parametrize("kind", ["tar", "tfrecord"])
def test_numbered_shards_that_are_missing(kind, tmp_path, refusal):
    write_shards(tmp_path, list(map(png, PHOTOS)), [0] * 12, kind, count=4)
    for path in sorted(tmp_path.iterdir())[1:3]:
        path.unlink()
    assert "Only 2 of the 4 shards" in refusal(tmp_path)
    check(tmp_path, PHOTOS[[0, 1, 2, 9, 10, 11]], skip_bad=True)
    check(tmp_path / "*", PHOTOS[[0, 1, 2, 9, 10, 11]])


def test_links_within_a_tar_are_read(tmp_path, refusal):
    def write(links):
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            for name, target in links.items():
                member = tarfile.TarInfo(name)
                member.type, member.linkname = tarfile.SYMTYPE, target
                archive.addfile(member)
            for at in range(2):
                member = tarfile.TarInfo(f"./.blobs/{at}")
                member.size = len(content := png(PHOTOS[at]))
                archive.addfile(member, io.BytesIO(content))
        return tmp_path / "a.tar"

    links = {"set/0.png": "../.blobs/0", "set/1.png": "../.blobs/1", "set/2.png": "0.png"}
    check(write(links), PHOTOS[[0, 1, 0]])
    assert "set/3.png: it is a link to a file outside" in refusal(write(links | {"set/3.png": "../../3.png"}))


@pytest.mark.parametrize(("inks", "background"), [((255,), 0), ((0,), 255), ((0, 255), 128)])
def test_shapes_on_transparency_can_be_seen(inks, background, tmp_path, command):
    shapes = np.zeros((12, 16, 16, 4), np.uint8)
    shapes[..., :3], shapes[:, :8, :, 3] = np.resize(inks, 12)[:, None, None, None], 255
    assert command("prepare", save(tmp_path / "data", "{:02}.png", shapes), "--out", tmp_path / "a.npz")[0] == 0
    for found in (trained_on(data=tmp_path / "data"), np.load(tmp_path / "a.npz")["images"]):
        assert (found[:, 8:] == background).all() and (found[:, :8] == shapes[:, :8, :, :3]).all()
    assert (trained_on(data=tmp_path / "data", background="white")[:, 8:] == 255).all()


def test_only_the_bad_images_of_a_stream_may_change(tmp_path):
    data = save(tmp_path / "data", "{:02}.png", PHOTOS)
    (data / "05.png").write_bytes(b"bad")
    settings = QUICK | dict(data=data, stream=True, steps=3, batch_size=4, out=tmp_path / "run")
    gan_dist.fit(**settings, skip_bad=True)
    save(data, "{:02}.png", [255 - PHOTOS[0], *PHOTOS[1:]])
    with pytest.raises(gan_dist.UsageError, match="other data"):
        gan_dist.fit(**settings | dict(steps=4))
    save(data, "{:02}.png", PHOTOS)
    assert gan_dist.load(gan_dist.fit(**settings | dict(steps=4))).step == 4


@pytest.mark.parametrize("window", [(), (0, 1000)])
def test_values_far_above_those_of_training_are_not_clipped_unasked(window, tmp_path, command):
    data = save(tmp_path / "data", "{}.png", [ramp(0, 4095, turns) for turns in range(4)])
    run = gan_dist.fit(**PIX, data_a=data, data_b=data, value_range=window, steps=0, out=tmp_path / "run")
    words = ["translate", run, save(tmp_path / "new", "a.png", [ramp(5000, 60000)]), "--out", tmp_path / "out"]
    status, text = command(*words)
    assert status == 0 if window else status == 2 and "from 5000 to 60000" in text and "--value-range" in text
    assert command(*words, "--value-range", "0,65535")[0] == 0


def test_translate_works_at_the_scale_of_training(tmp_path, command):
    data = save(tmp_path / "data", "{}.png", [photo(i, 96, 64) for i in range(4)])
    run = gan_dist.fit(**PIX, data_a=data, data_b=data, image_size=16, steps=0, out=tmp_path / "run")
    for words, size in (([], (24, 16)), (["--no-resize"], (96, 64))):
        assert command("translate", run, data, "--out", tmp_path / "out", *words)[0] == 0
        assert Image.open(tmp_path / "out/0.png").size == size


def test_only_a_published_recipe_mirrors_unasked_and_the_plan_says_so(command, tmp_path):
    unasked = [("cyclegan", "default"), ("cyclegan", "photos"), ("projected", "default"), ("cyclegan", "paper")]
    assert [settings_of(model, preset=preset).flip for model, preset in unasked] == [False, False, False, True]
    assert "mirrored" in command("train", *flags(**QUICK, flip=True, dry_run=True, out=tmp_path / "run"))[1]


def test_pytorchs_launchers_are_refused(monkeypatch, refused, tmp_path):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for more in ({}, {"workers": 2}):
        assert "horovodrun" in refused("train", *flags(**QUICK, **more, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_reference_statistics_give_the_distance_that_their_images_give(tmp_path, monkeypatch, command, refused):
    extractor = Extractor("fid", "", lambda images: np.mean(images, axis=(1, 2)), None)
    real, data = extractor(255 - PHOTOS), save(tmp_path / "data", "{}.png", PHOTOS)
    np.savez(path := tmp_path / "statistics.npz", mu=real.mean(axis=0), sigma=np.cov(real.T))
    assert "--features fid" in refused("evaluate", data, "--data", path)
    monkeypatch.setattr("gan_dist.metrics.extractors._fid", lambda weights: extractor)
    text = command("evaluate", data, "--data", path, "--features", "fid", "--json")[1]
    assert json.loads(text.splitlines()[0])["fd"] == pytest.approx(frechet(real, extractor(PHOTOS)), rel=1e-4)
    run = gan_dist.load(OFFICIAL / "stylegan2-32.pkl")
    expected = frechet(real, extractor(run.generate(20)))
    assert run.evaluate(path, features="fid", count=20)["fd"] == pytest.approx(expected, rel=0.1)
