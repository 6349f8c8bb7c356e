"""Which files are the two sides of a set of pairs."""

import shutil

import numpy as np
import pytest
from helpers import flags, job_for, noise
from scenes import PIX, mask, photo, save, sides

import gan_dist
from gan_dist.data import domains

A, B = np.array([photo(i, 32, 16) for i in range(12)]), np.array([photo(i + 50, 32, 16) for i in range(12)])


def plan(command, tmp_path, **settings):
    status, text = command("train", *flags(**PIX | settings, dry_run=True, out=tmp_path / "run"))
    assert status == 0, text
    return text


def are_partners(found, count=12):
    ours, theirs = (
        [next(i for i, own in enumerate(side) if (own == image).all()) for image in images]
        for side, images in zip((A, B), found, strict=True)
    )
    return ours == theirs and len(set(ours)) == count


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("images/{}.png", "masks/{}_mask.png"),
        ("in/rgb_{:03}.png", "out/depth_{:03}.bmp"),
        ("hr/{:04}.png", "lr/{:04}x2.png"),
        ("set/train/blur/{}_training.png", "set/train/sharp/{}_manual1.png"),
        ("train_img/{}.png", "train_label/{}.png"),
        ("{}.png", "{}_mask.png"),
        ("x/img{}.png", "x/mask{}.png"),
        ("{}.bmp", "{}.png"),
    ],
)
def test_two_folders_or_two_kinds_of_names_are_the_sides(tmp_path, a, b):
    save(save(tmp_path / "data", a, A), b, B)
    assert are_partners(sides(data=tmp_path / "data", direction="a2b"))
    packed = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "data")
    assert are_partners(sides(data=packed, stream=True, direction="a2b"))


def test_cityscapes(tmp_path, command, refused):
    data = tmp_path / "data"
    for split, town, count in (("train", "north", 3), ("train", "south", 3), ("val", "west", 2)):
        name = f"{split}/{town}/{town}_{{:06}}_000019"
        save(data, f"gtFine/{name}_gtFine_labelIds.png", [mask(i, 64, 32) for i in range(count)])
        save(data, f"leftImg8bit/{name}_leftImg8bit.png", [photo(i, 64, 32) for i in range(count)])
    own = dict(data_a=data / "gtFine", data_b=data / "leftImg8bit")
    for settings in (own, dict(data=data, direction="a2b")):
        job = job_for(**PIX, **settings)
        masks, photos = job.datasets
        np.testing.assert_array_equal(
            masks.coding.to_native(masks.pixels)[..., 0], [mask(i % 3, 64, 32) for i in range(6)]
        )
        np.testing.assert_array_equal(photos.pixels, [photo(i % 3, 64, 32) for i in range(6)])
        held_out, is_held_out = domains.held_out_pairs(
            job.state.model, job.state.model.data_spec, job.settings, 9, ["val"]
        )
        assert is_held_out and len(held_out[0]) == 2
    assert "leftImg8bit to gtFine" in plan(command, tmp_path, data=data)
    for path in list(data.rglob("*labelIds.png")):
        shutil.copy(path, str(path).replace("labelIds", "color"))
    text = refused("train", *flags(**PIX, **own, out=tmp_path / "run"))
    assert "gtFine_color" in text and "gtFine_labelIds" in text and "'FOLDER/**/*" in text
    assert len(sides(**own | dict(data_a=f"{data}/gtFine/**/*_labelIds.*"))[0]) == 6


def test_odd_names_are_left_out_by_name_and_shift_nothing(tmp_path, command):
    data = save(save(tmp_path / "data", "images/{}.png", A), "seg/{}_mask.png", B)
    (data / "seg/3_mask.png").rename(data / "seg/legend.png")
    assert are_partners(sides(data=data), 11)
    text = plan(command, tmp_path, data=data)
    assert "no partner in B:\n  3.png" in text and "no partner in A:\n  legend.png" in text


def test_a_test_split_without_targets_does_not_stop_training(tmp_path, command):
    data = save(save(tmp_path / "data", "train/images/{}.png", A), "train/targets/{}.png", B)
    assert "12 images" in plan(command, tmp_path, data=save(data, "test/images/{}.png", A[:3]), eval_every=5)


def test_three_folders_that_match_are_named(tmp_path, refused):
    for folder in ("depth", "normals", "rgb"):
        save(tmp_path / "data", folder + "/{}.png", A)
    assert "depth, normals, rgb" in refused("train", *flags(**PIX, data=tmp_path / "data", out=tmp_path / "run"))


@pytest.mark.parametrize(
    ("a", "b", "named"),
    [("set/rgb/{}.png", "set/depth/{}.png", "rgb,depth/"), ("out_{}.png", "in_{}.png", "out_*,in_*.*")],
)
def test_the_sides_can_be_named(tmp_path, refused, a, b, named):
    data = save(save(save(tmp_path / "data", a, A), b, B), "set/normals/{}.png", B)
    assert are_partners(sides(data=data, sides=tuple(named.split(","))))
    for wrong in ("rgb,other", "rgb"):
        assert "--sides" in refused("train", *flags(**PIX, data=data, sides=wrong, out=tmp_path / "run"))


@pytest.mark.parametrize("direction", ["a2b", "b2a"])
def test_a_run_keeps_its_sides_when_a_third_folder_appears(tmp_path, direction):
    data = save(save(tmp_path / "data", "images/{}.png", A), "masks/{}.png", B)
    settings = PIX | dict(data=data, direction=direction, eager=True, out=tmp_path / "run")
    gan_dist.fit(**settings, steps=0)
    save(data, "depth/{}.png", B)
    assert gan_dist.load(gan_dist.fit(**settings, steps=1)).settings.sides == ("images", "masks")


@pytest.mark.parametrize(
    "images", [[photo(i, 64, 32) for i in range(8)], noise(0, 8, 32, 40, 3)], ids=["wide", "rough"]
)
def test_single_pictures_are_cut_in_two_only_when_asked(tmp_path, refused, images):
    data = save(tmp_path / "data", "{}.png", images)
    assert "--halves" in refused("train", *flags(**PIX, data=data, out=tmp_path / "run"))
    half = images[0].shape[1] // 2
    assert job_for(**PIX, data=data, halves=True).datasets[0].summary.typical_shape == [32, half]


def test_a_seam_shows_pairs_whatever_their_shape_and_folders(tmp_path):
    tall = [np.hstack([photo(i, 16, 32), 255 - photo(i, 16, 32)]) for i in range(4)]
    left, right = sides(data=save(save(tmp_path, "bags/{}.png", tall), "shoes/{}.png", tall))
    assert left.shape == (8, 32, 16, 3) and np.array_equal(left, 255 - right)


@pytest.mark.parametrize("stream", [False, True])
def test_a_pair_of_unlike_proportions_is_refused_or_stretched(tmp_path, command, refused, stream):
    scene = np.zeros((48, 96), np.uint8)
    scene[:, 24:36] = 255
    data = save(tmp_path / "data", "B/{}.png", [scene] * 8)
    save(data, "A/{}.png", [scene[::2, ::2]] * 5 + [scene[:, ::2]] + [scene[::2, ::2]] * 2)
    settings = dict(data=data, image_size=32) | ({"stream": True} if stream else {})
    text = refused("train", *flags(**PIX, **settings, out=tmp_path / "run"))
    assert "In 1 of 8" in plan(command, tmp_path, **settings, crop="center")
    assert "In 1 of 8" in text and "5.png: 1.00 and 2.00" in text and "--crop stretch" in text
    assert "proportions" not in plan(command, tmp_path, **settings, crop="stretch")
    for side in sides(**settings, crop="stretch"):
        assert all(np.flatnonzero(image[16] > 127).tolist() == [8, 9, 10, 11] for image in side)


def test_the_command_that_found_the_sides_resumes_its_run(tmp_path):
    settings = PIX | dict(data=save(save(tmp_path / "data", "{}.png", A), "{}_mask.png", B), out=tmp_path / "run")
    gan_dist.fit(**settings, steps=1)
    assert gan_dist.load(gan_dist.fit(**settings, steps=2)).settings.halves is False
