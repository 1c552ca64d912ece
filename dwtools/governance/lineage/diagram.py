"""Tables in layers from left to right, as SVG. Boxes bring their own background, so any page's colours will do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from unicodedata import east_asian_width

from markupsafe import escape

from dwtools.governance.lineage.graph import Edge, Node

_HEAD = 24
_KIND = 12
_ROW = 18
_SPACE = 12
_BETWEEN = 56
_LETTER = 7.3
_LONGEST = 40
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
        return (_HEAD + _KIND * bool(self.kind)) * bool(self.name)

    @property
    def height(self) -> int:
        return self.head + _ROW * len(self.columns) + 4 * bool(self.columns)

    @property
    def width(self) -> float:
        return max(_letters(self.kind) * 0.84, *map(_letters, (self.name, *self.columns))) * _LETTER + 16

    def offset(self, column: str | None) -> float:
        return self.head + _ROW * (self.columns.index(column) + 0.5) if column in self.columns else self.head / 2


Route = list[tuple[Box, float]]  # each box on a line's way, and how far down it the line is


def draw(boxes: Sequence[Box], edges: Sequence[Edge], start: Node | None) -> str:
    roles = {edge[:2]: edge.role for edge in sorted(edges, key=lambda edge: list(_COLOURS).index(edge.role))}
    by_name = {box.name: box for box in boxes}
    _set_layers(boxes, [(by_name[a.table], by_name[b.table]) for a, b in roles])
    crossings: dict[tuple[Node, int], Box] = {}
    routes: list[tuple[Route, str]] = []
    for (source, target), role in roles.items():
        first = by_name[source.table]
        last = by_name[target.table]
        ways = (crossings.setdefault((source, n), Box(layer=n)) for n in range(first.layer + 1, last.layer))
        route = [
            (first, first.offset(source.column)),
            *((way, 0.0) for way in ways),
            (last, last.offset(target.column)),
        ]
        routes.append((route, role))
    every = [*boxes, *crossings.values()]
    layers = [[box for box in every if box.layer == n] for n in range(max(box.layer for box in every) + 1)]
    _set_tops(layers, [route for route, _ in routes])
    widths = [max((box.width for box in layer), default=0) for layer in layers]
    lefts = [4 + sum(widths[:n]) + _BETWEEN * n for n in range(len(layers))]
    width = lefts[-1] + widths[-1] + 4
    height = max(box.top + box.height for box in every) + 4
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}"']
    parts += [f' viewBox="0 0 {width:.0f} {height:.0f}"><style>{_STYLE}</style>']
    parts += [
        f'<marker id="{role}" markerUnits="userSpaceOnUse" markerWidth="7" markerHeight="8" refX="7" refY="4"'
        f' orient="auto"><path d="M0 0L7 4L0 8z" fill="{colour}"/></marker>'
        for role, colour in _COLOURS.items()
    ]
    lines = (line for route, role in routes for line in _lines(route, role, lefts, widths))
    parts += ["<g>", *sorted(set(lines), key=lambda line: ('class="value"' in line, line)), "</g>"]
    parts += [part for box in boxes for part in _box(box, lefts[box.layer], widths[box.layer], start)]
    return "".join([*parts, "</svg>"])


def _set_layers(boxes: Sequence[Box], pairs: list[tuple[Box, Box]]) -> None:
    """Each box is right of all that feed it, but in a cycle, and one that nothing feeds is next to its first reader."""
    waiting = {box: {a for a, b in pairs if b is box and a is not box} for box in boxes}
    feeding = dict(waiting)
    while waiting:
        box = next((box for box, others in waiting.items() if not others), next(iter(waiting)))
        box.layer = max((other.layer + 1 for other in feeding[box] if other not in waiting), default=0)
        waiting = {other: others - {box} for other, others in waiting.items() if other is not box}
    for box in (box for box in boxes if not feeding[box]):
        box.layer = min((b.layer - 1 for a, b in pairs if a is box and b is not box), default=0)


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
    least = min(box.top for layer in layers for box in layer)
    for box in (box for layer in layers for box in layer):
        box.top = round(box.top - least) + 4


def _stack(layer: list[Box], wanted: dict[Box, float]) -> None:
    """As near to where they are wanted as they can be without overlapping: neighbours that collide move as one."""
    layer.sort(key=lambda box: wanted[box] + box.height / 2)
    blocks: list[list[float]] = []
    above = 0.0
    offsets = []
    for box in layer:
        offsets.append(above)
        blocks.append([wanted[box] - above])
        above += box.height + _SPACE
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
        curve = f"M{x:.0f} {y:.0f}C{x + _BETWEEN / 2:.0f} {y:.0f} {to_x - _BETWEEN / 2:.0f} {to_y:.0f} "
        curve += f"{to_x - 7:.0f} {to_y:.0f}h{7 if b.name else 7 + widths[b.layer]:.0f}"
        yield f'<path class="{role}" d="{curve}"' + f' marker-end="url(#{role})"' * bool(b.name) + "/>"


def _box(box: Box, left: float, width: float, start: Node | None) -> Iterator[str]:
    def text(words: str, down: float, style: str = "") -> str:
        return f'<text class="{style}" x="{left + 8:.0f}" y="{box.top + down:.0f}">{escape(_shown(words))}</text>'

    style = ("made" if box.kind else "source") + " vague" * box.is_vague
    yield f'<rect class="{style}" x="{left:.0f}" y="{box.top}" width="{width:.0f}" height="{box.height}" rx="4"/>'
    if start and start.table == box.name:
        top = box.top + (box.offset(start.column) - _ROW / 2 if start.column in box.columns else 3)
        yield f'<rect class="start" x="{left + 2:.0f}" y="{top:.0f}" width="{width - 4:.0f}" height="{_ROW}" rx="2"/>'
    yield text(box.name, 16, "name") + text(box.kind, 29, "kind") * bool(box.kind)
    yield from (text(column, box.offset(column) + 4) for column in box.columns)


def _shown(words: str) -> str:
    words = "".join(c if c.isprintable() else "?" for c in words)
    return words if len(words) <= _LONGEST else f"{words[: _LONGEST // 2 - 1]}…{words[-_LONGEST // 2 :]}"


def _letters(words: str) -> int:
    return sum(1 + (east_asian_width(c) in "WF") for c in _shown(words))
