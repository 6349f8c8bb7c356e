"""Relay events between rank 0 and callbacks in the process that started the ranks, through a shared folder."""

import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gan_dist import console
from gan_dist.files import write_text
from gan_dist.job.user_callbacks import UserCallbacks

if TYPE_CHECKING:
    from gan_dist.run_storage.checkpoint import Checkpoint

FOLDER = "GAN_DIST_RELAY"
"""The environment variable that gives the ranks the shared folder."""
_EVENTS, _MEASURES, _STOP, _WEIGHTS, _ANSWER = "events", "measures", "stop", "weights", "answer"


class Relay(UserCallbacks):
    """Rank 0's end of the relay."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.measures = (self._folder / _MEASURES).exists()

    def tell(self, event: dict[str, Any]) -> None:
        with (self._folder / _EVENTS).open("a") as file:
            print(json.dumps(event), file=file)

    def measure(self, checkpoint: "Checkpoint") -> dict[str, float]:
        from gan_dist.run_storage.checkpoint import save

        save(self._folder / _WEIGHTS, checkpoint.record, checkpoint.tensors)
        self.tell({"measure": str(checkpoint.path)})
        while not (answer := self._folder / _ANSWER).exists():
            time.sleep(0.02)
        values = json.loads(answer.read_bytes())
        answer.unlink()
        return values

    def wants_stop(self) -> bool:
        return (self._folder / _STOP).exists()


class Listener:
    """The callbacks' end. A notebook shows only its own process's output, so there this reprints the ranks' output."""

    def __init__(self, folder: Path, user_callbacks: UserCallbacks) -> None:
        self.output = folder / "output" if console.in_notebook() else None
        self._folder, self._callbacks, self._read = folder, user_callbacks, dict[Path, int]()
        if user_callbacks.measures:
            (folder / _MEASURES).touch()

    def poll(self) -> None:
        for line in self._new_lines(self.output) if self.output else ():
            sys.stdout.write("" if line.startswith("training [") else line)
        for event in map(json.loads, self._new_lines(self._folder / _EVENTS)):
            self._callbacks.tell(event)
            values = self._measured(Path(event["measure"])) if "measure" in event else None
            if self._callbacks.wants_stop():
                (self._folder / _STOP).touch()
            if values is not None:
                write_text(self._folder / _ANSWER, json.dumps(values))

    def _measured(self, path: Path) -> dict[str, float]:
        from gan_dist.run_storage.checkpoint import load

        try:
            return self._callbacks.measure(dataclasses.replace(load(self._folder / _WEIGHTS), path=path))
        except Exception as error:  # rank 0 is waiting for an answer
            console.warn_of("opening the run for the callbacks", error)
            return {}

    def _new_lines(self, path: Path) -> list[str]:
        if not path.exists():
            return []
        with path.open("rb") as file:
            file.seek(start := self._read.get(path, 0))
            whole = b"".join(line for line in file if line.endswith(b"\n"))
        self._read[path] = start + len(whole)
        return whole.decode(errors="replace").splitlines(keepends=True)
