"""Which source a `--data` value names."""

import dataclasses
from pathlib import Path

from gan_dist.data import decode, named, repack
from gan_dist.data.arrayfiles import idx_in_folder, is_array_file, open_arrays
from gan_dist.data.cifar import open_cifar
from gan_dist.data.filesource import FileSource
from gan_dist.data.sources import ArraySource, Source
from gan_dist.data.splits import Wanted
from gan_dist.data.tables import open_table
from gan_dist.data.tree import Tree
from gan_dist.errors import UsageError
from gan_dist.settings.reading import ReadingSettings

_FEW_PICTURES = 10
"""So many beside larger shards are the illustrations of a data set's page."""
_AS_PNG = "Save its pictures as PNG files, for instance with"
_NOT_READ = {
    (
        ".tfrecord",
        ".tfrecords",
    ): f"TFRecord. {_AS_PNG} tf.data.TFRecordDataset, or StyleGAN's `dataset_tool.py extract`.",
    (".mdb",): f"LMDB. {_AS_PNG} LSUN's `data.py export`.",
    (".arrow",): "Arrow. Convert it with datasets.load_from_disk(PATH).to_parquet(FILE).",
    (".nii", ".nii.gz"): "NIfTI. Load it with nibabel, and save the slices as an .npy file of [count, height, width].",
    (".pkl", ".pickle", ".pt", ".pth"): "a pickle, which could run code. Load it, and save the images with numpy.save.",
    (".mp4", ".mov", ".avi", ".mkv", ".webm"): "video. Save its frames with `ffmpeg -i FILE frames/%06d.png`.",
    (".7z", ".rar", ".zst", ".zip"): "an archive. Give a zip by itself as the data, and unpack any other.",
}


def is_named(data: str) -> bool:
    return data in named.KERAS_FILES and not Path(data).exists()


def existing(data: str) -> Path:
    path = Path(data).expanduser()
    if not data or not path.exists():
        kinds = f"a folder, an archive, a file of arrays, or one of {', '.join(named.KERAS_FILES)}"
        raise UsageError(f"{data or 'An empty path'} does not exist. Give {kinds}.")
    return path


def open_tree(path: Path, settings: ReadingSettings) -> Tree:
    """With what its tar or parquet files hold in their place, if those are the data."""
    tree = Tree(path)
    containers = [entry for entry in tree.entries if repack.is_container(entry.name)]
    if not containers or (settings.reader == 1 and path.is_dir()):
        return tree
    pictures = [entry.size for entry in tree.entries if decode.named_like_image(entry.name)]
    are_shards = (
        any(entry.name.endswith((".tar", ".parquet")) for entry in containers) and len(pictures) <= _FEW_PICTURES
    )
    is_unpacked = any(entry.name.endswith("/data_batch_1") for entry in tree.entries)
    if is_unpacked or (
        pictures and not (are_shards and sum(entry.size for entry in containers) > 4 * sum(pictures) + 2**15)
    ):
        return tree
    return repack.repacked(tree, containers)


def open_source(
    data: str | None, settings: ReadingSettings, sample_class: str | None = None, held_out: bool = False
) -> Source:
    """None is the bundled sample, or one class of it. `held_out` takes the test split of data that has one."""
    wanted = Wanted(None if held_out else settings.split, held_out)
    if settings.split and settings.reader == 1:
        raise UsageError("--reader 1 knows no --split. Leave out one of them.")
    if data is None:
        label = "the bundled Fashion-MNIST sample" + (f" ({sample_class})" if sample_class else "")
        reading = ReadingSettings(crop=settings.crop, background=settings.background, max_images=settings.max_images)
        return ArraySource(open_arrays(named.SAMPLE, None, wanted), label, reading, sample_class)
    split = " (held out)" * held_out
    if is_named(data):
        return ArraySource(named.open_named(data, wanted), data + split, settings)
    path = existing(data).absolute()
    path = (path.is_dir() and not settings.split and idx_in_folder(path, held_out)) or path
    if path.is_file() and is_array_file(path):
        file = open_arrays(path, settings.array_key, wanted, settings.reader)
        if path.suffix.lower() != ".npz":
            wanted.among([path.name], str(path))
        return ArraySource(file if settings.reader == 1 else file.named(path.name), f"{path}{split}", settings)
    return _of_tree(open_tree(path, settings), settings, wanted, split)


def _of_tree(tree: Tree, settings: ReadingSettings, wanted: Wanted, suffix: str = "") -> Source:
    """Pictures come first: the tables beside them are likely to be about them."""
    if any(decode.named_like_image(entry.name) for entry in tree.entries) or settings.reader == 1:
        return FileSource(tree, settings, wanted)
    if file := open_cifar(tree, wanted):
        return ArraySource(file, tree.label + suffix, settings)
    if len(unnamed := FileSource(tree, dataclasses.replace(settings, max_images=1))):
        return FileSource(tree, settings, wanted)
    if file := open_table(tree, settings.array_key, wanted, settings.layout):
        return ArraySource(file, tree.label + suffix, settings)
    if any(entry.name.lower().endswith(".npy") for entry in tree.entries):
        return FileSource(tree, settings, wanted, more=(".npy",))
    for suffixes, advice in _NOT_READ.items():
        for entry in tree.entries:
            if any(entry.name.lower().endswith(end) or f"{end}-" in entry.name for end in suffixes):
                raise UsageError(f"{tree.describe(entry)} is {advice}")
    return unnamed


def open_subfolder(data: str, name: str, settings: ReadingSettings) -> Source | None:
    """The folder of this name, in any letter case, in a folder or an archive, or in the folders that wrap it."""
    root, settings = existing(data).absolute(), dataclasses.replace(settings, split=None)
    if root.is_file():
        whole = open_tree(root, settings)
        for entry in whole.entries:
            parts = entry.name.split("/")[:-1]
            for depth, part in enumerate(parts, start=1):
                if part.lower() == name.lower():
                    tree = Tree(whole.path, "/".join(parts[:depth]) + "/")
                    tree.label = str(root.joinpath(*parts[:depth]))
                    return _of_tree(tree, settings, Wanted())
        return None
    for pattern in ("*", "*/*"):
        found = [path for path in root.glob(pattern) if path.name.lower() == name.lower() and path.is_dir()]
        found = [path for path in found if path.parent.name != "__MACOSX"]
        if len(found) > 1:
            raise UsageError(f"{data} holds {name} more than once: {found[0]} and {found[1]}. Give the one you mean.")
        if found:
            return _of_tree(open_tree(found[0], settings), settings, Wanted())
    return None
