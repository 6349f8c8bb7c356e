"""--stream: the start on a million images, decoding against the peers, and a slow object store.

streaming.py [start] [decoding] [store]; by default all three.
"""

import io
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import skimage.data
from common import HERE, call
from PIL import Image
from scale import watch

from gan_dist.data.sources.arrays.named import SAMPLE

ROUNDS = 5


def jpeg(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def write_tars(folder: Path, pictures: Sequence[bytes], shards: int, each: int) -> Path:
    """As WebDataset writes them, with a PAX header for each member's time. The shards differ only in name."""
    folder.mkdir()
    with tarfile.open(first := folder / "000000.tar", "w") as archive:
        for index in range(each):
            for suffix, content in (("cls", b"%d" % (index % 10)), ("jpg", pictures[index % len(pictures)])):
                member = tarfile.TarInfo(f"{index * 2654435761 % 2**32:010}.{suffix}")
                member.size, member.mtime = len(content), 1.5
                archive.addfile(member, io.BytesIO(content))
    for shard in range(1, shards):
        shutil.copy(first, folder / f"{shard:06}.tar")
    return folder


def photos() -> list[bytes]:
    """256-pixel parts of the photos that come with scikit-image."""
    sources, random = (
        [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()],
        np.random.default_rng(0),
    )
    corners = [(one, *random.integers(0, np.array(one.shape[:2]) - 256)) for one in sources * 100]
    return [jpeg(one[top : top + 256, left : left + 256]) for one, top, left in corners]


def start(work: Path) -> None:
    small, cache = [jpeg(pixels) for pixels in np.load(SAMPLE)["images"][:1000]], work / "cache"
    print("images   index  seconds to step 1  private MB  disk bytes an image")
    for shards in (0, 100, 1000):
        data = ["--stream", "--data", str(write_tars(work / "tars", small, shards, 1000))] if shards else []
        for state in ["cold", "warm"] * 3:
            if state == "cold":
                shutil.rmtree(cache, ignore_errors=True)
            seconds, memory = watch([*data, "--steps=100", "--log-every=1"], work / "run")
            shutil.rmtree(work / "run")
            used = sum(512 * path.stat().st_blocks for path in cache.rglob("*"))
            disk = f"{used / shards / 1000:.0f}" if shards else ""
            print(
                f"{1000 * shards or 'bundled':<11}{state:<7}{seconds:<19.1f}{max(memory.values()):<12.0f}{disk}",
                flush=True,
            )
        shutil.rmtree(work / "tars", ignore_errors=True)


def compare(contenders: dict[str, Iterable[object]]) -> None:
    """Each on the first core, in turn. The ratios are the first one's to each."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, words in contenders.items():
            rates[name].append(float(call("taskset", "-c", "0", *words).split()[-1]))
    first = next(iter(rates.values()))
    for name, own in rates.items():
        ratios = np.divide(first, own)
        spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"{name:<32}{statistics.median(own):>7.0f} pictures/s   {spread}", flush=True)


def decoding(work: Path) -> None:
    import tensorflow as tf

    pictures, loader = photos(), [sys.executable, HERE / "peers" / "loaders.py"]
    tars = write_tars(work / "photos", pictures, 10, 600)
    (records := work / "records").mkdir()
    for shard in range(10):
        with tf.io.TFRecordWriter(str(records / f"train-{shard:05}-of-00010")) as file:
            for index in range(600):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(pictures[index % len(pictures)])
                example.features.feature["label"].int64_list.value.append(index % 10)
                file.write(example.SerializeToString())
    compare(
        {
            "ours, tars": [*loader, "ours", tars],
            "ours, TFRecord": [*loader, "ours", records],
            "webdataset with Pillow": [*loader, "webdataset", tars],
            "tf.data": [*loader, "tf.data", records],
            "tf.data with the exact DCT": [*loader, "tf.data-exact", records],
        }
    )


def store(work: Path) -> None:
    """The server and the relay that delays it have the second core."""
    sys.path.append(str(HERE.parent / "tests"))
    import s3

    os.sched_setaffinity(0, {1})
    tars = write_tars(work / "objects", photos(), 10, 600)
    with s3.Minio(work / "minio") as server, s3.Delay(server.port, 0.02) as slow, s3.Delay(server.port, 0) as relay:
        os.environ.update(server.env)
        loader = [sys.executable, HERE / "peers" / "loaders.py", "ours", server.upload(tars, "photos")]
        ports = {"20 ms added": slow.port, "the same relay, nothing added": relay.port, "no relay": server.port}
        compare({name: ["env", f"AWS_ENDPOINT_URL=http://127.0.0.1:{port}", *loader] for name, port in ports.items()})


if __name__ == "__main__":
    for part in (start, decoding, store):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["GAN_DIST_CACHE"] = f"{scratch}/cache"
                part(Path(scratch))
