"""Which source a `--data` value names."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gan_dist import urls
from gan_dist.data.images import clips, decode
from gan_dist.data.sources.arrays import named
from gan_dist.data.sources.arrays.cifar import open_cifar
from gan_dist.data.sources.arrays.opening import idx_in_folder, is_array_file, open_arrays, open_table
from gan_dist.data.sources.arrays.source import ArraySource
from gan_dist.data.sources.base import Source
from gan_dist.data.sources.files import FileSource
from gan_dist.data.splits import Wanted
from gan_dist.data.storage import containers, places
from gan_dist.data.storage.shard import Shard
from gan_dist.data.storage.tree import Tree, of_files
from gan_dist.errors import UsageError
from gan_dist.settings.reading import ReadingSettings
from gan_dist.settings.training import Settings

_AS_PNG = "Save its images as PNG files, for instance with"
_NOT_READ = {
    (".tfrec", ".tfrecord", ".tfrecords"): "TFRecord, which is not read from inside a tar.",
    (".mdb",): f"LMDB. {_AS_PNG} LSUN's `data.py export`.",
    (".arrow",): "Arrow. Convert it with datasets.load_from_disk(PATH).to_parquet(FILE).",
    (".nii", ".nii.gz"): "NIfTI. Load it with nibabel, and save the slices as an .npy file of [count, height, width].",
    (".pkl", ".pickle", ".pt", ".pth"): "a pickle, which could run code. Load it, and save the images with numpy.save.",
    clips.VIDEOS: "video, which --frame-every 0 leaves out.",
    (".7z", ".rar", ".zst", ".zip"): "an archive. Give a zip by itself, or several as '*.zip', and unpack any other.",
}
_remembered: list[dict[str, Tree]] = []


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Within this context, each folder is walked only once."""
    _remembered.append({})
    try:
        yield
    finally:
        _remembered.pop()


def is_named(data: str) -> bool:
    return data in named.KERAS_FILES and not Path(data).exists()


def existing(data: str) -> str:
    """`data` as an absolute path or a URL. Refuses a local path that does not exist."""
    location = places.locate(data)
    if not data or not (urls.is_url(location) or places.is_pattern(location) or os.path.exists(location)):
        kinds = f"a folder, an archive, a file of arrays, a URL, or one of {', '.join(named.KERAS_FILES)}"
        raise UsageError(f"{data or 'An empty path'} does not exist. Give {kinds}.")
    return location


def open_files(location: str, version: str | None = None) -> Tree:
    """See `of_files`."""
    known = _remembered[-1] if _remembered else {}
    if location not in known:
        files = of_files(location, version)
        if files.is_remote and not len(files.entries):
            raise UsageError(f"There is nothing at {location}. Check the bucket's name and the path.")
        known[location] = files
    return known[location]


def shards_of(files: Tree, settings: ReadingSettings) -> list[Shard]:
    """The containers among `files`, if they hold the data."""
    return containers.shards_among(files, settings.array_key)


def open_tree(location: str, settings: ReadingSettings, whole: bool | None = None) -> Tree:
    """The files, with containers replaced by their members. `whole` unpacks containers at once, not image by image."""
    tree, unpack = open_files(location), settings.max_images is None if whole is None else whole
    if isinstance(settings, Settings) and settings.test_data:
        tree = _without_test_data(tree, places.locate(settings.test_data))
    if zips := containers.zip_among(tree):
        tree = containers.contents(tree, zips, unpack)
    shards = shards_of(tree, settings)
    return containers.contents(tree, shards, unpack) if shards else tree


def _without_test_data(tree: Tree, location: str) -> Tree:
    ours, theirs = (
        places.real(tree.root),
        places.real(places.root_of(location) if places.is_pattern(location) else location),
    )
    is_near = f"{theirs}/".startswith(f"{ours}/") or (places.is_pattern(location) and ours.startswith(f"{theirs}/"))
    if tree.is_one_file or not is_near or location == tree.label or urls.lacks_its_secret(location):
        return tree
    return tree.without(open_files(existing(location)), f"{tree.label} without --test-data")


def open_source(
    data: str | None,
    settings: ReadingSettings,
    sample_class: str | None = None,
    held_out: bool = False,
    whole: bool | None = None,
) -> Source:
    """`data=None` opens the bundled sample, or one class of it. `held_out` takes the test split, if there is one."""
    wanted = Wanted(settings.split, held_out)
    if data is None:
        label = "the bundled Fashion-MNIST sample" + (f" ({sample_class})" if sample_class else "")
        kept = {name: getattr(settings, name) for name in ("crop", "background", "max_images", "stream")}
        return ArraySource(open_arrays(named.SAMPLE, None, wanted), label, ReadingSettings(**kept), sample_class)
    split = " (held out)" if held_out else ""
    if is_named(data):
        return ArraySource(named.open_named(data, wanted), data + split, settings)
    if not urls.is_url(location := existing(data)):
        path = Path(location)
        path = (path.is_dir() and not settings.split and idx_in_folder(path, held_out)) or path
        if path.is_file() and is_array_file(path):
            file = open_arrays(path, settings.array_key, wanted)
            if path.suffix.lower() != ".npz":
                wanted.among([path.name], str(path))
            return ArraySource(file, f"{path}{split}", settings)
    return _of_tree(open_tree(location, settings, whole), settings, wanted, split)


def _of_tree(tree: Tree, settings: ReadingSettings, wanted: Wanted, suffix: str = "") -> Source:
    """Image files are preferred to array and CSV files, which probably only describe the images beside them."""
    if any(map(decode.named_like_image, tree.entries.names())):
        return FileSource(tree, settings, wanted)
    if file := open_cifar(tree, wanted):
        return ArraySource(file, tree.label + suffix, settings)
    if len((unnamed := FileSource(tree, settings)).files.named) or unnamed.files.has_unnamed():
        return FileSource(tree, settings, wanted)
    if file := open_table(tree, settings, wanted):
        return ArraySource(file, tree.label + suffix, settings)
    if any(name.lower().endswith(".npy") for name in tree.entries.names()):
        return FileSource(tree, settings, wanted, more=(".npy",))
    for suffixes, advice in _NOT_READ.items():
        for entry in tree.entries:
            if any(entry.name.lower().endswith(end) or f"{end}-" in entry.name for end in suffixes):
                raise UsageError(f"{tree.describe(entry)} is {advice}")
    return unnamed


def open_subfolder(data: str, name: str, settings: ReadingSettings) -> Source | None:
    """Open the subfolder of this name, in any letter case, in a folder or an archive. It may be nested."""
    location, settings = existing(data), replace(settings, split=None)
    if not os.path.isdir(location):
        return _inside(location, name, settings)
    for pattern in ("*", "*/*"):
        found = [path for path in Path(location).glob(pattern) if path.name.lower() == name.lower() and path.is_dir()]
        found = [path for path in found if path.parent.name != "__MACOSX"]
        if len(found) > 1:
            raise UsageError(f"{data} holds {name} more than once: {found[0]} and {found[1]}. Give the one you mean.")
        if found:
            return _of_tree(open_tree(str(found[0]), settings), settings, Wanted())
    return None


def _inside(location: str, name: str, settings: ReadingSettings) -> Source | None:
    whole = open_tree(location, settings)

    def find() -> dict[str, str | None]:
        for path in whole.entries.names():
            if (at := f"/{path}".lower().find(f"/{name.lower()}/")) >= 0:
                return {"folder": "/".join(path.split("/")[: f"/{path}".lower()[:at].count("/") + 1])}
        return {"folder": None}

    if (folder := whole.cache.values(("folder", name), find)["folder"]) is None:
        return None
    inside = f"{folder}/"
    tree = whole.derived(
        inside,
        f"{location.rstrip('/')}/{folder}",
        lambda path: path[len(inside) :] if path.startswith(inside) else None,
    )
    return _of_tree(tree, settings, Wanted())
