"""Which source a `--data` value names."""

from pathlib import Path

from gan_dist.data import named
from gan_dist.data.arrayfiles import idx_in_folder, is_array_file, open_arrays
from gan_dist.data.sources import ArraySource, FileSource, Source
from gan_dist.data.tree import Tree
from gan_dist.errors import UsageError
from gan_dist.settings.reading import ReadingSettings


def is_named(data: str) -> bool:
    return data in named.KERAS_FILES and not Path(data).exists()


def existing(data: str) -> Path:
    path = Path(data).expanduser()
    if not data or not path.exists():
        kinds = f"a folder, a zip, an .npy, .npz or IDX file, or one of {', '.join(named.KERAS_FILES)}"
        raise UsageError(f"{data or 'An empty path'} does not exist. Give {kinds}.")
    if path.name.lower().endswith((".tar", ".tar.gz", ".tgz", ".7z", ".rar")) and path.is_file():
        raise UsageError(f"{data} is an archive of a kind that is not read. Unpack it, or pack it as a zip.")
    return path


def open_source(
    data: str | None, settings: ReadingSettings, sample_class: str | None = None, held_out: bool = False
) -> Source:
    """None is the bundled sample, or one class of it. `held_out` takes the test split of arrays that have one."""
    if data is None:
        label = "the bundled Fashion-MNIST sample" + (f" ({sample_class})" if sample_class else "")
        reading = ReadingSettings(crop=settings.crop, background=settings.background, max_images=settings.max_images)
        return ArraySource(open_arrays(named.SAMPLE, None), label, reading, sample_class)
    split = " (held out)" * held_out
    if is_named(data):
        return ArraySource(named.open_named(data, held_out), data + split, settings)
    path = existing(data).absolute()
    path = (path.is_dir() and idx_in_folder(path, held_out)) or path
    if path.is_file() and is_array_file(path):
        return ArraySource(open_arrays(path, settings.array_key, held_out), f"{path}{split}", settings)
    return FileSource(Tree(path), settings)


def open_subfolder(data: str, name: str, settings: ReadingSettings) -> Source | None:
    """The folder of this name, in any letter case, in a folder or a zip, or in the folders that wrap it."""
    root = existing(data).absolute()
    if root.is_file():
        for entry in Tree(root).entries:
            parts = entry.name.split("/")[:-1]
            for depth, part in enumerate(parts, start=1):
                if part.lower() == name.lower():
                    return FileSource(Tree(root, "/".join(parts[:depth]) + "/"), settings)
        return None
    for pattern in ("*", "*/*"):
        found = [path for path in root.glob(pattern) if path.name.lower() == name.lower() and path.is_dir()]
        found = [path for path in found if path.parent.name != "__MACOSX"]
        if len(found) > 1:
            raise UsageError(f"{data} holds {name} more than once: {found[0]} and {found[1]}. Give the one you mean.")
        if found:
            return FileSource(Tree(found[0]), settings)
    return None
