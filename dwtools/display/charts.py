"""Charts, as images to embed. Their greys and colours read on light and dark pages alike."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

_INK = "#7d8590"
_COLOURS = ["#3b82c4", "#8e6fc9", "#7d8590", "#d9822b"]


def bar_panels(labels: Sequence[str], panels: Mapping[str, Mapping[str, Sequence[float]]]) -> list[str]:
    """One stacked bar chart per panel, as data URLs."""
    return [_stacked_bars(title, labels, series) for title, series in panels.items()]


def histograms(heights: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Bare bars that stretch to any size. Their labels are the page's, so one figure serves hundreds in a second."""
    if not heights:
        return {}
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3, 1), frameon=False)
    canvas, bars = FigureCanvasSVG(figure), PolyCollection([], facecolors=_COLOURS[0], transform=figure.transFigure)
    figure.add_artist(bars)
    images = {}
    for name, counts in heights.items():
        width, tallest = 1 / len(counts), max(counts)
        # A bar that is not empty stays visible.
        spans = [(i * width, (i + 0.9) * width, max(n / tallest, 0.04)) for i, n in enumerate(counts) if n]
        bars.set_verts([[(left, 0), (left, top), (right, top), (right, 0)] for left, right, top in spans])
        image = io.BytesIO()
        canvas.print_svg(image, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        svg = re.sub(rb"(?s)^.*?<svg ", b'<svg preserveAspectRatio="none" ', image.getvalue())
        images[name] = _data_url(re.sub(rb"(\.\d)\d+", rb"\1", re.sub(rb"\s+", b" ", svg)))
    return images


def _data_url(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _stacked_bars(title: str, labels: Sequence[str], series: Mapping[str, Sequence[float]]) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    inks = dict.fromkeys(("text.color", "axes.edgecolor", "xtick.color", "ytick.color", "axes.titlecolor"), _INK)
    style: Any = {**inks, "font.size": 9, "svg.fonttype": "none", "text.parse_math": False}
    with rc_context(style):
        figure = Figure(figsize=(5, 2.3), layout="constrained")
        axes = figure.subplots()
        below = [0.0] * len(labels)
        for colour, (name, values) in zip(_COLOURS, series.items(), strict=False):
            axes.bar(range(len(labels)), values, 0.7, bottom=below, label=name, color=colour)
            below = [a + b for a, b in zip(below, values, strict=True)]
        shown = range(len(labels) - 1, -1, -1 - len(labels) // 6)
        axes.set_xticks(shown, [labels[i] for i in shown])
        axes.set_xlim(-0.6, max(len(labels), 5) - 0.4)
        axes.set_ylim(0, max([*below, 1]) * 1.05)
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        if len(series) > 1:
            figure.legend(loc="outside right upper", frameon=False, handlelength=0.8)
        image = io.BytesIO()
        figure.savefig(image, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return _data_url(image.getvalue())
