"""TFRecord files of tf.train.Example: an encoded image with its label, or raw pixels with their shape."""

import functools
import io
import json
import math
import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c
import numpy as np

from gan_dist.data.images import decode
from gan_dist.data.storage.formats.base import UNKNOWN_LABEL, Damaged, Format, decompressed
from gan_dist.data.storage.listing import About, Entry
from gan_dist.errors import UsageError, suggest

_HEADER, _FOOTER = struct.Struct("<QI"), 4
_PICTURES = ("image", "image/encoded", "image_raw", "img", "img_raw", "data", "encoded", "jpg", "png")
_LABELS = ("label", "image/class/label", "fine_label", "class", "target", "labels")
_NAMES = ("image/class/synset", "image/class/text")
_SIDES = (("height", "width"), ("image/height", "image/width"), ("rows", "cols"), ("img_height", "img_width"))
_LARGEST = 2**31
Features = Any


class TFRecord(Format):
    name = "TFRecord"
    suffix = re.compile(r"\.tfrec(ords?)?(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
    has_paths = False

    def recognises(self, file: IO[bytes]) -> bool:
        if (head := file.read(1024)).startswith(b"\x1f\x8b") and _length(head) is None:
            try:
                head = zlib.decompressobj(31).decompress(head, _HEADER.size)
            except zlib.error:
                return False
        return _length(head) is not None

    def unpacked(self, file: IO[bytes], label: str, key: str | None) -> Iterator[bytes] | None:
        return None if _length(file.read(_HEADER.size)) is not None else decompressed(file)

    def members(self, file: IO[bytes], label: str, key: str | None, about: About) -> Iterator[Entry]:
        position, number, alike, unknown = 0, 0, None, Counter[int]()
        about |= {"classes": {}, "from": "its features"}
        while header := file.read(_HEADER.size):
            if (length := _length(header)) is None or length > _LARGEST:
                raise Damaged("it is cut short" if len(header) < _HEADER.size else f"record {number} is damaged")
            name, position = f"{number:09d}.png", position + _HEADER.size  # decoding ignores the suffix
            if alike and alike.length == length + _FOOTER:  # skip StyleGAN's large, uniform raw records
                file.seek(position + length)
                entry, is_whole = alike._replace(name=name, offset=position), len(file.read(_FOOTER)) == _FOOTER
            else:
                span = file.read(length + _FOOTER)
                entry, is_whole = _described(span, name, position, label, key, about), len(span) == length + _FOOTER
                alike = entry if about.get("is_raw") and entry.label == "null" else None
            if not is_whole:
                raise Damaged("it is cut short")
            unknown.update([entry.size] if entry.size and entry.hint == decode.Hint.FOREIGN else [])
            yield entry
            position, number = position + entry.length, number + 1
        if len(unknown) == 1 and unknown.total() > max(1, number / 2):
            raise UsageError(
                f"The records of {label} seem to hold raw pixels, {min(unknown):,} bytes each, of a size or a type "
                "that they do not state. Write PNG or JPEG files into them, or uint8 pixels beside height and width."
            )
        if not number:
            about["remark"] = f"{label} holds no records."

    def open(self, span: IO[bytes], entry: Entry, about: About) -> IO[bytes]:
        features = _features(span.read())
        if about.get("feature") not in features:
            raise OSError("its record has no image")
        return io.BytesIO(_picture(features, about["feature"])[0])


def _described(span: bytes, name: str, offset: int, label: str, key: str | None, about: About) -> Entry:
    """The entry for one record. A damaged record is listed too, so that it is reported as unreadable."""
    try:
        features = _features(span)
    except OSError:
        return Entry(name, label=UNKNOWN_LABEL, offset=offset, length=len(span))
    if "feature" not in about:
        about["feature"] = _picture_key(features, key, label)
    content, is_raw = _picture(features, about["feature"]) if about["feature"] in features else (b"", False)
    about.setdefault("is_raw", is_raw)
    value = None
    if found := next((name for name in _LABELS if name in features), None):
        value, about["from"] = _single(features[found]), f"the feature {found}"
    if value is not None and (found := next((name for name in _NAMES if name in features), None)):
        about["classes"][str(value)] = _single(features[found]) or str(value)
    return Entry(name, "", json.dumps(value), -1, offset, len(span), len(content), 0, decode.hint_of(content))


def _picture_key(features: Features, key: str | None, label: str) -> str:
    texts = sorted(name for name in features if features[name].bytes_list.value)
    if key:
        if key not in texts:
            raise UsageError(f"The records of {label} have no feature {key!r} of bytes. {suggest(key, texts)}")
        return key
    pictures = [name for name in texts if decode.hint_of(_picture(features, name)[0]) != decode.Hint.FOREIGN]
    # A feature's name counts for more than its content, since this record's image may be damaged.
    if usual := [name for name in _PICTURES if name in (pictures if name == "data" else texts)]:
        return usual[0]
    if len(pictures) == 1:
        return pictures[0]
    if pictures:
        raise UsageError(f"The records of {label} hold {', '.join(pictures)}. Name the images with --array-key.")
    raise UsageError(
        f"The records of {label} hold no image, only {', '.join(sorted(features)) or 'nothing'}. "
        "Write each as the bytes of a PNG or JPEG file, in a feature named image."
    )


def _picture(features: Features, key: str) -> tuple[bytes, bool]:
    """The bytes of an image file, and whether the record held raw pixels. StyleGAN stores those channels first."""
    content = next(iter(features[key].bytes_list.value), b"")
    shapes: list[list[Any]] = [list(features["shape"].int64_list.value)] if "shape" in features else []
    shapes += [[_single(features[name]) for name in names] for names in _SIDES if all(n in features for n in names)]
    shapes = [[*shape, *more] for shape in shapes for more in ([(1,), (3,)] if len(shape) == 2 else [()])]
    for shape in shapes:
        if len(shape) == 3 and all(isinstance(n, int) and n > 0 for n in shape) and math.prod(shape) == len(content):
            pixels = np.frombuffer(content, np.uint8).reshape(shape)
            pixels = pixels.transpose(1, 2, 0) if shape[0] in (1, 3) and shape[2] not in (1, 3) else pixels
            if pixels.shape[2] in (1, 3) and not _is_encoded(content):
                height, width, channels = pixels.shape
                return b"P%d %d %d 255\n" % (5 + channels // 3, width, height) + pixels.tobytes(), True
    return content, False


def _is_encoded(content: bytes) -> bool:
    """A file's length may equal the number of its pixels by chance."""
    return content.startswith(b"\x89PNG\r\n") or (content.startswith(b"\xff\xd8\xff") and content.endswith(b"\xff\xd9"))


def _single(feature: Any) -> int | str | None:
    """The feature's only value, or None. TensorFlow Datasets writes -1 for an unknown label, which gives None too."""
    values = [*feature.int64_list.value, *(text.decode(errors="replace") for text in feature.bytes_list.value)]
    return values[0] if len(values) == 1 and values != [-1] else None


def _length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, crc = _HEADER.unpack_from(header)
    return length if crc == _masked_crc(header[:8]) else None


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _features(span: bytes) -> Features:
    from google.protobuf.message import DecodeError

    if _masked_crc(record := span[:-_FOOTER]) != int.from_bytes(span[-_FOOTER:], "little"):
        raise OSError("its record's checksum does not match")
    try:
        return _example().FromString(record).features.feature
    except DecodeError:
        raise OSError("its record is no tf.train.Example") from None


@functools.cache
def _example() -> Any:
    """Define tf.train.Example here, without its float lists, since importing TensorFlow takes seconds."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    field = descriptor_pb2.FieldDescriptorProto

    def message(name: str, **fields: dict[str, Any]) -> Any:
        return file.message_type.add(name=name, field=[field(name=key, **more) for key, more in fields.items()])

    message("Bytes", value=dict(number=1, type=field.TYPE_BYTES, label=field.LABEL_REPEATED))
    message("Ints", value=dict(number=1, type=field.TYPE_INT64, label=field.LABEL_REPEATED))
    message("Feature", bytes_list=dict(number=1, type_name="Bytes"), int64_list=dict(number=3, type_name="Ints"))
    features = message("Features", feature=dict(number=1, type_name="FeatureEntry", label=field.LABEL_REPEATED))
    pair = [field(name="key", number=1, type=field.TYPE_STRING), field(name="value", number=2, type_name="Feature")]
    features.nested_type.add(name="FeatureEntry", field=pair, options=dict(map_entry=True))
    message("Example", features=dict(number=1, type_name="Features"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
