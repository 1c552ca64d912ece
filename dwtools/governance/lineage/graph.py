"""Columns, the edges between them, and walks along those."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

# A value goes into the column. An influence only filters, joins, groups or orders. Unknown: only the tables are known.
Role = Literal["value", "influence", "unknown"]
MADE, WRITTEN = "(dwtools)", "(the plan)"  # the origins of what no source gives
INFERRED = "inferred member"
_WEAKER: tuple[Role, ...] = ("value", "unknown", "influence")


class Node(NamedTuple):
    table: str
    column: str | None = None  # None for its rows as such

    def __str__(self) -> str:
        return self.table if self.column is None else f"{self.table}.{self.column}"


class Origin(NamedTuple):
    node: Node
    role: Role = "value"
    how: str = "copied"


class Edge(NamedTuple):
    source: Node
    target: Node
    role: Role
    how: str

    def to_dict(self) -> dict[str, str | None]:
        return dict(zip(FIELDS, (*self.source, *self.target, self.role, self.how), strict=True))


FIELDS = ("from_table", "from_column", "to_table", "to_column", "role", "how")


def used(origins: Iterable[Origin], how: str, role: Role = "value") -> list[Origin]:
    """The origins of something that is made from, or with `role` only influenced by, what has `origins`."""
    return [
        Origin(o.node, role, how if o.how in ("copied", "renamed") or role != "value" else f"{o.how}, {how}")
        if o.role == "value"
        else o
        for o in origins
    ]


def walk(
    edges: Sequence[Edge], columns: Mapping[str, Sequence[str]], start: Node, upstream: bool
) -> tuple[list[Edge], dict[Node, Role]]:
    """The edges on any path from `start`, and each node that they reach, with the role of its strongest path."""
    leaving: dict[Node, list[Edge]] = defaultdict(list)
    for edge in edges:
        leaving[edge.target if upstream else edge.source].append(edge)

    def whole(table: str) -> list[Node]:
        return [Node(table), *(Node(table, column) for column in columns.get(table, ()))]

    starts = whole(start.table) if start.column is None else [start]
    waiting: deque[tuple[Node, Role]] = deque((node, "value") for node in starts)
    taken = set()
    seen = set(waiting)
    reached = dict[Node, Role]()
    while waiting:
        node, role = waiting.popleft()
        # What decides a table's rows bears on each of its columns, and any column may go along an unknown edge.
        shared = [edge for edge in leaving[Node(node.table)] if upstream or edge.role == "unknown"]
        for edge in (*leaving[node], *shared):
            taken.add(edge)
            far = edge.source if upstream else edge.target
            weakest = max(role, edge.role, key=_WEAKER.index)
            is_whole = far.column is None and (edge.role == "unknown" or not upstream)
            nodes = whole(far.table) if is_whole else [far]
            reached |= {n: min(reached.get(n, weakest), weakest, key=_WEAKER.index) for n in nodes}
            steps = [(n, weakest) for n in nodes if (n, weakest) not in seen]
            seen.update(steps)
            waiting.extend(steps)
    return [edge for edge in edges if edge in taken], reached
