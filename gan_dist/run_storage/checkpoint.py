"""One checkpoint: a safetensors file whose metadata describes it and holds its checksum."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from gan_dist import __version__
from gan_dist.data.identity import Identity
from gan_dist.errors import Diverged, UsageError
from gan_dist.files import replacing

FORMAT_VERSION = 1
_OURS = {"checksum", "format_version"}


class Damaged(UsageError):
    """The checkpoint file is corrupt or incomplete."""


@dataclass(frozen=True)
class Record:
    """A checkpoint's metadata. Each field is stored under its own name, as JSON unless it is text."""

    step: int
    settings: dict[str, Any]
    data_fingerprint: str = ""
    """Empty for imported weights, whose training data is unknown."""
    data_origin: str = ""
    classes: list[str] = field(default_factory=list)
    schedule: dict[str, Any] = field(default_factory=dict)
    progress: float = 1.0
    seconds: float = 0.0
    score: dict[str, Any] | None = None
    """The evaluation at this step, with its protocol."""
    frozen: str = ""
    """A hash of the frozen weights, which are not stored."""
    data_outline: str = ""
    data_shapes: list[list[int]] = field(default_factory=list)
    """For each domain, the height and width of a typical image before it was resized."""
    lineage: dict[str, int] = field(default_factory=dict)
    """The ID of each job that led here, with the step that it resumed from. The first job has -1."""
    scores_since_best: int = 0
    """What --patience counts."""
    withheld: list[str] | None = None
    """Only in an export, which cannot be resumed: the settings that held paths, and no longer do."""
    published_directions: list[str] | None = None
    """Only for published weights, and their export. For a CycleGAN: the generators that it has, the default first."""

    @property
    def data(self) -> Identity:
        return Identity(self.data_fingerprint, self.data_origin, self.data_outline)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record
    tensors: dict[str, np.ndarray]
    checksum: str
    release: str = field(default="", kw_only=True)
    """The version of gan_dist that wrote it, from 1.0.0 on."""


def save(path: Path, record: Record, tensors: dict[str, np.ndarray]) -> None:
    for name, value in tensors.items():
        if not np.isfinite(value).all():
            raise Diverged(f"Training has diverged: {name} is not finite at step {record.step}, so it was not saved.")
    fields = {"format_version": FORMAT_VERSION, "gan_dist_version": __version__} | dataclasses.asdict(record)
    metadata = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
    metadata["checksum"] = _checksum(metadata, sorted(tensors.items()))
    with replacing(path, durable=True) as scratch, scratch.open("wb") as file:
        _write(file, metadata, tensors)


def _write(file: BinaryIO, metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> None:
    """The library either copies the whole file in memory twice, or writes through a scratch file of its own that only
    its owner can read, and that nothing would remove after a kill.
    """
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # so that every tensor is aligned
    ends = itertools.pairwise(itertools.accumulate((tensors[name].nbytes for name in names), initial=0))
    entries = {
        name: {"dtype": _type_name(tensors[name].dtype), "shape": tensors[name].shape, "data_offsets": offsets}
        for name, offsets in zip(names, ends, strict=True)
    }
    header = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    file.writelines(_bytes_of(tensors[name]) for name in names)


def _type_name(dtype: np.dtype[Any]) -> str:
    return {"bool": "BOOL", "bfloat16": "BF16"}.get(dtype.name, f"{dtype.kind.upper()}{8 * dtype.itemsize}")


def _bytes_of(value: np.ndarray) -> memoryview:
    """In C order, without a copy where they already are."""
    return value.ravel().view(np.uint8).data


def load(path: Path) -> Checkpoint:
    with _opened(path) as file:
        metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    record = _verified(path, metadata, sorted(tensors.items()))
    return Checkpoint(path, record, tensors, metadata["checksum"], release=metadata.get("gan_dist_version", ""))


def is_foreign(path: Path) -> bool:
    """Whether a whole safetensors file has none of our metadata."""
    with _opened(path) as file:
        return not _OURS & (file.metadata() or {}).keys()


def verify(path: Path) -> Record:
    """Like `load`, with one tensor in memory at a time."""
    with _opened(path) as file:
        return _verified(path, file.metadata() or {}, ((name, file.get_tensor(name)) for name in sorted(file.keys())))


def _verified(path: Path, metadata: dict[str, str], tensors: Iterable[tuple[str, np.ndarray]]) -> Record:
    if not metadata.keys() & _OURS:
        raise Damaged(f"{path} is damaged, or is not a checkpoint of gan_dist: it has none of our metadata.")
    if metadata.get("checksum") != _checksum(metadata, tensors):
        raise Damaged(f"{path} is damaged: its checksum does not match.")
    return _record(path, metadata)


def peek(path: Path) -> Record:
    """Read only the metadata. The checksum is verified only if the file claims another format version."""
    with _opened(path) as file:
        metadata = file.metadata() or {}
    return _record(path, metadata) if metadata.get("format_version") == str(FORMAT_VERSION) else verify(path)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from None


def _record(path: Path, metadata: dict[str, str]) -> Record:
    try:
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise UsageError(
                f"{path} has format {metadata['format_version']}, from a newer gan_dist. Upgrade to read it."
            )
        fields = {f.name: f.type is str for f in dataclasses.fields(Record)}
        values: dict[str, Any] = {
            name: metadata[name] if text else json.loads(metadata[name])
            for name, text in fields.items()
            if name in metadata
        }
        record = Record(**values)
        if not isinstance(record.step, int) or (record.score and not {"protocol"} < set(record.score)):
            raise ValueError("its step or its score is missing")
        return record
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is damaged: its metadata cannot be read ({error}).") from None


def _checksum(metadata: dict[str, str], tensors: Iterable[tuple[str, np.ndarray]]) -> str:
    """The checksum is the same in every format version, so that a newer file is not taken for a damaged one.

    The tensors come in the order of their names.
    """
    digest = hashlib.sha256(json.dumps({k: v for k, v in metadata.items() if k != "checksum"}, sort_keys=True).encode())
    for name, value in tensors:
        digest.update(json.dumps([name, value.dtype.str, value.shape]).encode())
        digest.update(_bytes_of(value))
    return digest.hexdigest()
