"""Decode a source once, into a memory-mapped file.

The work is split into parts, each claimed by a lock and written atomically. So processes that need the same
data divide the work without communicating, and a build that was killed resumes where it stopped.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import shutil
import socket
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gan_dist.cache import may_remove, share
from gan_dist.data.dataset import Decoded, Summary, UncroppedImages, write_pixels_header
from gan_dist.data.images import crop, decode
from gan_dist.data.images.coding import PLAIN
from gan_dist.data.loading import cutting
from gan_dist.data.loading.cutting import Cut, Cutting
from gan_dist.data.loading.outline import outline_of
from gan_dist.data.sources.base import Source
from gan_dist.files import cache_folder, check_room, locked, remove_scratch, replacing, write_text, writing
from gan_dist.remote.store import IN_FLIGHT

LAYOUT_VERSION = 5
_PART_BYTES = 16 * 2**20
_PART_IMAGES = 1024
_DAMAGE = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)


def load(source: Source, cut: Cut | int, threads: int = 1, keep: bool = True) -> Decoded:
    """The source's images, as squares if `cut` is a number. With `keep` false, nothing new is left in the cache."""
    cut = Cut(cut, cut) if isinstance(cut, int) else cut
    crop.check_rule(source.settings.crop)
    if (dataset := _find(source, cut)) is None:
        source.reading()  # refuses an ambiguous array before anything is written
        if not len(source):
            Summary(source.label, ignored=source.ignored(), remark=source.remark).check(skip_bad=True)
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
    recipe = [LAYOUT_VERSION, source.label, source.variant(), *cutting.recipe(source, cut, **changes)]
    recipe_key, version_key = (hashlib.sha256(ascii(x).encode()).hexdigest()[:24] for x in (recipe, source.version()))
    return cache_folder("images") / recipe_key / version_key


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


class _Build:
    def __init__(self, source: Source, cut: Cut, folder: Path, threads: int) -> None:
        self.source, self.cut, self.shape, self.folder = source, cut, (cut.height, cut.width), folder
        # Decoding small images is mostly Python code, where threads only contend for the GIL.
        self.threads = max(threads, IN_FLIGHT) if source.is_remote else threads if source.typical_side() >= 128 else 1
        self.threads = 1 if source.reads_in_order else self.threads
        per_part = max(1, min(_PART_IMAGES, _PART_BYTES // (3 * math.prod(self.shape)), -(-len(source) // 16)))
        self.parts = [range(at, min(at + per_part, len(source))) for at in range(0, len(source), per_part)]

    def run(self) -> Decoded:
        with writing(self.folder):
            (self.folder / "locks").mkdir(parents=True, exist_ok=True)
            # Decoding holds this lock shared. The process that joins and removes the parts holds it exclusively.
            with locked(self.folder / "locks" / "all", shared=True):
                if (dataset := _open(self.folder)) is not None:
                    return dataset
                # Room for two copies: at the end, the parts and the joined file exist together.
                done = sum(path.stat().st_size for path in self.folder.glob("parts/*.npz"))
                check_room(self.folder, 2 * cutting.decoded_bytes(self.source, self.cut) - done)
                self._decode_parts()
            with locked(self.folder / "locks" / "all"):
                if _open(self.folder) is None:
                    self._join_parts()
                    self._tidy()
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
        channels, dtype = max((one.pixels.shape[-1] for one in good.values()), default=1), self.source.coding.level_type
        images = np.array([decode.with_channels(one.pixels, channels) for one in good.values()], dtype)
        wholes = [decode.with_channels(one.whole, channels) for one in good.values() if one.whole is not None]
        rows = np.concatenate([np.empty((0, channels), dtype), *(whole.reshape(-1, channels) for whole in wholes)])
        notes = {
            "shapes": [whole.shape[:2] for whole in wholes],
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
            np.savez(file, images=images.reshape(-1, *self.shape, channels), wholes=rows, notes=json.dumps(notes))

    def _read(self, part: range, key: str) -> np.ndarray:
        with contextlib.suppress(*_DAMAGE), np.load(self._path(part)) as archive:
            return archive[key]
        self._write_part(part, map(self._cut_out, part))  # a crash has left it damaged
        with np.load(self._path(part)) as archive:
            return archive[key]

    def _join_parts(self) -> None:
        summary = Summary(self.source.label, ignored=self.source.ignored(), left_out=self.source.left_out())
        is_used, shapes, channels, origin = np.zeros(len(self.source), bool), [], 1, hashlib.sha256()
        summary.coding, summary.typical_shape = str(self.source.coding), list(self.source.typical_shape())
        proportions = np.zeros(len(self.source), np.float32)
        for part in self.parts:
            notes = json.loads(str(self._read(part, "notes")))
            is_used[notes["used"]], proportions[notes["used"]] = True, notes["proportions"]
            shapes += notes["shapes"]
            origin.update(np.array(notes["origins"], "<u4").tobytes())
            channels = max(channels, notes["channels"])
            for key in ("converted", "upscaled", "left_out", "rejected"):
                setattr(summary, key, getattr(summary, key) + notes[key])
        used = np.flatnonzero(is_used)
        summary.used, summary.dropped = len(used), np.flatnonzero(~is_used).tolist()
        if not len(used):
            summary.check(skip_bad=True)
        (self.folder / "same").unlink(missing_ok=True)
        shape = (len(used), *self.shape, channels)
        digest = hashlib.sha256(repr(shape).encode())
        self._join("images", shape, digest.update)
        self._save("proportions", proportions[used])
        if self.source.coding != PLAIN:  # the same levels mean different values under different codings
            digest.update(summary.coding.encode())
        if shapes:
            self._join("wholes", (sum(map(math.prod, shapes)), channels), digest.update)
            self._save("shapes", np.array(shapes))
        labels, summary.classes = self.source.labels(used)
        summary.reading, summary.remark = self.source.reading(), self.source.remark
        summary.value_range, summary.outline = list(self.source.value_range), outline_of(self.source, used, labels)
        if labels is not None:
            for each in (digest, origin):
                each.update(labels.astype("<i4").tobytes())
            self._save("labels", labels)
        summary.fingerprint, summary.origin = digest.hexdigest()[:16], origin.hexdigest()[:16]
        write_text(self.folder / "host", socket.gethostname())
        write_text(self.folder / "summary.json", json.dumps(dataclasses.asdict(summary)))

    def _join(self, name: str, shape: tuple[int, ...], digest: Callable[[bytes], None]) -> None:
        with replacing(self.folder / f"{name}.npy", durable=True) as scratch, scratch.open("wb") as file:
            write_pixels_header(file, shape, self.source.coding.level_type)
            for part in self.parts:
                block = decode.with_channels(self._read(part, name), shape[-1]).tobytes()
                digest(block)
                file.write(block)

    def _save(self, name: str, array: np.ndarray) -> None:
        with replacing(self.folder / f"{name}.npy", durable=True) as scratch, scratch.open("wb") as file:
            np.save(file, array)

    def _tidy(self) -> None:
        """Remove the parts, the scratch files, and the cache entries for earlier versions of this source.

        Hosts that share the cache may each have a copy of the source with its own file times, and so their own entry.
        When entries hold the same images, one keeps the arrays, and the others point to it in the file `same`.
        """
        shutil.rmtree(self.folder / "parts", ignore_errors=True)
        remove_scratch(self.folder)
        own = json.loads((self.folder / "summary.json").read_text())["fingerprint"]
        with locked(self.folder.parent / "lock"):
            for other in set(self.folder.parent.iterdir()) - {self.folder}:
                with contextlib.suppress(OSError, ValueError):  # the other entry is being built or removed
                    if json.loads((other / "summary.json").read_text())["fingerprint"] != own:
                        if may_remove(other / "summary.json", (other / "host").read_text()):
                            shutil.rmtree(other)
                    elif not (other / "same").exists() and _open(other):
                        write_text(self.folder / "same", other.name)
                        for path in self.folder.glob("*.npy"):
                            path.unlink()
