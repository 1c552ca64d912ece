"""`dw.lineage`."""

import os
from collections.abc import Iterator

from dwtools.config.project import DEFAULT_PLAN, within
from dwtools.governance.lineage.catalog import Catalog
from dwtools.governance.lineage.column_flow import Making
from dwtools.governance.lineage.graph import MADE, WRITTEN, Edge, Node, Origin
from dwtools.governance.lineage.inputs import Input, input_of
from dwtools.governance.lineage.result import Gap, Lineage
from dwtools.governance.lineage.rules import RULES
from dwtools.plans.plan import Plan, as_plan
from dwtools.plans.plan_table import PlanTable


def lineage(plan: Plan | str | os.PathLike[str] = DEFAULT_PLAN) -> Lineage:
    """Where each column of a plan's tables comes from. It reads catalogs and ledgers, and no rows."""
    plan = as_plan(plan)
    with within(plan.project):
        return _lineage(plan)


def _lineage(plan: Plan) -> Lineage:
    catalog = Catalog(plan)
    edges = []
    gaps = []
    kinds = dict[str, str]()
    for table in plan.tables:
        given = input_of(table, catalog)
        stored = catalog.stored.get(table.name)
        kinds |= {table.name: table.options.kind}
        kinds |= {table.name + end: f"part of {table.name}" for end in (stored.beside if stored else ())}
        problem = _problem(table, catalog)
        own = [Edge(o.node, Node(table.name), o.role, o.how) for o in given.unknown] if problem else []
        own = own or list(_edges(Making(table, given, catalog)))
        own += _missed(table, given, catalog, own)
        edges += own
        if problem or given.problem:
            gaps.append(Gap(table.name, problem or given.problem))
        elif unknown := dict.fromkeys(str(edge.target) for edge in own if edge.role == "unknown"):
            reason = "The plan or the source has changed since the last load, or a column was added by hand."
            gaps += [Gap(name, reason) for name in unknown]
        if table.database and catalog.is_loaded(table.database):
            strangers = (name for name in given.tables if name not in catalog.made and not name.startswith("("))
            gaps += [Gap(name, "The plan does not load it, so its own origin is not known.") for name in strangers]
    edges = _respelled(edges, catalog)
    columns: dict[str, dict[str, None]] = {name: dict.fromkeys(catalog.columns.get(name, ())) for name in kinds}
    for node in (node for edge in edges for node in (edge.source, edge.target)):
        known = columns.setdefault(node.table, dict.fromkeys(catalog.columns.get(node.table, ())))
        known |= {} if node.column is None else {node.column: None}
    tables = {name: tuple(own) for name, own in columns.items()}
    return Lineage(tables, kinds, tuple(edges), tuple(dict.fromkeys(gaps)))


def _problem(table: PlanTable, catalog: Catalog) -> str:
    if table.name in catalog.problems:
        return f"Its database could not be read. {catalog.problems[table.name]}"
    if table.name not in catalog.stored:
        return "It has not been loaded yet."
    return "" if table.options.kind in RULES else f"There is no rule for the columns of kind: {table.options.kind}."


def _edges(making: Making) -> Iterator[Edge]:
    name = making.table.name
    stored = making.stored
    RULES[making.options.kind](making)
    for reference in stored.references:
        making.look_up(reference)
    for end, columns in {"": making.columns, **{end: making.beside.get(end, {}) for end in stored.beside}}.items():
        for column in making.catalog.columns[name + end]:
            for node, role, how in making.origins(columns, column):
                is_renamed = how == "copied" and (node.column or column).casefold() != column.casefold()
                yield Edge(node, Node(name + end, column), role, "renamed" if is_renamed else how)
        rows = making.rows if end != "_current" else [Origin(Node(name, "dw_is_current"), "influence", "where")]
        yield from (Edge(node, Node(name + end), role, how) for node, role, how in rows)
    yield from making.others


def _missed(table: PlanTable, given: Input, catalog: Catalog, edges: list[Edge]) -> list[Edge]:
    """Whatever the table is known to read gets an edge, even if no column has shown one."""
    read = {edge.source.table for edge in edges}
    read |= {name for name, stored in catalog.stored.items() if any(name + end in read for end in stored.beside)}
    is_known = given.columns is not None and not _problem(table, catalog)
    joined = [name for name in given.tables if name not in (*read, MADE, WRITTEN)]
    needed = [name for name in table.after if name not in (*read, *joined)]
    unknown = [Edge(Node(name), Node(table.name), "unknown", "by table only") for name in needed]
    return unknown + [
        Edge(
            Node(name),
            Node(table.name),
            "influence" if is_known else "unknown",
            "query" if is_known else "by table only",
        )
        for name in joined
    ]


def _respelled(edges: list[Edge], catalog: Catalog) -> list[Edge]:
    """One spelling for each column, its catalog's if that is known, and one edge for each pair of columns."""
    spellings = {(table, name.casefold()): name for table, names in catalog.columns.items() for name in names}

    def spelled(node: Node) -> Node:
        return Node(node.table, node.column and spellings.setdefault((node.table, node.column.casefold()), node.column))

    kept: dict[tuple[Node, Node], Edge] = {}
    for edge in edges:
        edge = edge._replace(source=spelled(edge.source), target=spelled(edge.target))
        if kept.setdefault(edge[:2], edge).role == "influence" and edge.role != "influence":
            kept[edge[:2]] = edge
    return list(kept.values())
