"""The frames of videos, by PyAV, and of animated images, by Pillow."""

import bisect
import contextlib
import functools
import importlib
import itertools
import math
import zlib
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from gan_dist.data.images import decode, tones
from gan_dist.data.images.decode import Unreadable
from gan_dist.errors import require

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ogv", ".wmv", ".flv")
ANIMATIONS = (".gif", ".webp", ".apng")
ORIGIN = "origin"
"""The key in a frame's `info` for the checksum of its encoded packet, which no decoder's version can change."""
# FFmpeg detects the format from the content, and would follow a playlist to other files and to URLs.
_ONLY_THIS_FILE = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,ogg,asf,flv", "protocol_whitelist": "none"}
_USUAL_RATE, _USUAL_MILLISECONDS = 25, 100
_UNSPECIFIED, _MOST_LEADING = 2, 16


def import_av() -> Any:
    require("Video", "video", "av")
    return importlib.import_module("av")


def open_container(file: BinaryIO) -> Any:
    file.seek(0)
    return import_av().open(file, "r", options=_ONLY_THIS_FILE, metadata_errors="ignore")


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEOS)


class Animation:
    def __init__(self, file: BinaryIO) -> None:
        """`count` is 0 for a still image, and for a file that is not an image."""
        self._file, self.count = file, 0
        with contextlib.suppress(Exception):  # Pillow can raise any exception; decoding reports the file later
            self._image = image = Image.open(file, formats=decode.formats())
            if image.width * image.height <= decode.MAX_PIXELS and (count := getattr(image, "n_frames", 1)) > 1:
                self.count = count

    def frame(self, number: int) -> Image.Image:
        if number < self._image.tell():  # Pillow's APNG reader cannot go back
            self._image = Image.open(self._file, formats=decode.formats())
        self._image.seek(number)
        return self._image.convert("RGBA")

    def seconds(self) -> list[float]:
        """How long each frame is shown."""
        return [(self.frame(n).info.get("duration") or _USUAL_MILLISECONDS) / 1000 for n in range(self.count)]


class Video:
    """The frames of a video. Reading them in order is fastest. Not thread-safe."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        try:
            self._rewind()
            packets = [
                (packet.pts, zlib.crc32(packet), packet.is_keyframe)
                for packet in self._packets()
                if packet.size and not packet.is_discard
            ]
        except (import_av().FFmpegError, IndexError) as error:
            cause = getattr(error, "strerror", "it has no images")
            raise Unreadable(f"it is damaged, or no known kind of video ({cause})") from None
        if packets and packets[0][2] and all(packet[0] is not None for packet in packets):
            start = packets[0][0]  # frames that are shown before the first keyframe refer to what was cut off
            packets = packets[:1] + [x for at, x in enumerate(packets[1:]) if x[0] >= start or at > _MOST_LEADING]
        if not packets:
            raise Unreadable("it has no frames")
        self.count, times = len(packets), {packet[0] for packet in packets}
        self._is_timed = None not in times and len(times) == self.count and self._container.format.name != "avi"
        """Whether a frame can be found by its timestamp. An AVI's timestamps are in decoding order, so they cannot."""
        self._times, self._origins, are_keys = zip(*(sorted(packets) if self._is_timed else packets), strict=True)
        self._keys = [number for number, is_key in enumerate(are_keys) if is_key]
        self._next = self.count

    def frame(self, number: int) -> Image.Image:
        frame = self._find(number)
        shape = float(self._stream.sample_aspect_ratio or 1)
        if frame.width * frame.height * max(shape, 1) > decode.MAX_PIXELS:
            raise Unreadable(f"it has more than {decode.MAX_PIXELS:,} pixels")
        image = _in_srgb(frame)
        image = _as_displayed(image.resize((max(1, round(image.width * shape)), image.height)), frame)
        image.info[ORIGIN] = self._origins[number]
        return image

    def seconds(self) -> list[float]:
        """Time stamps that differ from a constant rate only by their rounding give that rate."""
        usual = float(1 / Fraction(self._stream.average_rate or self._stream.guessed_rate or _USUAL_RATE))
        if not self._is_timed or self.count < 2:
            return [usual] * self.count
        each = np.diff(self._times) * (tick := float(self._stream.time_base))
        if np.abs(each - usual).max() < 1.01 * min(tick, 0.001):
            return [usual] * self.count
        return [*each.tolist(), float(np.median(each))]

    def _rewind(self) -> None:
        self._container = open_container(self._file)
        self._stream = self._container.streams.video[0]
        self._frames, self._next = self._decoded(), 0

    def _packets(self) -> Iterator[Any]:
        """From the next keyframe on, since a recording may begin between two."""
        return itertools.dropwhile(lambda packet: not packet.is_keyframe, self._container.demux(self._stream))

    def _decoded(self) -> Iterator[Any]:
        return (frame for packet in self._packets() for frame in packet.decode())

    def _find(self, number: int) -> Any:
        key = self._keys[max(0, bisect.bisect_right(self._keys, number) - 1)] if self._keys else 0
        if self._is_timed and key and not key <= self._next <= number:
            self._container.seek(self._times[key], stream=self._stream)
            self._frames = self._decoded()
            if (frame := self._go_to(number)) and frame.pts == self._times[number]:
                return frame
            self._rewind()  # some containers seek only roughly
        elif self._next > number:
            self._rewind()
        if (frame := self._go_to(number)) is None:
            raise Unreadable("the video ends before this frame")
        return frame

    def _go_to(self, number: int) -> Any:
        at, self._next = self._next, self.count  # after a failure, the decoder's position is unknown
        for place, frame in enumerate(self._frames, start=at):
            if frame.pts >= self._times[number] if self._is_timed else place == number:
                self._next = number + 1
                return frame
        return None


def _in_srgb(frame: Any) -> Image.Image:
    """Where a clip names no matrix, players take BT.709 for HD, and BT.601 for smaller sizes."""
    is_hd = frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576)
    options = dict(interpolation=_exact_scaling()) | (dict(src_colorspace="ITU709") if is_hd else {})
    if not tones.is_wide(frame.color_trc, frame.color_primaries):
        return frame.to_image(**options)
    signal = frame.to_ndarray(format="rgb48le", **options).astype(np.float32) / 65535
    return Image.fromarray(tones.of_video(signal, frame.color_trc, frame.color_primaries))


def _as_displayed(image: Image.Image, frame: Any) -> Image.Image:
    """The display matrix shows the point (x, y) at (ax + cy, bx + dy): perhaps a mirror, and then a turn."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if a * d < b * c:
        image, a, b = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), -a, -b
    return image.rotate(-round(math.degrees(math.atan2(b, a))), expand=True)


@functools.cache
def _exact_scaling() -> Any:
    """FFmpeg's flags for exact scaling. Its default is a few levels off, in a way that depends on the CPU."""
    flags = import_av().video.reformatter.Interpolation
    return flags.BICUBIC | flags.ACCURATE_RND | flags.BITEXACT | flags.FULL_CHR_H_INT


def open_clip(file: BinaryIO, name: str) -> Animation | Video:
    file.seek(0)
    return Video(file) if is_video(name) else Animation(file)
