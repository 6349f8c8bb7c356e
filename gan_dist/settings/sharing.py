"""Settings for files that people pass on, such as a report or an export's card. A path tells of people and projects."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_FILE = re.compile(r"[/\\]|^~|\.[a-zA-Z]\w{1,10}$")
"""A user's model may have settings for files of its own, so paths are told by their looks."""


def is_path(name: str, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(is_path(name, each) for each in value)
    return isinstance(value, str) and (name == "init_from" or bool(_FILE.search(value)))


def without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Paths and URLs are left out. A model's file keeps its name."""
    kept = {name: value for name, value in settings.items() if not is_path(name, value)}
    return ({"model": Path(str(settings["model"])).name} if "model" in settings else {}) | kept
