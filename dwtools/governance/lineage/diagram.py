"""Tables in layers from left to right, as SVG. Boxes bring their own background, so any page's colours will do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from unicodedata import east_asian_width

from markupsafe import escape

from dwtools.governance.lineage.graph import Edge, Node

_NAME_HEIGHT = 24
_KIND_HEIGHT = 12
_ROW_HEIGHT = 18
_BOX_GAP = 12
_LAYER_GAP = 56
_LETTER_WIDTH = 7.3
_LONGEST_NAME = 40
_STYLE = """text { font: 12px ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace; fill: #1f2328 }
.name { font-weight: 700 } .kind { font-size: 10px; fill: #4b535d } .start { fill: #ffe08a }
.made { fill: #dcebfa; stroke: #3b82c4 } .source { fill: #eceef0; stroke: #7d8590 }
.vague { stroke: #d9822b; stroke-width: 2 } g path { fill: none; stroke-width: 1.5 }
.value { stroke: #3b82c4 } .influence { stroke: #8b939e; stroke-dasharray: 4 3; stroke-width: 1 }
.unknown { stroke: #d9822b; stroke-dasharray: 2 3 }"""
_COLOURS = {"influence": "#8b939e", "unknown": "#d9822b", "value": "#3b82c4"}  # the last is drawn on top


@dataclass(eq=False)
class Box:
    """A table or, without a name, the place where a line crosses a layer."""

    name: str = ""
    kind: str = ""
    columns: tuple[str, ...] = ()
    is_vague: bool = False
    layer: int = 0
    top: float = 0

    @property
    def head(self) -> int:
        """The height of its name and kind."""
        if not self.name:
            return 0
        return _NAME_HEIGHT + _KIND_HEIGHT if self.kind else _NAME_HEIGHT

    @property
    def height(self) -> int:
        if not self.columns:
            return self.head
        return self.head + _ROW_HEIGHT * len(self.columns) + 4

    @property
    def width(self) -> float:
        kind = _text_width(self.kind) * 0.84  # in a smaller font
        return max(kind, *map(_text_width, (self.name, *self.columns))) * _LETTER_WIDTH + 16

    def offset(self, column: str | None) -> float:
        """Return how far down the box a line meets a column, or else the head."""
        if column in self.columns:
            return self.head + _ROW_HEIGHT * (self.columns.index(column) + 0.5)
        return self.head / 2


Route = list[tuple[Box, float]]  # each box on a line's way, and how far down it the line is


def draw(boxes: Sequence[Box], edges: Sequence[Edge], start: Node | None) -> str:
    """Lay the boxes out, and return the SVG. `start` is highlighted."""
    by_strength = sorted(edges, key=lambda edge: list(_COLOURS).index(edge.role))
    roles = {(edge.source, edge.target): edge.role for edge in by_strength}  # the strongest of each pair
    by_name = {box.name: box for box in boxes}
    _set_layers(boxes, [(by_name[source.table], by_name[target.table]) for source, target in roles])

    crossings: dict[tuple[Node, int], Box] = {}
    routes = [(_route(source, target, by_name, crossings), role) for (source, target), role in roles.items()]
    layers = _in_layers([*boxes, *crossings.values()])
    _set_tops(layers, [route for route, _ in routes])
    return _svg(boxes, layers, routes, start)


def _route(source: Node, target: Node, by_name: dict[str, Box], crossings: dict[tuple[Node, int], Box]) -> Route:
    """Return a line's way. Lines from one column share the `crossings` of the layers in between."""
    first = by_name[source.table]
    last = by_name[target.table]
    route = [(first, first.offset(source.column))]
    for layer in range(first.layer + 1, last.layer):
        route.append((crossings.setdefault((source, layer), Box(layer=layer)), 0.0))
    route.append((last, last.offset(target.column)))
    return route


def _in_layers(boxes: Sequence[Box]) -> list[list[Box]]:
    count = max(box.layer for box in boxes) + 1
    return [[box for box in boxes if box.layer == layer] for layer in range(count)]


def _svg(boxes: Sequence[Box], layers: list[list[Box]], routes: Sequence[tuple[Route, str]], start: Node | None) -> str:
    widths = [max((box.width for box in layer), default=0) for layer in layers]
    lefts = [4 + sum(widths[:n]) + _LAYER_GAP * n for n in range(len(layers))]
    width = lefts[-1] + widths[-1] + 4
    height = max(box.top + box.height for layer in layers for box in layer) + 4
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}"',
        f' viewBox="0 0 {width:.0f} {height:.0f}"><style>{_STYLE}</style>',
    ]
    parts += [
        f'<marker id="{role}" markerUnits="userSpaceOnUse" markerWidth="7" markerHeight="8" refX="7" refY="4"'
        f' orient="auto"><path d="M0 0L7 4L0 8z" fill="{colour}"/></marker>'
        for role, colour in _COLOURS.items()
    ]
    lines = {line for route, role in routes for line in _lines(route, role, lefts, widths)}
    parts += ["<g>", *sorted(lines, key=lambda line: ('class="value"' in line, line)), "</g>"]
    for box in boxes:
        parts += _box(box, lefts[box.layer], widths[box.layer], start)
    return "".join([*parts, "</svg>"])


def _set_layers(boxes: Sequence[Box], pairs: list[tuple[Box, Box]]) -> None:
    """Put each box right of all that feed it, except in a cycle. One that nothing feeds is next to its first reader."""
    pairs = [(source, target) for source, target in pairs if source is not target]
    feeding = {box: {source for source, target in pairs if target is box} for box in boxes}
    waiting = dict(feeding)
    while waiting:
        box = next((box for box, others in waiting.items() if not others), next(iter(waiting)))
        box.layer = max((other.layer + 1 for other in feeding[box] if other not in waiting), default=0)
        waiting = {other: others - {box} for other, others in waiting.items() if other is not box}
    for box in boxes:
        if not feeding[box]:
            box.layer = min((target.layer - 1 for source, target in pairs if source is box), default=0)


def _set_tops(layers: list[list[Box]], routes: list[Route]) -> None:
    """Sweep to and fro, moving each box towards the lines that reach it from the layer before."""
    pulls: dict[tuple[Box, bool], list[tuple[Box, float]]] = defaultdict(list)
    for (a, out), (b, into) in dict.fromkeys(pair for route in routes for pair in pairwise(route)):
        pulls[b, True].append((a, out - into))
        pulls[a, False].append((b, into - out))
    for layer in layers:
        _stack(layer, dict.fromkeys(layer, 0.0))
    for forward in (True, False) * 4 + (True,):
        for layer in layers if forward else layers[::-1]:
            near = {box: pulls[box, forward] or pulls[box, not forward] or [(box, 0)] for box in layer}
            _stack(layer, {box: fmean(other.top + shift for other, shift in near[box]) for box in layer})
    boxes = [box for layer in layers for box in layer]
    least = min(box.top for box in boxes)
    for box in boxes:
        box.top = round(box.top - least) + 4


def _stack(layer: list[Box], wanted: dict[Box, float]) -> None:
    """Put a layer's boxes as near to the wanted tops as they fit. Those that collide move as one."""
    layer.sort(key=lambda box: wanted[box] + box.height / 2)
    blocks: list[list[float]] = []
    above = 0.0
    offsets = []
    for box in layer:
        offsets.append(above)
        blocks.append([wanted[box] - above])
        above += box.height + _BOX_GAP
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    for box, offset, shift in zip(layer, offsets, (fmean(block) for block in blocks for _ in block), strict=True):
        box.top = offset + shift


def _lines(route: Route, role: str, lefts: list[float], widths: list[float]) -> Iterator[str]:
    for (a, out), (b, into) in pairwise(route):
        x = lefts[a.layer] + widths[a.layer]
        y = a.top + out
        to_x = lefts[b.layer]
        to_y = b.top + into
        curve = f"M{x:.0f} {y:.0f}C{x + _LAYER_GAP / 2:.0f} {y:.0f} {to_x - _LAYER_GAP / 2:.0f} {to_y:.0f} "
        curve += f"{to_x - 7:.0f} {to_y:.0f}"
        if b.name:
            yield f'<path class="{role}" d="{curve}h7" marker-end="url(#{role})"/>'
        else:  # it goes on across the layer
            yield f'<path class="{role}" d="{curve}h{7 + widths[b.layer]:.0f}"/>'


def _box(box: Box, left: float, width: float, start: Node | None) -> Iterator[str]:
    def text(words: str, down: float, style: str = "") -> str:
        return f'<text class="{style}" x="{left + 8:.0f}" y="{box.top + down:.0f}">{escape(_shortened(words))}</text>'

    style = "made" if box.kind else "source"
    if box.is_vague:
        style += " vague"
    yield f'<rect class="{style}" x="{left:.0f}" y="{box.top}" width="{width:.0f}" height="{box.height}" rx="4"/>'
    if start and start.table == box.name:
        top = box.top + (box.offset(start.column) - _ROW_HEIGHT / 2 if start.column in box.columns else 3)
        size = f'width="{width - 4:.0f}" height="{_ROW_HEIGHT}"'
        yield f'<rect class="start" x="{left + 2:.0f}" y="{top:.0f}" {size} rx="2"/>'
    yield text(box.name, 16, "name")
    if box.kind:
        yield text(box.kind, 29, "kind")
    yield from (text(column, box.offset(column) + 4) for column in box.columns)


def _shortened(text: str) -> str:
    """Return a name without control characters, and without its middle if it is too long."""
    text = "".join(character if character.isprintable() else "?" for character in text)
    if len(text) <= _LONGEST_NAME:
        return text
    half = _LONGEST_NAME // 2
    return f"{text[: half - 1]}…{text[-half:]}"


def _text_width(text: str) -> int:
    """Return a name's width in letters. A wide character, as of Chinese, takes two."""
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in _shortened(text))
