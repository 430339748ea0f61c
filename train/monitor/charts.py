"""Line charts as SVG that needs no script, style sheet or font file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

COLOURS = ("#0b6bcb", "#d9480f", "#2b8a3e", "#9c36b5", "#0c8599", "#c2255c", "#8a6d00", "#495057")
WIDTH, HEIGHT = 520, 300
_LEFT, _RIGHT, _TOP, _BOTTOM, _LEGEND_ROW = 58, 18, 34, 42, 16
_MOST_POINTS = 300


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[tuple[float, float]]
    colour: str
    style: str = "solid"  # or dotted, for points that are few, or dashed, for a level


def _thinned(points: Sequence[tuple[float, float]]) -> np.ndarray:
    """Means of neighbours, so that a million steps draw as quickly as a thousand."""
    parts = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
    return np.array([part.mean(0) for part in parts])


def _ticks(low: float, high: float, least_step: float = 0) -> np.ndarray:
    if high - low <= 1e-9 * abs(high):
        low, high = low - (abs(low) / 10 or 0.5), high + (abs(high) / 10 or 0.5)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = max(next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6), least_step)
    return np.arange(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1) * step


def short_number(value: float) -> str:
    for size, mark in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{mark}"
    return f"{round(value, 12):.4g}"


def _path(line: Line, places: np.ndarray) -> str:
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    dashes = ' stroke-dasharray="5 4"' * (line.style == "dashed")
    radius = 2.5 * ((line.style == "dotted" and len(places) < 60) or len(places) == 1)
    dots = "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}"/>' for x, y in places) if radius else ""
    drawn = f'<polyline points="{points}" fill="none" stroke="{line.colour}" stroke-width="1.6"{dashes}/>{dots}'
    return f'<g fill="{line.colour}"><title>{escape(line.name)}</title>{drawn}</g>'


def line_chart(title: str, lines: Sequence[Line], x_name: str = "step", legend: bool = False) -> str:
    """With a legend it stands alone, on white. Without one it takes the page's colours."""
    lines = [line for line in lines if len(line.points)]
    series = [_thinned(line.points) for line in lines]
    (_, low), (last, high) = np.concatenate(series).min(0), np.concatenate(series).max(0)
    xs, ys = _ticks(0, max(last, 1), least_step=1), _ticks(low, high)
    origin, extent = np.array([xs[0], ys[0]]), np.array([xs[-1] - xs[0], ys[-1] - ys[0]])

    def placed(points: np.ndarray) -> np.ndarray:
        return (points - origin) / extent * [WIDTH - _LEFT - _RIGHT, _TOP + _BOTTOM - HEIGHT] + [
            _LEFT,
            HEIGHT - _BOTTOM,
        ]

    height = HEIGHT + legend * (len(lines) * _LEGEND_ROW + 8)
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>' * legend]
    parts.append(f'<text x="{_LEFT}" y="18" font-size="14" font-weight="bold">{escape(title)}</text>')
    for value, (_, y) in zip(ys, placed(np.stack([0 * ys, ys], 1)), strict=True):
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{WIDTH - _RIGHT}" stroke="currentColor" opacity="0.15"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{short_number(value)}</text>')
    for value, (x, _) in zip(xs, placed(np.stack([xs, 0 * xs], 1)), strict=True):
        parts.append(f'<text x="{x:.1f}" y="{HEIGHT - _BOTTOM + 17}" text-anchor="middle">{short_number(value)}</text>')
    parts.append(
        f'<text x="{(_LEFT + WIDTH - _RIGHT) / 2}" y="{HEIGHT - 7}" text-anchor="middle">{escape(x_name)}</text>'
    )
    parts += (_path(line, placed(points)) for line, points in zip(lines, series, strict=True))
    for row, line in enumerate(lines if legend else ()):
        y = HEIGHT + 10 + row * _LEGEND_ROW
        parts.append(_path(line, np.array([[_LEFT, y - 4], [_LEFT + 24, y - 4]])))
        parts.append(f'<text x="{_LEFT + 32}" y="{y}">{escape(line.name)}</text>')
    size = f'viewBox="0 0 {WIDTH} {height}"' + f' width="{WIDTH}" color="black"' * legend
    style = 'font-family="sans-serif" font-size="12" fill="currentColor"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style} role="img" aria-label="{escape(title)}">'
    return "".join([opening, *parts, "</svg>\n"])
