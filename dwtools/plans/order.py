"""The order of a plan's tables: each after those that it reads, and otherwise as written."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from dwtools.core.errors import HaltError
from dwtools.core.names import find, suggest
from dwtools.dialects import Query, TableName
from dwtools.dialects.reads import Reads, dialect_of
from dwtools.plans.plan_table import PlanTable
from dwtools.plans.table_index import identity_of
from dwtools.tables import Database, DatabaseTable
from dwtools.tables.database import table_name

Graph = Mapping[str, set[str]]
_SPLIT_MAPPING = "A mapping reads all its sources before it loads any table, so split it in two."


@dataclass
class StoredDependencies:
    """What a table depends on that its entry does not say. `stored_dependencies.py` asks the databases."""

    reads: dict[Database, Reads] = field(default_factory=dict)  # through views and functions
    screened: list[TableName] = field(default_factory=list)  # behind the parents of its reference screens
    lookups: list[str] = field(default_factory=list)  # the dimensions that its earlier loads looked keys up in

    @property
    def calls_functions(self) -> bool:
        return any(reads.calls_functions for reads in self.reads.values())

    @property
    def is_complete(self) -> bool:
        return all(reads.is_complete for reads in self.reads.values())


def in_order(tables: Sequence[PlanTable], known: Mapping[str, StoredDependencies] = {}) -> tuple[PlanTable, ...]:
    """Return the tables in the order that they load, each with its `after`, `behind`, `unplanned` and `may_read` set.

    A table *needs* those that it reads or looks keys up in, and is skipped if one of them fails. It only *prefers* to
    follow some others: such a preference gives way in a cycle, and a failure there skips nothing.
    """
    by_name = {table.name: table for table in tables}
    stored = {name: known.get(name, StoredDependencies()) for name in by_name}
    reads: dict[str, set[str]] = {}
    unplanned: dict[str, list[TableName | None]] = {}
    for table in tables:
        reads[table.name], unplanned[table.name] = _tables_read(table, stored[table.name])
        reads[table.name] |= _stated_inputs(table)
    lookups = {table.name: _find_named(table, (*table.options.reads, *table.source.needs)) for table in tables}
    _refuse_cycle(_union(reads, lookups), by_name)

    remembered = {table.name: _find_remembered(table, stored[table.name].lookups, tables) for table in tables}
    lookups = _union(lookups, _without_cycles(_union(reads, lookups), remembered))
    needs = _union(reads, lookups)
    viewed = {table.name: _viewed(table, stored[table.name]) for table in tables}
    must_follow = _union(needs, _without_cycles(needs, viewed))

    parents = {table.name: _screened_parents(table, stored[table.name]) for table in tables}
    should_follow = _union(must_follow, _without_cycles(must_follow, parents))
    adding = _facts_that_add_members(_union(reads, viewed), lookups)
    should_follow = _union(should_follow, _without_cycles(should_follow, adding))

    view_readers = [name for name in _sort(should_follow, {}) if unplanned[name]]
    view_readers.sort(key=lambda name: not stored[name].is_complete)
    guesses = {name: _may_be_viewed(name, by_name.keys(), view_readers) for name in by_name}
    order = _sort(should_follow, guesses)

    ordered = []
    for position, name in enumerate(order):
        waits = (guesses[name] | should_follow[name]) - needs[name]
        doubtful = _may_read(by_name[name], stored[name], viewed[name], needs, must_follow)
        table = replace(
            by_name[name],
            after=tuple(other for other in order if other in needs[name]),
            behind=tuple(other for other in order[:position] if other in waits),
            unplanned=tuple(unplanned[name]),
            may_read=tuple(other for other in order[position + 1 :] if other in doubtful),
            maps_itself=_maps_itself(by_name[name], stored[name]),
        )
        ordered.append(table)
    return tuple(ordered)


def _union(graph: Graph, other: Graph) -> dict[str, set[str]]:
    return {name: graph[name] | other[name] for name in graph}


def _without_cycles(needs: Graph, more: Graph) -> Graph:
    """Return `more` without the dependencies that would make a cycle."""
    position = {name: i for i, name in enumerate(_sort(needs, more))}
    return {name: {other for other in more[name] if position[other] < position[name]} for name in more}


def _tables_read(table: PlanTable, traced: StoredDependencies) -> tuple[set[str], list[TableName | None]]:
    """Return the plan's tables that a table's source names, and what else it reads in the plan's databases."""
    planned: set[str] = set()
    unplanned: list[TableName | None] = []
    for source in table.inputs:
        database = source.database
        relation = source.relation
        if not table.planned.has(database):
            continue
        names = tables_in(relation.sql, database) if isinstance(relation, Query) else [relation]
        for name in names:
            found = _find(table, database, name) if name else None
            if found is None:
                unplanned.append(name)
            else:
                planned.add(found)
    if traced.calls_functions or not traced.is_complete:
        unplanned.append(None)
    return planned, unplanned


def _stated_inputs(table: PlanTable) -> set[str]:
    """Return the entries that a table's `after` names."""
    entries = table.planned.entries
    found = set()
    for name in table.options.after or ():
        entry = find(name, entries)
        if entry is None:
            raise table.location.at("after").error(f"the plan has no table {name!r}. {suggest(name, entries)}")
        found.add(entry)
    return found


def halt_if_order_unknown(table: PlanTable, disabled: Collection[str]) -> None:
    """Halt a table that may read one which loads after it, since it would then be a night behind."""
    if table.maps_itself:
        raise HaltError(f"{table.name} was not changed: its mapping reads it through a view. {_SPLIT_MAPPING}")
    if later := [name for name in table.may_read if name not in disabled]:
        raise HaltError(
            f"{table.name} was not changed: its SQL does not show whether it reads {later[0]}, which loads after it. "
            "Add after: [...] to its entry, with the plan's tables that it reads, if any."
        )


def _may_read(
    table: PlanTable, traced: StoredDependencies, viewed: set[str], needs: Graph, must_follow: Graph
) -> set[str]:
    """Return the tables that a source may read for all that is known, but for those that are made from it."""
    if not traced.is_complete:
        hiding = (database for database, reads in traced.reads.items() if not reads.is_complete)
        found = {entry for database in hiding for entry in table.planned.entries_in(database)}
        inputs = must_follow
    elif traced.calls_functions:
        found = viewed
        inputs = needs  # since in a cycle of functions, either guess may be the wrong one
    else:
        return set()
    dependants = {table.name}
    while more := {name for name in inputs if inputs[name] & dependants} - dependants:
        dependants |= more
    return found - dependants


def _viewed(table: PlanTable, stored: StoredDependencies) -> set[str]:
    """Return the other entries whose tables are behind the views and functions that a table reads."""
    return {name for database, reads in stored.reads.items() for name in _find_all(table, database, reads.tables)}


def _maps_itself(table: PlanTable, stored: StoredDependencies) -> bool:
    """Return whether a table's mapping reads that table through a view."""
    if not table.source.inputs or stored.calls_functions:
        return False
    entry_for = table.planned.entry_for
    found = (entry_for(database, name) for database, reads in stored.reads.items() for name in reads.tables)
    return table.name in found


def _screened_parents(table: PlanTable, stored: StoredDependencies) -> set[str]:
    """Return the entries that a table's reference screens refer to, directly or through views."""
    return _find_named(table, table.screened_parents) | _find_all(table, table.target.database, stored.screened)


def _facts_that_add_members(inputs: Graph, lookups: Graph) -> Graph:
    """Return for each table the facts that may add members to a dimension which it reads."""
    facts = [name for name, dimensions in lookups.items() if dimensions]
    return {name: {fact for fact in facts if fact != name and lookups[fact] & inputs[name]} for name in inputs}


def _may_be_viewed(name: str, names: Iterable[str], view_readers: list[str]) -> set[str]:
    """Return the tables that a table may read unseen. The readers of what the plan does not load keep their order."""
    if name not in view_readers:
        return set()
    return set(names) - set(view_readers[view_readers.index(name) :])


def _find_remembered(reader: PlanTable, dimensions: Sequence[str], tables: Sequence[PlanTable]) -> set[str]:
    """Return the entries of the dimensions that a table's earlier loads looked keys up in, or that will rename them."""
    if not dimensions:
        return set()
    names = {table_name(dimension).name.casefold() for dimension in dimensions}
    renaming = set()
    for table in tables:
        former = getattr(table.options, "renamed_from", None)
        if former and table.identity[0] == reader.identity[0] and table_name(former).name.casefold() in names:
            renaming.add(table.name)
    return _find_named(reader, dimensions) | renaming


def _find(reader: PlanTable, database: Database, table: TableName) -> str | None:
    """Return the entry that loads or keeps a table. That is the reader's own only if it names its very target."""
    found = reader.planned.keeper_of(database, table)
    if found == reader.name and identity_of(DatabaseTable(database, table)) != reader.identity:
        return None
    return found


def _find_all(reader: PlanTable, database: Database, tables: Iterable[TableName]) -> set[str]:
    """Return the other entries that load or keep some tables."""
    found = (_find(reader, database, table) for table in tables)
    return {name for name in found if name and name != reader.name}


def _find_named(reader: PlanTable, names: Iterable[str]) -> set[str]:
    """Return the other entries that a table's options name. They are in its database, and may be in its schema."""
    _, own_schema, _ = reader.identity
    tables = [table_name(name) for name in names if name]
    tables += [TableName(table.name, table.schema or own_schema) for table in tables]
    return _find_all(reader, reader.target.database, tables)


def tables_in(sql: str, database: Database) -> list[TableName | None]:
    """Return the tables that a query reads. None stands for any that cannot be told."""
    import sqlglot
    from sqlglot import exp
    from sqlglot.optimizer.scope import traverse_scope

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
        advice = "Load one of them from something else."
        if any(tables[name].source.inputs for name in error.args[1]):
            advice = _SPLIT_MAPPING
        raise tables[error.args[1][-1]].location.error(
            f"the plan has a cycle, so no table in it can load first: {steps}. {advice}"
        ) from None


def _sort(needs: Graph, prefers: Graph) -> list[str]:
    """Return the names, each after those that it waits for. A cycle is broken by dropping one table's preferences."""
    waiting = {name: needs[name] | prefers.get(name, set()) for name in needs}
    order: list[str] = []
    while waiting:
        ready = next((name for name, others in waiting.items() if not others), None)
        if ready is None:
            cycle = _cycle_in(waiting)
            yielding = next(name for name in waiting if name in cycle and cycle[name] not in needs[name])
            waiting[yielding] -= cycle.keys() - needs[yielding]
        else:
            order.append(ready)
            waiting = {name: others - {ready} for name, others in waiting.items() if name != ready}
    return order


def _cycle_in(waiting: Graph) -> dict[str, str]:
    """Return each table of some cycle, with the one that it waits for. Every table must wait for one."""
    name = next(iter(waiting))
    path: dict[str, str] = {}
    while name not in path:
        path[name] = min(waiting[name])
        name = path[name]
    start = list(path).index(name)
    return dict(list(path.items())[start:])
