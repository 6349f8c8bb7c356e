"""Clips as data, as input to `translate`, and as a walk through latents."""

import sys
import tracemalloc
import zipfile
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import MODELS, TINY, differing, tensors
from PIL import Image
from scenes import photo, save

import gan_dist
from gan_dist.data.sources.opening import open_source
from gan_dist.output.video import save_video
from gan_dist.settings.reading import ReadingSettings


def numbered(count, height=32, width=48):
    """Frame n shows n in bars."""
    bits = np.arange(count)[:, None] >> np.arange(8) & 1
    return np.broadcast_to(np.repeat(bits * 255, width // 8, 1)[:, None, :, None], (count, height, width, 3)).astype(
        "u1"
    )


def number_of(frame):
    return int((np.asarray(frame, float).reshape(len(frame), 8, -1).mean(axis=(0, 2)) > 127) @ 2 ** np.arange(8))


def encode(path, frames, codec="libx264", turn=0, pixel_shape=1, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream(codec, 10, {"g": "12", "bf": "2", "sc_threshold": "0"} | options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], "yuv420p"
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_shape)
        if turn:
            stream.set_display_rotation(turn)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame))))
        video.mux(stream.encode())
    return path


def animate(path, frames, milliseconds=50):
    first, *rest = map(Image.fromarray, frames)
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, save_all=True, append_images=rest, duration=milliseconds, lossless=True)
    return path


def decode(path):
    with av.open(str(path)) as video:
        return np.array([frame.to_ndarray(format="rgb24") for frame in video.decode()]), video.streams[0].average_rate


def read(path, order=None, **settings):
    source = open_source(str(path), ReadingSettings(**settings))
    return [np.asarray(source.read(index).image) for index in (range(len(source)) if order is None else order)]


@pytest.mark.parametrize("name", ["a.mp4", "a.MOV", "a.mkv", "a.avi", "a.mts", "a.webm", "a.gif", "a.webp", "a.apng"])
def test_every_frame_is_itself_in_any_order(name, tmp_path):
    frames, path = numbered(40), tmp_path / name
    if path.suffix in (".gif", ".webp", ".apng"):
        animate(path, frames)
    else:
        encode(path, frames, "libvpx-vp9" if name == "a.webm" else "libx264")
    assert list(map(number_of, read(path))) == list(range(40))
    assert list(map(number_of, read(path, frame_every=15))) == [0, 15, 30]
    order = np.random.default_rng(0).permutation(40).tolist()
    assert list(map(number_of, read(path, order))) == order


def test_a_phones_video_is_upright_and_pixels_are_square(tmp_path):
    scene = photo(0, 64, 32)
    (turned,), (widened,) = (
        read(encode(tmp_path / f"{key}.mp4", [scene], crf="0", **{key: value}))
        for key, value in (("turn", -90), ("pixel_shape", 2))
    )
    assert np.abs(turned.astype(int) - np.rot90(scene, -1)).mean() < 8
    assert widened.shape[:2] == (scene.shape[0], 2 * scene.shape[1])


def test_clips_among_pictures_are_named_and_taken_only_when_asked(tmp_path, command):
    save(tmp_path / "data", "{}.png", map(photo, range(3)))
    encode(tmp_path / "data/live.mov", numbered(5))
    animate(tmp_path / "data/sticker.gif", numbered(6))

    def prepared(*more):
        status, text = command("prepare", tmp_path / "data", *more, "--out", tmp_path / "a.npz")
        assert status == 0, text
        return len(np.load(tmp_path / "a.npz")["images"]), text

    count, text = prepared()
    assert count == 4 and "no frame of 1 videos" in text and "first frame" in text and "--frame-every 1" in text
    count, text = prepared("--frame-every", 2)
    assert count == 3 + 3 + 3 and "one frame in 2" in text


def test_clips_in_an_archive_have_their_folders_as_classes(tmp_path, command):
    with zipfile.ZipFile(tmp_path / "clips.zip", "w") as archive:
        archive.write(encode(tmp_path / "a.mp4", numbered(7)), "cats/a.mp4")
        archive.write(encode(tmp_path / "b.mp4", numbered(4)), "dogs/b.mp4")
    assert command("prepare", tmp_path / "clips.zip", "--out", tmp_path / "a.npz")[0] == 0
    assert np.load(tmp_path / "a.npz")["labels"].tolist() == [0] * 7 + [1] * 4


def test_what_is_no_video_is_named_and_a_playlist_is_not_followed(tmp_path, refusal, monkeypatch):
    whole = encode(tmp_path / "other.mp4", numbered(30)).read_bytes()
    (tmp_path / "cut.mp4").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    monkeypatch.chdir(tmp_path)
    for name in ("cut.mp4", "list.mp4"):
        assert name in (message := refusal(tmp_path / name)) and "no known kind of video" in message
    assert "--frame-every 0" in refusal(tmp_path / "other.mp4", "--frame-every", 0)
    monkeypatch.setitem(sys.modules, "av", None)
    assert "video extra" in refusal(tmp_path / "other.mp4")


@pytest.mark.slow
def test_a_stream_of_frames_trains_as_the_cache_does(tmp_path):
    clip = encode(tmp_path / "a.mp4", numbered(50))
    settings = TINY | dict(data=clip, frame_every=2, steps=3, bitwise=True)
    cached, streamed = (gan_dist.fit(**settings, stream=way, out=tmp_path / str(way)) for way in (False, True))
    assert not differing(tensors(cached), tensors(streamed))


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_a_written_video_keeps_its_colours_and_holds_no_frames(suffix, tmp_path):
    colour, peaks = np.full((63, 65, 3), (200, 30, 90), np.uint8), []
    for count in (20, 200):
        tracemalloc.start()
        assert save_video(tmp_path / f"a{suffix}", (colour.copy() for _ in range(count)), 12.5, "") == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 10 * colour.nbytes
    (first, *_) = read(tmp_path / f"a{suffix}", [0])
    assert first.shape == (64, 66, 3) and np.abs(first.astype(int) - colour[0, 0]).max() <= 3


def test_a_walk_is_a_video_that_replaces_only_its_own(tmp_path, command, refused):
    run = gan_dist.fit(**TINY, steps=0, out=tmp_path / "run")
    words = ["generate", run, "--seeds", "1,2", "--interpolate", "--frames", 10, "--out", tmp_path / "out", "--video"]
    for _ in range(2):
        assert command(*words, tmp_path / "walk.mp4")[0] == 0
    frames, rate = decode(tmp_path / "walk.mp4")
    assert (len(frames), rate) == (20, 24) and not (tmp_path / "out/interpolation.gif").exists()
    keys = gan_dist.load(run).generate(seed=[1, 2]).astype(int)
    assert np.abs(frames[::10] - keys).mean() < np.abs(frames[::10] - keys[::-1]).mean() / 2
    assert "in the way" in refused(*words, encode(tmp_path / "mine.mp4", numbered(2)))


@pytest.mark.slow
def test_translate_turns_a_clip_into_a_clip(tmp_path, command, refused):
    run = gan_dist.fit(**MODELS["cyclegan"], design="residual", steps=0, out=tmp_path / "run")
    encode(tmp_path / "in/a.avi", numbered(9))
    animate(tmp_path / "in/b.gif", numbered(4), [50, 200, 50, 80])
    animate(tmp_path / "in/c.webp", numbered(3))
    assert "3 written" in command("translate", run, tmp_path / "in", "--out", tmp_path / "out")[1]
    frames, rate = decode(tmp_path / "out/a.mp4")
    assert list(map(number_of, frames)) == list(range(9)) and rate == 10
    assert list(map(number_of, read(tmp_path / "out/c.webp"))) == [0, 1, 2]
    gif = open_source(str(tmp_path / "out/b.gif"), ReadingSettings())
    assert gif.seconds(range(4)) == [0.05, 0.2, 0.05, 0.08]
    assert "3 already there" in command("translate", run, tmp_path / "in", "--out", tmp_path / "out")[1]

    assert command("translate", run, tmp_path / "in/a.avi", "--frame-every", 3, "--out", tmp_path / "one.mp4")[0] == 0
    frames, rate = decode(tmp_path / "one.mp4")
    assert list(map(number_of, frames)) == [0, 3, 6] and rate == Fraction(10, 3)
    assert "Give a folder" in refused("translate", run, tmp_path / "in", "--out", tmp_path / "all.mp4")
    assert "4 written" in command("translate", run, tmp_path / "in/b.gif", "--no-clips", "--out", tmp_path / "each")[1]
    assert (tmp_path / "each/b-frame000003.png").exists()
