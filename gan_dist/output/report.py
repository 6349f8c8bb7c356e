"""One HTML page about one or more runs, which needs no other file and no network."""

import base64
import io
import json
import string
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gan_dist import ownership
from gan_dist.data.decode import to_image
from gan_dist.files import write_text
from gan_dist.output.charts import COLOURS, chart

_SECTIONS = (
    ("Scores", ("eval/",)),
    ("Losses", ("loss/", "test_loss/")),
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
    body = [
        f"<ul>{legend}</ul>",
        *warnings,
        *map(_pictures, runs),
        *(_charts(title, starts, runs) for title, starts in _SECTIONS),
    ]
    template = string.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    title = escape(", ".join(Path(run.name).name for run in runs))
    write_text(path, template.substitute(title=title, body="\n".join([*body, _settings(runs)])))


def _summary(run: RunView) -> str:
    last: dict[str, Any] = next((line for line in reversed(run.metrics) if "images" in line), {})
    return escape(
        f"step {last.get('step', 0):,}, {last.get('images', 0):,} images, {last.get('seconds', 0) / 60:.1f} minutes"
    )


def _charts(title: str, starts: tuple[str, ...], runs: Sequence[RunView]) -> str:
    names = dict.fromkeys(name for run in runs for line in run.metrics for name in line if name.startswith(starts))
    figures = [
        chart(name, [[(line["step"], line[name]) for line in run.metrics if name in line] for run in runs])
        for name in names
    ]
    return f'<h2>{title}</h2><div class="row">{"".join(figures)}</div>' if figures else ""


def _pictures(run: RunView) -> str:
    figures = []
    if run.samples:
        last = len(run.samples) - 1
        frames = "".join(
            f'<img alt="samples at step {step}" data-step="{step}" '
            f'src="{_embedded(image)}"{" hidden" * (index < last)}>'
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
        else f'<img alt="nearest training images" src="{_embedded(to_image(run.neighbours))}">'
    )
    figures.append(f'<figure class="neighbours">{image}<figcaption>{escape(run.caption)}</figcaption></figure>')
    return f'<h2>Samples of {escape(run.name)}</h2><div class="row">{"".join(figures)}</div>'


def _settings(runs: Sequence[RunView]) -> str:
    rows = []
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [json.dumps(run.settings.get(name), ensure_ascii=False, default=str) for run in runs]
        if len(runs) == 1 or len(set(values)) > 1:
            rows.append(f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(value)}</td>' for value in values)}</tr>")
    head = "".join(f"<th>{escape(run.name)}</th>" for run in runs)
    title = "Settings" if len(runs) == 1 else "Settings that differ"
    return f"<h2>{title}</h2>" + (f"<table><tr><th></th>{head}</tr>{''.join(rows)}</table>" if rows else "<p>None.</p>")


def _embedded(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
