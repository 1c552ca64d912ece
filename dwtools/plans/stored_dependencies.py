"""The dependencies between a plan's tables that only its databases know: views, functions and remembered lookups."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from dwtools.core.errors import Error
from dwtools.dialects.reads import Tracer
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.lookups import read_references
from dwtools.plans.abandoned import trace_sources
from dwtools.plans.databases import PlanDatabase, briefly
from dwtools.plans.order import StoredDependencies
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import DatabaseTable
from dwtools.tables.database import table_name

Found = Mapping[str, StoredDependencies]  # by the names of the plan's tables


def read_dependencies(databases: Sequence[PlanDatabase], tables: Sequence[PlanTable], down: Collection[str]) -> Found:
    """Return what the databases know. Each must be readable, unless its place is among those that are `down`."""
    found: dict[str, StoredDependencies] = defaultdict(StoredDependencies)
    for database in databases:
        if database.place not in down and _may_know_any(database, tables):
            with database.ledger() as ledger:
                _read(database, ledger, tables, found)
    return found


def read_available_dependencies(databases: Sequence[PlanDatabase], tables: Sequence[PlanTable]) -> Found:
    """Return what those databases know that are not busy or down. This needs no lock, and never fails."""
    found: dict[str, StoredDependencies] = defaultdict(StoredDependencies)
    for database in databases:
        if _may_know_any(database, tables):
            with suppress(Error), briefly(database.database).session() as session:
                _read(database, Ledger.open(session), tables, found)
    return found


def _may_know_any(database: PlanDatabase, tables: Sequence[PlanTable]) -> bool:
    tests = (_may_look_up_in, _may_read_indirectly, _unplanned_parents)
    return any(test(table, database) for table in tables for test in tests)


def _unplanned_parents(table: PlanTable, database: PlanDatabase) -> list[DatabaseTable]:
    """Return the parents of a table's reference screens that the plan does not load, and so may be views."""
    if table.name not in database.tables:
        return []
    home = table.target.database
    names = map(table_name, table.screened_parents)
    return [DatabaseTable(home, name) for name in names if table.planned.keeper_of(home, name) is None]


def _may_look_up_in(table: PlanTable, database: PlanDatabase) -> bool:
    return table.name in database.tables and "dimensions" in table.options.accepted()


def _may_read_indirectly(table: PlanTable, database: PlanDatabase) -> bool:
    """Return whether a table's source is in a database, and is a query or something that the plan does not load."""
    inputs = _inputs_in(table, database)
    return bool(inputs and table.unplanned) or not all(source.is_named for source in inputs)


def _inputs_in(table: PlanTable, database: PlanDatabase) -> list[DatabaseTable]:
    return [source for source in table.inputs if source.database.address.place == database.place]


def _read(
    database: PlanDatabase, ledger: Ledger, tables: Sequence[PlanTable], found: dict[str, StoredDependencies]
) -> None:
    """Add to `found` what one database knows of the plan's tables."""
    tracer = Tracer(ledger.session)
    names = database.folded_names(ledger.session)
    references = read_references(ledger) if ledger.exists else []
    for table in tables:
        if _may_read_indirectly(table, database):
            is_stated = table.options.after is not None
            inputs = _inputs_in(table, database)
            found[table.name].reads[database.database] = trace_sources(tracer, ledger.session, inputs, is_stated)
        if parents := _unplanned_parents(table, database):
            found[table.name].screened = trace_sources(tracer, ledger.session, parents, is_stated=False).tables
        if _may_look_up_in(table, database):
            own = [each for each in references if each.table_name.casefold() == names[table.name]]
            found[table.name].lookups = [each.dimension for each in own]
