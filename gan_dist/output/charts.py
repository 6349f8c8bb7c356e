"""Line charts as SVG."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 346, 8, 176
_MOST_POINTS = 400
Curve = Sequence[tuple[float, float, float]]
"""Points of a chart: the step, the mean, and the standard deviation, which is drawn as a band."""


def chart(title: str, curves: Sequence[Curve]) -> str:
    """A line chart of the curves, as an HTML figure. Some curves may be empty."""
    steps, values, deviations = np.array([point for curve in curves for point in curve], float).T
    across, up = _ticks(0, steps.max()), _ticks((values - deviations).min(), (values + deviations).max())

    def x(step: float) -> str:
        return f"{np.interp(step, (across[0], across[-1]), (_LEFT, _RIGHT)):.1f}"

    def y(value: float) -> str:
        return f"{np.interp(value, (up[0], up[-1]), (_BOTTOM, _TOP)):.1f}"

    parts = [
        f'<path d="M{_LEFT} {y(v)}H{_RIGHT}"/><text x="{_LEFT - 6}" y="{y(v)}" dy="4" text-anchor="end">{v:.5g}</text>'
        for v in up
    ]
    parts += [f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:.6g}</text>' for step in across]
    for index, curve in enumerate(curves):
        if curve:
            means = [
                part.mean(axis=0) for part in np.array_split(np.array(curve, float), min(len(curve), _MOST_POINTS))
            ]
            colour = COLOURS[index % len(COLOURS)]
            if any(deviation for _, _, deviation in means):
                edge = [f"{x(a)},{y(b + sign * d)}" for sign in (1, -1) for a, b, d in means[::sign]]
                parts.append(f'<polygon fill="{colour}" opacity=".2" points="{" ".join(edge)}"/>')
            parts.append(f'<polyline stroke="{colour}" points="{" ".join(f"{x(a)},{y(b)}" for a, b, _ in means)}"/>')
            parts.append(f'<circle fill="{colour}" r="2.5" cx="{x(means[-1][0])}" cy="{y(means[-1][1])}"/>')
    svg = f'<svg role="img" aria-label="{escape(title)}" viewBox="0 0 370 200" width="370">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}, by step</figcaption>{svg}</figure>"


def _ticks(low: float, high: float) -> list[float]:
    """A few round values that span the range."""
    span = high - low or abs(high) or 1.0
    unit = 10 ** math.floor(math.log10(span / 4))
    unit *= next(factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 5)
    first = math.floor(low / unit)
    return [unit * index for index in range(first, max(first + 1, math.ceil(high / unit)) + 1)]
