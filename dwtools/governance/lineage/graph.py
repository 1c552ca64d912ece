"""Columns, the edges between them, and walks along those."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

# A value goes into the column. An influence only filters, joins, groups or orders. Unknown: only the tables are known.
Role = Literal["value", "influence", "unknown"]
MADE = "(dwtools)"  # the origin of what dwtools generates
WRITTEN = "(the plan)"  # the origin of constants, and of rows that are written in the plan
INFERRED = "inferred member"
_STRONGEST_FIRST: tuple[Role, ...] = ("value", "unknown", "influence")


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


def derived(origins: Iterable[Origin], how: str, role: Role = "value") -> list[Origin]:
    """Return the origins of something that is made from what has `origins` or, with `role`, only influenced by it."""
    found = []
    for origin in origins:
        if origin.role != "value":
            found.append(origin)
        elif role == "value" and origin.how not in ("copied", "renamed"):
            found.append(Origin(origin.node, role, f"{origin.how}, {how}"))
        else:
            found.append(Origin(origin.node, role, how))
    return found


def walk(
    edges: Sequence[Edge], columns: Mapping[str, Sequence[str]], start: Node, upstream: bool
) -> tuple[list[Edge], dict[Node, Role]]:
    """Return the edges on any path from `start`, and each node that they reach, with the role of its strongest path."""
    leaving: dict[Node, list[Edge]] = defaultdict(list)
    for edge in edges:
        leaving[edge.target if upstream else edge.source].append(edge)

    starts = _whole_table(start.table, columns) if start.column is None else [start]
    waiting: deque[tuple[Node, Role]] = deque((node, "value") for node in starts)
    seen = set(waiting)
    taken = set()
    reached: dict[Node, Role] = {}
    while waiting:
        node, role = waiting.popleft()
        # What decides a table's rows bears on each of its columns, and any column may go along an unknown edge.
        shared = [edge for edge in leaving[Node(node.table)] if upstream or edge.role == "unknown"]
        for edge in (*leaving[node], *shared):
            taken.add(edge)
            path_role = max(role, edge.role, key=_STRONGEST_FIRST.index)  # a path is as weak as its weakest edge
            for far in _far_nodes(edge, columns, upstream):
                reached[far] = min(reached.get(far, path_role), path_role, key=_STRONGEST_FIRST.index)
                if (far, path_role) not in seen:
                    seen.add((far, path_role))
                    waiting.append((far, path_role))
    return [edge for edge in edges if edge in taken], reached


def _far_nodes(edge: Edge, columns: Mapping[str, Sequence[str]], upstream: bool) -> list[Node]:
    """Return the nodes that an edge leads to. An unknown edge, or one into a table's rows, leads to all its columns."""
    far = edge.source if upstream else edge.target
    if far.column is None and (edge.role == "unknown" or not upstream):
        return _whole_table(far.table, columns)
    return [far]


def _whole_table(table: str, columns: Mapping[str, Sequence[str]]) -> list[Node]:
    return [Node(table), *(Node(table, column) for column in columns.get(table, ()))]
