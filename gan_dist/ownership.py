"""A command overwrites only files that it wrote before, which it recognises by a mark inside each file."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from gan_dist.errors import UsageError

_ENDS = 4096
"""Every format that we write keeps its comments within this many bytes of the file's start or end."""


def mark(command: str) -> str:
    return f"Written by gan-dist {command}."


def ends_of(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(_ENDS)
        file.seek(max(0, file.seek(0, os.SEEK_END) - _ENDS))
        return start + file.read()


def has_text(path: Path, text: str) -> bool:
    return text.encode() in ends_of(path)


def claim(paths: Iterable[Path], command: str, is_own: Callable[[Path], bool] = lambda path: False) -> None:
    """Refuse, before any work, to replace a file that `command` did not write. `is_own` may accept an unmarked one."""
    for path in filter(os.path.lexists, paths):
        try:
            allowed = path.is_file() and (not path.stat().st_size or has_text(path, mark(command)) or is_own(path))
        except (OSError, ValueError, UsageError):  # a file that cannot be read is not ours
            allowed = False
        if not allowed:
            raise UsageError(f"{path} is in the way, and `{command}` did not write it. Move it, or give another --out.")
