"""A plan's lineage, or the part of it that leads to or from one table or column."""

from base64 import b64encode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from dwtools.core.errors import ConfigError
from dwtools.core.names import find, plural, suggest
from dwtools.display import Result
from dwtools.governance.lineage.diagram import Box, draw
from dwtools.governance.lineage.graph import FIELDS, INFERRED, MADE, WRITTEN, Edge, Node, Role, walk
from dwtools.tables import Table
from dwtools.tables.frame import Frame


class Gap(NamedTuple):
    """A table or column whose origin is known only by table, or not at all."""

    name: str
    reason: str


@dataclass(frozen=True, repr=False)
class Lineage(Result):
    template = "lineage"

    tables: Mapping[str, tuple[str, ...]]  # with their columns
    kinds: Mapping[str, str]  # of those that the plan makes
    links: tuple[Edge, ...]
    gaps: tuple[Gap, ...]
    start: Node | None = None  # if it is narrowed
    is_upstream: bool = True
    reached: Mapping[str, Role] = field(default_factory=dict)  # what feeds the start, or is fed by it, over any steps

    @property
    def ok(self) -> bool:
        """Always true, since gaps say nothing against the data."""
        return True

    @property
    def edges(self) -> Table:
        schema = pa.schema(dict.fromkeys(FIELDS, pa.string()))
        return Frame(pa.Table.from_pylist([edge.to_dict() for edge in self.links], schema), "the edges of a lineage")

    def upstream(self, name: str, *, influences: bool = True) -> "Lineage":
        """Return where a table or `table.column` comes from. Without `influences`, only where its values do."""
        return self._narrowed(name, True, influences)

    def downstream(self, name: str, *, influences: bool = True) -> "Lineage":
        """Return what a table or `table.column` feeds. Without `influences`, only what its values go into."""
        return self._narrowed(name, False, influences)

    def _narrowed(self, name: str, is_upstream: bool, influences: bool) -> "Lineage":
        start = self._node(name)
        allowed = [edge for edge in self.links if influences or edge.role != "influence"]
        links, reached = walk(allowed, self.tables, start, is_upstream)
        nodes = {start, *(node for edge in links for node in (edge.source, edge.target))}
        names = {node.table for node in nodes}
        tables = {
            table: tuple(c for c in dict.fromkeys((*columns, start.column)) if c and Node(table, c) in nodes)
            for table, columns in self.tables.items()
            if table in names
        }
        gaps = tuple(gap for gap in self.gaps if gap.name in names or gap.name in map(str, nodes))
        kinds = {table: kind for table, kind in self.kinds.items() if table in names}
        roles = {str(node): role for node, role in reached.items()}
        return Lineage(tables, kinds, tuple(links), gaps, start, is_upstream, roles)

    def _node(self, name: str) -> Node:
        """Return the table or the column that a name stands for. A table's own name may have dots."""
        if table := find(name, self.tables):
            return Node(table)
        dots = [position for position, character in enumerate(name) if character == "."]
        for position in reversed(dots):
            if table := find(name[:position], self.tables):
                return self._column_node(table, name[position + 1 :])
        known = [table for table in self.tables if table not in (MADE, WRITTEN)]
        known += [f"{table}.{column}" for table, columns in self.tables.items() for column in columns]
        raise ConfigError(f"The lineage has no table or column {name!r}. {suggest(name, known)}")

    def _column_node(self, table: str, column: str) -> Node:
        known = self.tables[table]
        if found := find(column, known):
            return Node(table, found)
        # Of a table that is known only as a whole, any column may be asked about.
        is_vague = any(edge.role == "unknown" and Node(table) in (edge.source, edge.target) for edge in self.links)
        may_have_others = not known or table not in self.kinds
        if is_vague and column and may_have_others and not get_close_matches(column, known):
            return Node(table, column)
        raise ConfigError(f"The lineage has no column {column!r} of {table}. {suggest(column, known)}")

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        """The tables that each of the plan's reads."""
        found: dict[str, dict[str, None]] = {table: {} for table in self.kinds}
        for edge in self._drawn:
            found.setdefault(edge.target.table, {})[edge.source.table] = None
        return {table: list(read) for table, read in found.items()}

    @property
    def _drawn(self) -> list[Edge]:
        """The edges to show. Those from what dwtools makes up are left out, unless a column was asked about."""
        if self.start and self.start.column:
            return list(self.links)
        shown = [edge for edge in self.links if edge.source.table not in (MADE, WRITTEN)]
        return shown if self.start else [edge for edge in shown if edge.how != INFERRED]

    def draw(self) -> str:
        """Return an SVG image: by table, or by column if it is narrowed."""
        edges = self._drawn
        vague = {gap.name for gap in self.gaps}
        if self.start is None:
            edges = [Edge(Node(e.source.table), Node(e.target.table), e.role, "") for e in edges]
        else:
            edges = [edge._replace(role=self.bearing(edge)) for edge in edges]
        nodes = {self.start, *(node for edge in edges for node in (edge.source, edge.target))}
        names = {*self.kinds, *(node.table for node in nodes if node)}
        boxes = [
            Box(name, self.kinds.get(name, ""), tuple(c for c in columns if Node(name, c) in nodes), name in vague)
            for name, columns in self.tables.items()
            if name in names
        ]
        return draw(boxes, edges, self.start)

    def bearing(self, edge: Edge) -> Role:
        """Return an edge's role as seen from the start: a value on its way to a filter is only an influence there."""
        return edge.role if edge in self._direct else "influence"

    @cached_property
    def _direct(self) -> set[Edge]:
        """The edges that the start reaches without passing an influence."""
        values = [edge for edge in self.links if edge.role != "influence"]
        if self.start:
            values, _ = walk(values, self.tables, self.start, self.is_upstream)
        return set(values)

    def draw_as_url(self) -> str:
        return "data:image/svg+xml;base64," + b64encode(self.draw().encode()).decode()

    def lines(self) -> Iterator[str]:
        """Yield the details, for a terminal."""
        if self.start is None:
            for table, read in self.sources.items():
                yield f"  {table} <- {', '.join(read) or 'the plan'}"
        else:
            for edge in self.ordered:
                target = str(edge.target) if edge.target.column or edge.role == "unknown" else f"rows of {edge.target}"
                how = f"influence: {edge.how}" if self.bearing(edge) == "influence" else edge.how
                yield f"  {edge.source} -> {target} ({how})"
        yield from (f"! {gap.name}: {gap.reason}" for gap in self.gaps)

    @property
    def ordered(self) -> list[Edge]:
        return sorted(self.links, key=lambda edge: self.bearing(edge) == "influence")

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "start": self.start and str(self.start),
            "direction": self.start and ("upstream" if self.is_upstream else "downstream"),
            "reached": dict(self.reached),
            "tables": {name: {"kind": self.kinds.get(name), "columns": list(c)} for name, c in self.tables.items()},
            "edges": [edge.to_dict() for edge in self.links],
            "gaps": [gap._asdict() for gap in self.gaps],
        }

    def __str__(self) -> str:
        direction = "Upstream" if self.is_upstream else "Downstream"
        subject = f"{direction} of {self.start}" if self.start else "Lineage"
        tables = [name for name in self.tables if name not in (MADE, WRITTEN)]
        counts = [plural(len(tables), "table"), plural(sum(map(len, self.tables.values())), "column")]
        if self.gaps:
            counts.append(plural(len(self.gaps), "gap"))
        return f"{subject}: {', '.join(counts)}"
