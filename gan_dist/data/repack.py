"""Tar and parquet files can only be read from start to end, so they are copied once into a zip in the cache."""

import hashlib
import importlib.util
import json
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

from gan_dist import console
from gan_dist.data import splits
from gan_dist.data.classes import INDEX
from gan_dist.data.tree import Entry, Tree
from gan_dist.errors import UsageError
from gan_dist.files import cache_root, locked, remove_scratch, replacing, writing

_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|parquet)$", re.IGNORECASE)
_LABELS = ("label", "labels", "fine_label", "class")
_ROWS, _BLOCK = 64, 2**20


def is_container(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def repacked(tree: Tree, containers: Sequence[Entry]) -> Tree:
    """What they hold, as one tree."""
    place, version = (hashlib.sha256(ascii(x).encode()).hexdigest()[:24] for x in (tree.label, containers))
    path = cache_root() / "repacked" / place / f"{version}.zip"
    if not path.exists():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked(path.with_name("lock")):
                if not path.exists():
                    remove_scratch(path.parent)
                    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
                        _fill(archive, tree, containers)
    found = Tree(path)
    found.label = tree.label
    return found


def _fill(archive: zipfile.ZipFile, tree: Tree, containers: Sequence[Entry]) -> None:
    """Each gets a folder of its name, unless it is a shard of a split or of the whole."""
    stems = [_SUFFIX.sub("", entry.name) for entry in containers]
    index: dict[str, Any] = {"labels": []}
    with console.progress("unpacking", len(containers), brief=True) as report:
        for done, (entry, stem) in enumerate(zip(containers, stems, strict=True), start=1):
            is_parquet, (folder, name) = entry.name.lower().endswith(".parquet"), posixpath.split(stem)
            if is_parquet or splits.are_shards(stems):
                folder, prefix = posixpath.join(folder, splits.kind_of(name) or ""), f"{name}-"
            else:
                folder, prefix = stem, ""
            with tree.stream(entry) as file:
                label = tree.describe(entry)
                for inside, blocks in _parquet(file, label, index) if is_parquet else _tar(file, label):
                    head, tail = posixpath.split(inside.lstrip("/"))
                    path = posixpath.join(folder, head, prefix + tail if not tail.startswith(".") else tail)
                    with archive.open(path, "w", force_zip64=True) as member:
                        member.writelines(blocks)
                    if is_parquet:
                        index["labels"][-1][0] = path
            report(done, "")
    if index["labels"]:
        archive.writestr(INDEX, json.dumps(index))


def _tar(file: IO[bytes], label: str) -> Iterator[tuple[str, Iterator[bytes]]]:
    def explained(steps: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from steps
        except (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UsageError(f"{label} is not a whole tar file ({error}). Download or pack it again.") from None

    def blocks(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
        content = archive.extractfile(member)
        while content and (block := content.read(_BLOCK)):
            yield block

    def members() -> Iterator[tuple[str, Iterator[bytes]]]:
        with tarfile.open(fileobj=file, errors="backslashreplace") as archive:
            for member in archive:
                if member.isfile() or member.islnk():
                    yield member.name.replace("\\x", "%"), explained(blocks(archive, member))

    return explained(members())


def _parquet(file: IO[bytes], label: str, index: dict[str, Any]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """As Hugging Face stores pictures. Each row also adds its label to `index`."""
    if not importlib.util.find_spec("pyarrow"):
        raise UsageError("Reading parquet files needs the formats extra: pip install pyarrow")
    import pyarrow as pa
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BLOCK, pre_buffer=False)
        schema = table.schema_arrow
        images = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
        images = images or [f.name for f in schema if f.type in (pa.binary(), pa.large_binary())]
        if not images:
            raise UsageError(
                f"{label} has no column of picture files, only {', '.join(schema.names)}. Save them as PNG."
            )
        image, labels = "image" if "image" in images else images[0], [n for n in _LABELS if n in schema.names][:1]
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        index["from"] = f"the column {labels[0]}" if labels else "its columns"
        index["classes"] = about.get(labels[0], {}).get("names", []) if labels else []
        batches = table.iter_batches(_ROWS, columns=[image, *labels], use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            value, content = row[labels[0]] if labels else None, row[image]
            index["labels"].append(["", None if value == -1 else value])
            content = content["bytes"] if isinstance(content, dict) else content
            yield f"{number:09d}.{image}.png", iter([content or b""])  # the reader goes by content
    except pa.ArrowException as error:
        raise UsageError(f"{label} is not a whole parquet file ({error}). Download it again.") from None
