"""Charts, as images to embed. Their greys and colours read on light and dark pages alike."""

import base64
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_SLOTS = 14  # the fewest in a small chart, so that a short history has narrow bars too
_INK = "#7d8590"
_COLOURS = ["#3b82c4", "#8e6fc9", "#7d8590", "#d9822b"]
_NAMED = dict(zip(("blue", "purple", "grey", "orange", "green", "red"), [*_COLOURS, "#2a9150", "#dc4446"], strict=True))


def bar_panels(labels: Sequence[str], panels: Mapping[str, Mapping[str, Sequence[float]]]) -> list[str]:
    """Return one stacked bar chart for each panel, as data URLs."""
    return [_stacked_bars(title, labels, series) for title, series in panels.items()]


def histograms(heights: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Return bare bars that stretch to any size, as data URLs.

    Their labels are the page's, so one figure serves hundreds in a second.
    """
    if not heights:
        return {}
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3, 1), frameon=False)
    canvas = FigureCanvasSVG(figure)
    bars = PolyCollection([], facecolors=_COLOURS[0], transform=figure.transFigure)
    figure.add_artist(bars)
    images = {}
    for name, counts in heights.items():
        width = 1 / len(counts)
        tallest = max(counts)
        # A bar that is not empty stays visible.
        spans = [(i * width, (i + 0.9) * width, max(n / tallest, 0.04)) for i, n in enumerate(counts) if n]
        bars.set_verts([[(left, 0), (left, top), (right, top), (right, 0)] for left, right, top in spans])
        image = io.BytesIO()
        canvas.print_svg(image, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        svg = re.sub(rb"(?s)^.*?<svg ", b'<svg preserveAspectRatio="none" ', image.getvalue())
        images[name] = _data_url(re.sub(rb"(\.\d)\d+", rb"\1", re.sub(rb"\s+", b" ", svg)))
    return images


def spark_bars(values: Sequence[float | None], colour: str = "blue", alarming: Sequence[bool] = ()) -> str:
    """Return small bars from zero, as a data URL. A page may hold thousands, so they are drawn without a figure."""
    slots = max(len(values), _SLOTS)
    tallest = max(filter(None, values), default=1)
    paths = dict.fromkeys(("grey", colour, "red"), "")
    for i, value in enumerate(values):
        x = i * 10 + 5
        if alarming and alarming[i]:
            paths["red"] += f"M{x} 100V0"
        elif value:
            paths[colour] += f"M{x} 100v-{max(round(value / tallest * 100), 10)}"
        elif value is not None:  # zero gets a stub, to tell it from a gap
            paths["grey"] += f"M{x} 100v-3"
    return _drawing(slots * 10, (f'd="{d}" stroke="{_NAMED[name]}" stroke-width="8"' for name, d in paths.items() if d))


def spark_line(values: Sequence[float | None]) -> str:
    """Return a small line from the least value to the greatest, with its points placed as `spark_bars` are."""
    slots = max(len(values), _SLOTS)
    known = {i * 10 + 5: value for i, value in enumerate(values) if value is not None}
    low = min(known.values(), default=0)
    high = max(known.values(), default=0)
    points = " ".join(
        f"{x} {round(90 - (v - low) / (high - low) * 80) if high > low else 50}" for x, v in known.items()
    )
    pen = (
        f'fill="none" stroke="{_COLOURS[0]}" stroke-width="2" stroke-linecap="round" vector-effect="non-scaling-stroke"'
    )
    return _drawing(slots * 10, [f'd="M{points}h1" {pen}'] if known else [])


def strip(spans: Sequence[tuple[str, float, float]]) -> str:
    """Return a strip of named colours, between fractions of its width. The briefest stay visible, and red is on top."""
    paths = []
    for colour, start, end in sorted(spans, key=lambda span: span[0] == "red"):
        width = max(round((end - start) * 1000), 8 if colour == "red" else 2)
        paths.append(f'd="M{min(round(start * 1000), 1000 - width)} 0h{width}v100h-{width}" fill="{_NAMED[colour]}"')
    return _drawing(1000, paths)


def _drawing(width: int, paths: Iterable[str]) -> str:
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} 100" preserveAspectRatio="none"'
    return _data_url(f"<svg {frame}>{''.join(f'<path {path}/>' for path in paths)}</svg>".encode())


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
