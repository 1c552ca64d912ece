"""The order of a plan's tables: each after those that it reads, and otherwise as written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from dwtools.core.errors import ConfigError
from dwtools.dialects import Query, TableName
from dwtools.jobs.step import PlanTable
from dwtools.tables import Database

_BESIDE = re.compile(r"_(current|mini|mini_history|closure|owners)$")  # what a table's load makes beside it
_DEFAULT_SCHEMAS = ("", "main", "public", "dbo")  # a plan is ordered without connecting

Graph = Mapping[str, set[str]]


def in_order(subject: str, tables: Sequence[PlanTable]) -> tuple[PlanTable, ...]:
    """Each with its `after` set."""
    known = _Known(tables)
    needs: dict[str, set[str]] = {}
    prefers: dict[str, set[str]] = {}  # these give way in a cycle, and their failure skips nothing
    for table in tables:
        written_before = set(needs)
        needs[table.name], prefers[table.name] = set(), set()
        if table.origin and known.has(database := table.origin.database):
            relation = table.origin.relation
            names = tables_in(relation.sql, database) if isinstance(relation, Query) else [relation]
            found = [known.find(database, name, table) if name else None for name in names]
            needs[table.name] |= set(filter(None, found))
            prefers[table.name] |= written_before if None in found else set()
        parents = [str(s.arguments["to"]) for s in table.options.screens if s.type == "reference" and s.enabled]
        needs[table.name] |= known.beside(table, table.options.reads)
        prefers[table.name] |= known.beside(table, parents)
    _refuse_cycle(subject, needs)
    order, by_name = _sort(needs, prefers), {table.name: table for table in tables}
    return tuple(replace(by_name[name], after=tuple(n for n in order if n in needs[name])) for name in order)


class _Known:
    """The plan's tables, by any name that they go by."""

    def __init__(self, tables: Sequence[PlanTable]) -> None:
        self._names = {table.identity: table.name for table in tables}

    def has(self, database: Database) -> bool:
        return any(place == database.address.place for place, _, _ in self._names)

    def find(self, database: Database, table: TableName, reader: PlanTable) -> str | None:
        place, schema, name = database.address.place, (table.schema or "").casefold(), table.name.casefold()
        defaults = (*_DEFAULT_SCHEMAS, (database.address.url.database or "").casefold())
        if exact := self._names.get((place, schema, name)):
            return exact
        schemas = (schema, *defaults) if schema in defaults else (schema,)
        found = (self._names.get((place, s, n)) for n in (name, _BESIDE.sub("", name)) for s in schemas)
        return next((name for name in found if name and name != reader.name), None)

    def beside(self, reader: PlanTable, names: Iterable[str]) -> set[str]:
        """The others that its options name, which are in its own database."""
        database = reader.target.database
        tables = (database.table(name).relation for name in names if name)
        found = {self.find(database, table, reader) for table in tables if isinstance(table, TableName)}
        return {name for name in found if name and name != reader.name}


def tables_in(sql: str, database: Database) -> list[TableName | None]:
    """The tables that a query reads. None stands for any that cannot be told."""
    import sqlglot
    from sqlglot import exp
    from sqlglot.optimizer.scope import traverse_scope

    engine = database.address.url.get_backend_name()
    dialect = next((d.value for d in sqlglot.Dialects if d.value and engine.startswith(d.value)), None)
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


def _refuse_cycle(subject: str, needs: Graph) -> None:
    try:
        TopologicalSorter({name: sorted(needed) for name, needed in needs.items()}).prepare()
    except CycleError as error:
        steps = ", ".join(f"{reader} reads {read}" for reader, read in pairwise(error.args[1][::-1]))
        raise ConfigError(
            f"{subject} has a cycle, so no table in it can load first: {steps}. Load one of them from something else."
        ) from None


def _sort(needs: Graph, prefers: Graph) -> list[str]:
    waiting = {name: needs[name] | prefers[name] for name in needs}
    order: list[str] = []
    while waiting:
        name = next((name for name, others in waiting.items() if not others), None) or next(
            name
            for name, others in waiting.items()
            if not needs[name] & others and all(name in _awaited(other, waiting) for other in others)
        )
        order.append(name)
        waiting = {other: others - {name} for other, others in waiting.items() if other != name}
    return order


def _awaited(name: str, waiting: Graph) -> set[str]:
    """All that a table waits for, directly or not."""
    found: set[str] = set()
    new = waiting[name]
    while new:
        found |= new
        new = {further for other in new for further in waiting[other]} - found
    return found
