"""The interface of an experiment tracker, and the run's record of what has been sent to it."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gan_dist.files import write_text

DEFAULT_PROJECT = "gan_dist"


class Opened(NamedTuple):
    run_id: str
    is_new: bool
    """Whether the tracker is known to have nothing of the run."""
    is_offline: bool = False
    """Whether what is sent now stays on this machine."""


class Tracker:
    """The constructor makes no network request. Any method may raise or hang: training never calls one itself."""

    destination: str
    """Where the run goes. A tracked run is continued only at the same destination."""
    queues = False
    """Whether what is sent is only known to have arrived once `close` has returned."""

    def __init__(self, folder: Path) -> None:
        """`folder` is for the library's own files."""

    def open(self, run_id: str | None, name: str) -> Opened:
        """Continue this tracked run, or begin one if there is none. After an error, this is called again."""
        raise NotImplementedError

    def send_settings(self, settings: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def send_lines(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Send lines of metrics.jsonl."""
        raise NotImplementedError

    def send_sample(self, step: int, path: Path) -> None:
        raise NotImplementedError

    def close(self, failed: bool) -> None:
        raise NotImplementedError


@dataclass
class Bookmark:
    """What has been sent to a tracker so far, stored in `tracking/NAME.json`."""

    destination: str = ""
    """A hash of the tracker's destination, since an address may hold a password."""
    run_id: str | None = None
    last_line: int = -1
    last_sample: int = -1
    is_down: bool = False
    last_offline_line: int = -1
    last_offline_sample: int = -1
    working_folder: str = ""
    """That of the first job."""

    @classmethod
    def read(cls, path: Path) -> "Bookmark":
        with contextlib.suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(path.read_bytes()))
        return cls()

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(dataclasses.asdict(self)) + "\n")
