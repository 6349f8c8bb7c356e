"""A run's logs: metrics.jsonl, the same numbers for TensorBoard, and scores.jsonl with each score's protocol."""

import contextlib
import json
import math
import os
import re
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gan_dist.files import replacing, writing
from gan_dist.run_storage.folder import RunFolder

_OURS = re.compile(rb'(?:\xef\xbb\xbf)?\{"step": (\d+), "images": \d+, "seconds": ')
_STEP = re.compile(rb'(?:\xef\xbb\xbf)?\{"step": (\d+),')


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The numeric values of each line that has a step. Skips half-written lines, and other text that a user added."""
    lines = []
    for text in _lines(path):
        with contextlib.suppress(ValueError, AttributeError):
            line = {name: value for name, value in json.loads(text).items() if isinstance(value, int | float)}
            if "step" in line:
                lines.append(line)
    return lines


def lines_before(log: bytes, later: bytes) -> bytes:
    """The lines of a log, of metrics or of scores, that are for steps before the first line of a `later` one."""
    first = min((int(match[1]) for line in later.splitlines() if (match := _STEP.match(line))), default=math.inf)
    matches = ((_STEP.match(line), line) for line in log.splitlines())
    return b"".join(line + b"\n" for match, line in matches if match and int(match[1]) < first)


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def _is_undone(line: bytes, step: int) -> bool:
    """Whether this is a line that we wrote after `step`, or one that a killed job left half written."""
    is_torn = line.startswith(b'{"step": '[: len(line)]) and not line.rstrip(b" ").endswith((b"}", b"\n"))
    return is_torn or bool((ours := _OURS.match(line)) and int(ours[1]) > step)


class Log:
    def __init__(self, folder: RunFolder, step: int | None) -> None:
        """Open the log, dropping our lines after `step`, the one being resumed, since those steps will run again."""
        from tensorboard.compat.proto import event_pb2

        self._path, self._protos = folder.metrics, event_pb2
        kept = [line for line in _lines(self._path) if not _is_undone(line, -1 if step is None else step)]
        with replacing(self._path) as scratch:
            scratch.write_bytes(b"".join(line if line.endswith(b"\n") else line + b"\n" for line in kept))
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


def add_score(path: Path, step: int, score: Mapping[str, Any]) -> None:
    with writing(path), path.open("a") as file:
        print(json.dumps({"step": step, **score}), file=file)


def read_protocols(path: Path) -> dict[int, dict[str, Any]]:
    """The protocol of each score, by step. A step that was scored more than once gets its last."""
    protocols = {}
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            line = json.loads(text)
            describe_protocol(line["protocol"])
            protocols[line["step"]] = line["protocol"]
    return protocols


def describe_protocol(protocol: Mapping[str, Any]) -> str:
    real = protocol["real"]
    if "pairs" in protocol:
        return (
            f"{real['count']:,} whole pairs, data {real['fingerprint'][:8]}; inputs: {protocol.get('inputs', 'given')}"
        )
    return (
        f"{protocol['features']} features; {protocol['generated']['count']:,} against {real['count']:,} images of "
        f"{real['image_size']} pixels, data {real['fingerprint'][:8]}; resized: {protocol['resize']}"
    )
