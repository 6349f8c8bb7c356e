"""The frames of videos, by PyAV, and of animated images, by Pillow."""

import bisect
import contextlib
import functools
import importlib
import zlib
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO

from PIL import Image

from gan_dist.data.images import decode
from gan_dist.data.images.decode import Unreadable
from gan_dist.errors import require

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ogv", ".wmv", ".flv")
ANIMATIONS = (".gif", ".webp", ".apng")
ORIGIN = "origin"
"""The key in a frame's `info` for the checksum of its encoded packet, which no decoder's version can change."""
# FFmpeg detects the format from the content, and would follow a playlist to other files and to URLs.
_ONLY_THIS_FILE = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,ogg,asf,flv", "protocol_whitelist": "none"}
_USUAL_RATE, _USUAL_MILLISECONDS = 25, 100


def import_av() -> Any:
    require("Video", "video", "av")
    return importlib.import_module("av")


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
                for packet in self._container.demux(self._stream)
                if packet.size and not packet.is_discard
            ]
        except (import_av().FFmpegError, IndexError) as error:
            cause = getattr(error, "strerror", "it has no images")
            raise Unreadable(f"it is damaged, or no known kind of video ({cause})") from None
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
        image = frame.to_image(interpolation=_exact_scaling())
        image = image.resize((max(1, round(image.width * shape)), image.height)).rotate(frame.rotation, expand=True)
        image.info[ORIGIN] = self._origins[number]
        return image

    def seconds(self) -> list[float]:
        rate = self._stream.average_rate or self._stream.guessed_rate or _USUAL_RATE
        return [float(1 / Fraction(rate))] * self.count

    def _rewind(self) -> None:
        self._file.seek(0)
        self._container = import_av().open(self._file, "r", options=_ONLY_THIS_FILE, metadata_errors="ignore")
        self._stream = self._container.streams.video[0]
        self._frames: Iterator[Any] = self._container.decode(self._stream)
        self._next = 0

    def _find(self, number: int) -> Any:
        key = self._keys[max(0, bisect.bisect_right(self._keys, number) - 1)] if self._keys else 0
        if self._is_timed and key and not key <= self._next <= number:
            self._container.seek(self._times[key], stream=self._stream)
            self._frames = self._container.decode(self._stream)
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


@functools.cache
def _exact_scaling() -> Any:
    """FFmpeg's flags for exact scaling. Its default is a few levels off, in a way that depends on the CPU."""
    flags = import_av().video.reformatter.Interpolation
    return flags.BICUBIC | flags.ACCURATE_RND | flags.BITEXACT | flags.FULL_CHR_H_INT


def open_clip(file: BinaryIO, name: str) -> Animation | Video:
    file.seek(0)
    return Video(file) if is_video(name) else Animation(file)
