"""--model auto, and the first previews."""

import threading

import numpy as np
import pytest
from helpers import TINY, fit_on_ranks, flags, settings_of
from scenes import photo, save

import gan_dist
from gan_dist.distributed.agreement import Vote
from gan_dist.job import choice, timetable
from gan_dist.job.standing import Standing


def scene(seed, side):
    pixels, random = photo(seed, side, side), np.random.default_rng(seed)
    for top, left in random.integers(0, side * 3 // 4, (3, 2)):
        pixels[top : top + side // 4, left : left + side // 4] = random.integers(0, 256, 3)
    return pixels


def fill(folder, side=80, first=0, change=lambda pixels: pixels):
    save(folder, "{}.png", (change(scene(first + number, side)) for number in range(12)))


def chosen(accelerated=False, **given):
    found = choice.choose({name: x if isinstance(x, int) else str(x) for name, x in given.items()}, accelerated)
    return found.model, found.values["preset"], found.values.get("image_size")


def outlined(pixels):
    return (np.abs(np.gradient(pixels.mean(axis=2))).sum(axis=0) * 8).clip(0, 255).astype(np.uint8)


def test_photos_get_a_size_for_the_devices(tmp_path, monkeypatch):
    fill(tmp_path, side=160)
    assert chosen(data=tmp_path) == ("projected", "default", 64)
    assert chosen(True, data=tmp_path) == ("projected", "default", 160)
    assert chosen(data=tmp_path, image_size=24) == ("dcgan", "default", None)
    monkeypatch.setattr(choice, "_PLENTY", 12)
    assert chosen(True, data=tmp_path) == ("stylegan2", "auto", 128)


def test_small_pictures_get_a_model_that_uses_their_labels(tmp_path):
    fill(tmp_path, side=20)
    assert chosen(data=tmp_path) == ("dcgan", "default", 20)
    assert chosen() == ("stylegan2", "default", 32)


@pytest.mark.parametrize("folders", [("trainA", "trainB"), ("photos", "sketches")])
def test_matching_names_are_pairs_only_if_the_pictures_match(folders, tmp_path):
    for name, first in (("pairs", 0), ("strangers", 100)):
        fill(tmp_path / name / folders[0])
        fill(tmp_path / name / folders[1], first=first, change=lambda pixels: np.dstack([outlined(pixels)] * 3))
    assert chosen(data=tmp_path / "pairs") == ("pix2pix", "default", 80)
    assert chosen(data=tmp_path / "strangers")[0] == ("cyclegan" if folders[0] == "trainA" else "projected")
    for name, model in (("pairs", "pix2pix"), ("strangers", "cyclegan")):
        assert chosen(data_a=tmp_path / name / folders[0], data_b=tmp_path / name / folders[1])[0] == model


def test_wide_pictures_are_pairs_only_if_they_have_a_seam(tmp_path):
    fill(tmp_path / "pairs", change=lambda pixels: np.hstack([pixels, 255 - pixels]))
    fill(tmp_path / "panoramas", change=lambda pixels: pixels[:40])
    assert chosen(data=tmp_path / "pairs") == ("pix2pix", "default", 80)
    assert chosen(data=tmp_path / "panoramas")[0] == "projected"


def test_the_run_stores_the_choice_and_flags_beat_it(tmp_path, command, refused, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path / "data", side=20)
    words = ["train", *flags(data="data", width=4, batch_size=4, steps=0)]
    assert "--model auto picks" in command(*words, "--dry-run")[1]
    status, text = command(*words, "--model", "auto")
    assert status == 0 and "dcgan, for 12 colour images" in text and "a batch of 4" in text and "hint" not in text
    assert gan_dist.load("runs/auto").settings.model == "dcgan"
    monkeypatch.delattr(choice, "_generator")  # neither of these chooses again
    assert command(*words, "--model", "auto", "--out", "runs/auto", "--dry-run")[0] == 0
    assert "Starting from" in command(*words, "--model", "auto", "--init-from", "runs/auto", "--out", "next")[1]
    assert "does not exist" in refused("train", "--model", "auto", "--data", "absent", "--out", "other")


@pytest.mark.slow
@pytest.mark.cpu
def test_all_ranks_make_one_choice(tmp_path):
    fill(tmp_path / "data", side=20)
    text = fit_on_ranks(
        2, [TINY | dict(model="auto", data=tmp_path / "data", steps=2, eager=True, out=tmp_path / "run")], tmp_path
    )
    assert text.count("dcgan, for 12") == 1 and gan_dist.load(tmp_path / "run").step == 2


@pytest.mark.parametrize(
    ("seconds_a_step", "given", "expected"),
    [(6, {}, [2, 6, 18, 54, 162]), (0.04, {}, []), (6, dict(sample_every=0), []), (6, dict(steps=30), [])],
)
def test_a_slow_run_shows_samples_long_before_the_first_are_due(seconds_a_step, given, expected, monkeypatch):
    now, sampled = [0.0], []
    monkeypatch.setattr(timetable.time, "monotonic", lambda: now[0])
    table = timetable.Timetable(
        settings_of("dcgan", **given), Standing(), 0, threading.Event(), lambda: False, keeps_time=True
    )
    for step in range(table.end - 1):
        now[0] = step * seconds_a_step
        if Vote.SAMPLE in (vote := table.vote(step)):
            sampled.append(step)
            assert table.due(step + 1, vote, table.next_meeting(step)).sample
    assert sampled == expected
