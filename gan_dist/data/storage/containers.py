"""The members of containers (tar, zip and so on) as one tree. Processes that share a cache share the listing work."""

import contextlib
import functools
import itertools
import math
import posixpath
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gan_dist.cache import Cache, holding, key_of, may_remove, share
from gan_dist.data import splits
from gan_dist.data.images import decode
from gan_dist.data.storage import formats, listing, places, ranges, tree
from gan_dist.data.storage.listing import About, Entry, Listing
from gan_dist.data.storage.shard import Shard
from gan_dist.data.storage.tree import Tree
from gan_dist.errors import UsageError
from gan_dist.files import cache_folder, remove_scratch

_TFRECORD, _ZIP = formats.FORMATS["TFRecord"], formats.FORMATS["zip"]
_FEW_PICTURES = 10
"""Up to this many images beside much larger shards are taken for illustrations of the data set's web page."""
_LEVEL = re.compile(r"(.*)-r(\d\d)\.tfrecords$")
_ONE_OF = re.compile(r"(.*)-\d+-of-(\d+)[^/]*$")
_NUMBERED = re.compile(r"(.*[-_./])(\d{2,})(\.[a-z.]+\d?)$")
_SMALL_ZIP = 2**28
"""A zip smaller than this has a directory that is quick to read, so its listing is not cached."""
_REMOTE_SHARDS, _SNIFFED, _MOST_FAMILIES, _MOST_UNNAMED = 8, 3, 256, 20_000
_FOR_THE_TREE = ("classes", "from", "host", "location", "stamp")


def zip_among(files: Tree) -> list[Shard]:
    """The zip file, if `files` is a single zip. Otherwise an empty list."""
    if not files.is_one_file:
        return []
    entry = files.entries[0]
    if not _ZIP.suffix.search(entry.name):
        with files.stream(entry, 4) as file:
            if not _ZIP.recognises(file) or entry.name.lower().endswith(".npz"):
                return []
    return [Shard(_ZIP, files.label, files.file_of(entry), _home(files))]


def shards_among(files: Tree, key: str | None) -> list[Shard]:
    """The containers in `files`, if they hold the data. Unless they are shards of one set, each becomes a folder."""
    found = files.cache.values(("containers", files.view), lambda: _survey(files))
    entries, kinds = list(files.entries.at(found["rows"])), [formats.FORMATS[name] for name in found["formats"]]
    stems = [kind.suffix.sub("", entry.name) for entry, kind in zip(entries, kinds, strict=True)]
    are_shards, home, shards = splits.are_shards(stems), _home(files), []
    for entry, kind, stem in zip(entries, kinds, stems, strict=True):
        folder, name = posixpath.split(entry.name if kind is _TFRECORD else stem)
        if are_shards or not kind.has_paths:
            folder, prefix = posixpath.join(folder, splits.kind_of(name) or ""), f"{name}-"
        else:
            folder, prefix = stem, ""
        unzip = functools.partial(files.stream, entry) if entry.shard >= 0 else None
        own_key = key if kind is _TFRECORD else None
        shards.append(Shard(kind, files.describe(entry), files.file_of(entry), home, unzip, folder, prefix, own_key))
    return shards


def _survey(files: Tree, most: float = _MOST_UNNAMED) -> About:
    """Find the containers. Only `most` files of unknown suffix are examined, unless those include TFRecord files."""
    pictures, weight, is_unpacked, others = 0, 0, False, list[tuple[int, Entry]]()
    for row, entry in enumerate(files.entries):
        if decode.named_like_image(entry.name):
            pictures, weight = pictures + 1, weight + entry.size
        elif len(others) < most or formats.named(entry.name):
            others.append((row, entry))
            is_unpacked |= entry.name.endswith("/data_batch_1")
        if pictures > _FEW_PICTURES or is_unpacked:
            return {"rows": np.zeros(0, int), "formats": []}
    kinds = {row: kind for row, entry in others if (kind := formats.named(entry.name))}
    takes_zips = places.is_pattern(files.label) and not files.shards  # in a folder, a zip is left from a download
    kinds = {row: kind for row, kind in kinds.items() if (takes_zips or kind is not _ZIP)}
    records = _records_by_content(files, [(row, entry) for row, entry in others if row not in kinds])
    if records and len(others) >= most:
        return _survey(files, math.inf)
    # Beside each tar, img2dataset writes a parquet file that only describes it.
    described = {f"{entry.name[:-4]}.parquet" for _, entry in others if entry.name.endswith(".tar")}
    kinds |= dict.fromkeys(records, _TFRECORD)
    others = [(row, entry) for row, entry in others if entry.name not in described]
    chosen = _largest_level([(row, entry) for row, entry in others if row in kinds])
    is_sharded = any(entry.name.endswith(".tar") or not kinds[row].has_paths for row, entry in chosen)
    if pictures and not (is_sharded and sum(entry.size for _, entry in chosen) > 4 * weight + 2**15):
        chosen = []
    return {"rows": np.array([row for row, _ in chosen], int), "formats": [kinds[row].name for row, _ in chosen]}


def _records_by_content(files: Tree, others: Sequence[tuple[int, Entry]]) -> list[int]:
    """Detect TFRecord files by content. Names that differ only in digits go together, so damaged files count too."""
    families = defaultdict(list)
    for row, entry in others:
        families[re.sub(r"\d+", "0", entry.name)].append((row, entry))

    def holds_records(family: list[tuple[int, Entry]]) -> bool:
        for _, entry in [member for member in family if member[1].size][:_SNIFFED]:
            with contextlib.suppress(OSError), files.stream(entry, 1024) as file:
                if _TFRECORD.recognises(file):
                    return True
        return False

    largest = sorted(families.values(), key=lambda family: -max(entry.size for _, entry in family))
    if not any(files.map(holds_records, largest[:_MOST_FAMILIES])):
        return []
    verdicts = files.map(holds_records, largest)
    return [row for family, verdict in zip(largest, verdicts, strict=True) if verdict for row, _ in family]


def _largest_level(entries: Sequence[tuple[int, Entry]]) -> list[tuple[int, Entry]]:
    """Keep the highest resolution. StyleGAN stores a data set at every power of two, as in set-r08.tfrecords."""
    levels = [_LEVEL.match(entry.name) for _, entry in entries]
    last = {level[1]: level[2] for level in levels if level}
    return [pair for pair, level in zip(entries, levels, strict=True) if not level or last[level[1]] == level[2]]


def _home(files: Tree) -> Path:
    return cache_folder("shards") / key_of(files.root)


def index(shards: Sequence[Shard], unpack: bool) -> None:
    """List the shards that have no listing yet. With `unpack`, also unpack those that cannot be read by offset."""
    home = shards[0].home
    with holding(home / "lock", wait=False) as is_alone:
        if is_alone:  # so any scratch files are those of killed processes
            remove_scratch(home)
    with holding(home / "lock", shared=True):
        threads = _REMOTE_SHARDS if shards[0].file.is_remote else 1
        share("indexing", home, [shard.content for shard in shards], lambda at: shards[at].index(unpack), threads)


def _remove_outdated(shards: Sequence[Shard]) -> None:
    """Remove the cached listings and unpacked copies of containers that have changed or gone."""
    home, current = shards[0].home, {shard.content for shard in shards}
    stamp_now = functools.cache(lambda location: (found := ranges.find(location)) and found.stamp)
    for path in list(home.glob("*.members")):
        content = path.name.partition(".")[0]
        if content in current or (listed := Listing.load(path, mapped=False)) is None:
            continue
        with contextlib.suppress(OSError):  # another process is removing the same files
            if may_remove(path, listed.about["host"]) and stamp_now(listed.about["location"]) != listed.about["stamp"]:
                shutil.rmtree(home / f"{content}.picked", ignore_errors=True)
                for own in (home / f"{content}.unpacked", home / "locks" / content, path):
                    own.unlink(missing_ok=True)


def contents(files: Tree, shards: Sequence[Shard], unpack: bool) -> Tree:
    """With `unpack` false, members are unpacked only when opened."""
    cache = Cache.of(("contents", files.label, files.shards != (), shards[0].key), [shard.name for shard in shards])
    entries = listing.existing(cache)
    if entries is None:
        parts = _parts(shards, unpack)
        if sum(map(len, parts)) < tree.MANY and not files.is_remote:
            cache = Cache()
        entries = listing.cached(cache, (), lambda: (_merged(parts), _about(parts)))
    for shard, about in zip(shards, entries.about["shards"], strict=True):
        shard.about = about
    if len(features := {shard.about["feature"] for shard in shards if "feature" in shard.about}) > 1:
        names = " and ".join(sorted(features))
        raise UsageError(f"The shards of {files.label} hold images as {names}. Name the one to read with --array-key.")
    if unpack and (lacking := [shard for shard in shards if shard.lacks_copy(shard.about)]):
        index(lacking, unpack)
    labels = [(e.name, e.stamp) for e in files.entries if e.name.endswith((".labels", ".labels.txt"))]
    version = key_of(
        labels, len(files.entries), [(shard.name[24:], shard.about.get("version", shard.content)) for shard in shards]
    )
    paths = [*(shard.label for shard in shards), *(posixpath.join(files.label, name) for name in files.left_out)]
    gaps = [] if files.is_one_file or places.is_pattern(files.label) else list(_gaps(paths))
    remarks = _remarks(shards, [text for text, _ in gaps])
    return Tree(files.label, files.root, entries, version, cache, shards, holder=files, remarks=remarks, gaps=gaps)


def _gaps(paths: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
    """Sets such as train-00001-of-00004, or shard-000.tar and shard-003.tar. Names may also count images by tens."""
    sets: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for at, path in enumerate(paths):
        if named := _ONE_OF.match(path):
            sets[named[1], int(named[2])][at] = ""
        elif named := _NUMBERED.match(path):
            sets[f"{named[1]}*{named[3]}", 0][at] = named[2]
    for (stem, total), own in sets.items():
        if (
            not total
            and min(own.values()).startswith("0")
            and math.gcd(*(numbers := list(map(int, own.values())))) % 10
        ):
            total = max(numbers) - min(numbers) + 1
        if len(own) < total:
            yield f"Only {len(own)} of the {total} shards of {stem} are there.", list(own)


def _remarks(shards: Sequence[Shard], more: Sequence[str]) -> list[str]:
    found = [*(shard.about["remark"] for shard in shards if "remark" in shard.about), *more]
    return found if len(found) <= 10 else [*found[:10], f"The like holds for {len(found) - 10} more."]


def _parts(shards: Sequence[Shard], unpack: bool) -> list[Listing]:
    first = shards[0]
    if len(shards) == 1 and first.format is _ZIP and first.file.size < _SMALL_ZIP and not first.file.is_remote:
        about: About = {}
        return [Listing.of(listing.in_order(first.members(about)), about)]
    _remove_outdated(shards)
    parts = [shard.listed() for shard in shards]
    if missing := [shard for shard, part in zip(shards, parts, strict=True) if part is None]:
        index(missing, unpack)
    found = [shard.listed() if part is None else part for shard, part in zip(shards, parts, strict=True)]
    if None in found:  # another job has removed the listing as outdated
        raise shards[found.index(None)].file.changed()
    return [part for part in found if part is not None]


def _merged(parts: Sequence[Listing]) -> Iterator[Entry]:
    ends = [(part[0].name, part[len(part) - 1].name) for part in parts if len(part)]
    numbered = [part.in_shard(number) for number, part in enumerate(parts)]
    if all(before[1] < after[0] for before, after in itertools.pairwise(ends)):  # as shards usually are
        return (entry for part in numbered for entry in part)
    return listing.merged(numbered)


def _about(parts: Sequence[Listing]) -> About:
    abouts = [part.about for part in parts]
    return {
        "shards": [{key: value for key, value in about.items() if key not in _FOR_THE_TREE} for about in abouts],
        "classes": {label: name for about in abouts for label, name in about.get("classes", {}).items()},
        "from": max((about["from"] for about in abouts if "from" in about), default=None),
    }
