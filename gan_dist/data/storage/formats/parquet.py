"""Parquet, as Hugging Face stores images. It is unpacked into frames: one of metadata, then one for each row."""

import json
import re
import struct
from collections.abc import Iterator
from typing import IO

from gan_dist.data.images import decode
from gan_dist.data.storage.formats.base import BLOCK, Damaged, Format
from gan_dist.data.storage.listing import About, Entry
from gan_dist.errors import UsageError, require

_LABELS = ("label", "labels", "fine_label", "class")
_ROWS = 64
_FRAME = struct.Struct("<IQ")
"""A frame's header: the lengths of its JSON text and of the image that follows the text."""


class Parquet(Format):
    name = "parquet"
    suffix = re.compile(r"\.parquet$", re.IGNORECASE)
    has_paths = False

    def unpacked(self, file: IO[bytes], label: str, key: str | None) -> Iterator[bytes]:
        require("Reading parquet files", "formats", "pyarrow")
        import pyarrow

        try:
            yield from _frames(file, label)
        except (pyarrow.ArrowException, ValueError, AttributeError) as error:
            raise Damaged(error) from None

    def members(self, file: IO[bytes], label: str, key: str | None, about: About) -> Iterator[Entry]:
        position, number = 0, -1
        while frame := file.read(_FRAME.size):
            length, size = _FRAME.unpack(frame)
            text, position = file.read(length).decode(), position + _FRAME.size + length
            if number < 0:
                about |= json.loads(text)
            else:
                hint = decode.hint_of(file.read(min(size, decode.HEAD)))
                name = f"{number:09d}.{about['column']}.png"  # decoding ignores the suffix
                yield Entry(name, label=text, offset=position, length=size, size=size, hint=hint)
            position, number = file.seek(position + size), number + 1

    def is_verbatim(self, entry: Entry) -> bool:
        return True


def _frames(file: IO[bytes], label: str) -> Iterator[bytes]:
    import pyarrow as pa
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True)
    schema = table.schema_arrow
    images = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    images = images or [f.name for f in schema if f.type in (pa.binary(), pa.large_binary())]
    if not images:
        raise UsageError(f"{label} has no column of image files, only {', '.join(schema.names)}. Save them as PNG.")
    image, labels = "image" if "image" in images else images[0], [n for n in _LABELS if n in schema.names][:1]
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = features.get(labels[0], {}).get("names", []) if labels else []
    origin = f"the column {labels[0]}" if labels else "its columns"
    yield _frame({"column": image, "from": origin, "classes": dict(enumerate(names))})
    count = 0
    for batch in table.iter_batches(_ROWS, columns=[image, *labels], use_threads=False):
        for row in batch.to_pylist():
            value, content = row[labels[0]] if labels else None, row[image]
            content = content["bytes"] if isinstance(content, dict) else content
            yield _frame(value if isinstance(value, int | str) and value != -1 else None, content or b"")
        count += len(batch)
    if count != table.metadata.num_rows:
        raise Damaged(f"only {count:,} of its {table.metadata.num_rows:,} rows can be read")


def _frame(note: object, content: bytes = b"") -> bytes:
    text = json.dumps(note).encode()
    return _FRAME.pack(len(text), len(content)) + text + content
