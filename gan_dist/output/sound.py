"""Carry a video's sound over into another."""

import contextlib
import io
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO

from gan_dist.data.images.clips import import_av, open_container

_ENCODERS = {"webm": "libopus"}
_RATE = 48_000
_PLAYED_FROM_MP4 = ("aac", "mp3", "ac3", "eac3", "opus", "flac", "alac")


class Sound:
    """Every audio track of `file`, copied where the new container takes its codec, and otherwise encoded anew."""

    def __init__(self, stack: contextlib.ExitStack, file: BinaryIO, video: Any, container: str) -> None:
        self._source, self._video, self._tracks = stack.enter_context(open_container(file)), video, {}
        for track in self._source.streams.audio:
            if track.codec_context and _takes(container, track):
                self._tracks[track] = video.add_stream_from_template(track), True
            elif track.codec_context:
                layout = "mono" if track.channels == 1 else "stereo"
                self._tracks[track] = video.add_stream(_ENCODERS.get(container, "aac"), _RATE, layout=layout), False
            if track in self._tracks:
                self._tracks[track][0].metadata.update(track.metadata)
        pictures = self._source.streams.video[0]
        self._start = Fraction(pictures.start_time or 0) * pictures.time_base
        self._packets = self._written() if self._tracks else iter(())
        self._reached = -math.inf

    def write_until(self, seconds: float) -> None:
        """A container wants its tracks interleaved."""
        while self._reached < seconds:
            self._reached = next(self._packets, math.inf)

    def _written(self) -> Iterator[float]:
        """As a player does, this skips packets that are damaged or out of order."""
        latest = dict[Any, float]()
        for packet in self._source.demux(*self._tracks):
            track, is_copied = self._tracks[packet.stream]
            if packet.pts is not None:
                packet.pts = packet.dts = packet.pts - round(self._start / packet.time_base)
                if (seconds := float(packet.pts * packet.time_base)) <= latest.get(track, -math.inf):
                    continue
                latest[track] = seconds
            if not is_copied:
                with contextlib.suppress(import_av().InvalidDataError):
                    self._video.mux([made for frame in packet.decode() for made in track.encode(frame)])
            elif packet.size:
                packet.stream = track
                self._video.mux(packet)
            yield latest.get(track, self._reached)
        for track, is_copied in self._tracks.values():
            self._video.mux([] if is_copied else track.encode())


def _takes(container: str, track: Any) -> bool:
    av = import_av()
    with contextlib.suppress(av.FFmpegError, ValueError), av.open(io.BytesIO(), "w", container) as trial:
        trial.add_stream_from_template(track)
        trial.start_encoding()
        return container != "mp4" or track.codec_context.codec.canonical_name in _PLAYED_FROM_MP4
    return False
