"""Decode a source once, into a memory-mapped file.

The work is split into parts, each claimed by a lock and written atomically. So processes that need the same
data divide the work without communicating, and a build that was killed resumes where it stopped.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from gan_dist.cache import Cache, holding, key_of, save_array, share
from gan_dist.data.dataset import Decoded, Summary, UncroppedImages, check_usable, write_pixels_header
from gan_dist.data.images import crop, decode
from gan_dist.data.images.coding import PLAIN
from gan_dist.data.loading import cutting
from gan_dist.data.loading.cutting import Cut, Cutting
from gan_dist.data.sources.base import Source
from gan_dist.files import cache_folder, check_room, remove_scratch, replacing, write_text, writing
from gan_dist.remote.store import IN_FLIGHT

_PART_BYTES = 16 * 2**20
_PART_IMAGES = 1024
_DAMAGE = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)


def load(source: Source, cut: Cut | int, threads: int = 1, keep: bool = True) -> Decoded:
    """The source's images, as squares if `cut` is a number. With `keep` false, nothing new is left in the cache."""
    cut = Cut(cut, cut) if isinstance(cut, int) else cut
    crop.check_rule(source.settings.crop)
    if (dataset := _find(source, cut)) is None:
        check_usable(source)
        with contextlib.ExitStack() as stack:
            folder = _folder(source, cut)
            if not keep:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "scratch", "data")
            dataset = _Build(source, cut, folder, threads).run()
    dataset.summary.check(source.settings.skip_bad)
    return dataset


def has(source: Source, cut: Cut) -> bool:
    return _find(source, cut) is not None


def _find(source: Source, cut: Cut) -> Decoded | None:
    dataset, given = _open(_folder(source, cut)), source.settings.value_range
    if dataset is None and given:  # a resumed run passes the range that was detected when it began
        found = _open(_folder(source, cut, value_range=()))
        return found if found and tuple(found.summary.value_range) == given else None
    return dataset


def _folder(source: Source, cut: Cut, **changes: tuple[float, ...]) -> Path:
    recipe = [source.label, source.variant(), *cutting.recipe(source, cut, **changes)]
    return cache_folder("images") / key_of(recipe) / key_of(source.version())


def _open(folder: Path) -> Decoded | None:
    try:
        summary = Summary(**json.loads((folder / "summary.json").read_text()))
        if (folder / "same").exists():
            folder = folder.with_name((folder / "same").read_text())
        labels = np.load(folder / "labels.npy") if summary.classes else None
        pixels, wholes = np.asarray(np.load(folder / "images.npy", mmap_mode="r")), None
        if (folder / "shapes.npy").exists():
            wholes = UncroppedImages(
                np.asarray(np.load(folder / "wholes.npy", mmap_mode="r")), np.load(folder / "shapes.npy")
            )
        return Decoded(pixels, labels, summary, wholes, np.load(folder / "proportions.npy", mmap_mode="r"))
    except _DAMAGE:  # absent or damaged: build it
        return None


def _compact(notes: dict[str, Any]) -> dict[str, Any]:
    """Arrays take a fraction of the memory of lists, which counts for millions of images."""
    return notes | {key: np.array(notes[key]) for key in ("used", "proportions", "origins")}


class _Build:
    def __init__(self, source: Source, cut: Cut, folder: Path, threads: int) -> None:
        self.source, self.cut, self.shape, self.folder = source, cut, (cut.height, cut.width), folder
        # Decoding small images is mostly Python code, where threads only contend for the GIL.
        self.threads = max(threads, IN_FLIGHT) if source.is_remote else threads if source.typical_side() >= 128 else 1
        self.threads = 1 if source.reads_in_order else self.threads
        held = 3 * math.prod(source.typical_shape() if source.settings.crop == "patch" else self.shape)
        per_part = max(1, min(_PART_IMAGES, _PART_BYTES // held, -(-len(source) // 16)))
        self.parts = [range(at, min(at + per_part, len(source))) for at in range(0, len(source), per_part)]

    def run(self) -> Decoded:
        with writing(self.folder):
            # Decoding holds this lock shared. The process that joins and removes the parts holds it exclusively.
            with holding(self.folder / "locks" / "all", shared=True):
                if (dataset := _open(self.folder)) is not None:
                    return dataset
                # Room for two copies: at the end, the parts and the joined file exist together.
                done = sum(path.stat().st_size for path in self.folder.glob("parts/*.npz"))
                check_room(self.folder, 2 * cutting.decoded_bytes(self.source, self.cut) - done)
                self._decode_parts()
            with holding(self.folder / "locks" / "all"):
                if _open(self.folder) is None:
                    self._join_parts()
                    shutil.rmtree(self.folder / "parts", ignore_errors=True)
                    remove_scratch(self.folder)
                dataset = _open(self.folder)
        assert dataset is not None
        return dataset

    def _path(self, part: range) -> Path:
        return self.folder / "parts" / f"{part.start}.npz"

    def _decode_parts(self) -> None:
        self.source.expect(np.arange(len(self.source)))
        with ThreadPoolExecutor(self.threads) as pool:

            def decode_part(number: int) -> None:
                if not zipfile.is_zipfile(self._path(part := self.parts[number])):  # absent, or cut short
                    self._write_part(part, (map if self.threads == 1 else pool.map)(self._cut_out, part))

            share("decoding", self.folder, [str(part.start) for part in self.parts], decode_part)

    def _cut_out(self, index: int) -> Cutting | Exception:
        return cutting.cut_out(self.source, self.cut, index)

    def _write_part(self, part: range, found: Iterable[Cutting | Exception]) -> None:
        results = dict(zip(part, found, strict=True))
        good = {index: one for index, one in results.items() if isinstance(one, Cutting)}
        images, wholes = cutting.stacked(list(good.values()), self.source, self.cut)
        channels = images.shape[-1]
        notes = {
            "shapes": wholes.shapes.tolist() if wholes else [],
            "used": list(good),
            "proportions": [one.proportion for one in good.values()],
            "channels": channels,
            "converted": sum(one.converted for one in good.values()),
            "upscaled": sum(one.upscaled for one in good.values()),
            "origins": [one.origin for one in good.values()],
        }
        for key, kind in (("left_out", decode.LeftOut), ("rejected", decode.Unreadable)):
            notes[key] = [(self.source.name(i), str(one)) for i, one in results.items() if isinstance(one, kind)]
        with replacing(self._path(part)) as scratch, scratch.open("wb") as file:
            rows = wholes.rows if wholes else np.empty((0, channels), images.dtype)
            np.savez(file, images=images, wholes=rows, notes=json.dumps(notes))

    def _read(self, part: range, key: str) -> np.ndarray:
        with contextlib.suppress(*_DAMAGE), np.load(self._path(part)) as archive:
            return archive[key]
        self._write_part(part, map(self._cut_out, part))  # a crash has left it damaged
        with np.load(self._path(part)) as archive:
            return archive[key]

    def _join_parts(self) -> None:
        notes = [_compact(json.loads(str(self._read(part, "notes")))) for part in self.parts]

        def joined(key: str) -> Iterator[Any]:
            return itertools.chain.from_iterable(own[key] for own in notes)

        used, rejected, left_out = np.fromiter(joined("used"), int), list(joined("rejected")), list(joined("left_out"))
        if not len(used):
            Summary(self.source.label, left_out=self.source.left_out() + left_out, rejected=rejected).check(True)
        summary, labels = Summary.of(self.source, used)
        summary.left_out, summary.rejected = summary.left_out + left_out, rejected
        summary.converted, summary.upscaled = (sum(own[key] for own in notes) for key in ("converted", "upscaled"))
        summary.dropped = np.delete(np.arange(len(self.source)), used).tolist()
        (self.folder / "same").unlink(missing_ok=True)
        shape = (len(used), *self.shape, max(own["channels"] for own in notes))
        digest, origin = (
            hashlib.sha256(repr(shape).encode()),
            hashlib.sha256(np.fromiter(joined("origins"), "<u4").data),
        )
        self._join("images", shape, digest.update)
        save_array(self.folder / "proportions.npy", np.fromiter(joined("proportions"), np.float32))
        if self.source.coding != PLAIN:  # the same levels mean different values under different codings
            digest.update(summary.coding.encode())
        if shapes := list(joined("shapes")):
            self._join("wholes", (sum(map(math.prod, shapes)), shape[-1]), digest.update)
            save_array(self.folder / "shapes.npy", np.array(shapes))
        if labels is not None:
            for each in (digest, origin):
                each.update(labels.astype("<i4").tobytes())
            save_array(self.folder / "labels.npy", labels)
        summary.identity = summary.identity._replace(
            fingerprint=digest.hexdigest()[:16], origin=origin.hexdigest()[:16]
        )
        self._replace_others(summary.fingerprint)
        write_text(self.folder / "summary.json", json.dumps(dataclasses.asdict(summary)))

    def _join(self, name: str, shape: tuple[int, ...], digest: Callable[[bytes], None]) -> None:
        with replacing(self.folder / f"{name}.npy", durable=True) as scratch, scratch.open("wb") as file:
            write_pixels_header(file, shape, self.source.coding.level_type)
            for part in self.parts:
                block = decode.with_channels(self._read(part, name), shape[-1]).tobytes()
                digest(block)
                file.write(block)

    def _replace_others(self, fingerprint: str) -> None:
        """Remove the outdated entries.

        Hosts that share the cache may each have a copy of the source with its own file times, and so their own entry.
        When entries hold the same images, one keeps the arrays, and the others point to it in the file `same`.
        """
        with holding(self.folder.parent / "lock"):
            others = {other: _open(other) for other in set(self.folder.parent.iterdir()) - {self.folder}}
            twins = [other for other, found in others.items() if found and found.summary.fingerprint == fingerprint]
            if keeper := next((twin for twin in twins if not (twin / "same").exists()), None):
                write_text(self.folder / "same", keeper.name)
                for path in self.folder.glob("*.npy"):
                    path.unlink()
            Cache(self.folder).prepare(spared=twins)
