"""Container formats that hold many images, a module for each. Caching and streaming read them through `Format`."""

from gan_dist.data.storage.formats.base import Format
from gan_dist.data.storage.formats.parquet import Parquet
from gan_dist.data.storage.formats.tar import Tar
from gan_dist.data.storage.formats.tfrecord import TFRecord
from gan_dist.data.storage.formats.zip import Zip

FORMATS: dict[str, Format] = {format.name: format for format in (Tar(), Parquet(), TFRecord(), Zip())}


def named(name: str) -> Format | None:
    return next((format for format in FORMATS.values() if format.suffix.search(name)), None)
