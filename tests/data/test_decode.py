import io
import struct
import zlib

import numpy as np
import pytest
from helpers import noise
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from gan_dist.data.images import crop, decode, jpeg

WHITE, RED = (255, 255, 255), (255, 0, 0)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def read(data, background=WHITE):
    return decode.to_array(decode.decode(io.BytesIO(data), background).image)


def png(width, height, depth, colour, row, **chunks):
    parts = {"IHDR": struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0), **chunks}
    parts |= {"IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    bodies = [name.encode() + data for name, data in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(b) - 4) + b + struct.pack(">I", zlib.crc32(b)) for b in bodies
    )


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "WEBP"), ("RGB", "BMP"), ("P", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGBA", "PNG")],
)
def test_red_stays_red(mode, kind):
    pixels = read(encoded(Image.new("RGB", (8, 8), RED).convert(mode), kind))
    np.testing.assert_allclose(pixels[4, 4], RED, atol=3)


@pytest.mark.parametrize("mode", ["1", "L", "LA"])
def test_grey_stays_one_channel(mode):
    assert read(encoded(Image.new("L", (2, 1), 255).convert(mode))).tolist() == [[[255], [255]]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled(kind):
    assert read(encoded(Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)), kind)).ravel().tolist() == [
        0,
        128,
        255,
    ]


@pytest.mark.parametrize("values", [np.float32([0, 0.502, 1.001]), np.int32([0, 128, 255])])
def test_32_bits_are_read_by_their_range(values):
    assert read(encoded(Image.fromarray(values[None]), "TIFF")).ravel().tolist() == [0, 128, 255]


def test_16_bit_colour_is_scaled():
    assert read(png(1, 1, 16, 2, struct.pack(">3H", 0, 32768, 65535))).ravel().tolist() == [0, 128, 255]


def test_what_hides_under_transparency_never_shows():
    data = encoded(Image.fromarray(np.array([[[9, 200, 7, 0], [0, 0, 0, 128], [*RED, 255]]], np.uint8)))
    assert read(data).tolist() == [[[*WHITE], [127] * 3, [*RED]]]
    assert read(data, (0, 0, 255))[0, 0].tolist() == [0, 0, 255]
    assert read(encoded(Image.new("LA", (1, 1), (7, 0))), RED).ravel().tolist() == [*RED]


@pytest.mark.parametrize(
    "data",
    [
        png(2, 1, 8, 3, b"\0\1", PLTE=b"\1\2\3\0\0\0", tRNS=b"\0"),
        png(2, 1, 4, 0, b"\x50", tRNS=b"\0\5"),
        png(2, 1, 16, 0, struct.pack(">2H", 5000, 0), tRNS=struct.pack(">H", 5000)),
        png(2, 1, 16, 2, struct.pack(">6H", 5000, 6000, 7000, 0, 0, 0), tRNS=struct.pack(">3H", 5000, 6000, 7000)),
    ],
    ids=["palette", "grey4", "grey16", "colour16"],
)
def test_one_transparent_colour(data):
    assert read(data)[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize(
    ("orientation", "stored"),
    list(
        enumerate(
            [
                lambda x: x,
                lambda x: x[:, ::-1],
                lambda x: x[::-1, ::-1],
                lambda x: x[::-1],
                lambda x: x.T,
                lambda x: np.rot90(x),
                lambda x: x[::-1, ::-1].T,
                lambda x: np.rot90(x, -1),
            ],
            start=1,
        )
    ),
)
def test_every_orientation_is_upright(orientation, stored):
    upright, exif = noise(0, 2, 3).repeat(8, 0).repeat(8, 1), Image.Exif()
    exif[0x0112] = orientation
    pixels = read(encoded(Image.fromarray(stored(upright)), "JPEG", exif=exif, quality=100))
    np.testing.assert_allclose(pixels[..., 0], upright, atol=2)


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"-XYZ").replace(b"bXYZ", b"rXYZ").replace(b"-XYZ", b"bXYZ")
    image = Image.new("RGB", (1, 1), RED)
    np.testing.assert_allclose(read(encoded(image, icc_profile=swapped)).ravel(), (0, 0, 255), atol=2)
    assert read(encoded(image, icc_profile=b"broken")).ravel().tolist() == [*RED]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    data = encoded(Image.new("RGB", (8, 8), RED), kind, save_all=True, append_images=[Image.new("RGB", (8, 8), "blue")])
    np.testing.assert_allclose(read(data)[0, 0], RED, atol=3)


def test_heic_is_read_with_the_extra_and_names_it_without(monkeypatch):
    others = tuple(name for name in decode.formats() if name != "HEIF")
    data = encoded(Image.new("RGB", (64, 64), RED), "HEIF")
    np.testing.assert_allclose(read(data)[9, 9], RED, atol=4)
    monkeypatch.setattr(decode, "formats", lambda: others)
    with pytest.raises(decode.LeftOut, match="heic extra"):
        read(data)


JPEG = encoded(Image.fromarray(noise(0, 64, 64, 3)), "JPEG")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (JPEG[: len(JPEG) // 2], "truncated"),
        (b"<html>not found</html>", "no known kind"),
        (png(1, 1, 8, 0, b"\7")[:-16] + bytes(4) + png(1, 1, 8, 0, b"\7")[-12:], "checksum"),
        (png(13_000, 13_000, 8, 0, b""), "more than 150,000,000 pixels"),
        (png(90_000, 90_000, 8, 0, b""), "more than 150,000,000 pixels"),
    ],
    ids=["empty", "half", "text", "checksum", "large", "huge"],
)
def test_a_bad_file_gives_its_reason(data, reason):
    with pytest.raises(decode.Unreadable, match=reason):
        read(data)


def test_crops_take_the_centre():
    def fitted(pixels, rule, side):
        return crop.fit(decode.Picture(Image.fromarray(pixels)), rule, (side, side), WHITE, False)[0].image

    tall, face = noise(0, 1800, 64), noise(1, 218, 178)
    np.testing.assert_array_equal(fitted(tall, "center", 64), tall[868:932])
    np.testing.assert_array_equal(fitted(face, "128", 128), face[45:173, 25:153])


@pytest.mark.slow
def test_the_face_crop_finds_a_face_and_leaves_out_the_rest(monkeypatch):
    import keras
    from matplotlib import cbook

    counts, plain = set(), keras.layers.Conv2D.call
    monkeypatch.setattr(keras.layers.Conv2D, "call", lambda self, x: counts.add(x.shape[0]) or plain(self, x))
    monkeypatch.setattr("gan_dist.runtime.hardware.has_only_avx2", lambda: True)
    scene = Image.new("RGB", (1400, 600), (0, 200, 0))
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        scene.paste(Image.open(file), (880, 0))
    square, side = crop.fit(decode.Picture(scene), "face", (32, 32), WHITE, False)
    red, green, _ = square.array[12:20, 12:20].mean((0, 1))
    assert 200 < side < 450 and red > green + 30  # skin, where the centre crop would have green
    with pytest.raises(decode.LeftOut, match="no face"):
        crop.fit(decode.Picture(scene).crop(0, 0, 600, 600), "face", (32, 32), WHITE, False)
    assert counts and 1 not in counts  # for which AVX2 has only oneDNN's reference code


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([None, 0, 1, 2]), st.integers(1, 100), st.booleans())
def test_the_short_way_for_plain_jpegs_gives_pillows_pixels(height, width, subsampling, quality, progressive):
    def saved(**more):
        image.save(file := io.BytesIO(), "JPEG", quality=quality, progressive=progressive, **options, **more)
        return file.getvalue()

    image = Image.fromarray(noise(quality, height, width, 3)).convert("L" if subsampling is None else "RGB")
    options = {} if subsampling is None else {"subsampling": subsampling}
    expected = decode.to_array(decode.decode(io.BytesIO(data := saved()), (0, 0, 0)).image)
    np.testing.assert_array_equal(jpeg.decode_plain(data, None), expected)
    (exif := Image.Exif())[0x0112] = 6
    for other in (saved(exif=exif), saved(icc_profile=b"x"), data[:-9], data[: quality % 30]):
        assert jpeg.decode_plain(other, None) is None
    assert (jpeg.decode_plain(data, 10) is None) == (min(height, width) >= 20)
