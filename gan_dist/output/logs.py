"""metrics.jsonl, and the same numbers for TensorBoard."""

import contextlib
import json
import math
import os
import socket
import time
from pathlib import Path
from typing import Any

from gan_dist.files import write_text, writing
from gan_dist.output.folder import RunFolder


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The whole lines. A job that was killed may have left half of one."""
    lines = []
    for text in path.read_text(errors="replace").splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            if isinstance(line := json.loads(text), dict) and "step" in line:
                lines.append(line)
    return lines


class Log:
    def __init__(self, folder: RunFolder, step: int | None) -> None:
        """Lines after `step`, the one being resumed, are dropped: those steps are about to be taken again."""
        from tensorboard.compat.proto import event_pb2

        self._path, self._protos = folder.metrics, event_pb2
        kept = [line for line in read_metrics(self._path) if step is not None and line["step"] <= step]
        write_text(self._path, "".join(json.dumps(line) + "\n" for line in kept))
        name = f"events.out.tfevents.{time.time_ns() // 10**9}.{socket.gethostname()}.{os.getpid()}"
        self._events = folder.path / "tensorboard" / name
        self._event(file_version="brain.Event:2")
        # This tells TensorBoard to forget those steps too.
        self._event(step=0 if step is None else step + 1, session_log={"status": event_pb2.SessionLog.START})

    def write(self, line: dict[str, Any]) -> None:
        line = {name: value for name, value in line.items() if math.isfinite(value)}  # JSON has no NaN
        with writing(self._path), self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        values = [{"tag": name, "simple_value": value} for name, value in line.items() if name != "step"]
        self._event(step=line["step"], summary={"value": values})

    def picture(self, step: int, png: Path) -> None:
        self._event(
            step=step, summary={"value": [{"tag": "samples", "image": {"encoded_image_string": png.read_bytes()}}]}
        )

    def _event(self, **fields: Any) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        with writing(self._events):
            self._events.parent.mkdir(exist_ok=True)
            with self._events.open("ab") as file:
                RecordWriter(file).write(self._protos.Event(wall_time=time.time(), **fields).SerializeToString())
