"""The order of a plan's tables: each after those that it reads, and otherwise as written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from dwtools.dialects import Query, TableName
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database
from dwtools.tables.database import table_name

BESIDE = re.compile(r"_(current|mini|mini_history|closure|owners)$")  # what a table's load makes beside it
_DEFAULT_SCHEMAS = ("", "main", "public", "dbo")  # a plan is ordered without connecting

Graph = Mapping[str, set[str]]


def in_order(tables: Sequence[PlanTable]) -> tuple[PlanTable, ...]:
    """Each with its `after`, `behind` and `unplanned` set."""
    known = _Known(tables)
    needs: dict[str, set[str]] = {}
    prefers: dict[str, set[str]] = {}  # these give way in a cycle, and their failure skips nothing
    unplanned: dict[str, list[TableName | None]] = {}  # such as a view, which may be of any of the plan's tables
    for table in tables:
        needs[table.name], prefers[table.name] = set(), set()
        if table.origin and known.has(database := table.origin.database):
            relation = table.origin.relation
            names = tables_in(relation.sql, database) if isinstance(relation, Query) else [relation]
            found = [known.find(database, name, table) if name else None for name in names]
            needs[table.name] |= set(filter(None, found))
            unplanned[table.name] = [name for name, planned in zip(names, found, strict=True) if planned is None]
    unsure = [name for name, relations in unplanned.items() if relations]
    looked_up = {table.name: known.beside(table, (*table.options.reads, *table.source.needs)) for table in tables}
    for table in tables:
        name = table.name
        parents = [str(s.arguments["to"]) for s in table.options.screens if s.type == "reference" and s.enabled]
        prefers[name] |= known.beside(table, parents)
        prefers[name] |= needs.keys() - unsure[unsure.index(name) :] if name in unsure else set()
        # Facts add members to their dimensions, and whatever copies those should have them.
        prefers[name] |= {other for other, read in looked_up.items() if read & needs[name] and other != name}
        needs[name] |= looked_up[name]
    _refuse_cycle(needs, by_name := {table.name: table for table in tables})
    order = _sort(needs, prefers)
    return tuple(
        replace(
            by_name[name],
            after=tuple(n for n in order if n in needs[name]),
            behind=tuple(n for n in order[:place] if n in prefers[name] and n not in needs[name]),
            unplanned=tuple(unplanned.get(name, ())),
        )
        for place, name in enumerate(order)
    )


def default_schemas(database: Database) -> tuple[str, ...]:
    """Return, in lower case, the names that may stand for a database's default schema."""
    path = database.address.path
    return (*_DEFAULT_SCHEMAS, (path.stem if path else database.address.url.database or "").casefold())


class _Known:
    """The plan's tables, by any name that they go by."""

    def __init__(self, tables: Sequence[PlanTable]) -> None:
        self._names = {table.identity: table.name for table in tables}

    def has(self, database: Database) -> bool:
        return any(place == database.address.place for place, _, _ in self._names)

    def find(self, database: Database, table: TableName, reader: PlanTable) -> str | None:
        place = database.address.place
        schema = (table.schema or "").casefold()
        name = table.name.casefold()
        defaults = default_schemas(database)
        if exact := self._names.get((place, schema, name)):
            return exact
        schemas = (schema, *defaults) if schema in defaults else (schema,)
        found = (self._names.get((place, s, n)) for n in (name, BESIDE.sub("", name)) for s in schemas)
        return next((name for name in found if name and name != reader.name), None)

    def beside(self, reader: PlanTable, names: Iterable[str]) -> set[str]:
        """The others that its options name, which are in its own database, and may be in its own schema."""
        database = reader.target.database
        schema = reader.identity[1]
        tables = (table_name(name) for name in names if name)
        found = {
            self.find(database, place, reader)
            for table in tables
            for place in (table, TableName(table.name, table.schema or schema))
        }
        return {name for name in found if name and name != reader.name}


def tables_in(sql: str, database: Database) -> list[TableName | None]:
    """The tables that a query reads. None stands for any that cannot be told."""
    import sqlglot
    from sqlglot import exp
    from sqlglot.optimizer.scope import traverse_scope

    from dwtools.tables.column_flow import dialect_of

    dialect = dialect_of(database.address.url.get_backend_name())
    try:
        query = sqlglot.parse_one(sql, dialect=dialect)
        if not isinstance(query, exp.Query):
            return [None]
        for identifier in query.find_all(exp.Identifier):
            identifier.set("this", identifier.name.casefold())
        scopes = traverse_scope(query)
        ctes = {id(t) for scope in scopes for t in scope.tables if not t.db and t.name in scope.cte_sources}
    except (sqlglot.errors.SqlglotError, RecursionError):
        return [None]
    tables = (table for table in query.find_all(exp.Table) if id(table) not in ctes)
    return [TableName(table.name, table.db or None) if table.name else None for table in tables]


def _refuse_cycle(needs: Graph, tables: Mapping[str, PlanTable]) -> None:
    try:
        TopologicalSorter({name: sorted(needed) for name, needed in needs.items()}).prepare()
    except CycleError as error:
        steps = ", ".join(f"{reader} reads {read}" for reader, read in pairwise(error.args[1][::-1]))
        raise tables[error.args[1][-1]].location.error(
            f"the plan has a cycle, so no table in it can load first: {steps}. Load one of them from something else."
        ) from None


def _sort(needs: Graph, prefers: Graph) -> list[str]:
    waiting = {name: needs[name] | prefers[name] for name in needs}
    order: list[str] = []
    while waiting:
        if (name := next((name for name, others in waiting.items() if not others), None)) is None:
            cycle = _cycle_in(waiting)
            yielding = next(name for name in waiting if name in cycle and cycle[name] not in needs[name])
            waiting[yielding] -= cycle.keys() - needs[yielding]
            continue
        order.append(name)
        waiting = {other: others - {name} for other, others in waiting.items() if other != name}
    return order


def _cycle_in(waiting: Graph) -> dict[str, str]:
    """Each table of some cycle, with the one that it waits for. Every table must wait for one."""
    name = next(iter(waiting))
    path = dict[str, str]()
    while name not in path:
        path[name] = name = min(waiting[name])
    return dict(list(path.items())[list(path).index(name) :])
