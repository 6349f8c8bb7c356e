"""Save frames as a clip: a video, encoded as the frames arrive, or an animated GIF or WebP."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gan_dist import ownership
from gan_dist.data.images.clips import import_av
from gan_dist.data.images.decode import to_image, with_channels
from gan_dist.errors import Failure, UsageError
from gan_dist.files import check_writable, replacing
from gan_dist.output.pictures import save_gif
from gan_dist.output.sound import Sound

_H264, _VP9 = ("libx264", {"crf": "16"}), ("libvpx-vp9", {"crf": "20", "b": "0", "lag-in-frames": "0"})
_VIDEOS = {".mp4": ("mp4", *_H264), ".mov": ("mov", *_H264), ".mkv": ("matroska", *_H264), ".webm": ("webm", *_VP9)}
SUFFIXES = (*_VIDEOS, ".gif", ".webp")
_TICK = Fraction(1, 90_000)
_BT709 = 1
"""FFmpeg's code for BT.709's matrix, primaries and transfer function, and also for the limited range."""


def check_target(path: Path, command: str) -> None:
    """Refuse, before any work, a video that could not be written."""
    if path.suffix.lower() not in _VIDEOS:
        raise UsageError(f"--video must end in one of {', '.join(_VIDEOS)}, as in {path.stem or 'walk'}.mp4")
    import_av()
    check_writable(path.parent, str(path), "--video")
    ownership.claim([path], command)


def save_clip(
    path: Path, frames: Iterable[np.ndarray], seconds: Sequence[float], comment: str, sound: BinaryIO | None = None
) -> None:
    """Save frames that last `seconds` each, in a video, a GIF or a WebP. `path` has one of the `SUFFIXES`."""
    if path.suffix.lower() in _VIDEOS:
        is_even = max(seconds[:-1], default=0) - min(seconds[:-1], default=0) < 1e-6
        save_video(
            path, frames, 1 / float(np.median(seconds[:-1] or seconds)), comment, None if is_even else seconds, sound
        )
        return
    images, milliseconds = list(map(to_image, frames)), [round(1000 * one) for one in seconds]
    if path.suffix.lower() == ".gif":
        save_gif(path, images, milliseconds, comment)
        return
    with replacing(path) as scratch:
        more = dict(append_images=images[1:], duration=milliseconds, lossless=True, xmp=comment.encode())
        images[0].save(scratch, "WEBP", save_all=True, **more)


def save_video(
    path: Path,
    frames: Iterable[np.ndarray],
    rate: float,
    comment: str,
    seconds: Sequence[float] | None = None,
    sound: BinaryIO | None = None,
) -> int:
    """Save uint8 frames as YUV 4:2:0 with even sides, which every player supports. Returns the number of frames.

    With `seconds`, each frame lasts its own time. `sound` is a video whose audio tracks are taken over.
    """
    av, (container, codec, options), frames = import_av(), _VIDEOS[path.suffix.lower()], iter(frames)
    first, starts = next(frames), np.rint(np.cumsum([0, *(seconds or [])]) / float(_TICK)).astype(int).tolist()
    lengths = {start: end - start for start, end in itertools.pairwise(starts)}

    def timed(packets: list[Any]) -> list[Any]:
        """The encoder knows no lengths, and a container needs that of the last frame."""
        for packet in packets if seconds else ():
            packet.duration = lengths[packet.pts]
        return packets

    with replacing(path) as scratch, scratch.open("wb") as file:
        try:
            with av.open(file, "w", container) as video, contextlib.ExitStack() as stack:
                video.metadata["comment"] = comment
                stream = video.add_stream(
                    codec, Fraction(rate).limit_denominator(1001), options | ({"bf": "0"} if seconds else {})
                )
                stream.height, stream.width, stream.pix_fmt = *_even(first).shape[:2], "yuv420p"
                context = stream.codec_context
                context.colorspace = context.color_primaries = context.color_trc = context.color_range = _BT709
                if seconds:
                    stream.time_base = context.time_base = _TICK
                tracks = sound and Sound(stack, sound, video, container)
                for count, picture in enumerate(itertools.chain([first], frames), start=1):
                    frame = av.VideoFrame.from_ndarray(_even(picture), "rgb24")
                    size = (stream.width, stream.height, "yuv420p")
                    frame = frame.reformat(*size, dst_colorspace="ITU709", dst_color_range="MPEG")
                    if seconds:
                        frame.pts, frame.time_base = starts[count - 1], _TICK
                    video.mux(timed(stream.encode(frame)))
                    if tracks:
                        tracks.write_until(starts[count] * float(_TICK) if seconds else count / rate)
                video.mux(timed(stream.encode()))
                if tracks:
                    tracks.write_until(math.inf)
        except av.FFmpegError as error:
            raise Failure(f"Cannot write {path}: {error.strerror}.") from None
    return count


def _even(picture: np.ndarray) -> np.ndarray:
    height, width, channels = picture.shape
    picture = picture[..., [0, 0, 0, 1]] if channels == 2 else picture
    return np.pad(with_channels(picture, 3), [(0, height % 2), (0, width % 2), (0, 0)], "edge")
