"""Make a result of every picture in a file, a folder or a zip, in the same tree."""

import hashlib
import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from gan_dist import console, remote
from gan_dist.data.coding import PLAIN, Coding, Deep
from gan_dist.data.decode import LeftOut, Unreadable, to_8_bits
from gan_dist.data.filesource import FileSource
from gan_dist.data.opening import existing, open_files, open_tree
from gan_dist.errors import UsageError
from gan_dist.files import check_writable
from gan_dist.output.pictures import native_suffix, notes_of, save_native
from gan_dist.settings.reading import ReadingSettings

_NOTE = "gan_dist"


class _Note(NamedTuple):
    """What made an output. It is kept in a text chunk, so that a rerun knows finished from stale and from foreign."""

    place: str
    content: str
    recipe: str


def open_inputs(given: str, out: Path, reading: ReadingSettings, coding: Coding, suffix: str) -> FileSource:
    location = existing(given)
    path = Path(location).resolve()
    location = location if remote.is_url(location) else str(path)
    check_writable(out, str(out))
    if out.resolve() == path or (out.resolve() == path.parent and path.suffix.lower() in (".png", suffix)):
        raise UsageError(f"--out {out} would write over the input. Give another folder.")
    tree = open_files(location) if path.is_dir() else open_tree(location, reading)
    if out.resolve().is_relative_to(path):  # what an earlier call wrote is not input
        inside = out.resolve().relative_to(path).as_posix() + "/"
        inside = unicodedata.normalize("NFC", inside)
        tree = tree.derived(f"without {inside}", tree.label, lambda name: None if name.startswith(inside) else name)
    source = FileSource(tree, reading)
    source.coding = coding
    if not len(source):
        raise UsageError(f"No images in {given}. Give a picture, or a folder or a zip of them.")
    return source


def output_names(names: Sequence[str], suffix: str = ".png") -> list[str]:
    """a.jpg gives a.png. Inputs that would share an output, on any file system, keep their suffix: a.jpg.png."""
    short = [str(PurePosixPath(name).with_suffix(suffix)) for name in names]
    wanted = Counter(name.casefold() for name in short)
    folders = {str(parent).casefold() for name in names for parent in PurePosixPath(name).parents}
    unique = {name for name, count in wanted.items() if count == 1} - folders
    taken, result = unique | folders, []
    for name, choice in zip(names, short, strict=True):
        if choice.casefold() not in unique:
            options = (f"{name}{f'-{number}' * (number > 1)}{suffix}" for number in itertools.count(1))
            choice = next(option for option in options if option.casefold() not in taken)
            taken.add(choice.casefold())
        result.append(choice)
    return result


def written_as(made: Coding, native: bool) -> Coding:
    return PLAIN if isinstance(made, Deep) and not native else made


def convert_all(
    source: FileSource, out: Path, recipe: str, convert: Callable[[int], np.ndarray], written: Coding
) -> int:
    """`convert` makes levels of the picture with this number, and `recipe` identifies it.

    Returns the exit status: 1 if any file could not be done.
    """
    names = list(source.names())
    counts = Counter[str]()
    if reading := source.reading():
        console.say(f"Read {reading}")
        recipe += f" {source.value_range or source.settings.value_range}"
    recipe += "" if written == PLAIN else f" as {written}"
    with console.progress("pictures", len(names)) as report:
        for index, target in enumerate(output_names(names, native_suffix(written))):
            try:
                place, how = _digest(source.label, names[index]), _digest(recipe, source.background)
                note = _Note(place, str(source.checksum(index)), how)
                if _is_finished(out / target, note):
                    counts["skipped"] += 1
                else:
                    levels = to_8_bits(convert(index)) if written == PLAIN else convert(index)
                    save_native(out / target, levels, written, **{_NOTE: " ".join(note)})
                    counts["written"] += 1
            except (Unreadable, LeftOut) as problem:
                console.warn(f"{names[index]}: {problem}")
                counts["failed"] += 1
            report(index + 1, "")
    console.say(f"{counts['written']} written to {out}, {counts['skipped']} already there, {counts['failed']} failed.")
    return int(counts["failed"] > 0)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _is_finished(path: Path, note: _Note) -> bool:
    """False if the output is absent or stale. Raises `LeftOut` if its place is taken by something else."""
    if not path.exists() or not path.stat().st_size:
        return False
    words = str(notes_of(path).get(_NOTE, "")).split()
    found = _Note(*words) if len(words) == len(note) else _Note("", "", "")
    if found.place != note.place and found.content != note.content:
        raise LeftOut(f"{path} did not come from this picture, and is left as it is. Remove it, or use another --out")
    return (found.content, found.recipe) == (note.content, note.recipe)
