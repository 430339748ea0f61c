"""Bar charts as SVG. It does not import Bertforge, which `gpu_check`'s own process may not have."""

import io
from collections.abc import Mapping

Bar = float | tuple[float, float]  # a value, or a mean and its standard deviation


def bar_chart(title: str, panels: Mapping[str, Mapping[str, Bar]], highlighted: str = "bertforge") -> str:
    """A panel of bars for each heading, on its own scale."""
    import matplotlib  # late, as a GPU machine may lack it
    from matplotlib.figure import Figure

    heights = [len(bars) + 1 for bars in panels.values()] or [1]
    figure = Figure((8, 0.5 + 0.25 * sum(heights) + 0.3 * len(heights)), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    rows = figure.add_gridspec(len(heights), height_ratios=heights)
    for row, (heading, bars) in enumerate(panels.items()):
        axes = figure.add_subplot(rows[row], title=heading)
        values = [bar[0] if isinstance(bar, tuple) else bar for bar in bars.values()]
        spreads = [bar[1] for bar in bars.values() if isinstance(bar, tuple)]
        colours = ["#4d9be6" if name == highlighted else "#c3c9d1" for name in bars]
        drawn = axes.barh(list(bars), values, xerr=spreads or None, color=colours, capsize=3)
        axes.bar_label(drawn, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=4)
        axes.invert_yaxis()
        axes.margins(x=0.12)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), io.StringIO() as svg:
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return svg.getvalue()
