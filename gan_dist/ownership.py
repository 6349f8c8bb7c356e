"""A command replaces only what it wrote before. It knows that by a mark in the file, which moves with the file."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from gan_dist.errors import UsageError

_ENDS = 4096
"""Every format keeps its comments within so many bytes of its start or its end."""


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
    """Refuse, before any work, to replace a file of somebody else's. `is_own` may vouch for one that has no mark."""
    for path in filter(os.path.lexists, paths):
        try:
            allowed = path.is_file() and (not path.stat().st_size or has_text(path, mark(command)) or is_own(path))
        except (OSError, ValueError, UsageError):  # what cannot be read is not ours
            allowed = False
        if not allowed:
            raise UsageError(f"{path} is in the way, and `{command}` did not write it. Move it, or give another --out.")
