"""Compare runs in a table. Runs that differ only in their seed share a row."""

import csv
import io
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from gan_dist import ownership
from gan_dist.data.sources.label_tables import FORMULA_STARTS
from gan_dist.errors import UsageError
from gan_dist.files import check_writable, write_text
from gan_dist.run_storage.logs import describe_protocol
from gan_dist.run_storage.ranking import cost, metric_of

Line = dict[str, Any]
AXES = ("step", "images", "seconds")
_INCIDENTAL = ("seed", "eval_every")
"""Repeats of one command differ in these, since the interval may be chosen by a timing."""
_FIRST_COLUMNS = ("runs", "count", "seeds")


@dataclass
class RunView:
    name: str
    settings: dict[str, Any]
    metrics: list[Line]
    samples: dict[int, Image.Image]
    neighbours: np.ndarray | None
    caption: str
    warnings: Sequence[str] = ()
    protocols: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The protocol of each score, by step."""
    withholds_samples: bool = False


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation. None for one run."""
    runs: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values))


class Comparison:
    def __init__(self, runs: Sequence[RunView]) -> None:
        groups = defaultdict(list)
        for index, run in enumerate(runs):
            others = {name: value for name, value in run.settings.items() if name not in _INCIDENTAL}
            groups[json.dumps(others or index, sort_keys=True, default=str)].append(run)
        self.groups: list[list[RunView]] = list(groups.values())
        firsts = [group[0].settings for group in self.groups]
        names = dict.fromkeys(name for settings in firsts for name in settings if name not in _INCIDENTAL)
        self.varied = [name for name in names if any(own.get(name) != firsts[0].get(name) for own in firsts)]
        """The settings in which the groups differ."""
        self.protocols: list[str] = []
        """A description of each scoring protocol. Scores with none recorded are compared only within their run."""
        self._scored, numbers = defaultdict[tuple[int, int], list[Line]](list), dict[str, int]()
        for index, run in enumerate(runs):
            for line in (line for line in run.metrics if any(name.startswith("eval/") for name in line)):
                protocol = run.protocols.get(line["step"])
                if (key := json.dumps(protocol or index, sort_keys=True)) not in numbers:
                    numbers[key] = len(numbers)
                    self.protocols.append(describe_protocol(protocol) if protocol else f"as {run.name} was scored")
                self._scored[id(run), numbers[key]].append(line)

    def scored(self, run: RunView, protocol: int) -> list[Line]:
        return self._scored[id(run), protocol]

    def results(self, group: Sequence[RunView]) -> dict[str, Spread]:
        values = defaultdict(list)
        for run in group:
            for name, value in self._results(run).items():
                values[name].append(value)
        return {name: Spread.of(own) for name, own in values.items()}

    def _results(self, run: RunView) -> dict[str, float]:
        """The last logged value of every metric, and the best score under each protocol."""
        last = {name: value for line in run.metrics for name, value in line.items()}
        found = {"step": last["step"], "minutes": last.get("seconds", 0) / 60} if last else {}
        metric = metric_of(run.settings)
        for protocol in range(len(self.protocols)):
            suffix, lines = f", protocol {protocol + 1}" if len(self.protocols) > 1 else "", self.scored(run, protocol)
            scores = [
                {key.rpartition("/")[2]: x for key, x in line.items() if key.startswith("eval/")} for line in lines
            ]
            if ranked := sorted((cost(own, metric), index) for index, own in enumerate(scores) if metric in own):
                best = lines[ranked[0][1]]
                found[f"best {metric}{suffix}"] = scores[ranked[0][1]][metric]
                found[f"minutes to best{suffix}"] = best.get("seconds", 0) / 60
                found[f"images to best{suffix}"] = best.get("images", 0)
            found |= {f"last {name}{suffix}": x for name, x in (scores[-1] if scores else {}).items()}
        return found | {name: x for name, x in last.items() if name not in AXES and not name.startswith("eval/")}


def claim_table(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".json"):
        raise UsageError(f"--table {path} must end in .csv or .json.")
    check_writable(path.parent, str(path))
    ownership.claim([path], "report", lambda path: ownership.has_text(path, ",".join(_FIRST_COLUMNS)))


def write_table(path: Path, comparison: Comparison) -> None:
    rows: list[dict[str, Any]] = [
        {
            "runs": [run.name for run in group],
            "seeds": [run.settings.get("seed") for run in group],
            "settings": {name: group[0].settings.get(name) for name in comparison.varied},
            "results": {name: spread._asdict() for name, spread in comparison.results(group).items()},
        }
        for group in comparison.groups
    ]
    table = {"comment": ownership.mark("report"), "protocols": comparison.protocols, "rows": rows}
    write_text(
        path, _as_csv(rows) if path.suffix.lower() == ".csv" else json.dumps(table, indent=2, default=str) + "\n"
    )


def _as_csv(rows: Sequence[dict[str, Any]]) -> str:
    flat = [
        dict(zip(_FIRST_COLUMNS, (row["runs"], len(row["runs"]), row["seeds"]), strict=True))
        | row["settings"]
        | {f"{name} {part}": own[part] for name, own in row["results"].items() for part in ("mean", "deviation")}
        for row in rows
    ]
    columns = list(dict.fromkeys(name for row in flat for name in row))
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        map(_cell, row) for row in (columns, *([row.get(name) for name in columns] for row in flat))
    )
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A CSV cell. Text that a spreadsheet would run as a formula is escaped."""
    value = " ".join(map(str, value)) if isinstance(value, list | tuple) else value
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value
