"""Process every image in a file, a folder or a zip, and write the results in the same folder structure."""

import contextlib
import hashlib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from gan_dist import console, ownership, urls
from gan_dist.data.images.clips import is_video
from gan_dist.data.images.coding import PLAIN, Coding, Deep
from gan_dist.data.images.decode import LeftOut, Unreadable, to_8_bits
from gan_dist.data.loading import cutting
from gan_dist.data.sources.files import FileSource
from gan_dist.data.sources.opening import existing, open_files, open_tree
from gan_dist.data.spec import Domain
from gan_dist.errors import UsageError
from gan_dist.files import check_writable
from gan_dist.inference.restoring import Tagged
from gan_dist.output import video
from gan_dist.output.pictures import native_suffix, notes_of, save_native, save_tagged
from gan_dist.settings.reading import ReadingSettings

_NOTE = "gan_dist"


class _Note(NamedTuple):
    """An output's provenance, kept in its metadata, so that a rerun can tell finished, stale and unrelated files."""

    place: str
    content: str
    recipe: str


def open_inputs(given: str, out: Path, reading: ReadingSettings, coding: Coding, suffix: str) -> FileSource:
    location = existing(given)
    path = Path(location).resolve()
    location = location if urls.is_url(location) else str(path)
    check_writable(out.parent if out.suffix.lower() in video.SUFFIXES else out, str(out))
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
        raise UsageError(f"No images in {given}. Give an image, or a folder or a zip of them.")
    return source


def output_names(names: Sequence[str], suffix: str = ".png", clips: Container[str] = ()) -> list[str]:
    """a.jpg gives a.png. Inputs that would share an output, on any file system, keep their suffix: a.jpg.png."""
    suffixes = [_clip_suffix(name) if name in clips else suffix for name in names]
    short = [str(PurePosixPath(name).with_suffix(own)) for name, own in zip(names, suffixes, strict=True)]
    wanted = Counter(name.casefold() for name in short)
    folders = {str(parent).casefold() for name in names for parent in PurePosixPath(name).parents}
    unique = {name for name, count in wanted.items() if count == 1} - folders
    taken, result = unique | folders, []
    for name, choice, own in zip(names, short, suffixes, strict=True):
        if choice.casefold() not in unique:
            options = (f"{name}-{number}{own}" if number > 1 else name + own for number in itertools.count(1))
            choice = next(option for option in options if option.casefold() not in taken)
            taken.add(choice.casefold())
        result.append(choice)
    return result


def _clip_suffix(name: str) -> str:
    own = PurePosixPath(name).suffix.lower()
    return own if own in video.SUFFIXES else ".mp4" if is_video(name) else ".webp"


def written_as(made: Coding, native: bool) -> Coding:
    return PLAIN if isinstance(made, Deep) and not native else made


class Task(NamedTuple):
    number: int
    """The image's index in the source."""
    path: Path
    note: _Note
    frames: range | None
    """For a clip, the indices of all its frames."""


class Results:
    """The output files for the images of a source. `recipe` identifies how they are made, to detect stale ones."""

    def __init__(self, source: FileSource, out: Path, recipe: str, written: Coding, as_clips: bool = False) -> None:
        """With `as_clips`, all frames of a clip go into one output file, and `out` may name that file."""
        self._source, self._out, self._written = source, out, written
        self._names, self._counts = dict(enumerate(source.names())), Counter[str]()
        self._clips = source.clips() if as_clips else {}
        for name, frames in self._clips.items():
            self._names[frames.start] = name
            for index in frames[1:]:
                del self._names[index]
        self._targets = [out / n for n in output_names(list(self._names.values()), native_suffix(written), self._clips)]
        if out.suffix.lower() in video.SUFFIXES and self._clips and not out.is_dir():
            if len(self._targets) > 1:
                raise UsageError(f"--out {out} is one clip, and there are {len(self._targets)} inputs. Give a folder.")
            self._targets = [out]
        if reading := source.reading():
            console.say(f"Read {reading}")
            recipe += f" {source.value_range or source.settings.value_range}"
        self._recipe = digest(recipe + ("" if written == PLAIN else f" as {written}"), source.background)

    @property
    def done(self) -> int:
        return self._counts.total()

    def due(self, is_whole: Callable[[Path], bool] = lambda path: True) -> Iterator[Task]:
        """The tasks that no earlier call has finished. `is_whole` says whether a result's companion files exist."""
        for (index, name), path in zip(self._names.items(), self._targets, strict=True):
            task, frames = None, self._clips.get(name)
            with self.trying(index):
                recipe = digest(self._recipe, len(frames)) if frames else self._recipe
                note = _Note(digest(self._source.label, name), str(self._source.checksum(index)), recipe)
                if _is_finished(path, note) and is_whole(path):
                    self._counts["skipped"] += 1
                else:
                    task = Task(index, path, note, frames)
            if task:
                yield task

    @contextlib.contextmanager
    def trying(self, index: int) -> Iterator[None]:
        """If the image cannot be read, warn, count it as failed, and go on with the others."""
        try:
            yield
        except (Unreadable, LeftOut) as problem:
            console.warn(f"{self._names[index]}: {problem}")
            self._counts["failed"] += 1

    def save(self, task: Task, made: np.ndarray | Tagged) -> None:
        notes = {_NOTE: " ".join(task.note)}
        if isinstance(made, Tagged):
            save_tagged(task.path, made.pixels, made.chunks, **notes)
        else:
            save_native(task.path, to_8_bits(made) if self._written == PLAIN else made, self._written, **notes)
        self._counts["written"] += 1

    def save_clip(self, task: Task, frames: Iterable[np.ndarray | Tagged]) -> None:
        assert task.frames
        shown = (to_8_bits(x.pixels if isinstance(x, Tagged) else self._written.to_picture(x)) for x in frames)
        seconds, comment = self._source.seconds(task.frames), " ".join([_NOTE, *task.note])
        with self._source.file_of(task.number) as file:
            video.save_clip(task.path, shown, seconds, comment, file if is_video(self._names[task.number]) else None)
        console.say(f"Wrote {len(task.frames)} frames to {task.path}")
        self._counts["written"] += 1

    def sum_up(self) -> int:
        """Print the counts, and return the exit status: 1 if any file failed."""
        written, skipped, failed = (self._counts[what] for what in ("written", "skipped", "failed"))
        console.say(f"{written} written to {self._out}, {skipped} already there, {failed} failed.")
        return int(failed > 0)


def convert_all(
    source: FileSource,
    out: Path,
    recipe: str,
    convert: Callable[[int], np.ndarray | Tagged],
    written: Coding,
    as_clips: bool = False,
) -> int:
    """Save `convert(index)`, which returns pixel levels, for each image of the source. Returns the exit status."""
    results = Results(source, out, recipe, written, as_clips)
    with console.progress("images", len(source)) as report:

        def converted(index: int) -> np.ndarray | Tagged:
            levels = convert(index)
            report(index + 1, "")
            return levels

        for task in results.due():
            with results.trying(task.number):
                if task.frames:
                    results.save_clip(task, map(converted, task.frames))
                else:
                    results.save(task, converted(task.number))
    return results.sum_up()


def fitted(source: FileSource, domain: Domain, index: int) -> np.ndarray:
    """An image's pixel levels, cropped and resized to the domain's shape."""
    found = cutting.cut_out(source, cutting.Cut(domain.height, domain.width, alpha=domain.has_alpha), index)
    if isinstance(found, Exception):
        raise found
    return found.pixels


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _is_finished(path: Path, note: _Note) -> bool:
    """False if the output is absent or stale. Raises `LeftOut` if an unrelated file has its path."""
    if not path.exists() or not path.stat().st_size:
        return False
    if path.suffix.lower() in video.SUFFIXES:
        match = re.search(_NOTE + r"( [0-9a-f]{16} [0-9]+ [0-9a-f]{16})", ownership.ends_of(path).decode("latin-1"))
        words = match[1].split() if match else []
    else:
        words = str(notes_of(path).get(_NOTE, "")).split()
    found = _Note(*words) if len(words) == len(note) else _Note("", "", "")
    if found.place != note.place and found.content != note.content:
        raise LeftOut(f"{path} did not come from this image, and is left as it is. Remove it, or use another --out")
    return (found.content, found.recipe) == (note.content, note.recipe)
