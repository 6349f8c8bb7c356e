"""`translate` with an upscaler keeps what an image or a clip has beside its colours."""

import av
import imagecodecs
import numpy as np
import pytest
import seeded
from helpers import model_of
from pickling import write_state_dict
from PIL import Image, PngImagePlugin
from scenes import photo

import gan_dist
from gan_dist.inference.tiles import Translator


def compact(path, channels=3, gain=0.0):
    """Without a gain, it repeats pixels."""
    return write_state_dict(path, {name: x * np.float32(gain) for name, x in seeded.compact(2, channels).items()})


def doubled(image):
    return image.repeat(2, 0).repeat(2, 1)


@pytest.mark.parametrize("learnt", [1, 3])
def test_grey_alpha_and_depth_are_kept(learnt, tmp_path, command):
    (tmp_path / "in").mkdir()
    images = {}
    for dtype, channels in ((dtype, channels) for dtype in (np.uint8, np.uint16) for channels in (1, 2, 3, 4)):
        image = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (9, 20, channels), dtype)
        if channels % 2 == 0:
            image[..., -1] = np.iinfo(dtype).max // 3
        (tmp_path / f"in/{len(images)}.png").write_bytes(imagecodecs.png_encode(image))
        images[f"{len(images)}.png"] = image
    path = compact(tmp_path / "x2.pth", learnt)
    assert command("translate", path, tmp_path / "in", "--out", tmp_path / "out")[0] == 0
    run = gan_dist.load(path)
    for name, image in images.items():
        for found in (np.atleast_3d(imagecodecs.imread(tmp_path / "out" / name)), run.translate(image)):
            assert found.dtype == image.dtype and np.array_equal(found, doubled(image)), name
    assert "8 already there" in command("translate", path, tmp_path / "in", "--out", tmp_path / "out")[1]
    assert "8 written" in command("translate", path, tmp_path / "in", "--out", tmp_path / "out", "--no-native")[1]
    assert imagecodecs.imread(tmp_path / "out/7.png").dtype == np.uint8


def test_colours_stay_in_their_space_and_unit(tmp_path, command):
    (folder := tmp_path / "in").mkdir()
    profile, image = imagecodecs.cms_profile("adobergb"), Image.fromarray(photo(0))
    turned, gamma = Image.Exif(), PngImagePlugin.PngInfo()
    turned[0x0112] = 6
    gamma.add(b"gAMA", (100_000).to_bytes(4))
    image.save(folder / "wide.png", icc_profile=profile, exif=turned)
    image.save(folder / "linear.png", pnginfo=gamma)
    image.convert("CMYK").save(folder / "print.tif")
    path = compact(tmp_path / "x2.pth")
    assert command("translate", path, folder, "--out", tmp_path / "out")[0] == 0
    wide, linear, printed = (Image.open(tmp_path / f"out/{name}.png") for name in ("wide", "linear", "print"))
    assert wide.info["icc_profile"] == profile and np.array_equal(wide, doubled(np.rot90(photo(0), -1)))
    assert linear.info["gamma"] == 1 and np.array_equal(linear, doubled(photo(0))) and np.array_equal(printed, linear)
    for kind in ("png", "pgm"):
        Image.fromarray(scan := np.arange(4096, dtype=np.uint16).reshape(64, 64)).save(tmp_path / f"scan.{kind}")
        assert command("translate", path, tmp_path / f"scan.{kind}", "--out", tmp_path / kind)[0] == 0
        assert np.array_equal(Image.open(tmp_path / kind / "scan.png"), doubled(scan))


def test_colours_under_clear_pixels_change_nothing(tmp_path):
    run, image = (
        gan_dist.load(compact(tmp_path / "x2.pth", gain=0.5)),
        np.dstack([photo(0), np.full((32, 32), 255, "u1")]),
    )
    image[:, 16:, 3] = 0
    other = np.where(image[..., 3:] == 0, 0, image)
    assert np.array_equal(found := run.translate(image), run.translate(other))
    assert (found[:, :26, 3] == 255).all() and not found[:, 38:, 3].any()


def test_tiles_leave_no_seam(tmp_path):
    model, image = model_of(compact(tmp_path / "x2.pth", gain=0.5)), seeded.image(37, 50).astype(np.uint16) * 257
    whole, tiled = (Translator(model, "a2b", tile, keeps_kind=True)(image) for tile in (64, 8))
    assert whole.shape == (74, 100, 3) and np.abs(whole.astype(int) - tiled).max() <= 1


@pytest.mark.parametrize(
    ("name", "codec", "out", "kept"),
    [
        ("a.mp4", "aac", "b.mp4", "aac"),
        ("a.mkv", "flac", "b.webm", "opus"),
        ("a.avi", "pcm_s16le", "b.mp4", "aac"),
        ("a.mkv", "mp3", "b.mp4", "aac"),
    ],
)
def test_a_video_keeps_its_sound_in_time(name, codec, out, kept, tmp_path, command):
    """A tone begins with the sixth of ten frames."""
    seconds = np.arange(11_025) / 11_025
    with av.open(str(tmp_path / name), "w") as video:
        pictures, sound = video.add_stream("mpeg4", 10), video.add_stream(codec, 11_025, layout="mono")
        pictures.width = pictures.height = 32
        tone = av.AudioFrame.from_ndarray(np.float32([np.sin(3000 * seconds) / 2 * (seconds > 0.5)]), "flt", "mono")
        tone.sample_rate, tone.pts = 11_025, 0
        for seed in range(10):
            video.mux(pictures.encode(av.VideoFrame.from_ndarray(photo(seed))))
        video.mux([*pictures.encode(), *sound.encode(tone), *sound.encode()])
    assert command("translate", compact(tmp_path / "x2.pth"), tmp_path / name, "--out", tmp_path / out)[0] == 0
    with av.open(str(tmp_path / out)) as video:
        frames = list(video.decode())
        assert video.streams.audio[0].codec_context.codec.canonical_name == kept
    pictures = [frame for frame in frames if isinstance(frame, av.VideoFrame)]
    loud = [
        frame.time + at / frame.sample_rate
        for frame in frames
        if isinstance(frame, av.AudioFrame)
        for at in np.flatnonzero(np.abs(frame.to_ndarray()[0]) > 0.2)
    ]
    assert [(frame.width, frame.height) for frame in pictures] == [(64, 64)] * 10
    assert [loud[0] - pictures[5].time, loud[-1] - loud[0]] == pytest.approx([0, 0.5], abs=0.03)
