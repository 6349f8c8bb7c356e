"""Images in containers, written by the libraries that users write them with."""

import io
import json
import tarfile
import zipfile

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from gan_dist.data.loading import cache
from gan_dist.data.loading.cutting import Cut
from gan_dist.data.loading.stream import Streamed
from gan_dist.data.sources.opening import open_source
from gan_dist.settings.reading import ReadingSettings


def png(pixels):
    return imagecodecs.png_encode(np.ascontiguousarray(pixels))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_tar(path, files, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = f"w:{path.suffix[1:]}" if path.suffix in (".gz", ".bz2", ".xz") else "w"
    with tarfile.open(path, mode, **options) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def write_parquet(path, images, labels, **options):
    about = {"info": {"features": {"label": {"names": ["ant", "bee", "cow"], "_type": "ClassLabel"}}}}
    table = pa.table({"image": [{"bytes": image, "path": None} for image in images], "label": labels})
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
    pq.write_table(table, path, use_dictionary=False, write_batch_size=16, **options)
    return path


def write_records(path, examples, compression=None):
    """Each example is a dictionary of bytes, whole numbers and lists of those."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as file:
        for features in examples:
            example = tf.train.Example()
            for name, value in features.items():
                feature, values = example.features.feature[name], value if isinstance(value, list) else [value]
                kind = {bytes: feature.bytes_list, float: feature.float_list}.get(type(values[0]), feature.int64_list)
                kind.value.extend(values)
            file.write(example.SerializeToString())
    return path


def write_shards(folder, contents, labels, kind, count=3):
    """One set in the order given, in `count` files."""
    for shard, rows in enumerate(np.array_split(np.arange(len(contents)), count)):
        pairs = [(contents[row], int(labels[row])) for row in rows]
        if kind.startswith("tar") or kind == "zip":
            files = {f"{at:04}.png": content for at, (content, _) in enumerate(pairs)}
            files |= {f"{at:04}.cls": b"%d" % label for at, (_, label) in enumerate(pairs)}
            (write_zip if kind == "zip" else write_tar)(folder / f"{shard:03}.{kind}", dict(sorted(files.items())))
        elif kind == "parquet":
            write_parquet(folder / f"{shard:03}.parquet", *zip(*pairs, strict=True))
        else:
            examples = [{"image": content, "label": label} for content, label in pairs]
            write_records(folder / f"train-{shard:05}-of-{count:05}", examples, "GZIP" if "gz" in kind else None)
    return folder


def streamed(data, size=8, **options):
    return Streamed(open_source(str(data), ReadingSettings(**options)), Cut(size, size), threads=2)


def check(data, images, labels=None, classes=None, held_out=False, **options):
    """The cache and the stream both give these images and labels. Returns the cache's summary."""

    def source():
        return open_source(str(data), ReadingSettings(**options), held_out=held_out)

    side = source().natural_size()
    stream, cached = Streamed(source(), Cut(side, side), threads=2), cache.load(source(), side)
    for dataset in (cached, stream):
        np.testing.assert_array_equal(dataset.take(np.arange(len(dataset)), dataset.channels), images)
        assert (None if dataset.labels is None else dataset.labels.tolist()) == labels
        assert classes in (None, dataset.summary.classes)
    assert (stream.summary.identity.outline, stream.summary.reading) == (
        cached.summary.identity.outline,
        cached.summary.reading,
    )
    return cached.summary
