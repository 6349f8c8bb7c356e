"""Which videos and animations (clips) of a data set are read frame by frame.

By default, a few clips among still images are not, since their frames would outnumber the images.
"""

import contextlib
import functools
from typing import Literal

from gan_dist.data.images import clips
from gan_dist.data.sources.base import spread
from gan_dist.data.sources.selection import Selection
from gan_dist.data.storage.listing import Entry

_PROBES = 32


class Frames:
    def __init__(self, files: Selection, every: int | Literal["auto"]) -> None:
        """`files` is a selection that leaves out the videos."""
        self._files, self._every = files, every

    @functools.cached_property
    def step(self) -> int:
        """One frame in `step` is taken. 0 skips videos, and takes only the first frame of an animation."""
        if self._every != "auto":
            return self._every
        return int(self._files.videos_left_out + 2 * self._animations > len(self._files.named))

    @property
    def takes_videos(self) -> bool:
        return bool(self.step and self._files.videos_left_out)

    def is_clip(self, entry: Entry) -> bool:
        return entry.name.lower().endswith(clips.VIDEOS + clips.ANIMATIONS) and self.step > 0

    def notes(self) -> list[str]:
        videos = self._files.videos_left_out
        if self._every == 0 or not (videos or self._animations):
            return []
        if self.step:
            return [f"{'every frame' if self.step == 1 else f'one frame in {self.step}'} of each clip"]
        parts = [f"no frame of {videos} videos"] if videos else []
        parts += ["only the first frame of each animation, with the others left out"] if self._animations else []
        return [f"{' and '.join(parts)} (--frame-every 1 takes them all)"]

    @functools.cached_property
    def _animations(self) -> float:
        """An estimate of the number of animations, from a sample of the files with a suffix such as .gif."""
        tree, rows = self._files.tree, self._files.clips

        def moves(entry: Entry) -> bool:
            with contextlib.suppress(OSError), tree.open(entry) as file:  # decoding reports the bad file later
                return clips.Animation(file).count > 0
            return False

        def probe() -> dict[str, float]:
            tree.expect(entries := list(tree.entries.at(rows[spread(len(rows), _PROBES)])))
            return {"count": len(rows) * sum(tree.map(moves, entries)) / len(entries)}

        return tree.cache.values(("animations", self._files.key), probe)["count"] if len(rows) else 0.0
