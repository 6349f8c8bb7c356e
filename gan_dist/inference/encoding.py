"""The shards that `encode` writes. Shard i holds a fixed range of the images, whatever the number of workers."""

import math
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gan_dist import console, ownership
from gan_dist.data.dataset import check_usable, listing
from gan_dist.data.identity import outline_of
from gan_dist.data.images import crop
from gan_dist.data.images.decode import LeftOut, Unreadable
from gan_dist.data.loading import cutting
from gan_dist.data.sources.base import Source
from gan_dist.distributed.agreement import check_same
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.cluster.sharing import share_out
from gan_dist.errors import UsageError
from gan_dist.files import check_writable, remove_scratch, replacing
from gan_dist.inference.folders import digest
from gan_dist.inference.trained import Trained
from gan_dist.runtime.chunked import block_of
from gan_dist.runtime.threads import threads_in_use

_SHARD_PIXELS, _MOST_IMAGES, _LEAST_SHARDS = 2**26, 4096, 16


class Shards:
    def __init__(self, run: Trained, source: Source, sides: tuple[int, int], out: Path) -> None:
        if any(side % run.model.tiling[0] for side in sides):
            raise UsageError(f"The sides of --image-size must be multiples of {run.model.tiling[0]}.")
        crop.check_rule(source.settings.crop)
        check_usable(source)
        self._run, self._source, self._out, self._domain = run, source, out, run.model.data_spec.domains[0]
        self._cut, every = cutting.Cut(*sides, alpha=self._domain.has_alpha), np.arange(len(source))
        self._labels, self._classes = source.labels(every)
        self._size = max(1, min(_MOST_IMAGES, _SHARD_PIXELS // math.prod(sides), len(source) // _LEAST_SHARDS))
        self._count = math.ceil(len(source) / self._size)
        recipe = run.checkpoint.checksum, len(source), cutting.recipe(source, self._cut)[1:]
        self._mark, self._outline = (
            f"{ownership.mark('encode')} Set {digest(*recipe)}.",
            outline_of(source, every, None),
        )

    def write(self, cluster: Cluster) -> None:
        """All ranks call this together."""
        check_same(cluster, self._mark + self._outline, "weights or images", "Give every host the same files.")
        cluster.on_chief(self._claim)
        with ThreadPoolExecutor(1 if self._source.reads_in_order else threads_in_use()) as pool:
            found = share_out(cluster, "shards", self._count, 1, lambda rows: self._write(rows.start, pool))
        if not cluster.on_chief(lambda: all(self._path(number).exists() for number in range(self._count))):
            raise UsageError(f"Rank 0 lacks shards in {self._out}. Give a folder that all hosts share.").agreed()
        written = [own for own in found if own is not None]
        left_out = [f"{name}: {why}" for name, why in self._source.left_out()] + [x for own in written for x in own]
        if left_out:
            console.warn(f"{len(left_out)} images were left out:{listing(left_out)}")
        kept = f" {self._count - len(written):,} were already there." * (len(written) < self._count)
        console.say(f"Wrote {len(written):,} shards of up to {self._size:,} images to {self._out}.{kept}")

    def _path(self, number: int) -> Path:
        return self._out / f"shard-{number:06d}.npz"

    def _claim(self) -> None:
        """Readers take every shard of the folder, so those of another set are refused."""
        check_writable(self._out, str(self._out))
        remove_scratch(self._out)
        for path in sorted(self._out.glob("shard-*.npz")):
            if not ownership.has_text(path, self._mark):
                raise UsageError(f"{path} is of other weights, images or flags. Give another --out.")

    def _write(self, number: int, pool: ThreadPoolExecutor) -> list[str] | None:
        """Returns a line for each image that is left out, or None if the shard is already right."""
        indices = np.arange(number * self._size, min((number + 1) * self._size, len(self._source)))
        self._source.expect(indices)
        labels = None if self._labels is None else self._labels[indices].tolist()
        note = f"{self._mark} Images {digest(list(pool.map(self._identity, indices.tolist())), labels, self._classes)}."
        if self._path(number).exists() and ownership.has_text(self._path(number), note):
            return None
        left_out = list[str]()
        blocks = list(self._blocks(indices, pool, left_out)) or [self._empty_block()]
        arrays = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
        used = arrays.pop("indices")
        arrays["names"] = np.array([self._source.name(index) for index in used.tolist()], str)
        if self._labels is not None:
            arrays |= {"labels": self._labels[used], "classes": np.array(self._classes)}
        with replacing(self._path(number), durable=True) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            archive.comment = note.encode()
            for name, values in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, values)
        return left_out

    def _identity(self, index: int) -> tuple[str, int | None]:
        try:
            return self._source.name(index), self._source.checksum(index)
        except (Unreadable, LeftOut):
            return self._source.name(index), None

    def _empty_block(self) -> dict[str, np.ndarray]:
        found = self._encoded({0: np.zeros([*self._cut[:2], self._domain.channels], np.float32)})
        return {name: values[:0] for name, values in found.items()}

    def _encoded(self, images: dict[int, np.ndarray]) -> dict[str, np.ndarray]:
        run = self._run
        with run.placed():
            encode = run.compiled.chunked(run.model.encoded, pixels=math.prod(self._cut[:2]))
            return encode(np.array(list(images.values()))) | {"indices": np.array(list(images))}

    def _blocks(
        self, indices: np.ndarray, pool: ThreadPoolExecutor, left_out: list[str]
    ) -> Iterator[dict[str, np.ndarray]]:
        source, pixels = self._source, math.prod(self._cut[:2])
        for block in np.split(indices, range(block_of(pixels), len(indices), block_of(pixels))):
            images, cut = {}, pool.map(lambda at: cutting.cut_out(source, self._cut, at, False), block)
            for index, one in zip(block, cut, strict=True):
                if isinstance(one, cutting.Cutting):
                    images[index] = self._domain.coding.to_floats(one.pixels, self._domain.channels)
                elif isinstance(one, Unreadable) and not source.settings.skip_bad:
                    raise UsageError(f"{source.name(index)} cannot be read: {one}. --skip-bad leaves it out.")
                else:
                    left_out.append(f"{source.name(index)}: {one}")
            if images:
                yield self._encoded(images)
