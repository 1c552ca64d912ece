"""`dw.lineage`."""

import os
from collections.abc import Iterable, Iterator

from dwtools.config.project import DEFAULT_PLAN, within
from dwtools.governance.lineage.catalog import Catalog
from dwtools.governance.lineage.column_flow import ColumnFlow
from dwtools.governance.lineage.graph import MADE, WRITTEN, Edge, Node
from dwtools.governance.lineage.inputs import Input, input_of
from dwtools.governance.lineage.result import Gap, Lineage
from dwtools.governance.lineage.rules import RULES
from dwtools.plans.plan import Plan, as_plan
from dwtools.plans.plan_table import PlanTable


def lineage(plan: Plan | str | os.PathLike[str] = DEFAULT_PLAN) -> Lineage:
    """Return where each column of a plan's tables comes from. It reads catalogs and ledgers, and no rows."""
    plan = as_plan(plan)
    with within(plan.project):
        return _lineage(plan)


def _lineage(plan: Plan) -> Lineage:
    catalog = Catalog.read(plan)
    edges = []
    gaps = []
    for table in plan.tables:
        given = input_of(table, catalog)
        problem = _problem(table, catalog)
        own_edges = _edges_of(table, given, catalog, problem)
        edges += own_edges
        gaps += _gaps_in_columns(table, own_edges, problem or given.problem)
        gaps += _gaps_in_sources(table, given, catalog)
    edges = _merged(edges, catalog)
    kinds = _kinds(plan, catalog)
    return Lineage(_columns_by_table(kinds, edges, catalog), kinds, tuple(edges), tuple(dict.fromkeys(gaps)))


def _problem(table: PlanTable, catalog: Catalog) -> str:
    """Return why a table's columns cannot be followed, if they cannot."""
    if table.name in catalog.problems:
        return f"Its database could not be read. {catalog.problems[table.name]}"
    if table.name not in catalog.stored:
        return "It has not been loaded yet."
    if table.options.kind not in RULES:
        return f"There is no rule for the columns of kind: {table.options.kind}."
    return ""


def _edges_of(table: PlanTable, given: Input, catalog: Catalog, problem: str) -> list[Edge]:
    edges = []
    if problem:
        edges = [Edge(origin.node, Node(table.name), origin.role, origin.how) for origin in given.unknown]
    if not edges:
        edges = list(_column_edges(table, given, catalog))
    return edges + _table_edges(table, given, catalog, edges, problem)


def _column_edges(table: PlanTable, given: Input, catalog: Catalog) -> Iterator[Edge]:
    """Apply the rules of the table's kind, and yield the edges into it and into the tables beside it."""
    flow = ColumnFlow(table, given, catalog)
    flow.apply_common_options()
    RULES[table.options.kind](flow)
    for reference in flow.stored.references:
        flow.look_up(reference)

    for ending in ("", *flow.stored.beside):
        name = table.name + ending
        columns = flow.beside.get(ending, {}) if ending else flow.columns
        for column in catalog.columns[name]:
            for node, role, how in flow.final_origins(columns, column):
                is_renamed = how == "copied" and (node.column or column).casefold() != column.casefold()
                yield Edge(node, Node(name, column), role, "renamed" if is_renamed else how)
        if ending == "_current":
            yield Edge(Node(table.name, "dw_is_current"), Node(name), "influence", "where")
        else:
            yield from (Edge(node, Node(name), role, how) for node, role, how in flow.rows)
    yield from flow.others


def _table_edges(table: PlanTable, given: Input, catalog: Catalog, edges: list[Edge], problem: str) -> list[Edge]:
    """Return an edge for each table that this one is known to read, though no column has shown it."""
    shown = {edge.source.table for edge in edges}
    shown |= {name for name, stored in catalog.stored.items() if any(name + end in shown for end in stored.beside)}
    joined = [name for name in given.tables if name not in (*shown, MADE, WRITTEN)]
    needed = [name for name in table.after if name not in (*shown, *joined)]

    target = Node(table.name)
    found = [Edge(Node(name), target, "unknown", "by table only") for name in needed]
    if given.columns is not None and not problem:
        found += [Edge(Node(name), target, "influence", "query") for name in joined]
    else:
        found += [Edge(Node(name), target, "unknown", "by table only") for name in joined]
    return found


def _gaps_in_columns(table: PlanTable, edges: list[Edge], problem: str) -> list[Gap]:
    """Return a gap for the whole table if it has a problem, or else for each column whose origin is unknown."""
    if problem:
        return [Gap(table.name, problem)]
    reason = "The plan or the source has changed since the last load, or a column was added by hand."
    return [Gap(str(edge.target), reason) for edge in edges if edge.role == "unknown"]


def _gaps_in_sources(table: PlanTable, given: Input, catalog: Catalog) -> list[Gap]:
    """Return a gap for each table of the plan's databases that this one reads, and that the plan does not load."""
    if not (table.database and catalog.is_loaded(table.database)):
        return []
    unplanned = [name for name in given.tables if name not in catalog.made and not name.startswith("(")]
    return [Gap(name, "The plan does not load it, so its own origin is not known.") for name in unplanned]


def _merged(edges: list[Edge], catalog: Catalog) -> list[Edge]:
    """Return one edge for each pair of columns, with one spelling for each column: its catalog's, if that is known."""
    spellings = {(table, name.casefold()): name for table, names in catalog.columns.items() for name in names}

    def respelled(node: Node) -> Node:
        if not node.column:
            return node
        return Node(node.table, spellings.setdefault((node.table, node.column.casefold()), node.column))

    kept: dict[tuple[Node, Node], Edge] = {}
    for edge in edges:
        pair = (respelled(edge.source), respelled(edge.target))
        if pair not in kept or (kept[pair].role == "influence" and edge.role != "influence"):
            kept[pair] = Edge(*pair, edge.role, edge.how)
    return list(kept.values())


def _kinds(plan: Plan, catalog: Catalog) -> dict[str, str]:
    """Return the kind of each table that the plan makes."""
    kinds = {}
    for table in plan.tables:
        kinds[table.name] = table.options.kind
        if stored := catalog.stored.get(table.name):
            kinds |= {table.name + ending: f"part of {table.name}" for ending in stored.beside}
    return kinds


def _columns_by_table(made: Iterable[str], edges: list[Edge], catalog: Catalog) -> dict[str, tuple[str, ...]]:
    """Return each table's columns: those in its catalog, and then any others that an edge names."""
    columns = {name: list(catalog.columns.get(name, ())) for name in made}
    for edge in edges:
        for node in (edge.source, edge.target):
            if node.table not in columns:
                columns[node.table] = list(catalog.columns.get(node.table, ()))
            if node.column is not None:
                columns[node.table].append(node.column)
    return {name: tuple(dict.fromkeys(own)) for name, own in columns.items()}
