"""The times, the orientation and the colours of clips and of PNG files."""

import struct

import av
import numpy as np
import pytest
from official import TRANSLATORS
from PIL import Image, PngImagePlugin
from scenes import mask, photo, save

from gan_dist.data.sources.opening import open_source
from gan_dist.output.video import save_clip
from gan_dist.settings.reading import ReadingSettings


def frames_of(path):
    source = open_source(str(path), ReadingSettings())
    return np.array([source.read(index).array for index in range(len(source))], int)


def encode(path, frames, options=None, **tags):
    with av.open(str(path), "w") as clip:
        stream = clip.add_stream("libx264", 25, {"crf": "2"} | (options or {}))
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, "yuv420p"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for frame in [*frames, None]:
            clip.mux(stream.encode(frame))
    return path


def flat(luma, blue, red, width=32, height=32):
    planes = np.repeat(np.uint8([luma, blue, red]), np.array([4, 1, 1]) * width * height // 4)
    return [av.VideoFrame.from_ndarray(planes.reshape(-1, width), "yuv420p") for _ in range(2)]


@pytest.mark.parametrize("suffix", [".mkv", ".mp4", ".webm"])
def test_each_frame_keeps_its_time(suffix, tmp_path, command):
    save_clip(tmp_path / "a.mkv", map(photo, range(6)), [0.04, 0.04, 1, 0.5, 0.04, 0.04], "")
    assert command("translate", TRANSLATORS / "plain.pth", tmp_path / "a.mkv", "--out", tmp_path / f"b{suffix}")[0] == 0
    with av.open(str(tmp_path / f"b{suffix}")) as clip:
        assert [round(1000 * frame.time) for frame in clip.decode()] == [0, 40, 80, 1080, 1580, 1620]
        assert round(clip.duration / 1000) == 1660


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize(("across", "down"), [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_the_whole_display_matrix_holds(swaps, across, down, tmp_path):
    path = encode(tmp_path / "a.mp4", [av.VideoFrame.from_ndarray(photo(0, 48, 32)) for _ in range(2)])
    stored, content = frames_of(path)[0], bytearray(path.read_bytes())
    a, b, c, d = (0, down, across, 0) if swaps else (across, 0, 0, down)
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a << 16, b << 16, 0, c << 16, d << 16)
    path.write_bytes(content)
    np.testing.assert_array_equal(frames_of(path)[0], (stored.swapaxes(0, 1) if swaps else stored)[::down, ::across])


@pytest.mark.parametrize(("size", "red"), [((1280, 720), (255, 1, 0)), ((32, 32), (233, 0, 2))])
def test_a_clip_without_a_matrix_is_bt709_if_it_is_hd(size, red, tmp_path):
    assert np.abs(frames_of(encode(tmp_path / "a.mp4", flat(63, 102, 240, *size))) - red).max() <= 2


@pytest.mark.parametrize(("curve", "white", "grey"), [(16, 0.58, 0.38), (18, 0.75, 0.38)], ids=["pq", "hlg"])
def test_hdrs_reference_white_and_grey(curve, white, grey, tmp_path):
    """The signal levels of ITU-R BT.2408. Its grey card has 26 of white's 203 nits, which is 100 in sRGB."""
    for signal, expected in ((white, 243), (grey, 100)):
        frames = flat(round(16 + 219 * signal), 128, 128)
        path = encode(tmp_path / f"{expected}.mkv", frames, color_trc=curve, color_primaries=9, colorspace=9)
        assert np.abs(frames_of(path) - expected).max() <= 3


@pytest.mark.parametrize("open_gop", [0, 1])
def test_a_recording_may_begin_between_keyframes(open_gop, tmp_path):
    options = {"x264-params": f"keyint=10:scenecut=0:open-gop={open_gop}"}
    path = encode(tmp_path / "a.mts", [av.VideoFrame.from_ndarray(photo(i, 64, 64)) for i in range(30)], options)
    whole, content = frames_of(path), path.read_bytes()
    packet = 188 if content[0] == 0x47 else 192
    path.write_bytes(content[len(content) // packet // 6 * packet :])
    np.testing.assert_array_equal(frames_of(path), whole[10:])


def test_a_pngs_gamma_holds_except_for_masks_and_more_bits(tmp_path, command):
    linear = PngImagePlugin.PngInfo()
    linear.add(b"gAMA", struct.pack(">I", 100_000))
    Image.new("RGB", (8, 8), (55, 0, 255)).save(tmp_path / "a.png", pnginfo=linear)
    assert frames_of(tmp_path / "a.png")[0, 0, 0].tolist() == [128, 0, 255]
    Image.new("I;16", (8, 8), 200 * 257).save(tmp_path / "b.png", pnginfo=linear)
    assert frames_of(tmp_path / "b.png").max() == 200
    masks = save(tmp_path / "masks", "{}.png", map(mask, range(4)), pnginfo=linear)
    assert command("prepare", masks, "--out", tmp_path / "m.npz")[0] == 0
    assert np.unique(np.load(tmp_path / "m.npz")["images"]).tolist() == [0, 7, 26]
