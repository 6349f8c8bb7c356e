"""backup.json, the index of a backup, and the names of the files that belong in one."""

import dataclasses
import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gan_dist import remote, urls
from gan_dist.errors import UsageError
from gan_dist.remote.store import Listed, Store

NAME, FORMAT_VERSION = "backup.json", 1
RUN_ID = ".backup"
"""A run folder that has a backup keeps a random ID in this file, which tells the run apart from all others."""
PROBE = f".{'0' * 32}.partial"
"""Written to find out whether a store can be written. After a kill, it is removed like any scratch file."""
_CHECKPOINT = re.compile(r"checkpoints/step-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")
_CODE = re.compile(r"model\.py|modules/(?:[\w-][\w.-]*/)*[\w-][\w.-]*\.py")
_OTHERS = re.compile(
    r"config\.toml|metrics\.jsonl|scores\.jsonl|progress\.gif|report\.html|\.sound|\.healthy|\.backup"
    r"|samples/step-[0-9]{8,}\.png|tracking/\w+\.json"
)


@dataclass(frozen=True)
class Index:
    run: str
    writer: str
    """The ID of the job that wrote this index. A job that finds another ID here was replaced, and stops uploading."""
    files: dict[str, str] = field(default_factory=dict)
    """The digest of each sound file, by its path in the run folder. It is empty where it is unknown."""
    loose: list[str] = field(default_factory=list)
    """Checkpoints that the run has pruned, and that are yet to be deleted."""
    best: int | None = None
    diverged: list[list[Any]] = field(default_factory=list)
    """The step and the job of each checkpoint that the run has set aside after a divergence."""

    @property
    def steps(self) -> list[int]:
        return steps_among(self.files)


def name_of(step: int) -> str:
    return f"checkpoints/step-{step:08d}.safetensors"


def steps_among(names: Iterable[str]) -> list[int]:
    return sorted(step for step in map(step_of, names) if step is not None)


def step_of(name: str) -> int | None:
    return int(match[1]) if (match := _CHECKPOINT.fullmatch(name)) else None


def is_code(name: str) -> bool:
    return bool(_CODE.fullmatch(name))


def is_kept(name: str) -> bool:
    """Whether a file of a run folder belongs in its backup."""
    return any(pattern.fullmatch(name) for pattern in (_CHECKPOINT, _CODE, _OTHERS))


def is_partial(name: str) -> bool:
    """Whether this is the scratch file of a write."""
    whole = name.removesuffix(".partial")
    return whole != name and (is_kept(whole) or whole == NAME or bool(re.search(r"(^|/)\.[0-9a-f]{32}$", whole)))


def may_be_backup(listing: Mapping[str, Listed]) -> bool:
    """Whether files without a readable index are a backup all the same, or nothing. A run folder has a lock."""
    if RUN_ID in listing and ".lock" not in listing:
        return True
    if steps_among(listing):
        return NAME in listing or all(is_kept(name) or is_partial(name) for name in listing)
    return all(is_partial(name) or (name == NAME and not found.size) for name, found in listing.items())


def new_run_id(command: str) -> str:
    return f"{digest_of(command.encode())[:16]}-{secrets.token_hex(8)}"


def is_same_command(run: str, other: str) -> bool:
    return run.partition("-")[0] == other.partition("-")[0]


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def check_url(url: str) -> str:
    """Return the URL concealed, and without a trailing slash."""
    if not urls.is_url(url):
        raise UsageError(f"--backup takes a URL, such as s3://bucket/runs/a or file:///mnt/runs/a, not {url!r}.")
    if "?" in url:
        raise UsageError("The URL of a run names a folder, so it cannot have a query. Leave out the ? and the rest.")
    return remote.checked(url).rstrip("/")


def read(store: Store, url: str) -> Index | None:
    """None if the index is missing or damaged."""
    try:
        fields = json.loads(store.read_whole(f"{url}/{NAME}"))
        if fields.pop("format_version") > FORMAT_VERSION:
            raise UsageError(f"The backup at {url} is from a newer gan_dist. Upgrade to read it.")
        index = Index(**fields)
        kinds = [(type(step), type(job)) for step, job in index.diverged]
        is_typed = isinstance(index.run, str) and isinstance(index.best, int | None) and set(kinds) <= {(int, str)}
        return index if is_typed and all(map(is_kept, [*index.files.keys(), *index.loose])) else None
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, AttributeError):
        return None


def write(store: Store, url: str, index: Index) -> None:
    fields = {"format_version": FORMAT_VERSION} | dataclasses.asdict(index)
    store.write(url, NAME, json.dumps(fields, indent=1).encode())
