"""scores.jsonl: each score of a run, with its protocol. Only scores of one protocol are comparable."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gan_dist.files import writing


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
    return (
        f"{protocol['features']} features; {protocol['generated']['count']:,} against {real['count']:,} images of "
        f"{real['image_size']} pixels, data {real['fingerprint'][:8]}; resized: {protocol['resize']}"
    )
