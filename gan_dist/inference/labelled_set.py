"""The set that `generate --per-class` writes: a folder for each class, and a table of labels."""

import csv
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gan_dist import console, ownership
from gan_dist.data import splits
from gan_dist.data.sources import label_tables
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.cluster.sharing import share_out
from gan_dist.errors import UsageError
from gan_dist.files import remove_scratch, replacing
from gan_dist.inference.drawings import Painter
from gan_dist.inference.folders import digest
from gan_dist.inference.trained import Trained
from gan_dist.runtime.chunked import block_of
from gan_dist.runtime.threads import threads_in_use

_TABLE, _HEADER = "metadata.csv", ("file_name", "label")
_MOST_IMAGES, _LONGEST_NAME = 10**7, 200
_LITTER = ("Thumbs.db", "desktop.ini")
_UNFIT = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff/\\:*?"<>|%]|^(?:[.\s=+@-]|_(?=_))|[.\s]$')
"""What a file system forbids, what hides a folder from readers, and what would begin a formula in the table."""


class LabelledSet:
    """Image i has the seed `first` + i and the class i modulo the classes, so a larger set extends a smaller one."""

    def __init__(self, run: Trained, out: Path, per_class: int, first: int, truncation: float, native: bool) -> None:
        if not run.model.conditional:
            raise UsageError("This run is unconditional, so --per-class cannot work. Train a conditional model.")
        self._run, self._out, self._first, self._truncation = run, out, first, truncation
        self._painter, self._folders = Painter(run, native), folder_names(run.classes)
        self.count = per_class * len(run.classes)
        if self.count > _MOST_IMAGES:
            raise UsageError(f"That makes {self.count:,} images, and the most is {_MOST_IMAGES:,}. Draw them in parts.")
        self._recipe = f"Set {digest(run.checkpoint.checksum, truncation, str(self._painter.written))}."

    def write(self, cluster: Cluster) -> None:
        """All ranks call this together."""
        todo = np.flatnonzero(~cluster.on_chief(self._finished))
        with ThreadPoolExecutor(threads_in_use()) as pool:

            def draw(rows: range) -> None:
                indices, run = todo[rows.start : rows.stop].tolist(), self._run
                latents = run.of_seeds([self._first + index for index in indices], truncation=self._truncation)
                latents = [z._replace(label=at % len(run.classes)) for at, z in zip(indices, latents, strict=True)]
                list(pool.map(self._save, indices, run.draw_all(latents)))

            share_out(cluster, "drawing", len(todo), block_of(self._run.compiled.pixels), draw)
        cluster.on_chief(self._write_table)
        kept = f" {self.count - len(todo):,} were already there." * (len(todo) < self.count)
        console.say(f"Wrote {len(todo):,} images of step {self._run.step} and {_TABLE} to {self._out}.{kept}")
        if any(map(splits.kind_of, self._folders)):
            console.say("A class is named like a split, so Hugging Face's imagefolder needs data_files='FOLDER/**'.")

    def _save(self, index: int, levels: np.ndarray) -> None:
        self._painter.save(self._out / self._name(index), index % len(self._folders), levels, self._recipe)

    def _name(self, index: int) -> str:
        return f"{self._folders[index % len(self._folders)]}/seed-{self._first + index:06d}{self._painter.suffix}"

    def _finished(self) -> np.ndarray:
        """Which images an earlier call has written. Readers take every file of the folder, so others are refused."""
        finished = np.zeros(self.count, bool)
        for path in _visible_files(self._out):
            name, seed = path.relative_to(self._out).as_posix(), re.fullmatch(r"seed-([0-9]+)", path.stem)
            index = int(seed[1]) - self._first if seed else -1
            is_wanted = 0 <= index < self.count and _nfc(name) == _nfc(self._name(index))
            if is_wanted and ownership.has_text(path, self._recipe):
                finished[index] = True
            elif not ((is_wanted and not path.stat().st_size) or (name == _TABLE and self._is_own_table(path))):
                raise UsageError(
                    f"{path} is not part of this set, which has to be alone in its folder. A set can only be "
                    "finished or enlarged, with the same checkpoint, --seed and --truncation. Give another --out."
                )
        for folder in self._folders:
            remove_scratch(self._out / folder)
        return finished

    def _rows(self) -> Iterator[Sequence[str]]:
        labels = itertools.cycle(map(label_tables.as_cell, self._run.classes))
        return itertools.chain([_HEADER], zip(map(self._name, range(self.count)), labels, strict=False))

    def _is_own_table(self, path: Path) -> bool:
        rows = self._rows()
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            return all(tuple(row) == next(rows, None) for row in csv.reader(file))

    def _write_table(self) -> None:
        if not all((self._out / self._name(index)).exists() for index in range(self.count)):
            raise UsageError(f"Rank 0 does not see all the images in {self._out}. Give a folder that all hosts share.")
        with replacing(self._out / _TABLE) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(self._rows())


def folder_names(classes: Sequence[str]) -> list[str]:
    """Each class's own name wherever a folder can have it. Elsewhere it is percent-encoded, or gets a digest."""
    names, taken = [], {"", _TABLE}
    for own in classes:
        name = _UNFIT.sub(lambda match: "".join(f"%{byte:02X}" for byte in os.fsencode(match[0])), own)
        if _nfc(name).casefold() in taken or len(name.encode()) > _LONGEST_NAME:
            name = f"{name[: _LONGEST_NAME // 4]}~{digest(own)[:8]}"
        taken.add(_nfc(name).casefold())
        names.append(name)
    return names


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if not name.startswith(".") and name not in _LITTER)


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)
