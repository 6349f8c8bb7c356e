"""Decode a source once, into a memory-mapped file.

The work is cut into parts, each claimed by a lock and written atomically. So any processes that want the
same data share it out without knowing of each other, and a killed build goes on where it was.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL

from gan_dist import console
from gan_dist.data import crop, decode
from gan_dist.data.dataset import Dataset, Summary, Wholes, write_pixels_header
from gan_dist.data.sources import Source
from gan_dist.files import cache_root, check_room, locked, remove_scratch, replacing, write_text, writing
from gan_dist.settings.reading import ReadingSettings
from gan_dist.settings.schema import Resume, declarations

LAYOUT_VERSION = 3
_PART_BYTES = 16 * 2**20
_PART_IMAGES = 1024
_OTHERS_STAY_SECONDS = 30 * 24 * 3600


class Cut(NamedTuple):
    """What is made of each picture."""

    height: int
    width: int
    margin: int = 0
    """So much of both is there for a model to crop, and a picture that lacks it does not count as upscaled."""
    alpha: bool = False
    slack: float = 9 / 8
    """See `crop.covering`."""


def load(source: Source, cut: Cut | int, threads: int = 1, keep: bool = True) -> Dataset:
    """The source's images, as squares if `cut` is a number. Without `keep`, a cold cache stays cold."""
    cut = Cut(cut, cut) if isinstance(cut, int) else cut
    crop.check_rule(source.settings.crop)
    settings, version = source.settings, source.version()
    folder = _folder(source, settings, version, cut)
    dataset = _open(folder)
    if dataset is None and settings.value_range:  # a run has recorded the range that was found when it began
        found = _open(_folder(source, dataclasses.replace(settings, value_range=()), version, cut))
        dataset = found if found and tuple(found.summary.value_range) == settings.value_range else None
    if dataset is None:
        source.reading()  # what an array leaves in doubt is refused before anything is written
        if not len(source):
            Summary(source.label, ignored=source.ignored()).check(skip_bad=True)
        with contextlib.ExitStack() as stack:
            if not keep:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "scratch", "data")
            dataset = _Build(source, cut, folder, threads).run()
    dataset.summary.check(source.settings.skip_bad)
    return dataset


def _folder(source: Source, settings: ReadingSettings, version: str, cut: Cut) -> Path:
    names = [name for name, declared in declarations(ReadingSettings).items() if declared.resume is Resume.FIXED]
    recipe = [
        LAYOUT_VERSION,
        PIL.__version__,
        source.label,
        cut,
        source.variant(),
        *(getattr(settings, name) for name in names),
    ]
    recipe_key, version_key = (hashlib.sha256(ascii(x).encode()).hexdigest()[:24] for x in (recipe, version))
    return cache_root() / "images" / recipe_key / version_key


def _open(folder: Path) -> Dataset | None:
    try:
        summary = Summary(**json.loads((folder / "summary.json").read_text()))
        labels = np.load(folder / "labels.npy") if summary.classes else None
        pixels, wholes = np.asarray(np.load(folder / "images.npy", mmap_mode="r")), None
        if (folder / "shapes.npy").exists():
            wholes = Wholes(np.asarray(np.load(folder / "wholes.npy", mmap_mode="r")), np.load(folder / "shapes.npy"))
        return Dataset(pixels, labels, summary, wholes)
    except (OSError, ValueError, EOFError):  # absent or damaged: build it
        return None


class _Decoded(NamedTuple):
    pixels: np.ndarray
    converted: bool
    upscaled: bool
    origin: int
    whole: np.ndarray | None


class _Build:
    def __init__(self, source: Source, cut: Cut, folder: Path, threads: int) -> None:
        self.source, self.cut, self.shape, self.folder = source, cut, (cut.height, cut.width), folder
        # Small pictures spend their time in Python, where threads only get in each other's way.
        self.threads = threads if source.typical_side() >= 128 else 1
        per_part = max(1, min(_PART_IMAGES, _PART_BYTES // (3 * math.prod(self.shape)), -(-len(source) // 16)))
        self.parts = [range(at, min(at + per_part, len(source))) for at in range(0, len(source), per_part)]

    def run(self) -> Dataset:
        with writing(self.folder):
            (self.folder / "locks").mkdir(parents=True, exist_ok=True)
            # Builders share this lock; the one that joins the parts and removes them has it alone.
            with locked(self.folder / "locks" / "all", shared=True):
                if (dataset := _open(self.folder)) is not None:
                    return dataset
                check_room(self.folder, len(self.source) * math.prod(self.shape))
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
        with (
            console.progress("decoding", len(self.source), brief=True) as report,
            ThreadPoolExecutor(self.threads) as pool,
        ):
            busy = []
            for part in self.parts:
                if not self._claim(part, pool, wait=False):
                    busy.append(part)
                report(part.stop, "")
            for part in busy:  # its owner may have died
                self._claim(part, pool, wait=True)

    def _claim(self, part: range, pool: ThreadPoolExecutor, wait: bool) -> bool:
        with locked(self.folder / "locks" / str(part.start), wait) as held:
            if held and not self._path(part).exists():
                self._write_part(part, list((map if self.threads == 1 else pool.map)(self._decode, part)))
            return held

    def _decode(self, index: int) -> _Decoded | Exception:
        rule, cut, background = self.source.settings.crop, self.cut, self.source.background
        try:
            picture = self.source.read(
                index, None if rule == "face" or rule.isdecimal() else 2 * max(self.shape), cut.alpha
            )
            image, height = crop.fit(picture.image, rule, self.shape, background, cut.alpha)
        except (decode.Unreadable, decode.LeftOut) as problem:
            return type(problem)(str(problem))  # without the traceback, which holds the picture
        whole = (
            decode.to_array(crop.covering(picture.image, self.shape, background, cut.slack))
            if rule == "random"
            else None
        )
        return _Decoded(
            decode.to_array(image), picture.converted, height < cut.height - cut.margin, picture.origin, whole
        )

    def _write_part(self, part: range, results: list[_Decoded | Exception]) -> None:
        good = {index: r for index, r in zip(part, results, strict=True) if not isinstance(r, Exception)}
        channels = max((one.pixels.shape[-1] for one in good.values()), default=1)
        images = np.array([decode.with_channels(one.pixels, channels) for one in good.values()], np.uint8)
        wholes = [decode.with_channels(one.whole, channels) for one in good.values() if one.whole is not None]
        rows = np.concatenate([np.empty((0, channels), np.uint8), *(whole.reshape(-1, channels) for whole in wholes)])
        notes = {
            "shapes": [whole.shape[:2] for whole in wholes],
            "used": list(good),
            "channels": channels,
            "converted": sum(one.converted for one in good.values()),
            "upscaled": sum(one.upscaled for one in good.values()),
            "origins": [one.origin for one in good.values()],
        }
        for key, kind in (("left_out", decode.LeftOut), ("rejected", decode.Unreadable)):
            notes[key] = [
                (self.source.name(i), str(r)) for i, r in zip(part, results, strict=True) if isinstance(r, kind)
            ]
        with replacing(self._path(part)) as scratch, scratch.open("wb") as file:
            np.savez(file, images=images.reshape(-1, *self.shape, channels), wholes=rows, notes=json.dumps(notes))

    def _read(self, part: range, key: str) -> np.ndarray:
        with np.load(self._path(part)) as archive:
            return archive[key]

    def _join_parts(self) -> None:
        summary = Summary(self.source.label, ignored=self.source.ignored(), left_out=self.source.left_out())
        used, shapes, channels, origin = [], [], 1, hashlib.sha256()
        for part in self.parts:
            notes = json.loads(str(self._read(part, "notes")))
            used += notes["used"]
            shapes += notes["shapes"]
            origin.update(np.array(notes["origins"], "<u4").tobytes())
            channels = max(channels, notes["channels"])
            for key in ("converted", "upscaled", "left_out", "rejected"):
                setattr(summary, key, getattr(summary, key) + notes[key])
        summary.used, summary.dropped = len(used), sorted(set(range(len(self.source))) - set(used))
        if not used:
            summary.check(skip_bad=True)
        shape = (len(used), *self.shape, channels)
        digest = hashlib.sha256(repr(shape).encode())
        self._join("images", shape, digest.update)
        if shapes:
            self._join("wholes", (sum(map(math.prod, shapes)), channels), digest.update)
            self._save("shapes", np.array(shapes))
        labels, summary.classes = self.source.labels(used)
        summary.reading, summary.remark = self.source.reading(), self.source.remark
        summary.value_range = list(self.source.value_range)
        if labels is not None:
            for each in (digest, origin):
                each.update(labels.astype("<i4").tobytes())
            self._save("labels", labels)
        summary.fingerprint, summary.origin = digest.hexdigest()[:16], origin.hexdigest()[:16]
        write_text(self.folder / "host", socket.gethostname())
        write_text(self.folder / "summary.json", json.dumps(dataclasses.asdict(summary)))

    def _join(self, name: str, shape: tuple[int, ...], digest: Callable[[bytes], None]) -> None:
        with replacing(self.folder / f"{name}.npy", durable=True) as scratch, scratch.open("wb") as file:
            write_pixels_header(file, shape)
            for part in self.parts:
                block = decode.with_channels(self._read(part, name), shape[-1]).tobytes()
                digest(block)
                file.write(block)

    def _save(self, name: str, array: np.ndarray) -> None:
        with replacing(self.folder / f"{name}.npy", durable=True) as scratch, scratch.open("wb") as file:
            np.save(file, array)

    def _tidy(self) -> None:
        """Remove the scaffolding, and the caches of this source as it used to be.

        Hosts that share the cache may each have a copy of the source, with times of its own, and so an entry.
        """
        shutil.rmtree(self.folder / "parts", ignore_errors=True)
        remove_scratch(self.folder)
        own = json.loads((self.folder / "summary.json").read_text())["fingerprint"]
        for other in set(self.folder.parent.iterdir()) - {self.folder}:
            with contextlib.suppress(OSError, ValueError):  # it is being built or removed
                summary, host, images = other / "summary.json", other / "host", other / "images.npy"
                if json.loads(summary.read_text())["fingerprint"] == own:
                    if _open(other) and not images.samefile(self.folder / images.name):
                        (self.folder / "link").hardlink_to(images)
                        (self.folder / "link").replace(self.folder / images.name)
                elif (
                    time.time() - summary.stat().st_mtime > _OTHERS_STAY_SECONDS
                    or host.read_text() == socket.gethostname()
                ):
                    shutil.rmtree(other)
