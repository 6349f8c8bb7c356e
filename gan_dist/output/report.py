"""One HTML page about one or more runs, which needs no other file and no network."""

import base64
import io
import json
import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gan_dist import ownership
from gan_dist.data.decode import to_image
from gan_dist.files import write_text
from gan_dist.output.charts import COLOURS, chart
from gan_dist.output.scores import describe_protocol

_SECTIONS = (
    ("Losses", ("loss/", "test_loss/")),
    ("Adaptive augmentation", ("ada/",)),
    ("Speed and the cluster", ("images_per_second", "replica_distance", "noise_scale/")),
)


@dataclass
class RunView:
    name: str
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]
    samples: dict[int, Image.Image]
    neighbours: np.ndarray | None
    caption: str
    warnings: Sequence[str] = ()
    protocols: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Of the scores, by step."""


Scored = dict[str, list[list[dict[str, Any]]]]
"""By the description of a protocol: for each run, the lines of its log that were scored so."""


def claim_page(path: Path) -> None:
    """Our pages are known by how they begin."""
    ownership.claim(
        [path], "report", lambda path: ownership.has_text(path, '<link rel="icon" href="data:,">\n<title>gan_dist: ')
    )


def write_report(path: Path, runs: Sequence[RunView]) -> None:
    legend = "".join(
        f'<li><i style="background:{COLOURS[index % len(COLOURS)]}"></i>{escape(run.name)} '
        f"<span>{_summary(run)}</span></li>"
        for index, run in enumerate(runs)
    )
    warnings = [
        f'<p role="alert"><b>{escape(run.name)}:</b> {escape(text)}</p>' for run in runs for text in run.warnings
    ]
    scored = _by_protocol(runs)
    table = _table(runs, scored)
    body = [
        f"<ul>{legend}</ul>",
        *warnings,
        *[table] * (len(runs) > 1),
        *map(_pictures, runs),
        *(_charts("Scores", ("eval/",), logs, protocol) for protocol, logs in scored.items()),
        *(_charts(title, starts, [run.metrics for run in runs]) for title, starts in _SECTIONS),
        *[table] * (len(runs) == 1),
    ]
    template = string.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    title = escape(", ".join(Path(run.name).name for run in runs))
    write_text(path, template.substitute(title=title, body="\n".join(body)))


def _summary(run: RunView) -> str:
    last: dict[str, Any] = next((line for line in reversed(run.metrics) if "images" in line), {})
    return escape(
        f"step {last.get('step', 0):,}, {last.get('images', 0):,} images, {last.get('seconds', 0) / 60:.1f} minutes"
    )


def _by_protocol(runs: Sequence[RunView]) -> Scored:
    """Scores whose protocol was not recorded are compared only within their run."""
    scored: Scored = {}
    labels: dict[str, str] = {}
    for index, run in enumerate(runs):
        for line in (line for line in run.metrics if any(name.startswith("eval/") for name in line)):
            protocol = run.protocols.get(line["step"])
            key = json.dumps(protocol or index, sort_keys=True)
            if key not in labels:
                text = describe_protocol(protocol) if protocol else f"as {run.name} was scored"
                labels[key] = f"Protocol {len(labels) + 1}: {text}"
            scored.setdefault(labels[key], [[] for _ in runs])[index].append(line)
    return scored


def _charts(title: str, starts: tuple[str, ...], logs: Sequence[Sequence[dict[str, Any]]], note: str = "") -> str:
    names = dict.fromkeys(name for log in logs for line in log for name in line if name.startswith(starts))
    figures = [
        chart(name, [[(line["step"], line[name]) for line in log if name in line] for log in logs]) for name in names
    ]
    note = f"<p>{escape(note)}</p>" * bool(note)
    return f'<h2>{title}</h2>{note}<div class="row">{"".join(figures)}</div>' if figures else ""


def _pictures(run: RunView) -> str:
    figures = []
    if run.samples:
        last = len(run.samples) - 1
        frames = "".join(
            f'<img alt="samples at step {step}" data-step="{step}" src="{embedded(image)}"{" hidden" * (index < last)}>'
            for index, (step, image) in enumerate(run.samples.items())
        )
        slider = f'<input type="range" aria-label="step" min="0" max="{last}" value="{last}">'
        figures.append(
            f'<figure class="samples">{frames}<figcaption>{slider} step '
            f"<output>{max(run.samples)}</output></figcaption></figure>"
        )
    image = (
        ""
        if run.neighbours is None
        else f'<img alt="nearest training images" src="{embedded(to_image(run.neighbours))}">'
    )
    figures.append(f'<figure class="neighbours">{image}<figcaption>{escape(run.caption)}</figcaption></figure>')
    return f'<h2>Samples of {escape(run.name)}</h2><div class="row">{"".join(figures)}</div>'


def _table(runs: Sequence[RunView], scored: Scored) -> str:
    rows: list[Sequence[str]] = []
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [json.dumps(run.settings.get(name), ensure_ascii=False, default=str) for run in runs]
        if len(runs) == 1 or len(set(values)) > 1:
            rows.append([name, *values])
    for protocol, logs in scored.items():
        rows += zip(
            [f"best fd, {protocol.partition(':')[0].lower()}", "minutes to reach it", "images to reach it"],
            *map(_best, logs),
            strict=True,
        )
    cells = (
        "".join([f"<th>{escape(name)}</th>", *(f"<td>{escape(x)}</td>" for x in values)]) for name, *values in rows
    )
    head = "".join(f"<th>{escape(run.name)}</th>" for run in runs)
    table = f"<table><tr><th></th>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
    return (
        f"<h2>{'Settings' if len(runs) == 1 else 'How the runs differ'}</h2>{table if rows else '<p>In nothing.</p>'}"
    )


def _best(log: Sequence[dict[str, Any]]) -> list[str]:
    scores = [
        (x, line) for line in log for name, x in line.items() if name.startswith("eval/") and name.endswith("/fd")
    ]
    if not scores:
        return [""] * 3
    score, line = min(scores, key=lambda scored: scored[0])
    return [f"{score:.4g}", f"{line.get('seconds', 0) / 60:.1f}", f"{line.get('images', 0):,}"]


def embedded(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
