"""One HTML page about one or more runs, which needs no other file and no network."""

import base64
import dataclasses
import io
import json
import os
import string
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from PIL import Image

from gan_dist import ownership
from gan_dist.data.images.decode import to_image
from gan_dist.files import write_text
from gan_dist.output.charts import COLOURS, Curve, chart
from gan_dist.output.comparison import AXES, Comparison, Line, RunView, Spread
from gan_dist.settings.sharing import is_path, without_paths

_SECTIONS = {
    "Scores": ("eval/",),
    "Losses": ("loss/", "test_loss/"),
    "Adaptive augmentation": ("ada/", "ada_"),
    "Schedules": ("schedule/",),
    "Speed and the cluster": ("images_per_second", "replica_distance", "noise_scale/", "profile/"),
}
"""The report's sections, each with the prefixes of its metrics. Other metrics go under "Other values"."""
_HEADLINES = ("step", "minutes", "best ", "images to", "last ")
"""The prefixes of the results that the page's table shows."""
Logs = Sequence[Sequence[Sequence[Line]]]
"""Log lines for each group of runs, and for each run in the group."""


def claim_page(path: Path) -> None:
    """Refuse to overwrite a file that is not one of our reports, which are recognised by how they begin."""
    ownership.claim(
        [path], "report", lambda path: ownership.has_text(path, '<link rel="icon" href="data:,">\n<title>gan_dist: ')
    )


def write_report(path: Path, runs: Sequence[RunView]) -> None:
    comparison = Comparison(runs := _without_paths(runs))
    groups = comparison.groups
    legend = "".join(
        f"<li>{_swatch(index)}{escape(run.name)} <span>{_summary(run)}</span></li>"
        for index, group in enumerate(groups)
        for run in group
    )
    body = [f"<ul>{legend}</ul>"]
    body += [f'<p role="alert"><b>{escape(run.name)}:</b> {escape(text)}</p>' for run in runs for text in run.warnings]
    body.append(_comparison_table(comparison) if len(runs) > 1 else _pictures(runs[0]))
    for number, protocol in enumerate(comparison.protocols):
        logs = [[comparison.scored(run, number) for run in group] for group in groups]
        body.append(_charts("Scores", logs, f"Protocol {number + 1}: {protocol}"))
    logs = [[run.metrics for run in group] for group in groups]
    body += [_charts(title, logs) for title in (*_SECTIONS, "Other values") if title != "Scores"]
    body += [_settings_table(comparison)] if len(runs) == 1 else map(_pictures, runs)
    template = string.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    title = escape(", ".join(run.name for run in runs))
    write_text(path, template.substitute(title=title, body="\n".join(body)))


def _without_paths(runs: Sequence[RunView]) -> list[RunView]:
    """The page may be passed on. Only compared runs are named, and the paths in which they differ get numbers."""
    places = [os.path.abspath(run.name) for run in runs]
    names = [os.path.basename(place) for place in places]
    if len(set(names)) < len(set(places)):
        names = [f"{name} ({number})" for number, name in enumerate(names, start=1)]
    shown = []
    for run, name in zip(runs, names, strict=True):
        settings = without_paths(run.settings)
        for key in (key for key, value in run.settings.items() if is_path(key, value)):
            if len(values := list(dict.fromkeys(_as_text(other.settings.get(key)) for other in runs))) > 1:
                settings[key] = f"path {values.index(_as_text(run.settings[key])) + 1}"
        own = name if len(runs) > 1 else settings.get("model", "the run")
        shown.append(dataclasses.replace(run, name=own, settings=settings))
    return shown


def _swatch(index: int) -> str:
    return f'<i style="background:{COLOURS[index % len(COLOURS)]}"></i>'


def _summary(run: RunView) -> str:
    last: dict[str, Any] = next((line for line in reversed(run.metrics) if "images" in line), {})
    return escape(
        f"step {last.get('step', 0):,}, {last.get('images', 0):,} images, {last.get('seconds', 0) / 60:.1f} minutes"
    )


def _section_of(name: str) -> str | None:
    if name in AXES:
        return None
    return next((title for title, starts in _SECTIONS.items() if name.startswith(starts)), "Other values")


def _charts(title: str, logs: Logs, note: str = "") -> str:
    names = dict.fromkeys(name for group in logs for log in group for line in log for name in line)
    figures = [chart(name, [_curve(name, group) for group in logs]) for name in names if _section_of(name) == title]
    note = f"<p>{escape(note)}</p>" if note else ""
    return f'<h2>{title}</h2>{note}<div class="row">{"".join(figures)}</div>' if figures else ""


def _curve(name: str, logs: Sequence[Sequence[Line]]) -> Curve:
    """A metric's mean and standard deviation at each step, over the runs that logged it there."""
    values = defaultdict(list)
    for line in (line for log in logs for line in log if name in line):
        values[line["step"]].append(line[name])
    spreads = {step: Spread.of(values[step]) for step in sorted(values)}
    return [(step, spread.mean, spread.deviation or 0) for step, spread in spreads.items()]


def _pictures(run: RunView) -> str:
    figures = []
    if run.samples:
        last = len(run.samples) - 1
        frames = "".join(
            f'<img alt="samples at step {step}" data-step="{step}" src="{embedded(image)}"'
            f"{' hidden' if index < last else ''}>"
            for index, (step, image) in enumerate(run.samples.items())
        )
        slider = f'<input type="range" aria-label="step" min="0" max="{last}" value="{last}">'
        figures.append(
            f'<figure class="samples">{frames}<figcaption>{slider} step '
            f"<output>{max(run.samples)}</output></figcaption></figure>"
        )
    if run.withholds_samples:
        figures.append("<p>The samples may show training images. <code>report --nearest</code> adds them.</p>")
    if run.caption:
        image = ""
        if run.neighbours is not None:
            image = f'<img alt="nearest training images" src="{embedded(to_image(run.neighbours))}">'
        figures.append(f'<figure class="neighbours">{image}<figcaption>{escape(run.caption)}</figcaption></figure>')
    return f'<h2>Samples of {escape(run.name)}</h2><div class="row">{"".join(figures)}</div>'


def _comparison_table(comparison: Comparison) -> str:
    results = [comparison.results(group) for group in comparison.groups]
    names = list(dict.fromkeys(name for own in results for name in own if name.startswith(_HEADLINES)))
    rows = ["<th></th>" + _cells("th", ["seeds", *comparison.varied, *names])]
    for index, (group, own) in enumerate(zip(comparison.groups, results, strict=True)):
        seeds = ", ".join(str(run.settings.get("seed", "")) for run in group)
        settings = [_as_text(group[0].settings.get(name)) for name in comparison.varied]
        figures = [_spread(own[name], len(group)) if name in own else "" for name in names]
        rows.append(f"<td>{_swatch(index)}</td>" + _cells("td", [seeds, *settings, *figures]))
    note = "<p>Runs that differ only in their seed share a row and a curve: mean ± standard deviation.</p>"
    return f'<h2>How the runs differ</h2>{note}<div class="wide">{_table(rows)}</div>'


def _settings_table(comparison: Comparison) -> str:
    ((run,),) = comparison.groups
    values = {name: _as_text(value) for name, value in run.settings.items()}
    results = comparison.results([run]).items()
    values |= {name: _spread(spread, 1) for name, spread in results if "best" in name}
    return "<h2>Settings</h2>" + _table(_cells("th", [name]) + _cells("td", [text]) for name, text in values.items())


def _spread(spread: Spread, runs: int) -> str:
    text = f"{spread.mean:,.0f}" if abs(spread.mean) >= 1000 else f"{spread.mean:.4g}"
    if spread.deviation is not None:
        text += f" ± {spread.deviation:,.0f}" if spread.deviation >= 100 else f" ± {spread.deviation:.2g}"
    return text if spread.runs == runs else f"{text} ({spread.runs} of {runs} runs)"


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _table(rows: Iterable[str]) -> str:
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def embedded(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
