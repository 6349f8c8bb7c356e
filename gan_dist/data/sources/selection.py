"""Which files of a tree are the images of the wanted split. A file is opened only if its name does not settle that."""

import contextlib
import functools
import posixpath
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from gan_dist.data import splits
from gan_dist.data.images import clips, decode, high_bit_depth
from gan_dist.data.sources import label_tables
from gan_dist.data.storage.listing import Entry
from gan_dist.data.storage.tree import Tree, check_size

_OVERVIEWS = ("grid.png", "interpolation.gif", "mixing.png", "directions.png")
_HELD = ("val", "test")
_STACKS = (".tif", ".tiff", ".dcm", ".dicom")
_SIDECARS = (".cls", ".json", ".jsonl", ".txt", ".csv", ".xml", ".md")
"""Behind a URL, where reading a header costs a request, files with these suffixes are assumed not to be images."""


class Selection:
    """Files are given as their rows in the tree's listing, in ascending order."""

    def __init__(self, tree: Tree, wanted: splits.Wanted | None, more: tuple[str, ...]) -> None:
        """Without `wanted`, the images of every split are taken. `more` are extra suffixes that count as images."""
        self.tree, self.label, self.notes = tree, tree.label, list[str]()
        self._more = (*more, ".dcm", ".dicom")
        self.split_depth: int | None = None
        self.split_kinds = set[str | None]()
        self._taken, self._overviews = set[str](), set[str]()
        self._held_out = splits.Level(0, [])
        if wanted is not None:
            self._narrow(wanted)
        self.key = (
            tree.view,
            self._more,
            sorted(self._taken),
            self._held_out,
            sorted(self._overviews),
            decode.formats(),
        )

    @property
    def named(self) -> np.ndarray:
        """The files that have an image suffix."""
        return self._listed["named"]

    @functools.cached_property
    def pictures(self) -> np.ndarray:
        return np.sort(np.concatenate([self.named, self._unnamed])) if len(self._unnamed) else self.named

    @property
    def stacks(self) -> np.ndarray:
        """The images that may have several pages."""
        return np.union1d(self._listed["stacks"], self._unnamed)

    @property
    def clips(self) -> np.ndarray:
        """The selected files that have the suffix of a video or an animation."""
        return self._listed["clips"]

    @property
    def videos_left_out(self) -> int:
        return self._listed["videos"]

    @property
    def ignored(self) -> int:
        return self._listed["count"] - len(self.pictures)

    def has_unnamed(self) -> bool:
        return any(self.tree.map(self._sniff, self.tree.entries.at(self._listed["others"])))

    def _narrow(self, wanted: splits.Wanted) -> None:
        found = self.tree.cache.values(("folders", self.tree.view, self._more), self._folders)
        self._overviews, level = set(found["overviews"]), found["level"] and splits.Level(*found["level"])
        if self._overviews:
            self.notes.append("not the grid and the animation of `generate`")
        if level and level.is_rest_training and not (wanted.held_out or splits.kind_of(wanted.name or "") in _HELD):
            wanted.among(["train", *level.names], self.label)
            if wanted.name != splits.ALL:
                self._held_out = level
                self.notes.append(f"without the held-out {', '.join(level.names)} (--split all takes that too)")
            return
        taken = wanted.among(level.names if level else [], self.label) if level or wanted.name else []
        self.split_kinds = set(map(splits.kind_of, taken))
        if level and (len(level.names) > 1 or level.is_rest_training):
            self.split_depth, self._taken = level.depth, set(taken)
            self.notes += splits.note(taken, level.names)
            self.label += f" ({', '.join(sorted(taken))})"

    def _folders(self) -> dict[str, Any]:
        folders: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        drawn, overviews, tables = set(), [], set()
        for name in self.tree.entries.names():
            folder, _, base = name.rpartition("/")
            if base.startswith(("seed-", "latent-")):
                drawn.add(folder)
            elif base in _OVERVIEWS:
                overviews.append(name)
            elif base in label_tables.NAMES:
                tables.add(name.count("/"))
            folders[self._is_named(name)][folder] += 1
        level = splits.level_of(folders[True] or folders[False])
        if level and level.depth in tables and drawn.issuperset(folders[True]):  # classes of `generate --per-class`
            level = None
        return {
            "overviews": [name for name in overviews if posixpath.dirname(name) in drawn],
            "level": level,
        }

    def _is_named(self, name: str) -> bool:
        return decode.named_like_image(name) or name.lower().endswith(self._more)

    def _wanted(self) -> Iterator[tuple[int, str]]:
        depth, (held_depth, held, _) = self.split_depth, self._held_out
        for row, name in enumerate(self.tree.entries.names()):
            is_in_split = depth is None or (len(parts := name.split("/")) > depth + 1 and parts[depth] in self._taken)
            is_held_out = held and any(folder in held for folder in name.split("/")[held_depth:-1][:1])
            if is_in_split and not is_held_out and name not in self._overviews:
                yield row, name

    @functools.cached_property
    def _listed(self) -> dict[str, Any]:
        def sort() -> dict[str, Any]:
            named, stacks, others, count = array("I"), array("I"), array("I"), 0
            moving, videos = array("I"), 0
            hints, is_remote = self.tree.entries.column("hint", np.uint8).tobytes(), self.tree.is_remote
            for row, name in self._wanted():
                count += 1
                if self._is_named(name):
                    named.append(row)
                    if name.lower().endswith(_STACKS):
                        stacks.append(row)
                    elif name.lower().endswith(clips.VIDEOS + clips.ANIMATIONS):
                        moving.append(row)
                elif clips.is_video(name) and hints[row] < decode.Hint.PLAIN:
                    videos += 1
                elif hints[row] != decode.Hint.FOREIGN and not (is_remote and name.lower().endswith(_SIDECARS)):
                    others.append(row)
            rows = dict(named=named, stacks=stacks, clips=moving, others=others)
            return {kind: np.asarray(some) for kind, some in rows.items()} | dict(count=count, videos=videos)

        return self.tree.cache.values(("kinds", self.key), sort)

    @functools.cached_property
    def _unnamed(self) -> np.ndarray:
        def sniff() -> dict[str, Any]:
            rows, entries = self._listed["others"], self.tree.entries
            self.tree.expect(entry for entry in entries.at(rows) if entry.hint == decode.Hint.UNKNOWN)
            return {"rows": rows[np.fromiter(self.tree.map(self._sniff, entries.at(rows)), bool)]}

        return self.tree.cache.values(("unnamed", self.key), sniff)["rows"]

    def _sniff(self, entry: Entry) -> bool:
        with contextlib.suppress(OSError):
            check_size(entry)
            if entry.hint >= decode.Hint.PLAIN:
                return True
            file = self.tree.in_place(entry) if self.tree.is_remote else None
            if file and decode.hint_of(file.part(0, decode.HEAD).read()) == decode.Hint.FOREIGN:
                return False
            with self.tree.open(entry) as opened:
                is_dicom = high_bit_depth.is_dicom(opened.read(132))
                opened.seek(0)
                return is_dicom or decode.looks_like_image(opened)
        return False
