"""A bar chart as SVG, written by hand because a GPU machine may have no plotting library."""

from html import escape

_LEFT, _BAR, _ROW = 250, 380, 20


def bar_chart(title: str, panels: dict[str, dict[str, float]], highlighted: str = "bertforge") -> str:
    """A panel of bars for each heading, on its own scale."""
    parts, y = [f'<text x="10" y="24" font-size="15" font-weight="bold">{escape(title)}</text>'], 30
    for heading, bars in panels.items():
        y += _ROW + 8
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(heading)}</text>')
        for name, value in bars.items():
            y += _ROW
            width, colour = _BAR * value / max(bars.values()), "#0b6bcb" if name == highlighted else "#aab2bd"
            label = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
            parts.append(f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>')
            parts.append(f'<rect x="{_LEFT}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + width + 6:.1f}" y="{y}">{label}</text>')
    size = f'width="{_LEFT + _BAR + 80}" height="{y + 16}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
