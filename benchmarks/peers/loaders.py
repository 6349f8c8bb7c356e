"""loaders.py NAME DATA: images a second, as shuffled uint8 batches of 256 pixels with their labels."""

import glob
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

BATCH, SIDE, SECONDS = 32, 256, 6.0


def ours(data: str) -> Iterator[Any]:
    from gan_dist.data.loading.cutting import Cut
    from gan_dist.data.loading.feed import Feed
    from gan_dist.data.loading.stream import Streamed
    from gan_dist.data.sources.opening import open_source
    from gan_dist.data.spec import DataSpec, Domain
    from gan_dist.settings.reading import ReadingSettings

    dataset = Streamed(open_source(data, ReadingSettings()), Cut(SIDE, SIDE), threads=2)
    ahead = Feed(DataSpec((Domain("", SIDE, SIDE, 3),)), [dataset], 0, BATCH, range(BATCH)).ahead(
        0, lambda reals: reals
    )
    try:
        while True:
            yield next(ahead)
    finally:
        ahead.close()


def webdataset(data: str) -> Iterator[Any]:
    import webdataset

    shards = webdataset.WebDataset(sorted(glob.glob(f"{data}/*.tar")), shardshuffle=100)
    batches = shards.shuffle(1000).decode("rgb8").to_tuple("jpg", "cls").batched(BATCH, partial=False)
    return itertools.chain.from_iterable(itertools.repeat(batches))


def tf_data(data: str, dct: str) -> Iterator[Any]:
    import tensorflow as tf

    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        example = tf.io.parse_single_example(record, features)
        return tf.io.decode_jpeg(example["image"], 3, dct_method=dct), example["label"]

    records = tf.data.TFRecordDataset(sorted(glob.glob(f"{data}/*"))).repeat().shuffle(1000)
    return iter(records.map(parse, tf.data.AUTOTUNE).batch(BATCH).prefetch(2))


def main(name: str, data: str) -> None:
    dcts = {"tf.data": "", "tf.data-exact": "INTEGER_ACCURATE"}
    batches = tf_data(data, dcts[name]) if name in dcts else {"ours": ours, "webdataset": webdataset}[name](data)
    for _ in range(20):
        next(batches)
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        next(batches)
        count += BATCH
    print(count / (time.perf_counter() - began))


if __name__ == "__main__":
    main(*sys.argv[1:])
