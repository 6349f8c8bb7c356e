"""backup.json, the index of a backup. It is written after the files, so every file that it lists is complete."""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from gan_dist import remote
from gan_dist.errors import UsageError
from gan_dist.remote.store import Store

NAME, FORMAT_VERSION = "backup.json", 1
RUN_ID = ".backup"
"""A run folder that has a backup keeps a random ID in this file, which tells the run apart from all others."""
_CHECKPOINT = re.compile(r"checkpoints/step-([0-9]{8,})\.safetensors")
_CODE = re.compile(r"model\.py|modules/(?:[\w-][\w.-]*/)*[\w-][\w.-]*\.py")
_OTHERS = re.compile(
    r"config\.toml|metrics\.jsonl|scores\.jsonl|progress\.gif|report\.html|\.sound|\.backup"
    r"|samples/step-[0-9]{8,}\.png|tracking/\w+\.json"
)


@dataclass(frozen=True)
class Index:
    run: str
    writer: str
    """The ID of the job that wrote this index. A job that finds another ID here was replaced, and stops uploading."""
    files: dict[str, str] = field(default_factory=dict)
    """Each file's digest, by its path in the run folder. The digest is empty while the file is being replaced."""
    loose: list[str] = field(default_factory=list)
    """Files that this run may have uploaded and does not need. No other file is ever removed from the store."""
    best: int | None = None

    @property
    def steps(self) -> list[int]:
        return sorted(step for step in map(step_of, self.files) if step is not None)

    @property
    def newest(self) -> int:
        """The step of the newest checkpoint, or -1 if there is none."""
        return max(self.steps, default=-1)


def step_of(name: str) -> int | None:
    return int(match[1]) if (match := _CHECKPOINT.fullmatch(name)) else None


def is_code(name: str) -> bool:
    return bool(_CODE.fullmatch(name))


def is_kept(name: str) -> bool:
    """Whether a file of a run folder belongs in its backup."""
    return any(pattern.fullmatch(name) for pattern in (_CHECKPOINT, _CODE, _OTHERS))


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def check_url(url: str) -> str:
    """Return the URL without a trailing slash. A run's URL is printed and stored, so it must hold no secret."""
    if not remote.is_url(url):
        raise UsageError(f"--backup takes a URL, such as s3://bucket/runs/a or file:///mnt/runs/a, not {url!r}.")
    remote.refuse_secrets(url)
    if "?" in url:
        raise UsageError("The URL of a run names a folder, so it cannot have a query. Leave out the ? and the rest.")
    return url.rstrip("/")


def read(store: Store, url: str) -> Index | None:
    try:
        text = store.read_whole(f"{url}/{NAME}")
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        fields = json.loads(text)
        if fields.pop("format_version") > FORMAT_VERSION:
            raise UsageError(f"The backup at {url} is from a newer gan_dist. Upgrade to read it.")
        index = Index(**fields)
        if not all(map(is_kept, [*index.files.keys(), *index.loose])):
            raise ValueError
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UsageError(f"{url}/{NAME} is damaged, or is not the index of a backup. Give another URL.") from None
    return index


def write(store: Store, url: str, index: Index) -> None:
    fields = {"format_version": FORMAT_VERSION} | dataclasses.asdict(index)
    store.write(f"{url}/{NAME}", json.dumps(fields, indent=1).encode())
