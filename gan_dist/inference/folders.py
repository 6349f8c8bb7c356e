"""Make a PNG of every picture in a file, a folder or a zip, in the same tree."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from gan_dist import console
from gan_dist.data.decode import LeftOut, Unreadable
from gan_dist.data.sources import FileSource, existing
from gan_dist.data.tree import Tree
from gan_dist.errors import UsageError
from gan_dist.files import check_writable
from gan_dist.output.pictures import save_png
from gan_dist.settings.reading import ReadingSettings

_NOTE = "gan_dist"
"""A text chunk that says what made a file, so that a rerun knows a finished one from a stale or a foreign one."""


def open_inputs(given: str, out: Path, background: str) -> FileSource:
    path = existing(given).resolve()
    check_writable(out, str(out))
    if out.resolve() == path or (out.resolve() == path.parent and path.suffix.lower() == ".png"):
        raise UsageError(f"--out {out} would write over the input. Give another folder.")
    tree = Tree(path)
    if out.resolve().is_relative_to(path):  # what an earlier call wrote is not input
        inside = out.resolve().relative_to(path).as_posix() + "/"
        tree.entries = [entry for entry in tree.entries if not entry.stored.startswith(inside)]
    source = FileSource(tree, ReadingSettings(background=background))
    if not len(source):
        raise UsageError(f"No images in {given}. Give a picture, or a folder or a zip of them.")
    return source


def output_names(names: Sequence[str]) -> list[str]:
    """a.jpg gives a.png. Inputs that would share an output, on any file system, keep their suffix: a.jpg.png."""
    short = [str(PurePosixPath(name).with_suffix(".png")) for name in names]
    wanted = Counter(name.casefold() for name in short)
    folders = {str(parent).casefold() for name in names for parent in PurePosixPath(name).parents}
    unique = {name for name, count in wanted.items() if count == 1} - folders
    taken, result = unique | folders, []
    for name, choice in zip(names, short, strict=True):
        if choice.casefold() not in unique:
            options = (f"{name}{f'-{number}' * (number > 1)}.png" for number in itertools.count(1))
            choice = next(option for option in options if option.casefold() not in taken)
            taken.add(choice.casefold())
        result.append(choice)
    return result


def convert_all(source: FileSource, out: Path, recipe: str, convert: Callable[[Image.Image], np.ndarray]) -> int:
    """`recipe` identifies the conversion. Returns the exit status: 1 if any file could not be done."""
    names = [source.name(index) for index in range(len(source))]
    counts = Counter[str]()
    with console.progress("pictures", len(names)) as report:
        for index, (name, target) in enumerate(zip(names, output_names(names), strict=True)):
            note = hashlib.sha256(ascii((recipe, name, source.stamp(index), source.background)).encode()).hexdigest()[
                :16
            ]
            found = _note_of(out / target)
            if found == "":
                console.warn(f"{out / target} was not written by gan_dist, and is left as it is.")
            if found in (note, ""):
                counts["skipped"] += 1
            else:
                try:
                    save_png(out / target, convert(source.read(index).image), **{_NOTE: note})
                    counts["written"] += 1
                except (Unreadable, LeftOut) as problem:
                    console.warn(f"{name}: {problem}")
                    counts["failed"] += 1
            report(index + 1, "")
    console.say(f"{counts['written']} written to {out}, {counts['skipped']} already there, {counts['failed']} failed.")
    return int(counts["failed"] > 0)


def _note_of(path: Path) -> str | None:
    """None where there is nothing to keep."""
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get(_NOTE, "")
    except (OSError, Image.DecompressionBombError):
        return ""
